"""Everything about a call that does not depend on its data, worked out once: kernels, tasks and scratch memory."""

import ctypes
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

from mmaemu.arithmetic.epilogue import ADD_TOTAL, reads_scales
from mmaemu.arithmetic.order import ceil_div
from mmaemu.cpu.advance import write_advance
from mmaemu.cpu.compiler import address_of
from mmaemu.cpu.control import mode
from mmaemu.cpu.copying import write_copy
from mmaemu.cpu.epilogue import write_finish, write_promote, write_regrow, write_start
from mmaemu.cpu.function import Function
from mmaemu.cpu.layout import Layout
from mmaemu.cpu.problem import Problem, View
from mmaemu.cpu.records import ARRAYS, Access, Settings
from mmaemu.cpu.tiling import Tiling, choose_tiling, work_of
from mmaemu.cpu.walk import write_walk

LINE = 64  # bytes in a cache line, and in the widest register
SCRATCH_LIMIT = 192 << 20  # over all threads; one needs a megabyte or two

_ZEROS = (ctypes.c_uint8 * (1 << 15))()  # longer than any line of a task
_WALK = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)
_ABSENT = View(0, 0, ())


@dataclass(frozen=True)
class Job:
    walk: Callable[..., int]
    settings: "ctypes.Array[ctypes.c_int64]"
    pointed_to: tuple[object, ...]  # kept alive for the settings
    sources: tuple[int | None, ...]  # which of the caller's arrays stands for each of ARRAYS
    scratch_size: int
    threads: int
    work: int


@cache
def kernel(write: Callable[..., Function], *parameters: Any) -> int:
    return address_of(write(*parameters))


def prepare(problem: Problem, layout: Layout, most_threads: int) -> Job:
    plan, order, target = problem.plan, problem.plan.order, layout.target
    tiling = choose_tiling(problem, layout, most_threads)
    views = [problem.views.get(name, _ABSENT) for name in ARRAYS]
    epilogue, bias = plan.epilogue, plan.bias if "bias" in problem.views else None
    adapted = "c" in problem.views and not order.run and layout.adapts_c
    memory, scratch_size = _scratch_memory(problem, layout, tiling)
    turns = _table([word for turn in order.turns() for word in turn])
    settings = Settings(
        m=plan.m,
        n=plan.n,
        batch_axes=len(plan.batch),
        k=order.k,
        stretch=order.stretch if order.parts > 1 else order.k,
        parts=order.parts,
        run=order.run or 0,
        turns=ctypes.addressof(turns),
        block=plan.arithmetic.step.block,
        scale_block=plan.arithmetic.scale_block,
        scales_per_run=reads_scales(epilogue.promotion),
        rows_per_scale=epilogue.rows,
        columns_per_scale=epilogue.columns,
        tasks=tiling.tasks,
        task_rows=tiling.rows,
        task_columns=tiling.columns,
        depth=tiling.depth,
        advance=kernel(write_advance, layout),
        advance_mode=mode(target, toward_zero=not layout.step_for_step),
        start=kernel(write_start, target, plan.arithmetic.acc, adapted) if "c" in problem.views else 0,
        regrow=kernel(write_regrow, target) if adapted else 0,
        promote=kernel(write_promote, target, epilogue.promotion) if order.run else 0,
        add=kernel(write_promote, target, (ADD_TOTAL,)) if order.parts > 1 else 0,
        finish=kernel(write_finish, target, epilogue.ending, bias, plan.out),
        zeros=ctypes.addressof(_ZEROS),
        **memory,
    )
    words = list(settings)
    for view in views:
        copy = view.size and kernel(write_copy, target, view.size)
        words += Access(copy, view.size, *(view.strides[-2:] or (0, 0)))
    for axis, length in reversed(list(enumerate(plan.batch))):
        words += [length, *(view.strides[axis] if view.size else 0 for view in views)]
    return Job(
        _WALK(kernel(write_walk, target)),
        _table(words),
        (turns, _ZEROS),
        tuple(view.source if view.size else None for view in views),
        scratch_size,
        min(tiling.threads, SCRATCH_LIMIT // scratch_size),
        work_of(plan, layout),
    )


def _scratch_memory(problem: Problem, layout: Layout, tiling: Tiling) -> tuple[dict[str, int], int]:
    """The Settings that lay out a thread's scratch memory, and its size."""
    arithmetic, order = problem.plan.arithmetic, problem.plan.order
    a_pitch, b_pitch = _pitch(tiling.rows * arithmetic.a.size), _pitch(tiling.columns * arithmetic.b.size)
    pitch = _pitch(tiling.columns * 4)
    rectangle = tiling.rows * pitch
    sizes = {
        "staged_a": tiling.depth * a_pitch,
        "staged_block_a": tiling.depth * a_pitch * ("block_a" in problem.views),
        "staged_b": tiling.depth * b_pitch,
        "staged_block_b": tiling.depth * b_pitch * ("block_b" in problem.views),
        "row_scales": tiling.rows * 4,
        "column_scales": pitch,
        "work": layout.work_size(tiling.rows, tiling.depth // arithmetic.step.block),
        "chain": rectangle,
        "biases": rectangle * ("bias" in problem.views),
        "result_scales": rectangle * ("scale_result" in problem.views),
        "totals": rectangle * min(order.parts, 3),
    }
    memory, end = {"a_pitch": a_pitch, "b_pitch": b_pitch, "pitch": pitch}, 0
    for name, size in sizes.items():
        memory[name], end = end, end + ceil_div(size, LINE) * LINE
    return memory, end


def _table(words: list[int]) -> "ctypes.Array[ctypes.c_int64]":
    return (ctypes.c_int64 * len(words))(*words)


def _pitch(size: int) -> int:
    """An odd number of cache lines, so that a column's lines do not compete for a few cache sets."""
    return (ceil_div(size, LINE) | 1) * LINE
