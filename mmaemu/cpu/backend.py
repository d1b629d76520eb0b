"""Running a plan on the fastest kernel that has passed its self-test here."""

from functools import cache, lru_cache
from typing import get_args

import numpy as np

from mmaemu import reference
from mmaemu.arithmetic.formats import Codes
from mmaemu.arithmetic.steps import Arithmetic
from mmaemu.cpu.job import Job, prepare
from mmaemu.cpu.layout import PANEL_VECTORS, Layout, Method
from mmaemu.cpu.problem import Geometry, Problem
from mmaemu.cpu.selftest import self_test_case
from mmaemu.cpu.target import CpuError, Target, host_target
from mmaemu.cpu.threads import Arrays, run_job
from mmaemu.cpu.tiling import arrange
from mmaemu.plans.matmul import Operands, Plan
from mmaemu.runtime.cores import get_num_threads
from mmaemu.runtime.floatmode import ieee_defaults


def run(plan: Plan, operands: Operands[Codes]) -> Codes:
    out = np.empty(plan.shape, plan.out.code_dtype)
    if not (out.size and plan.k):
        return reference.run(plan, operands)
    arrays = (*operands, out)
    run_job(_job(plan, geometries_of(arrays), get_num_threads()), arrays)
    return out


def run_with(layout: Layout, plan: Plan, operands: Operands[Codes]) -> Codes:
    """Run one particular kernel, tested or not."""
    out = np.empty(plan.shape, plan.out.code_dtype)
    arrays = (*operands, out)
    run_job(prepare(Problem.of(plan, geometries_of(arrays)), layout, get_num_threads()), arrays)
    return out


def candidates(arithmetic: Arithmetic, target: Target, vectors: int = PANEL_VECTORS) -> list[Layout]:
    """The kernels for an instruction, fastest first."""
    layouts = (Layout(arithmetic, target, method, vectors) for method in get_args(Method))
    return [layout for layout in layouts if layout.is_exact]


def trusted_layout(arithmetic: Arithmetic, vectors: int = PANEL_VECTORS) -> Layout:
    for layout in candidates(arithmetic, host_target(), vectors):
        if _passes_self_test(layout):
            return layout
    raise CpuError(f"the CPU kernel for {arithmetic} fails its self-test on this machine; use backend='reference'")


@cache
def _passes_self_test(layout: Layout) -> bool:
    plan, operands = self_test_case(layout.arithmetic)
    return np.array_equal(run_with(layout, plan, operands), reference.run(plan, operands))


@lru_cache(maxsize=4096)
def _job(plan: Plan, geometries: tuple[Geometry | None, ...], most_threads: int) -> Job:
    with ieee_defaults():  # kernels' constants are computed in Python
        problem, vectors = arrange(Problem.of(plan, geometries), candidates(plan.arithmetic, host_target())[0])
        return prepare(problem, trusted_layout(problem.plan.arithmetic, vectors), most_threads)


def geometries_of(arrays: Arrays) -> tuple[Geometry | None, ...]:
    return tuple([None if array is None else (array.shape, array.strides, array.itemsize) for array in arrays])
