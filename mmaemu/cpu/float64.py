"""The float64 product: the processor's own fused multiply-adds, in the order of K, over packed panels."""

from collections.abc import Callable
from functools import lru_cache, reduce
from math import isqrt, prod
from operator import or_
from typing import Generic, NamedTuple

import numpy as np

from mmaemu.arithmetic.float64 import INVALID, QUIET
from mmaemu.arithmetic.formats import Codes
from mmaemu.arithmetic.order import ceil_div
from mmaemu.arrays.numpy_kind import KIND
from mmaemu.cpu.jit.compiler import kernel
from mmaemu.cpu.jit.function import Function
from mmaemu.cpu.jit.records import Stored, Table, Word, function_of
from mmaemu.cpu.jit.target import CpuError, Target, host_target
from mmaemu.cpu.jit.tasks import Worker
from mmaemu.cpu.jit.threads import TaskSet
from mmaemu.cpu.jit.values import F64, I64, Value
from mmaemu.plans.matmul import Operands, Plan
from mmaemu.runtime.cores import get_num_threads

ROWS = 6  # of a tile, which stays in registers
SIDE, DEPTH = 192, 128  # a task has SIDE x SIDE outputs, and takes DEPTH values of K at a time
_PANEL_BYTES = SIDE * DEPTH * F64.size
_WORTH_A_THREAD = 1 << 20  # products

Strides = tuple[int, ...]


class Settings(NamedTuple, Generic[Word]):
    """`axes` lists, fastest first, each batch axis's length and then the strides of a, b and c in bytes."""

    compute: Word
    m: Word
    n: Word
    k: Word
    padded_k: Word
    a_row: Word
    a_step: Word
    b_column: Word
    b_step: Word
    c_row: Word
    c_column: Word
    axis_count: Word
    axes: Word


class Piece(NamedTuple):
    settings: Value
    scratch: Value
    rows: Value
    columns: Value
    start: Value
    a: Value
    b: Value


def run(plan: Plan, operands: Operands[Codes]) -> Codes:
    out = np.empty(plan.shape, np.uint64)
    c = np.zeros((), np.uint64) if operands.c is None else operands.c
    arrays = [KIND.to_codes(array) for array in (operands.a, operands.b, c)]
    strides = (tuple(s * (length > 1) for length, s in zip(x.shape, x.strides, strict=True)) for x in arrays)
    _tasks(plan, *strides, get_num_threads()).run([*arrays, out])
    return out


@lru_cache(maxsize=1024)
def _tasks(plan: Plan, a: Strides, b: Strides, c: Strides, most_threads: int) -> TaskSet:
    target, block = host_target(), plan.arithmetic.step.block
    if not target.has_fma:
        raise CpuError("float64 needs a processor with fused multiply-adds; use backend='reference'")
    a, b, c = ((0,) * (len(plan.shape) - len(strides)) + strides for strides in (a, b, c))
    axes = Table(reversed(list(zip(plan.batch, a, b, c, strict=False))))
    sizes = plan.m, plan.n, plan.k, plan.k + bool(plan.k % block)  # one product of +0 does all that padding can
    steps = a[-2], a[-1], b[-1], b[-2], c[-2], c[-1]
    settings = Settings(kernel(_write_panels, target), *sizes, *steps, len(plan.batch), axes)
    tasks = prod(plan.batch) * ceil_div(plan.m, SIDE) * ceil_div(plan.n, SIDE)
    threads = min(most_threads, isqrt(plan.products // _WORTH_A_THREAD))
    scratch = 2 * _PANEL_BYTES + SIDE * SIDE * F64.size
    return TaskSet(kernel(_write_worker, target), Table([settings]), tasks, threads, scratch, 2 * plan.products)


def _write_worker(target: Target) -> Function:
    """The scratch memory holds a panel of a, one of b, and the task's totals."""
    worker = Worker(target)
    f, settings, totals = (
        worker.function,
        Stored(worker.settings, Settings[Value])[0],
        worker.scratch + 2 * _PANEL_BYTES,
    )
    down, across = ((length + (SIDE - 1)) // SIDE for length in (settings.m, settings.n))
    for task in worker.tasks():
        member, top, left = task // (down * across), task // across % down * SIDE, task % across * SIDE
        rows, columns = (settings.m - top).min(SIDE), (settings.n - left).min(SIDE)
        places, rest = [f.variable(worker.array(index)) for index in range(3)], f.variable(member)
        for axis in f.range(0, settings.axis_count):
            length, *strides = (Stored(settings.axes, Value)[axis * 4 + index] for index in range(4))
            for place, stride in zip(places, strides, strict=True):
                place.value = place.value + rest.value % length * stride
            rest.value = rest.value // length
        a, b = places[0].value + top * settings.a_row, places[1].value + left * settings.b_column
        c = places[2].value + top * settings.c_row + left * settings.c_column
        out = worker.array(3) + ((member * settings.m + top) * settings.n + left) * F64.size
        own = (totals, f.integer(SIDE * F64.size), f.integer(F64.size))
        _copy((c, settings.c_row, settings.c_column), own, rows, columns)
        for start in f.range(0, settings.padded_k, DEPTH):
            worker.stop_if_cancelled()
            f.call(settings.compute, Piece(worker.settings, worker.scratch, rows, columns, start, a, b))
        _copy(own, (out, settings.n * F64.size, own[2]), rows, columns)
    return f


def _copy(source: tuple[Value, ...], target: tuple[Value, ...], rows: Value, columns: Value) -> None:
    """Each matrix is an address and two strides."""
    f = rows.function
    for row in f.range(0, rows):
        for column in f.range(0, columns):
            here, there = (first + row * down + column * across for first, down, across in (source, target))
            f.store(f.load(I64, here), there)


def _write_panels(target: Target) -> Function:
    f, piece = function_of(target, Piece)
    settings, lanes = Stored(piece.settings, Settings[Value])[0], target.vector_bytes // F64.size
    vectors = 4 if target.registers == 32 else 2
    width, depth = vectors * lanes, (settings.padded_k - piece.start).min(DEPTH)
    a_panel, b_panel, totals = (piece.scratch + index * _PANEL_BYTES for index in range(3))

    def pack(source: Value, line_stride: Value, step: Value, lines: Value, panel: Value, together: int) -> None:
        """As [lines / together, DEPTH, together]. The last line is repeated to fill its set."""
        stored = (settings.k - piece.start).min(DEPTH)
        for first in f.range(0, lines, together):
            starts = [source + (first + line).min(lines - 1) * line_stride for line in range(together)]
            packed = panel + first * (DEPTH * F64.size)
            for k in f.range(0, stored):
                offset, there = (piece.start + k) * step, packed + k * (together * F64.size)
                for line, start in enumerate(starts):
                    f.store(f.load(I64, start + offset), there + line * F64.size)
            for k in f.range(stored, depth):
                f.store(f.constant(I64.times(together), 0), packed + k * (together * F64.size))

    def chain(fma: Callable[[Value, Value, Value], Value], a: Value, b: Value, ends: list[list[Value]]) -> list[Value]:
        """The sums that start at the addresses `ends`, by row and then by vector, after a panel's products."""
        sums = [[f.variable(f.load(F64.times(lanes), end)) for end in row] for row in ends]
        for k in f.range(0, depth):
            x_at, y_at = a + k * (ROWS * F64.size), b + k * (width * F64.size)
            ys = [f.load(F64.times(lanes), y_at + index * target.vector_bytes) for index in range(vectors)]
            for index, row in enumerate(sums):
                x = f.load(F64, x_at + index * F64.size).repeat(lanes)
                for total, y in zip(row, ys, strict=True):
                    total.value = fma(x, y, total.value)
        return [total.value for row in sums for total in row]

    pack(piece.a, settings.a_row, settings.a_step, piece.rows, a_panel, ROWS)
    pack(piece.b, settings.b_column, settings.b_step, piece.columns, b_panel, width)
    for left in f.range(0, piece.columns, width):
        for top in f.range(0, piece.rows, ROWS):
            a, b = a_panel + top * (DEPTH * F64.size), b_panel + left * (DEPTH * F64.size)
            corner = totals + (top * SIDE + left) * F64.size
            ends = [[corner + (row * SIDE + at * lanes) * F64.size for at in range(vectors)] for row in range(ROWS)]
            flat = [end for row in ends for end in row]
            sums = chain(lambda x, y, z: x.intrinsic("fma", y, z), a, b, ends)
            for has_nan in f.either(reduce(or_, map(_is_nan, sums)).any()):
                if has_nan:  # the processor has its own rule for payloads, so go through the panel again
                    for row in f.range(0, ROWS):
                        own = [end + row * (SIDE * F64.size) for end in ends[0]]
                        for total, end in zip(
                            chain(_fma_with_payloads, a + row * F64.size, b, [own]), own, strict=True
                        ):
                            f.store(total, end)
                else:
                    for total, end in zip(sums, flat, strict=True):
                        f.store(total, end)
    return f


def _fma_with_payloads(x: Value, y: Value, z: Value) -> Value:
    result = x.intrinsic("fma", y, z)
    codes = (~_is_nan(result)).select(result.bits, INVALID)
    for operand in (x, z, y):
        codes = _is_nan(operand).select(operand.bits | QUIET, codes)
    return codes.view(F64)


def _is_nan(x: Value) -> Value:
    return ~x.equals(x)
