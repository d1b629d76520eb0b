"""Everything around the step on the CPU: strides, batches, orders along K, scales, bias and output formats."""

import ctypes
import mmap
import sys
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from hypothesis import assume, given, settings

import mmaemu
from mmaemu import generators, reference
from mmaemu.arithmetic.epilogue import reads_scales
from mmaemu.arithmetic.formats import FP16, FP32
from mmaemu.arithmetic.order import Order, ceil_div
from mmaemu.cpu import backend, tiling
from mmaemu.cpu.jit.target import host_target
from mmaemu.cpu.preparation import prepare
from mmaemu.cpu.problem import Problem
from mmaemu.library.scaling import Scaling
from mmaemu.plans.matmul import Operands
from mmaemu.testing import assert_bitwise_equal
from tests.support.cpu_cases import assert_agrees, codes, generated, plan_of, runnable_targets
from tests.support.instructions import EXHAUSTIVE
from tests.support.random_plans import ADDENDS, ARITHMETICS, FP8, LAYOUTS, OUT_FORMATS, calls

TARGETS = runnable_targets()


@settings(max_examples=3000 if EXHAUSTIVE else 100)
@given(call=calls())
def test_any_plan_in_each_equivalent_form(call):
    """Straight or transposed, folded where it can be, and cut into as many tasks as three threads would take."""
    plan, operands = call
    want = reference.run(plan, operands).view(plan.out.dtype)
    for turn in (lambda problem: problem, Problem.transposed):
        arrays = (*operands, np.empty(plan.shape, plan.out.code_dtype))
        problem = turn(Problem.of(plan, backend.geometries_of(arrays))).folded()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(tiling, "WORK_PER_THREAD", 1)
            prepare(problem, backend.candidates(problem.plan.arithmetic, host_target())[0], 3).run(arrays)
        assert_bitwise_equal(arrays[-1].view(plan.out.dtype), want)


@pytest.mark.parametrize(
    ("batch", "m", "k", "n"),
    [((), 140, 270, 530), ((), 2, 600, 4200), ((), 3000, 70, 1), ((500,), 3, 32, 5), ((200,), 8, 40, 30)],
)
@pytest.mark.parametrize("layout", ["rows", "columns"])
def test_shapes_that_span_tasks_or_change_the_form(layout, batch, m, k, n):
    members = int(np.prod(batch))
    a, b = generated(FP8, "gauss40", members * m, k, members * n if n < 100 else n)[:2]
    b = np.moveaxis(b.reshape(k, *batch, n), 0, -2)
    rng = np.random.default_rng(0)
    scales = [codes(rng.random(shape, np.float32)) for shape in ((m, ceil_div(k, 128)), (ceil_div(k, 128), n))]
    operands = Operands(a.reshape(*batch, m, k), LAYOUTS[layout](b), scale_a=scales[0], scale_b=scales[1])
    scaling = Scaling("a_first", per_run=True, rows=3, columns=100)
    assert_agrees(plan_of(FP8, m, k, n, batch, order=Order(k, k, run=128), scaling=scaling), operands)


def test_members_that_share_b_and_their_row_scales_each_start_at_the_first_scale():
    a, b = generated(FP8, "gauss40", 2 * 5, 32, 4)[:2]
    scales = codes(np.arange(1, 5, dtype=np.float32))
    operands = Operands(a.reshape(2, 5, 32), b, scale_a=scales[:2, None], scale_b=scales[None])
    assert_agrees(plan_of(FP8, 5, 32, 4, (2,), Scaling(rows=3)), operands)


@settings(max_examples=25)
@given(call=calls())
def test_any_epilogue_without_products(call):
    plan, operands = call
    assume(not reads_scales(plan.epilogue.promotion))
    empty = operands._replace(a=operands.a[..., :0], b=operands.b[..., :0, :])
    assert_agrees(replace(plan, order=Order.contiguous(0, 128, 2, plan.order.run)), empty)


def passing_c_through(c, **changes):
    """With promotion, c is the total's start, and adding -0 * 1 to it changes nothing."""
    zeros = np.zeros((1, len(c)), np.uint8)
    minus, one = (codes(np.full((1, 1), value, np.float32)) for value in (-1, 1))
    plan = plan_of(FP8, 1, 1, len(c), order=Order(1, 1, run=32), scaling=Scaling(per_run=True), **changes)
    return plan, Operands(zeros[:, :1], zeros, c, scale_a=minus, scale_b=one)


@pytest.mark.parametrize("out", OUT_FORMATS, ids=str)
def test_output_rounding_at_every_tie(out):
    """Every pattern of the high 19 bits that can matter, with nothing, one bit or everything below."""
    high = np.arange(1 << 20, dtype=np.uint32) << 12 if out == FP16 else np.arange(1 << 17, dtype=np.uint32) << 15
    high = high[(abs((high >> 23 & 0xFF).astype(int) - 123) < 24) | (high >> 15 & 7 == 0) | (out != FP16)]
    assert_agrees(*passing_c_through(np.concatenate([high, high + 1, high - 1]), out=out))


@pytest.mark.parametrize("order", ["together", "a_first", "b_first"])
@pytest.mark.parametrize("target", TARGETS)
def test_the_last_scale_is_fused_with_its_addend(target, order):
    """x * scale + bias lies a hair beside a tie, which rounding twice, even by way of float64, lands on."""
    operands = Operands(
        *[np.zeros((1, 1), np.uint8)] * 2,
        c=codes(np.array([[1 + 2**-13], [-1 - 2**-13]], np.float32)),
        bias=codes(np.array([2**-90, -(2**-90), 0], np.float32)),
    )
    scales = [codes(np.array([[value]], np.float32)) for value in (1, 1 + 2**-11)][:: -1 if order == "b_first" else 1]
    plan = plan_of(FP8, 2, 1, 3, scaling=Scaling(order, addend="bias"), bias=FP32)
    operands = operands._replace(scale_a=scales[0], scale_b=scales[1])
    assert len(set(reference.run(plan, operands)[0])) == 2
    assert_agrees(plan, operands, backend.candidates(FP8, TARGETS[target])[0])


@pytest.mark.parametrize("per_run", [False, True])
@pytest.mark.parametrize("addend", ADDENDS)
def test_zeros_and_special_values_meet_the_scales(addend, per_run):
    values = codes(np.array([0.0, -0.0, 1, -1, 2**-100, -(2**-100), np.inf, np.nan], np.float32))
    zeros = np.zeros((1, 1), np.uint8)
    operands = Operands(zeros, zeros, values[:, None, None], scale_a=values[:, None], scale_b=values[None])
    scaling = Scaling(addend=addend, per_run=per_run)
    assert_agrees(plan_of(FP8, 8, 1, 8, (8,), order=Order(1, 1, run=32), scaling=scaling), operands)


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.parametrize("arithmetic", ARITHMETICS, ids=lambda each: f"{each.a}_{each.scale}")
def test_nothing_outside_the_arrays_is_touched(arithmetic):
    """Every array starts or ends against a page whose touch would kill the process."""
    protect = ctypes.CDLL(None).mprotect
    protect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]

    def fenced(array, order, at_end):
        inner = ceil_div(array.nbytes, mmap.PAGESIZE) * mmap.PAGESIZE
        pages = np.frombuffer(mmap.mmap(-1, inner + 2 * mmap.PAGESIZE), np.uint8)
        assert not any(protect(pages.ctypes.data + at, mmap.PAGESIZE, 0) for at in (0, mmap.PAGESIZE + inner))
        start = mmap.PAGESIZE + (inner - array.nbytes) * at_end
        held = pages[start : start + array.nbytes].view(array.dtype).reshape(array.shape, order=order)
        held[...] = array
        return held

    spec = backend.candidates(arithmetic, host_target())[0]
    for (m, k, n), order, at_end in product([(1, 1, 1), (3, 70, 5), (17, 19, 67), (65, 65, 15)], "CF", (0, 1)):
        plan, operands = plan_of(arithmetic, m, k, n), generated(arithmetic, "gauss40", m, k, n)
        want = reference.run(plan, operands)
        arrays = tuple(None if each is None else fenced(each, order, at_end) for each in (*operands, ~want))
        prepare(Problem.of(plan, backend.geometries_of(arrays)), spec, 1).run(arrays)
        assert np.array_equal(arrays[-1], want)


def test_the_cpu_backend_never_uses_the_reference_for_a_product(monkeypatch):
    a, b, c = generators.make("gauss40", 2, 3, 2)
    want = mmaemu.matmul(a, b, c, backend="reference")
    backend.trusted_spec(FP8)
    monkeypatch.delattr(reference, "run")
    assert_bitwise_equal(mmaemu.matmul(a, b, c, backend="cpu"), want)
