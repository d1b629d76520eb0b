"""The NumPy reference against the Fraction oracle: shipped and custom steps, orders along K, and the epilogue."""

import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mmaemu
from mmaemu import generators, reference
from mmaemu.arithmetic.formats import BF16, E4M3, E5M2, FP16, FP32
from mmaemu.arithmetic.order import Order, ceil_div
from mmaemu.cpu import backend as cpu
from mmaemu.library.scaling import Scaling, epilogue_of
from mmaemu.plans.matmul import Operands, Plan
from mmaemu.testing import assert_bitwise_equal
from tests.support import oracle
from tests.support.cpu_cases import codes
from tests.support.instructions import COVERING_INSTRUCTIONS, Instruction, instruction, instructions_of
from tests.support.random_units import SEED, UNITS


def outputs(shape, fmt, value_at, nan_code=None):
    wanted = [value_at(i, j) for i, j in np.ndindex(shape)]
    wanted = [nan_code if nan_code and math.isnan(value) else oracle.encode(value, fmt.name) for value in wanted]
    return np.array(wanted, fmt.code_dtype).reshape(shape).view(fmt.dtype)


def oracle_matmul(each: Instruction, a, b, c=None, block_scales=None, promote_every=None, split_k=1):
    arithmetic, acc = each.arithmetic, each.arithmetic.acc
    tile = 128 // a.itemsize
    parts = oracle.pieces(range(len(b)), math.ceil(math.ceil(len(b) / tile) / split_k) * tile)

    def value_at(i, j):
        scales = (codes(block_scales[0])[i], codes(block_scales[1])[:, j]) if block_scales else ()
        products = oracle.products_of(arithmetic, codes(a)[i], codes(b)[:, j], *scales)
        starts = [0.0 if c is None else oracle.decode(codes(c)[i, j], acc.name)] + [0.0] * (len(parts) - 1)
        sums = [oracle.part_sum(arithmetic, products, *part, promote_every) for part in zip(parts, starts, strict=True)]
        return oracle.ieee_sum([oracle.add_parts(sums)], acc.name)

    return outputs((len(a), b.shape[1]), acc, value_at, arithmetic.nan_code)


def sample(each, generator, k, seed):
    """One or two outputs' worth of a case that is large enough to hold special lines, favouring those."""
    a, b, c, scales = generators.for_arithmetic(generator, each.arithmetic, 6, k, 6, seed)
    rows = np.argsort(np.nan_to_num(np.abs(a.astype(np.float32)), nan=np.inf).max(axis=1))[[0, -1]]
    columns = [seed % 6]
    return a[rows], b[:, columns], c[rows][:, columns], scales and (scales[0][rows], scales[1][:, columns])


def assert_agrees(each, case, **options):
    got, want = each.multiply(*case, **options), oracle_matmul(each, *case, **options)
    assert_bitwise_equal(got, want, names=("the reference", "the oracle"), note=f"{each.arithmetic}, {options}")


@pytest.mark.parametrize("each", COVERING_INSTRUCTIONS, ids=str)
def test_shipped_instructions(each):
    for seed, generator in enumerate(generators.NAMES):
        assert_agrees(each, sample(each, generator, each.arithmetic.step.block + seed % 3, seed))


@pytest.mark.parametrize("generator", generators.NAMES)
@pytest.mark.parametrize(
    "each",
    [
        *(instruction(preset, "bf16") for preset in ("cdna1", "cdna2", "cdna3", "ampere")),
        instruction("cdna3", "e5m2fnuz"),
        instruction("volta", "fp16", acc="fp16"),
    ],
    ids=str,
)
def test_rare_outputs_of_small_blocks(each, generator):
    assert_agrees(each, generators.for_arithmetic(generator, each.arithmetic, 8, each.arithmetic.step.block, 8))


GENERATOR = st.sampled_from(generators.NAMES)


@pytest.mark.parametrize("kind", UNITS)
@settings(max_examples=60)
@given(data=st.data(), generator=GENERATOR, k=st.integers(1, 80), seed=SEED)
def test_custom_presets(kind, data, generator, k, seed):
    preset = mmaemu.Preset("custom", [data.draw(UNITS[kind])])
    each = data.draw(st.sampled_from(instructions_of(preset)))
    assert_agrees(each, sample(each, generator, k, seed))


@settings(max_examples=80)
@given(
    each=st.sampled_from(COVERING_INSTRUCTIONS),
    generator=GENERATOR,
    k=st.integers(1, 520),
    promote_every=st.none() | st.integers(1, 200),
    split_k=st.integers(1, 6),
    with_c=st.booleans(),
    seed=SEED,
)
def test_promotion_and_splits(each, generator, k, promote_every, split_k, with_c, seed):
    a, b, c, scales = sample(each, generator, k, seed)
    if scales and promote_every:
        promote_every = ceil_div(promote_every, 32) * 32
    assert_agrees(each, (a, b, c if with_c else None, scales), promote_every=promote_every, split_k=split_k)


@pytest.mark.parametrize("acc", ["fp32", "fp16"])
@pytest.mark.parametrize(("promote_every", "split_k"), [(None, 2), (None, 3), (None, 4), (24, 1), (40, 3)])
def test_parts_and_runs_are_added_in_float32(acc, promote_every, split_k):
    each = instruction("hopper", "fp16", acc=acc)
    case = generators.for_arithmetic("gauss40", each.arithmetic, 2, 300, 3)
    assert_agrees(each, case, promote_every=promote_every, split_k=split_k)


def side_values(rng, shape, fmt, wild):
    """Scales and biases: ordinary ones, or with zeros, specials and sizes that overflow and underflow mixed in."""
    values = rng.standard_normal(shape) * 2.0 ** rng.integers(-8, 2, shape)
    odd = rng.choice([0.0, -0.0, np.inf, np.nan, 1e-42, -1e-30, 1e30, 1.0], shape)
    return codes(mmaemu.quantize(np.where(wild & (rng.random(shape) < 0.3), odd, values), fmt))


def check_plan(generator, order, scaling, bias, out, with_scale_result, wild, seed, backend=reference):
    each, (m, n), rng = instruction("hopper", "fp16"), (3, 4), np.random.default_rng(seed)
    a, b, _ = map(codes, generators.make(generator, m, order.k, n, "fp16", seed=seed))
    operands = Operands(a, b)
    if scaling:
        runs = ceil_div(order.k, order.run) if scaling.per_run else 1
        shapes = (ceil_div(m, scaling.rows), runs), (runs, ceil_div(n, scaling.columns))
        scale_a, scale_b = (side_values(rng, shape, FP32, wild) for shape in shapes)
        operands = operands._replace(scale_a=scale_a, scale_b=scale_b)
    operands = operands._replace(
        bias=side_values(rng, (n,), bias, wild) if bias else None,
        scale_result=side_values(rng, (), FP32, wild) if with_scale_result else None,
    )
    tiles = oracle.pieces(range(order.k), order.stretch)
    parts = [[k for tile in tiles[part :: order.parts] for k in tile] for part in range(order.parts)]

    def value_at(i, j):
        def scaled(x, k, addend, how=None):
            run = k // order.run if scaling.per_run else 0
            pair = scale_a[i // scaling.rows, run], scale_b[run, j // scaling.columns]
            return oracle.scaled(x, *(oracle.decode(code, "fp32") for code in pair), addend, how or scaling.order)

        products = oracle.products_of(each.arithmetic, a[i], b[:, j])
        promote = scaled if scaling and scaling.per_run else None
        sums = [oracle.part_sum(each.arithmetic, products, part, 0.0, order.run, promote) for part in parts]
        y = oracle.add_parts(sums, order.pairwise, order.groups)
        unadded = [oracle.decode(operands.bias[j], bias.name)] if bias else []
        if scaling and scaling.addend == "reduce":
            y = oracle.add(0.0, y)
            if not scaling.per_run:
                y = 0.0 if scaled(1.0, 0, 0.0, "together") == 0 else scaled(y, 0, -0.0)
        elif scaling and not scaling.per_run:
            zero = 0.0 if scaling.addend == "+0" else -0.0
            y = scaled(y, 0, unadded.pop() if scaling.addend == "bias" and bias else zero)
        y = oracle.ieee_sum([y, *unadded])
        if with_scale_result:
            y = oracle.ieee_sum([y * oracle.decode(operands.scale_result, "fp32")])
        return oracle.saturated(y, out.name) if out.size == 1 else oracle.ieee_sum([y], out.name)

    got = backend.run(
        Plan(each.arithmetic, (), m, n, order, out, epilogue_of(scaling, bool(bias), with_scale_result), bias), operands
    )
    assert_bitwise_equal(got.view(out.dtype), outputs((m, n), out, value_at), names=("the reference", "the oracle"))


ORDERS = ["together", "a_first", "b_first"]
ADDENDS = ["+0", "-0", "bias", "reduce"]


@settings(max_examples=100)
@given(
    generator=GENERATOR,
    order=st.builds(
        Order.dealt, st.integers(1, 60), st.sampled_from([8, 16]), st.integers(1, 7), st.sampled_from([None, 4, 8])
    ),
    pairwise=st.booleans(),
    scaling=st.none()
    | st.builds(
        Scaling,
        st.sampled_from(ORDERS),
        st.booleans(),
        st.sampled_from(ADDENDS),
        st.integers(1, 3),
        st.integers(1, 3),
    ),
    bias=st.sampled_from([None, FP32, BF16, FP16]),
    out=st.sampled_from([FP32, BF16, FP16, E4M3, E5M2]),
    with_scale_result=st.booleans(),
    seed=SEED,
)
def test_epilogues(generator, order, pairwise, scaling, bias, out, with_scale_result, seed):
    order = replace(order, pairwise=pairwise, run=order.run or (8 if scaling and scaling.per_run else None))
    check_plan(generator, order, scaling, bias, out, with_scale_result, wild=seed % 2 == 1, seed=seed)


@pytest.mark.parametrize("generator", ["gauss40", "signed_zeros"])
@pytest.mark.parametrize("bias", [None, FP32])
@pytest.mark.parametrize("addend", ADDENDS)
@pytest.mark.parametrize("order", ORDERS)
def test_every_way_to_scale_once(order, addend, bias, generator):
    check_plan(generator, Order(4, 4), Scaling(order, addend=addend), bias, FP32, False, wild=False, seed=1)


@pytest.mark.parametrize("pairwise", [False, True])
@pytest.mark.parametrize("parts", [3, 4, 5, 6, 7])
def test_dealt_parts(parts, pairwise):
    check_plan("gauss40", Order.dealt(61, 4, parts, None, pairwise), None, None, FP32, False, wild=False, seed=2)


@pytest.mark.parametrize("backend", [reference, cpu], ids=["reference", "cpu"])
@pytest.mark.parametrize(
    ("parts", "groups", "depth"),
    [(16, (2, 2, 2, 2), 5), (12, (3, 2), 4), (12, (4,), 3), (11, (2, 3), 4), (6, (1, 6), 2)],
)
def test_parts_added_in_groups(parts, groups, depth, backend):
    order = replace(Order.dealt(130, 4, parts), groups=groups)
    assert order.stack_depth() == depth
    check_plan("gauss40", order, None, None, FP32, False, wild=False, seed=2, backend=backend)


def test_patches_and_pieces_of_k_do_not_show_in_the_result(monkeypatch):
    each = instruction("blackwell", "e4m3", scale="e8m0", scale_block=32)
    a, b, c, scales = generators.for_arithmetic("any_byte", each.arithmetic, 9, 300, 140)
    call = np.stack([a, a[::-1], a]), b, c, scales
    whole = each.multiply(*call, split_k=2)
    monkeypatch.setattr(reference.matmul, "PATCH_PRODUCTS", 32 * 300)
    monkeypatch.setattr(reference.matmul, "DECODED_VALUES", 1)
    assert_bitwise_equal(each.multiply(*call, split_k=2), whole)
