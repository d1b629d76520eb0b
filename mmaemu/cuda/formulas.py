"""Maps and folds as launches of map.cu and fold.cu, which NVRTC specialises to their formulas."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from math import prod
from typing import Any

from mmaemu.arithmetic.expressions import F32, Expr, Lane
from mmaemu.cuda.expressions import C_TYPES, device_function
from mmaemu.cuda.launch import THREADS, Operation, Program
from mmaemu.cuda.modules import Gpu
from mmaemu.cuda.structs import ADDRESS, I64, INT, U32, PerCall, Scalar, Struct
from mmaemu.cuda.views import EXTENT, SCRATCH, STRIDED, View
from mmaemu.plans.formulas import Fold, Folding, Map

Passing = tuple[Lane, bool]  # an array's lane, and whether it is one code passed by value


def prepare(plan: Map | Fold, gpu: Gpu) -> Program:
    """Its numbers are those of `plan.arrays`, and for a fold then the addresses of the order's table and of scratch."""
    passings = tuple((lane, strides is None) for lane, strides in plan.arrays)
    fields: dict[str, Any] = {
        name: PerCall(index) if strides is None else View(index, tuple(step * lane.itemsize for step in strides))
        for index, (name, (lane, strides)) in enumerate(zip(_fields(passings), plan.arrays, strict=True))
    }
    if isinstance(plan, Map):
        return map_operation(plan.formula, passings).over(plan.shape, gpu, **fields)
    (phases, steps, accumulators), rows = plan.order.picks.shape, prod(plan.shape)
    row_threads = 1 if accumulators < 32 else 32 if accumulators <= 512 else THREADS
    row_bytes = accumulators * plan.folding.states * F32.itemsize
    fields |= {"states": View.dense(SCRATCH, plan.shape, row_bytes), "first_row": PerCall(0), "rows": rows}
    fields |= {"table": PerCall(len(passings)), "merges": len(plan.order.merges), "phases": phases, "steps": steps}
    operation = fold_operation(plan.folding, passings, row_threads)
    program = operation.over(plan.shape, gpu, 0, row_threads, accumulators=accumulators, **fields)
    return replace(program, scratch_bytes=rows * row_bytes)


@cache
def map_operation(formula: Callable[..., Expr], passings: Sequence[Passing]) -> Operation:
    *lanes, out = (lane for lane, _ in passings)
    lines = [
        f"using Result = {C_TYPES[out]};",
        f"#define INPUTS {', '.join(_loads(passings))}",
        device_function("formula", formula, *lanes),
    ]
    return Operation("map", Struct("MapArguments", extent=EXTENT, **_fields(passings)), "\n".join(lines))


@cache
def fold_operation(folding: Folding, passings: Sequence[Passing], row_threads: int) -> Operation:
    (element, *others, out), state = (lane for lane, _ in passings), [F32] * folding.states
    lines = [
        f"constexpr int kRowThreads = {row_threads};",
        f"using Code = {C_TYPES[element]}; using Result = {C_TYPES[out]};",
        f"struct State {{ float parts[{len(state)}]; }};",
        f"#define PARTS(state) {', '.join(f'state.parts[{index}]' for index in range(len(state)))}",
        f"#define INPUTS {''.join(f', {load}' for load in _loads(passings)[1:])}",
        f"#define RESULTS {''.join(f', out[{index} * arguments.rows]' for index in range(folding.results))}",
        device_function("step_formula", folding.step, *state, element, *others),
        device_function("merge_formula", folding.merge, *state, *state),
        device_function("finish_formula", folding.finish, *state, *others),
    ]
    fields = _fields(passings) | {"states": STRIDED, "first_row": ADDRESS, "table": ADDRESS, "rows": I64}
    fields |= dict.fromkeys(("merges", "phases", "steps", "accumulators"), INT)
    return Operation("fold", Struct("FoldArguments", extent=EXTENT, **fields), "\n".join(lines))


def _fields(passings: Sequence[Passing]) -> dict[str, Scalar]:
    inputs = {f"x{index}": U32 if by_value else STRIDED for index, (_, by_value) in enumerate(passings[:-1])}
    return inputs | {"out": STRIDED}


def _loads(passings: Sequence[Passing]) -> list[str]:
    return [
        f"arguments.x{index}" if by_value else f"*(const {C_TYPES[lane]}*)element.in(arguments.x{index})"
        for index, (lane, by_value) in enumerate(passings[:-1])
    ]
