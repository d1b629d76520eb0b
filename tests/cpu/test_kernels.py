"""Each way of computing a step on the CPU against the reference: every method, panel width and x86-64 level."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mmaemu
from mmaemu.arithmetic.formats import BF16, E4M3, E5M2FNUZ, FP16
from mmaemu.cpu import backend
from mmaemu.cpu.advance import write_advance
from mmaemu.cpu.epilogue import write_finish
from mmaemu.cpu.jit import compiler
from mmaemu.cpu.jit.copying import write_copy
from mmaemu.cpu.jit.target import Target, host_target
from mmaemu.cpu.walk import write_walk
from mmaemu.library.scaling import Scaling, epilogue_of
from mmaemu.plans.matmul import Operands
from tests.support.cpu_cases import assert_agrees, codes, from_every_generator, plan_of, runnable_targets
from tests.support.instructions import COVERING_INSTRUCTIONS, EXHAUSTIVE, instruction, instructions_of
from tests.support.random_units import SEED, UNITS

TARGETS = runnable_targets()

# Each kind of step, and each way of decoding.
SAMPLE = [
    instruction("hopper", "e4m3", "e5m2"),
    instruction("ada", "e5m2", "e4m3", "fp16"),
    instruction("hopper", "bf16"),
    instruction("ampere", "tf32"),
    instruction("volta", "e4m3", "e5m2"),
    instruction("ampere", "fp16", acc="fp16"),
    instruction("hopper-mma-sync", "e4m3", "e5m2"),
    instruction("blackwell", "e2m3", "e3m2", scale="e8m0", scale_block=32),
    instruction("blackwell", "e2m1", scale="ue4m3", scale_block=16),
    instruction("cdna1", "fp16"),
    instruction("cdna2", "bf16"),
    instruction("cdna3", "e4m3fnuz", "e5m2fnuz"),
]


def custom(inputs, step, acc="fp32"):
    return instruction(mmaemu.Preset("custom", mmaemu.Unit(inputs, step, acc)), *inputs, acc=acc).arithmetic


def fastest(arithmetic):
    return backend.candidates(arithmetic, host_target())[0]


@pytest.mark.parametrize("each", COVERING_INSTRUCTIONS if EXHAUSTIVE else SAMPLE, ids=str)
@pytest.mark.parametrize("target", [name for name in TARGETS if EXHAUSTIVE or name != "avx512"])
def test_every_method_on_each_target(target, each):
    """sse4 has neither FMA nor a conversion from fp16."""
    case = from_every_generator(each.arithmetic, 9, 2 * each.arithmetic.step.block + 3, 10)
    assert_agrees(*case, *backend.candidates(each.arithmetic, TARGETS[target]))


@pytest.mark.parametrize("each", COVERING_INSTRUCTIONS, ids=str)
def test_the_fastest_kernel_passes_its_self_test(each):
    """Otherwise a mistake in it would show only as a slower kernel's right answers."""
    assert backend.trusted_spec(each.arithmetic) == fastest(each.arithmetic)


@pytest.mark.skipif("avx2" not in TARGETS, reason="needs x86-64 with FMA")
@pytest.mark.parametrize("each", SAMPLE[:3:2], ids=str)
def test_one_fma_in_registers_as_narrow_as_arm64s(each):
    narrow = Target(TARGETS["avx2"].triple, "x86-64-v2", "+fma,+f16c")
    case = from_every_generator(each.arithmetic, 5, 2 * each.arithmetic.step.block + 3, 20)
    spec = backend.candidates(each.arithmetic, narrow)[0]
    assert (spec.one_fma, narrow.vector_bytes) == (True, 16)
    assert_agrees(*case, spec, replace(spec, one_row=True), replace(spec, vectors=2))


@pytest.mark.parametrize("each", SAMPLE[:4], ids=str)
def test_a_c_of_minus_zero_is_not_negative(each):
    arithmetic = each.arithmetic
    a, b = np.ones((3, 5), arithmetic.a.dtype), np.ones((5, 2), arithmetic.b.dtype)
    c = np.array([0, 1], arithmetic.acc.code_dtype) | 1 << arithmetic.acc.bits - 1
    assert_agrees(plan_of(arithmetic, 3, 5, 2), Operands(codes(a), codes(b), c), fastest(arithmetic))


def test_a_processor_without_fma_gets_the_method_that_needs_none():
    old = Target("x86_64-unknown-linux-gnu", "x86-64-v2", "+sse4.2,-fma,+fma4")
    assert [spec.method for spec in backend.candidates(SAMPLE[0].arithmetic, old)] == ["step_for_step"]


@pytest.mark.parametrize("kind", UNITS)
@settings(max_examples=150 if EXHAUSTIVE else 6)
@given(data=st.data(), target=st.sampled_from(list(TARGETS.values())), vectors=st.sampled_from([4, 2, 1]), seed=SEED)
def test_custom_presets(kind, data, target, vectors, seed):
    arithmetic = data.draw(st.sampled_from(instructions_of(mmaemu.Preset("custom", data.draw(UNITS[kind]))))).arithmetic
    case = from_every_generator(arithmetic, 9, 2 * arithmetic.step.block + 1, 9, seed)
    assert_agrees(*case, data.draw(st.sampled_from(backend.candidates(arithmetic, target, vectors))))


@settings(max_examples=400 if EXHAUSTIVE else 15)
@given(
    inputs=st.tuples(*[st.sampled_from(["e4m3", "e5m2", "e2m1", "e3m2", "e5m2fnuz", "fp16"])] * 2),
    step=st.builds(
        mmaemu.Aligned,
        st.integers(1, 70),
        st.integers(1, 17),
        st.integers(1, 23),
        st.sampled_from(["toward_zero", "toward_zero", "nearest_even"]),
        st.none() | st.integers(-150, 40),
    ),
    acc=st.sampled_from(["fp32", "fp32", "fp16"]),
    seed=SEED,
)
def test_custom_presets_that_may_fit_float32(inputs, step, acc, seed):
    arithmetic = custom(inputs, step, acc)
    assert_agrees(*from_every_generator(arithmetic, 5, 2 * step.block, 9, seed), fastest(arithmetic))


@settings(max_examples=400 if EXHAUSTIVE else 10)
@given(
    inputs=st.tuples(*[st.sampled_from(["e4m3", "e5m2", "e2m1", "e3m2", "e4m3fnuz", "fp16"])] * 2),
    block=st.integers(1, 15),
    bits=st.integers(23, 25),
    floor=st.none() | st.integers(-150, -126) | st.integers(-30, -14),
    acc=st.sampled_from(["fp32", "fp16"]),
    seed=SEED,
)
def test_custom_presets_that_may_fit_integers(inputs, block, bits, floor, acc, seed):
    rounding = "toward_zero" if acc == "fp32" else "nearest_even"
    arithmetic = custom(inputs, mmaemu.Aligned(block, bits, 23, rounding, floor), acc)
    assert_agrees(*from_every_generator(arithmetic, 5, 3 * block, 9, seed), fastest(arithmetic))


@pytest.mark.parametrize(
    ("block", "bits"),
    [(31, 15), (48, 15), (3, 18), (1, 19), (255, 11), (256, 11), (256, 40), (15, 25), (20, 25), (1, 28), (1, 29)],
)
def test_the_largest_sums_fit_their_lanes(block, bits):
    """Nearly every product has the largest significand and one sign, at the limits of 32-bit lanes and past them."""
    arithmetic = custom(("e4m3", "e4m3"), mmaemu.Aligned(block, bits))
    a, b = np.full((5, block), 1.875, E4M3.dtype), (np.full((block, 2), 1.875) * [1, -1]).astype(E4M3.dtype)
    a[1:, -1], b[-1] = np.array([1, 3, 5, -7]) * 2.0**-9, np.array([15, -13]) * 2.0**-9  # so that some sums are odd
    c = np.array([[1.9999], [-1.9999], [0], [0.3], [-0.3]], np.float32)
    assert_agrees(plan_of(arithmetic, 5, block, 2), Operands(*map(codes, (a, b, c))), fastest(arithmetic))


def every_binade():
    """float32 codes of both signs in every binade, subnormal ones, NaN and Inf among them."""
    fractions = [0, 1, 0x2AAAAA, 0x400000, 0x7FFFFF]
    subnormals = [0x7FFFFF >> shift for shift in range(23)]
    magnitudes = [field << 23 | fraction for field, fraction in product(range(256), fractions)] + subnormals
    return np.array([sign << 31 | magnitude for sign, magnitude in product((0, 1), magnitudes)], np.uint32)


@pytest.mark.parametrize(
    "arithmetic",
    [
        instruction("hopper", "e5m2").arithmetic,
        instruction("hopper", "fp16").arithmetic,
        instruction("volta", "fp16").arithmetic,
        custom(("e5m2", "e5m2"), mmaemu.Aligned(8, 15, result_bits=3)),
    ],
    ids=["float32 lanes", "float64 lanes", "integers", "few result bits"],
)
@pytest.mark.parametrize("k", [1, 300])
def test_c_of_any_size(arithmetic, k):
    """Beside no product, small ones, the largest and Inf, through one block or several stretches of K."""
    c = every_binade()
    a = np.repeat(np.array([[0], [2**-14], [-57344], [57344], [np.inf]], arithmetic.a.dtype), k, axis=1)
    b = np.broadcast_to(np.array(57344, arithmetic.b.dtype), (k, len(c)))
    assert_agrees(plan_of(arithmetic, 5, k, len(c)), Operands(codes(a), codes(b), c), fastest(arithmetic))


def test_an_fp16_tie_is_broken_by_a_bit_that_float32_cannot_hold():
    arithmetic = instruction("ampere", "fp16", acc="fp16").arithmetic
    a = np.array([[1, 2**-11, 2**-12], [-1, -(2**-11), -(2**-12)]], FP16.dtype)
    b = np.array([[1, 1], [1, 1], [2**-12, 0]], FP16.dtype)
    assert_agrees(plan_of(arithmetic, 2, 3, 2), Operands(codes(a), codes(b)), fastest(arithmetic))


@pytest.mark.parametrize("exponent", [*range(-136, -120), *range(92, 98), *range(100, 128, 3)])
def test_bf16_products_near_the_ends_of_float32(exponent):
    """All of a strip's largest exponents are the same, so the whole strip is on one side of the test for the ends."""
    arithmetic, rng = instruction("hopper", "bf16").arithmetic, np.random.default_rng(exponent + 200)
    sizes = np.where(np.arange(16), 2.0 ** -rng.integers(0, 14, 16), 1)
    a = (rng.uniform(1, 1.99, (8, 16)) * sizes * 2.0 ** (exponent // 2)).astype(BF16.dtype)
    b = (rng.uniform(1, 1.99, (16, 64)) * 2.0 ** (exponent - exponent // 2)).astype(BF16.dtype)
    c = np.array([[0], [1], [0x807FFFFF], [0x12345], [0x7F7FFFFF], [0xFF7FFFFF], [0x7F000001], [0]], np.uint32)
    assert_agrees(plan_of(arithmetic, 8, 16, 64), Operands(codes(a), codes(b), c), fastest(arithmetic))


@pytest.mark.parametrize("exponent", range(-128, -121))
def test_a_subnormal_sum_is_cut_before_the_next_block(exponent):
    """The largest products cancel, and leave others whose low bits lie under the smallest subnormal."""
    arithmetic, rng = instruction("hopper", "bf16").arithmetic, np.random.default_rng(0)
    a, b = rng.uniform(1, 1.99, (8, 64)) * 2.0**-14, rng.uniform(1, 1.99, (64, 64))
    a[:, 0::16], a[:, 1::16], b[0::16], b[1::16] = 1, -1, 1, 1
    a, b = (a * 2.0**-63).astype(BF16.dtype), (b * 2.0 ** (exponent + 63)).astype(BF16.dtype)
    assert_agrees(plan_of(arithmetic, 8, 64, 64), Operands(codes(a), codes(b)), fastest(arithmetic))


@pytest.mark.parametrize("target", TARGETS)
def test_every_fp16_code_is_decoded(target):
    arithmetic = instruction("hopper", "fp16").arithmetic
    operands = Operands(codes(np.ones((1, 1), FP16.dtype)), np.arange(1 << 16, dtype=np.uint16)[None])
    assert_agrees(plan_of(arithmetic, 1, 1, 1 << 16), operands, backend.candidates(arithmetic, TARGETS[target])[0])


@pytest.mark.parametrize("triple", ["aarch64-unknown-linux-gnu", "arm64-apple-darwin"])
def test_kernels_compile_for_arm64(triple):
    arm = Target(triple, "generic")
    sample = SAMPLE if "linux" in triple else SAMPLE[:1]
    specs = [backend.candidates(each.arithmetic, arm)[0] for each in sample]
    specs += [replace(specs[0], vectors=1), replace(specs[0], method="step_for_step")]
    functions = [
        *map(write_advance, specs),
        *(write_copy(arm, size) for size in (1, 2, 4)),
        write_finish(arm, epilogue_of(Scaling(), True, True).ending, BF16, E5M2FNUZ),
        write_walk(arm),
    ]
    for function in functions:
        code = compiler.object_code(function, "kernel")
        # ELF names the machine at byte 18, and Mach-O at byte 4.
        assert code[18:20] == b"\xb7\x00" if "linux" in triple else code[4:8] == b"\x0c\x00\x00\x01"
        assert not any(helper in code for helper in (b"__extendhf", b"roundeven", b"fmaf", b"trunc"))
