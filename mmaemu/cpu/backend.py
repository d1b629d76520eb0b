"""Running a plan on the fastest kernel that has passed its self-test here."""

from dataclasses import replace
from functools import cache, lru_cache
from typing import get_args

import numpy as np

from mmaemu import reference
from mmaemu.arithmetic.formats import Codes
from mmaemu.arithmetic.steps import Arithmetic
from mmaemu.cpu import float64
from mmaemu.cpu.jit.target import CpuError, Target, host_target
from mmaemu.cpu.jit.threads import Arrays, TaskSet
from mmaemu.cpu.preparation import prepare
from mmaemu.cpu.problem import Geometry, Problem
from mmaemu.cpu.selftest import self_test_case
from mmaemu.cpu.spec import PANEL_VECTORS, KernelSpec, Method
from mmaemu.cpu.tiling import arrange
from mmaemu.plans.matmul import Operands, Plan
from mmaemu.runtime.cores import get_num_threads


def run(plan: Plan, operands: Operands[Codes]) -> Codes:
    if plan.keeps_c or 0 in plan.shape:
        return reference.run(plan, operands)
    if plan.is_float64:
        return float64.run(plan, operands)
    out = np.empty(plan.shape, plan.out.code_dtype)
    arrays = (*operands, out)
    _tasks(plan, geometries_of(arrays), get_num_threads()).run(arrays)
    return out


def run_with(spec: KernelSpec, plan: Plan, operands: Operands[Codes]) -> Codes:
    """Run one particular kernel, tested or not."""
    out = np.empty(plan.shape, plan.out.code_dtype)
    arrays = (*operands, out)
    prepare(Problem.of(plan, geometries_of(arrays)), spec, get_num_threads()).run(arrays)
    return out


def candidates(arithmetic: Arithmetic, target: Target, vectors: int = PANEL_VECTORS) -> list[KernelSpec]:
    """The kernels for an instruction, fastest first."""
    specs = (KernelSpec(arithmetic, target, method, vectors) for method in get_args(Method))
    return [spec for spec in specs if spec.is_exact]


def trusted_spec(arithmetic: Arithmetic, vectors: int = PANEL_VECTORS, one_row: bool = False) -> KernelSpec:
    for general in candidates(arithmetic, host_target(), vectors):
        spec = replace(general, one_row=one_row and not general.step_for_step)
        if _passes_self_test(spec):
            return spec
    raise CpuError(f"the CPU kernel for {arithmetic} fails its self-test on this machine; use backend='reference'")


@cache
def _passes_self_test(spec: KernelSpec) -> bool:
    plan, operands = self_test_case(spec.arithmetic)
    return np.array_equal(run_with(spec, plan, operands), reference.run(plan, operands))


@lru_cache(maxsize=4096)
def _tasks(plan: Plan, geometries: tuple[Geometry | None, ...], most_threads: int) -> TaskSet:
    problem, vectors = arrange(Problem.of(plan, geometries), candidates(plan.arithmetic, host_target())[0])
    return prepare(problem, trusted_spec(problem.plan.arithmetic, vectors, problem.plan.m == 1), most_threads)


def geometries_of(arrays: Arrays) -> tuple[Geometry | None, ...]:
    return tuple([None if array is None else (array.shape, array.strides, array.dtype) for array in arrays])
