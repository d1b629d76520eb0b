"""Everything about a call that does not depend on its data, worked out once: kernels, tasks and scratch memory."""

from typing import Any

from mmaemu.arithmetic.epilogue import ADD_TOTAL, reads_scales
from mmaemu.arithmetic.formats import FP32
from mmaemu.arithmetic.order import ceil_div
from mmaemu.cpu.advance import write_advance
from mmaemu.cpu.epilogue import write_finish, write_promote, write_regrow, write_start
from mmaemu.cpu.jit.compiler import kernel
from mmaemu.cpu.jit.control import mode
from mmaemu.cpu.jit.copying import write_copy
from mmaemu.cpu.jit.records import Table
from mmaemu.cpu.jit.threads import LINE, TaskSet
from mmaemu.cpu.problem import Problem, View
from mmaemu.cpu.settings import ARRAYS, Access, Axis, Kernels, Scratch, Settings, Staging
from mmaemu.cpu.spec import KernelSpec
from mmaemu.cpu.tiling import Tiling, choose_tiling, work_of
from mmaemu.cpu.walk import write_walk

_ZEROS = Table([0] * (1 << 12))
_ABSENT = View(0, 0, False, ())


def prepare(problem: Problem, spec: KernelSpec, most_threads: int) -> TaskSet:
    plan, order, epilogue = problem.plan, problem.plan.order, problem.plan.epilogue
    tiling = choose_tiling(problem, spec, most_threads)
    views = [problem.views.get(name, _ABSENT) for name in ARRAYS]
    axes = [
        Axis[Any](length, Table(view.strides[axis] if view.size else 0 for view in views))
        for axis, length in enumerate(plan.batch)
    ]
    scratch, scratch_size = _scratch(problem, spec, tiling)
    settings = Settings[Any](
        m=plan.m,
        n=plan.n,
        accesses=Table(_access(view, spec) for view in views),
        axes=Table(reversed(axes)),
        batch_axes=len(axes),
        k=order.k,
        stretch=order.stretch if order.parts > 1 else max(order.k, 1),
        parts=order.parts,
        run=order.run or 0,
        turns=Table(order.turns()),
        block=plan.arithmetic.step.block,
        scale_block=plan.arithmetic.scale_block,
        promotion_reads_scales=reads_scales(epilogue.promotion),
        ending_reads_scales=reads_scales(epilogue.ending),
        rows_per_scale=epilogue.rows,
        columns_per_scale=epilogue.columns,
        task_rows=tiling.rows,
        task_columns=tiling.columns,
        depth=tiling.depth,
        advance_mode=mode(spec.target, toward_zero=not spec.step_for_step),
        zeros=_ZEROS,
        kernels=_kernels(problem, spec),
        scratch=scratch,
    )
    walk = kernel(write_walk, spec.target)
    return TaskSet(walk, Table([settings]), tiling.tasks, tiling.threads, scratch_size, work_of(plan, spec))


def _access(view: View, spec: KernelSpec) -> Access[int]:
    copy = view.size and kernel(write_copy, spec.target, view.size, view.swapped)
    return Access(view.source, copy, view.size, view.swapped, *(view.strides[-2:] or (0, 0)))


def _kernels(problem: Problem, spec: KernelSpec) -> Kernels[int]:
    plan, order, target, has_c = problem.plan, problem.plan.order, spec.target, "c" in problem.views
    bias = plan.bias if "bias" in problem.views else None
    adapted = has_c and order.k > 0 and not order.run and spec.adapts_c
    return Kernels(
        advance=kernel(write_advance, spec),
        start=kernel(write_start, target, plan.arithmetic.acc, adapted) if has_c else 0,
        regrow=kernel(write_regrow, target) if adapted and plan.arithmetic.acc == FP32 else 0,
        promote=kernel(write_promote, target, plan.epilogue.promotion, bias) if order.run else 0,
        add=kernel(write_promote, target, (ADD_TOTAL,), None) if order.parts > 1 else 0,
        finish=kernel(write_finish, target, plan.epilogue.ending, bias, plan.out),
    )


def _scratch(problem: Problem, spec: KernelSpec, tiling: Tiling) -> tuple[Scratch[int], int]:
    """A map of one thread's memory, and its size: a megabyte or two."""
    arithmetic, views, end = problem.plan.arithmetic, problem.views, 0

    def room(size: int) -> int:
        nonlocal end
        start, end = end, end + ceil_div(size, LINE) * LINE
        return start

    def staging(pitch: int, has_scales: bool) -> Staging[int]:
        size = tiling.depth * pitch
        return Staging(room(size), room(size * has_scales), pitch)

    pitch = _pitch(tiling.columns * 4)
    rectangle = tiling.rows * pitch
    scratch = Scratch(
        a=staging(
            arithmetic.a.size if spec.has_shortcut else _pitch(tiling.rows * arithmetic.a.size), "block_a" in views
        ),
        b=staging(_pitch(tiling.columns * arithmetic.b.size), "block_b" in views),
        row_scales=room(tiling.rows * 4),
        column_scales=room(pitch),
        work=room(spec.work_size(tiling.rows, tiling.depth // arithmetic.step.block)),
        chain=room(rectangle),
        biases=room(rectangle * ("bias" in views)),
        result_scales=room(rectangle * ("scale_result" in views)),
        totals=room(rectangle * problem.plan.order.stack_depth()),
        pitch=pitch,
    )
    return scratch, end


def _pitch(size: int) -> int:
    """An odd number of cache lines, so that a column's lines do not compete for a few cache sets."""
    return (ceil_div(size, LINE) | 1) * LINE
