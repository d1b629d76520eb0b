"""Everything about an attention call that does not depend on its data: kernels, tasks and scratch memory."""

from functools import cache, lru_cache
from math import gcd, isqrt
from typing import Any

import numpy as np

from mmaemu.arithmetic.formats import Codes
from mmaemu.arithmetic.order import ceil_div
from mmaemu.arithmetic.softmax import Softmax
from mmaemu.arithmetic.steps import Arithmetic
from mmaemu.cpu.advance import write_advance
from mmaemu.cpu.attention import softmax as rows
from mmaemu.cpu.attention.walk import ARRAYS, CODE_SIZE, Area, Kernels, Scratch, Settings, Strides, write_walk
from mmaemu.cpu.backend import geometries_of, trusted_spec
from mmaemu.cpu.jit.compiler import kernel
from mmaemu.cpu.jit.control import mode
from mmaemu.cpu.jit.copying import write_copy
from mmaemu.cpu.jit.records import Table
from mmaemu.cpu.jit.threads import LINE, TaskSet
from mmaemu.cpu.jit.values import F32
from mmaemu.cpu.problem import Geometry
from mmaemu.cpu.spec import PANEL_ROWS, KernelSpec
from mmaemu.cpu.tiling import B_COST, MOST_ROWS, WORK_PER_THREAD
from mmaemu.plans.attention import AttentionOperands, AttentionPlan, MaskKind
from mmaemu.runtime.cores import get_num_threads

_WIDEST_PANEL = 64  # columns
_TASKS_A_THREAD = 3
_WORK_A_PRODUCT = 2


def run(plan: AttentionPlan, operands: AttentionOperands[Codes]) -> Codes:
    out = np.empty(plan.shape, plan.out.code_dtype)
    arrays = (*operands, out)
    _tasks(plan, geometries_of(arrays), get_num_threads()).run(arrays)
    return out


@lru_cache(maxsize=256)
def _tasks(plan: AttentionPlan, geometries: tuple[Geometry | None, ...], most_threads: int) -> TaskSet:
    sizes, walk = plan.sizes, plan.walk
    spec, kernels = _kernels(plan.arithmetic, walk.softmax, plan.mask, walk.combiners if plan.parts > 1 else 1)
    staged = sizes.batch * sizes.kv_heads * sizes.keys * (sizes.dim + sizes.value_dim)
    work = (plan.products + B_COST * staged) * _WORK_A_PRODUCT
    threads = max(min(most_threads, isqrt(work // WORK_PER_THREAD)), 1)
    heads, queries, tasks = _task_shape(plan, threads)
    scratch, scratch_size = _scratch(plan, spec, heads * queries)
    floats = np.array([plan.scale, plan.factor, walk.excluded], np.float32)
    settings = Settings[Any](
        **{name: getattr(sizes, name) for name in ("kv_heads", "group", "queries", "keys", "dim", "value_dim")},
        **{name: getattr(walk, name) for name in ("tile", "stretch", "reach", "backward", "share", "guarded")},
        **dict(zip(ARRAYS, map(_strides, geometries), strict=True)),
        **dict(zip(("scale", "factor", "excluded"), floats.view(np.uint32).tolist(), strict=True)),
        diagonal=plan.diagonal,
        parts=plan.parts,
        block=plan.arithmetic.step.block,
        task_heads=heads,
        task_queries=queries,
        advance_mode=mode(spec.target, toward_zero=not spec.step_for_step),
        zeros=_zeros(max(sizes.value_dim, walk.tile)),
        kernels=kernels,
        scratch=scratch,
    )
    return TaskSet(kernel(write_walk, spec.target), Table([settings]), tasks, threads, scratch_size, work)


@cache
def _kernels(
    arithmetic: Arithmetic, softmax: Softmax, mask: MaskKind, combiners: int
) -> tuple[KernelSpec, Kernels[int]]:
    spec = trusted_spec(arithmetic)
    target = spec.target
    return spec, Kernels(
        advance=kernel(write_advance, spec),
        copy=kernel(write_copy, target, CODE_SIZE, False),
        copy_mask=kernel(write_copy, target, 1 if mask == "boolean" else CODE_SIZE, False) if mask else 0,
        start=kernel(rows.write_start, target),
        weigh=kernel(rows.write_weigh, target, softmax, arithmetic.a, mask),
        finish=kernel(rows.write_finish, target, softmax),
        combine=kernel(rows.write_combine, target, arithmetic.a, combiners),
    )


def _task_shape(plan: AttentionPlan, threads: int) -> tuple[int, int, int]:
    """A task's heads and queries, and the number of tasks. Its queries must all visit the same keys."""
    sizes, most_rows = plan.sizes, MOST_ROWS
    while True:
        queries = min(gcd(plan.walk.reach, most_rows), sizes.queries)
        heads = min(most_rows // queries, sizes.group)
        tasks = sizes.batch * sizes.kv_heads * ceil_div(sizes.group, heads) * ceil_div(sizes.queries, queries)
        if threads == 1 or tasks >= _TASKS_A_THREAD * threads or most_rows == PANEL_ROWS:
            return heads, queries, tasks
        most_rows //= 2


def _scratch(plan: AttentionPlan, spec: KernelSpec, task_rows: int) -> tuple[Scratch[int], int]:
    """A map of one thread's memory, and its size. Kernels read and write whole panels."""
    block, tile, end = plan.arithmetic.step.block, plan.walk.tile, 0
    dim, keys = (ceil_div(length, block) * block for length in (plan.sizes.dim, tile))
    columns = ceil_div(plan.sizes.value_dim, _WIDEST_PANEL) * _WIDEST_PANEL

    def area(lines: int, line_size: int) -> Area[int]:
        """Lines are an odd number of cache lines apart, so that a column's do not compete for a few cache sets."""
        nonlocal end
        pitch = (ceil_div(line_size, LINE) | 1) * LINE
        start, end = end, end + lines * pitch
        return Area(start, pitch)

    scratch = Scratch(
        q=area(dim, (task_rows + PANEL_ROWS) * CODE_SIZE),
        k=area(dim, tile * CODE_SIZE),
        v=area(keys, columns * CODE_SIZE),
        p=area(keys, task_rows * CODE_SIZE),
        products=area(task_rows, tile * F32.size),
        mask=area(task_rows, tile * F32.size),
        weights=area(task_rows, tile * F32.size),
        chains=area(plan.parts * task_rows, columns * F32.size),
        earlier=area(task_rows, columns * F32.size),
        states=area(1, task_rows * rows.STATE_SIZE),
        logarithms=area(1, task_rows * rows.LOGARITHMS_SIZE),
        work=area(1, spec.work_size(task_rows, max(dim, keys) // block)),
    )
    return scratch, end


def _strides(geometry: Geometry | None) -> Any:
    shape, strides = geometry[:2] if geometry else ((), ())
    own = [stride * (length > 1) for length, stride in zip(shape, strides, strict=True)]
    return Strides(*[0] * (4 - len(own)), *own)


@lru_cache(maxsize=16)
def _zeros(count: int) -> Table:
    return Table([0] * count)
