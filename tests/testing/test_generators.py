"""The generators keep their promises, and expose every nearly right model."""

from dataclasses import replace

import numpy as np
import pytest

import mmaemu
from mmaemu import generators
from mmaemu.arithmetic import blocks
from mmaemu.arithmetic.formats import INPUT_FORMATS
from mmaemu.arithmetic.rounding import exponent_of
from tests.support.instructions import instruction

HOPPER_FP8 = instruction("hopper", "e4m3")
MX = instruction("blackwell", "e5m2", scale="e8m0", scale_block=32)
MXFP4 = instruction("blackwell", "e2m1", scale="e8m0", scale_block=32)
NVFP4 = instruction("blackwell", "e2m1", scale="ue4m3", scale_block=16)
CDNA3_FP8 = instruction("cdna3", "e5m2fnuz")
WITH_A_FLOOR = [
    instruction("hopper", "bf16"),
    instruction("ampere", "tf32"),
    instruction("hopper", "fp16", acc="fp16"),
    instruction("volta", "fp16", acc="fp16"),
    MX,
]
ALIGNED = [
    HOPPER_FP8,
    instruction("hopper", "e5m2", acc="fp16"),
    instruction("ada", "e4m3", "e5m2"),
    instruction("blackwell", "e4m3"),
    instruction("turing", "fp16"),
    *WITH_A_FLOOR,
]


def results(each, names=generators.NAMES, size=24):
    arithmetic = each.arithmetic
    cases = (generators.for_arithmetic(name, arithmetic, size, 2 * arithmetic.step.block, size) for name in names)
    return {name: each.multiply(*case).tobytes() for name, case in zip(names, cases, strict=True)}


def exposing(right, wrong):
    return [name for name in right if right[name] != wrong[name]]


def expose_step(each, step, **options):
    return exposing(results(each, **options), results(each.with_step(step), **options))


def changed(step, field, by):
    return replace(step, **{field: getattr(step, field) + by})


@pytest.mark.parametrize("by", [-1, 1])
@pytest.mark.parametrize("field", ["block", "aligned_bits"])
@pytest.mark.parametrize("each", ALIGNED, ids=str)
def test_a_size_that_is_off_by_one_is_exposed(each, field, by):
    assert expose_step(each, changed(each.arithmetic.step, field, by))


@pytest.mark.parametrize("by", [-1, 1])
def test_wrong_result_bits_are_exposed(by):
    assert expose_step(HOPPER_FP8, changed(HOPPER_FP8.arithmetic.step, "result_bits", by))


@pytest.mark.parametrize("by", [-1, 1, None])
@pytest.mark.parametrize("each", WITH_A_FLOOR, ids=str)
def test_a_wrong_exponent_floor_is_exposed(each, by):
    step = each.arithmetic.step
    wrong = changed(step, "floor", by) if by else replace(step, floor=None)
    assert expose_step(each, wrong, names=["underflow", "underflow_ties"], size=96)


@pytest.mark.parametrize("each", ALIGNED, ids=str)
def test_the_other_rounding_is_exposed(each):
    step = each.arithmetic.step
    other = "nearest_even" if step.rounding == "toward_zero" else "toward_zero"
    assert expose_step(each, replace(step, rounding=other))


@pytest.mark.parametrize("each", ALIGNED[:-1], ids=str)
def test_adding_c_late_is_exposed(each):
    assert expose_step(each, mmaemu.LateAdd(each.arithmetic.step))


@pytest.mark.parametrize("by", [-1, 1])
@pytest.mark.parametrize(
    ("each", "field"), [(MXFP4, "aligned_bits"), (NVFP4, "aligned_bits"), (MXFP4, "floor")], ids=str
)
def test_a_wrong_grouped_step_is_exposed(each, field, by):
    step = each.arithmetic.step
    assert expose_step(each, replace(step, inner=changed(step.inner, field, by)), size=64)


@pytest.mark.parametrize("by", [-1, 1])
@pytest.mark.parametrize("field", ["aligned_bits", "sum_bits", "drop_c_below"])
def test_a_wrong_staged_step_is_exposed(field, by):
    assert expose_step(CDNA3_FP8, changed(CDNA3_FP8.arithmetic.step, field, by), size=64)


def floor_for_truncation(patch):
    patch(blocks, "align", lambda value, grid: np.floor(np.ldexp(value, -grid)))


def rounded_alignment(patch):
    patch(blocks, "align", lambda value, grid: np.rint(np.ldexp(value, -grid)))


def normalised_subnormals(patch):
    patch(type(HOPPER_FP8.arithmetic), "min_exponent", lambda self, operand: blocks.NO_FLOOR // 4)


def normalised_products(patch):
    multiply = blocks.Terms.__mul__

    def normalised(x, y):
        product = multiply(x, y)
        return blocks.Terms(product.value, np.where(product.value == 0, blocks.ABSENT, larger(product)))

    def larger(product):
        return exponent_of(product.value, product.exponent)

    patch(blocks.Terms, "__mul__", normalised)


def zeros_that_set_the_exponent(patch):
    patch(blocks.Terms, "of", lambda value, lowest: blocks.Terms(value, exponent_of(value + 2.0**-400, lowest)))


def signed_zero_results(patch):
    patch(blocks, "renormalize", lambda x, step, acc: blocks.round_to(x, acc, step.rounding, step.kept_bits(acc)))


MISTAKES = [
    floor_for_truncation,
    rounded_alignment,
    normalised_subnormals,
    normalised_products,
    zeros_that_set_the_exponent,
]


@pytest.mark.parametrize(
    ("mistake", "each"),
    [
        *((mistake, each) for mistake in MISTAKES for each in ALIGNED),
        *((signed_zero_results, each) for each in WITH_A_FLOOR),
    ],
    ids=lambda value: getattr(value, "__name__", None) or str(value),
)
def test_a_wrong_rule_is_exposed(monkeypatch, mistake, each):
    right = results(each)
    mistake(monkeypatch.setattr)
    assert exposing(right, results(each))


@pytest.mark.parametrize("name", generators.NAMES)
def test_any_format_and_shape(name):
    for fmt, (m, k, n) in zip(
        INPUT_FORMATS * 3,
        [(0, 0, 0), (1, 1, 1), (7, 0, 9), (0, 5, 7), (7, 2, 0), (6, 3, 7), (9, 33, 6)] * 5,
        strict=False,
    ):
        case = generators.make(name, m, k, n, fmt, "e5m2", acc="fp16")
        assert [array.shape for array in case] == [(m, k), (k, n), (m, n)]
        assert [array.dtype.name for array in case] == [fmt.dtype_name, "float8_e5m2", "float16"]
        assert all(array.flags.c_contiguous and array.flags.writeable for array in case)
        assert int(case.a.view(fmt.code_dtype).max(initial=0)) < 1 << fmt.bits


@pytest.mark.parametrize("name", generators.NAMES)
def test_the_seed_alone_decides(name):
    first, again, other = (generators.make(name, 8, 40, 8, seed=seed).a.tobytes() for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize(
    "each", [HOPPER_FP8, instruction("ada", "e5m2", acc="fp16"), instruction("hopper", "bf16"), MX, NVFP4], ids=str
)
def test_most_outputs_stay_finite_at_long_k(each):
    for name in generators.NAMES:
        finite = np.isfinite(each.multiply(*generators.for_arithmetic(name, each.arithmetic, 12, 1920, 12))).mean()
        assert finite > (0.55 if name in ("overflow", "nan_inf", "any_byte") else 0.98), name


def test_special_values_reach_the_outputs():
    each = instruction("hopper", "e5m2")
    out = each.multiply(*generators.for_arithmetic("nan_inf", each.arithmetic, 40, 64, 40))
    assert np.isnan(out).any()
    assert {-np.inf, np.inf} <= set(out.ravel().tolist())
    assert len(np.unique(generators.make("any_byte", 64, 512, 1).a.view(np.uint8))) == 256


@pytest.mark.parametrize("rows", [32, 300])
def test_gauss40_has_a_deviation_of_forty(rows):
    assert generators.make("gauss40", rows, 1000, 1).a.astype(np.float32).std() == pytest.approx(40, rel=0.02)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("gauss", 1, 1, 1), "choose from gauss40"),
        (("sparse", -1, 1, 1), "negative"),
        (("sparse", 1, 1, 1, "e8m0"), "among"),
    ],
)
def test_bad_requests_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        generators.make(*arguments)
