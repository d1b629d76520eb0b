"""Single outputs worked out from the rules, at corners that random inputs seldom reach, on every backend."""

from math import inf, nan

import numpy as np
import pytest

from mmaemu.arithmetic.formats import BF16, E4M3, FP32
from mmaemu.arithmetic.order import Order
from mmaemu.dispatch import execute
from mmaemu.library.scaling import Scaling, epilogue_of
from mmaemu.plans.matmul import Operands, Plan
from mmaemu.testing import assert_bitwise_equal
from tests.support.instructions import instruction

pytestmark = pytest.mark.parametrize("backend", ["reference", "cpu", pytest.param("cuda", marks=pytest.mark.gpu)])

HOPPER, HALF = instruction("hopper", "bf16"), instruction("hopper", "fp16", acc="fp16")
CDNA1, CDNA2, CDNA3 = (instruction(preset, "bf16") for preset in ("cdna1", "cdna2", "cdna3"))
CDNA3_FP8 = instruction("cdna3", "e5m2fnuz")

# name: (instruction, the factors of each product, c, result)
CORNERS = {
    "fp8_loses_a_small_product": (instruction("hopper", "e4m3"), [(16, 16), (2**-6, 2**-6)], 0, 256),
    "blackwell_keeps_it": (instruction("blackwell", "e4m3"), [(16, 16), (2**-6, 2**-6)], 0, 256 + 2**-12),
    "a_product_past_fp32_can_cancel": (HOPPER, [(2**64, 2**64), (2**64, -(2**63))], 0, 2**127),
    "a_sum_of_2_to_128_is_inf": (HOPPER, [(2**64, 2**63)], 2**127, inf),
    "a_sum_just_below_is_cut": (HOPPER, [(2**52, 2**51)], FP32.largest, FP32.largest),
    "inf_minus_inf": (HOPPER, [(inf, 1)], -inf, nan),
    "inf_times_zero": (HOPPER, [(inf, 0)], 1, nan),
    "zeros_add_to_plus_zero": (HOPPER, [(-0.0, 1)] * 16, -0.0, 0.0),
    "underflow_gives_plus_zero": (HOPPER, [(-(2**-75), 2**-75)], 0, 0.0),
    "dust_at_the_floor_counts": (HOPPER, [(2**-74, 2**-75), (-(2**-79), 2**-79)], 0, 0.0),
    "dust_below_the_floor_is_lost": (HOPPER, [(2**-74, 2**-75), (-(2**-79), 2**-80)], 0, 2**-149),
    "fp16_rounds_up_to_inf": (HALF, [(4, 4)], 65504, inf),
    "fp16_rounds_down_from_below_the_tie": (HALF, [(3, 5)], 65504, 65504),
    "cdna1_zeros_add_to_plus_zero": (CDNA1, [(-0.0, 1)] * 2, -0.0, 0.0),
    "cdna1_underflow_keeps_its_sign": (CDNA1, [(-(2**-80), 2**-80)], 0, -0.0),
    "cdna1_dust_breaks_a_tie": (CDNA1, [(2**-12, 2**-12), (2**-100, 2**-100)], 1, 1 + 2**-23),
    "cdna2_flushes_with_the_sign": (CDNA2, [(2**-63, 2**-63)], -1.5 * 2**-126, -0.0),
    "cdna2_flushes_a_subnormal_operand": (CDNA2, [(2**-127, 2**100)], 0, 0.0),
    "cdna3_product_of_2_to_128_is_inf": (CDNA3, [(2**64, 2**64), (2**64, -(2**63))], 0, inf),
    "cdna3_subnormal_sum_is_not_normalised": (CDNA3, [(-(2**-75), 2**-75), (2**-79, 2**-79)], 2**-149, 0.0),
    "cdna3_never_drops_inf": (CDNA3_FP8, [(2**15, 2**15)], -inf, -inf),
    "cdna3_never_drops_nan": (CDNA3_FP8, [(2**15, 2**15)], nan, nan),
}


def exactly(values, fmt):
    return fmt.encode(np.array(values, np.float64, ndmin=2)).view(fmt.dtype)


@pytest.mark.parametrize("name", CORNERS)
def test_block_steps(backend, name):
    each, factors, c, result = CORNERS[name]
    pairs, acc = exactly(factors, each.arithmetic.a), each.arithmetic.acc
    got = each.multiply(pairs[None, :, 0], pairs[:, 1:], exactly(c, acc), backend=backend)
    assert_bitwise_equal(got, exactly(result, each.arithmetic.output_format(acc)))


def test_without_products_c_keeps_even_its_payloads(backend):
    c = np.uint32([[0x80000000, 0xFFC00123, 0x7F800001, 1]]).view(np.float32)
    assert_bitwise_equal(
        HOPPER.multiply(np.empty((1, 0), BF16.dtype), np.empty((0, 4), BF16.dtype), c, backend=backend), c
    )


def finished(terms, out, backend, scaling=None, **sides):
    plan = Plan(
        HOPPER.arithmetic,
        (),
        1,
        1,
        Order.contiguous(len(terms), 64),
        out,
        epilogue_of(scaling, "bias" in sides, "scale_result" in sides),
        bias=FP32 if "bias" in sides else None,
    )
    sides = {name: exactly(value, FP32) for name, value in sides.items()}
    return execute(plan, Operands(exactly(terms, BF16), np.ones((len(terms), 1), BF16.dtype), **sides), backend)


def test_bias_is_rounded_to_float32_before_the_output(backend):
    """The sum is a tie in bf16, and the bias is too small to break it in float32."""
    assert_bitwise_equal(finished([1, 2**-8], BF16, backend, bias=2**-40), exactly(1, BF16))


def test_scale_result_is_rounded_to_float32_before_the_output(backend):
    """The exact product lies just above a tie of E4M3; its float32 rounding is the tie."""
    got = finished([1.0625, -(2**-23)], E4M3, backend, scale_result=1 + 2**-23)
    assert_bitwise_equal(got, exactly(1, E4M3))


@pytest.mark.parametrize(("total", "scale_b", "result"), [(nan, 2**-100, 0.0), (-1, 2**-100, 0.0), (0, -1, -0.0)])
def test_the_reduce_kernel_gives_plus_zero_only_where_the_scales_vanish(backend, total, scale_b, result):
    got = finished([total], FP32, backend, Scaling(addend="reduce"), scale_a=2**-100, scale_b=scale_b)
    assert_bitwise_equal(got, exactly(result, FP32))


def test_the_reduce_kernel_starts_from_plus_zero(backend):
    """The run's scales take its sum to -0."""
    order, scaling = Order.contiguous(1, 64, run=64), Scaling(per_run=True, addend="reduce")
    tiny, scale = exactly(2**-60, BF16), exactly(2**-60, FP32)
    operands = Operands(tiny, exactly(-(2**-60), BF16), scale_a=scale, scale_b=scale)
    assert_bitwise_equal(
        execute(Plan(HOPPER.arithmetic, (), 1, 1, order, FP32, epilogue_of(scaling)), operands, backend),
        exactly(0, FP32),
    )
