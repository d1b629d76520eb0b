"""The GPU executes any epilogue and any order of adding parts, whichever recipe they come from."""

from dataclasses import dataclass, replace
from itertools import product, starmap

import numpy as np
import pytest

from mmaemu.arithmetic.epilogue import (
    ADD_BIAS,
    ADD_TOTAL,
    AddScaledBias,
    Epilogue,
    MultiplyAdd,
    RoundTo,
    ZeroWithScales,
)
from mmaemu.arithmetic.formats import BF16, E4M3, FP16, FP32
from mmaemu.arithmetic.order import Order, Turn
from mmaemu.plans.matmul import FAMILIES
from tests.support.gpu_cases import case, check, codes, kernels_here
from tests.support.instructions import instruction

pytestmark = pytest.mark.gpu

FP8 = instruction("hopper", "e4m3")
M, N = 37, 45
STAGES = [
    *starmap(MultiplyAdd, product(("1", "a", "b", "ab", "result"), ("+0", "-0", "bias", "scaled bias"))),
    AddScaledBias(),
    ZeroWithScales(),
    RoundTo(FP16),
    RoundTo(BF16),
]


def with_epilogue(epilogue, order, out=FP32, bias=BF16, name="nan_inf", each=FP8, seed=0):
    """With zeros of both signs among the scales and a whole matrix as bias."""
    plan, operands = case(each, name, M, max(order.k, 1), N, epilogue=epilogue, order=order, out=out, bias=bias)
    rng, runs = np.random.default_rng(seed), -(-order.k // order.run) if order.run else 1

    def drawn(fmt, *shape):
        return codes((rng.standard_normal(shape) * (rng.random(shape) > 0.1)).astype(fmt.dtype))

    return plan, operands._replace(
        a=operands.a[:, : order.k],
        b=operands.b[: order.k],
        scale_a=drawn(FP32, M, runs),
        scale_b=drawn(FP32, runs, N),
        bias=drawn(bias, M, N),
        scale_result=drawn(FP32, M, N),
    )


@pytest.mark.parametrize("order", [Order(64, 64), Order.dealt(96, 32, 3), Order(0, 1)], ids=["chain", "parts", "k0"])
@pytest.mark.parametrize("family", FAMILIES)
def test_any_ending(family, order):
    rng = np.random.default_rng(0)
    endings = [(), *((stage,) for stage in STAGES), (RoundTo(BF16), ADD_BIAS)]
    endings += [tuple(rng.choice(STAGES, count)) for count in (2, 3, 4, 5, 6, 16)]
    formats, names = [FP32, BF16, FP32, FP16, E4M3], ["nan_inf", "gauss40", "signed_zeros"]
    each = instruction("hopper", "bf16") if family == "wide" else FP8
    cases = [
        with_epilogue(Epilogue(ending=ending), order, formats[seed % 5], formats[seed % 4], names[seed % 3], each, seed)
        for seed, ending in enumerate(endings)
    ]
    kernels = kernels_here(family, each)
    check([kernels[0], kernels[-1]], lambda kernel: cases)


@pytest.mark.parametrize(("factor", "absent"), [("a", "scale_b"), ("b", "scale_a")])
def test_an_ending_may_read_one_sides_scale_alone(factor, absent):
    plan, operands = with_epilogue(Epilogue(ending=(MultiplyAdd(factor),)), Order(64, 64))
    check(kernels_here("plain", FP8), lambda kernel: [(plan, operands._replace(**{absent: None}))])


@pytest.mark.parametrize(
    "promotion",
    [(RoundTo(BF16), ADD_TOTAL), (MultiplyAdd("a", "total"), RoundTo(FP16), ZeroWithScales())],
    ids=["rounded_runs", "rounded_totals"],
)
@pytest.mark.parametrize("family", ["native", "tensor", "plain"])
def test_a_promotion_that_is_not_a_usual_one(family, promotion):
    cases = [with_epilogue(Epilogue(promotion), Order(200, 200, run=64), name=name) for name in ("gauss40", "nan_inf")]
    check(kernels_here(family, FP8)[-1:], lambda kernel: cases)


@pytest.mark.parametrize("out", [FP32, BF16, FP16, E4M3], ids=str)
@pytest.mark.parametrize("acc", ["fp32", "fp16"])
def test_with_no_products_c_is_converted_to_the_output(acc, out):
    each = instruction("hopper", "e4m3", "e4m3", acc)
    plan, operands = with_epilogue(Epilogue(), Order(0, 1), out, each=each)
    any_codes = np.random.default_rng(0).integers(0, 1 << each.arithmetic.acc.bits, (M, N), operands.c.dtype)
    check(kernels_here("plain", each)[-1:], lambda kernel: [(plan, operands._replace(c=c)) for c in (any_codes, None)])


@pytest.mark.parametrize("out", [FP32, BF16, FP16], ids=str)
@pytest.mark.parametrize("order", [Order(64, 64), Order.dealt(96, 32, 3)], ids=["chain", "parts"])
def test_a_nan_result_takes_the_outputs_own_code(order, out):
    own = replace(out, chosen_nan=0xFFC00000 >> 32 - out.bits)
    check(kernels_here("plain", FP8)[-1:], lambda kernel: [with_epilogue(Epilogue(), order, own)])


@dataclass(frozen=True)
class AddedLastToFirst(Order):
    """As deep a stack as there are parts."""

    def turns(self):
        return [Turn(part, part * (part == self.parts - 1)) for part in range(self.parts)]


@pytest.mark.parametrize(
    "order",
    [
        Order(12 * 32, 32, 12, groups=(3, 2)),
        Order(512 * 32, 32, 512, groups=(2,) * 9),
        AddedLastToFirst(21 * 32, 32, 21),
        Order.dealt(300 * 32, 32, 300),
        Order.dealt(131 * 32, 32, 131, pairwise=True),
    ],
    ids=lambda order: str(order.parts),
)
def test_parts_are_added_in_the_orders_turns(order):
    cases = [with_epilogue(Epilogue(ending=(MultiplyAdd("ab", "bias"),)), order, name="finite_codes")]
    check(kernels_here("plain", FP8)[-1:], lambda kernel: cases)
