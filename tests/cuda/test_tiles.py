"""Every tile of every family, whichever shape would choose it. Run this file under compute-sanitizer too."""

import numpy as np
import pytest

from mmaemu import generators
from mmaemu.arithmetic.formats import BF16, E4M3, FP16, FP32
from mmaemu.arithmetic.order import Order
from mmaemu.cuda import call, device_info, program
from mmaemu.library.scaling import Scaling, epilogue_of
from mmaemu.plans.matmul import FAMILIES
from tests.support.gpu_cases import case, check, codes, kernels_here
from tests.support.instructions import instruction

pytestmark = pytest.mark.gpu

FP8 = [("hopper", "e4m3"), ("ada", "e4m3"), ("hopper", "e5m2", "e4m3"), ("ada", "e5m2")]
SERVED = [(family, spec) for family in FAMILIES for spec in FP8 if family != "wide"] + [
    ("native", ("hopper", "tf32")),
    ("native", ("hopper", "fp16", "fp16", "fp16")),
    ("native", ("hopper-mma-sync", "e4m3")),
    ("wide", ("hopper", "bf16")),
    ("wide", ("ampere", "tf32")),
    ("wide", ("blackwell", "e4m3", "e2m1", "fp32", "e8m0", 32)),
    ("wide", ("blackwell", "e2m1", "e2m1", "fp32", "e8m0", 32)),
    ("plain", ("hopper", "bf16")),
    ("plain", ("cdna3", "tf32")),
    ("plain", ("blackwell", "e4m3", "e2m1", "fp32", "e8m0", 32)),
]


def scaled(each, m, n, scaling, order, out, extras=False):
    epilogue = epilogue_of(scaling, has_bias=extras, scales_result=extras)
    plan, operands = case(each, "gauss40", m, order.k, n, epilogue=epilogue, order=order, out=out, bias=FP32)
    runs = -(-order.k // order.run) if scaling.per_run else 1
    shapes = {"scale_a": (-(-m // scaling.rows), runs), "scale_b": (runs, -(-n // scaling.columns))}
    shapes |= {"bias": (n,), "scale_result": (1,)} if extras else {}
    rng = np.random.default_rng(0)
    arrays = {name: codes(rng.standard_normal(shape, np.float32) / 16) for name, shape in shapes.items()}
    return plan, operands._replace(c=None, **arrays)


def ragged_cases(each, m, n):
    yield case(each, "nan_inf", m, 37, n)
    yield case(each, "ramps", m, 304, n, order=Order.contiguous(304, 128, split_k=2, run=96))
    yield case(each, "gauss40", m, 320, n, order=Order.dealt(320, 64, split_k=3, run=128, pairwise=True))
    yield case(each, "ramps", m, 208, n, order=Order(208, 208, run=64))
    for rows, k in ((m, 288), (3, 141), (3, 653)):  # a row-major b, which the tiles for few rows read in place
        plan, operands = case(each, "finite_codes", rows, k, n + 1)
        yield plan, operands._replace(b=np.ascontiguousarray(operands.b))
    if each.arithmetic.acc == FP32:
        promoted, chain = Order(416, 416, run=128), Order(48, 48)
        yield scaled(each, m, n, Scaling("together", per_run=True, columns=128), promoted, BF16)
        yield scaled(each, m, n, Scaling("together", per_run=True, rows=128), promoted, FP32)
        yield scaled(each, m, n, Scaling("a_first", per_run=True), promoted, FP16, extras=True)
        yield scaled(each, m, n, Scaling("b_first", per_run=True), promoted, FP32)
        yield scaled(each, m, n, Scaling(per_run=True), Order.dealt(640, 64, split_k=3, run=128), FP32)
        yield scaled(each, m, n, Scaling("b_first", addend="-0"), chain, BF16)
        yield scaled(each, m, n, Scaling("a_first", addend="bias"), chain, E4M3, extras=True)


@pytest.mark.parametrize(("family", "spec"), SERVED, ids=lambda value: "_".join(map(str, np.atleast_1d(value))))
def test_ragged_shapes_orders_and_epilogues(family, spec):
    each = instruction(*spec)
    check(kernels_here(family, each), lambda kernel: ragged_cases(each, kernel.tile.m + 1, kernel.tile.n + 3))


@pytest.mark.parametrize(("family", "spec"), SERVED, ids=lambda value: "_".join(map(str, np.atleast_1d(value))))
def test_generators(family, spec):
    each = instruction(*spec)
    cases = [case(each, name, 37, k, 41) for name in generators.NAMES for k in (32, 272)]
    check(kernels_here(family, each), lambda kernel: cases)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("has_c", [False, True])
def test_the_parts_of_a_large_output_are_added_within_the_kernel(monkeypatch, family, has_c):
    monkeypatch.setattr(call, "_FILLS_A_MULTIPROCESSOR", 0)
    each = instruction("hopper", "bf16") if family == "wide" else instruction("ada", "e4m3")
    cases = [case(each, name, 19, 400, 21, order=Order.contiguous(400, 128, split_k=3)) for name in generators.NAMES]
    cases = [(plan, operands if has_c else operands._replace(c=None)) for plan, operands in cases]
    kernels = kernels_here(family, each)
    fitting = [kernel for kernel in kernels if kernel.shared_bytes(promotes=True) <= device_info().shared_memory]
    check(fitting, lambda kernel: cases)
    if len(fitting) < len(kernels):
        pytest.skip("this GPU has too little shared memory for some tiles' totals")


@pytest.mark.parametrize("family", ["tensor", "plain"])
def test_a_call_cut_into_pieces_to_save_scratch_memory(monkeypatch, family):
    monkeypatch.setattr(program, "MOST_SCRATCH", 150_000)
    each = instruction("hopper", "e4m3")
    plan, operands = scaled(
        each, 300, 270, Scaling(per_run=True, columns=128), Order.contiguous(650, 128, 2, 128), BF16
    )
    check(
        kernels_here(family, each)[-1:], lambda kernel: [(plan, operands._replace(b=np.ascontiguousarray(operands.b)))]
    )
