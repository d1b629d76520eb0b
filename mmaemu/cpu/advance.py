"""The kernel of one instruction: advance a rectangle of accumulators through some blocks of staged codes."""

from collections.abc import Callable
from typing import NamedTuple, assert_never

from mmaemu.arithmetic.steps import Aligned, Exact, FmaChain, Grouped, LateAdd, Pairwise, Staged
from mmaemu.cpu import amd_steps, nvidia_steps
from mmaemu.cpu.jit.function import Function, Variable
from mmaemu.cpu.jit.records import function_of
from mmaemu.cpu.jit.rounding import fma
from mmaemu.cpu.jit.values import BOOL, F32, U32, Value
from mmaemu.cpu.one_row import OneRow
from mmaemu.cpu.packing import pack_block
from mmaemu.cpu.settings import Staging
from mmaemu.cpu.spec import PANEL_ROWS, KernelSpec
from mmaemu.cpu.strip import UNROLL, Lookahead, Rows, Strip


class Sums(NamedTuple):
    """A rectangle of accumulators, [row, column]."""

    address: Value
    pitch: Value

    def at(self, row: Value) -> Value:
        return self.address + row * self.pitch


class Lines(NamedTuple):
    """Stretches of `length` contiguous bytes, `stride` apart."""

    first: Value
    stride: Value
    length: Value


class Advance(NamedTuple):
    """Take `rows` by `columns` float32 sums through `blocks` blocks. `before` and `after` may be the same."""

    blocks: Value
    rows: Value
    columns: Value
    work: Value  # room for `KernelSpec.work_size`
    a: Staging[Value]
    b: Staging[Value]
    before: Sums
    after: Sums
    following: Lines  # the part of b that will be staged next


class Prefetcher:
    """Runs along the lines of b that will be staged next, at the pace at which the present ones are decoded."""

    def __init__(self, lines: Lines, pace: int) -> None:
        f = self._f = lines.first.function
        self._line, self._offset = f.variable(lines.first), f.variable(0)
        self._stride, self._length, self._pace = lines.stride, lines.length, pace

    def step(self) -> None:
        for end in range(self._pace, 0, -64):
            self._f.prefetch(self._line.value + self._offset.value + (end - 1))
        offset = self._offset.value + self._pace
        self._line.value += (offset >= self._length).select(self._stride, 0)
        self._offset.value = (offset < self._length).select(offset, 0)


def write_advance(spec: KernelSpec) -> Function:
    """The kernel that takes an Advance.

    It reads and writes whole panels. Every method but step for step must be called rounding toward zero.
    """
    f, given = function_of(spec.target, Advance)
    blocks, rows, columns, work, a, b, before, after, following = given
    done = _take_shortcut(spec, given) if spec.has_shortcut else 0
    block_length = spec.arithmetic.step.block
    prefetcher = Prefetcher(following, pace=spec.columns * spec.arithmetic.b.size)
    packed_b, wide = work, Sums(work + spec.b.size, f.integer(spec.b.value.size))
    packed_a, packed_a_pitch = wide.at(rows), (rows + (PANEL_ROWS - 1)) // PANEL_ROWS * spec.a.size

    for block in f.range(0, blocks):
        for row in f.range(0, rows, PANEL_ROWS):
            out = packed_a + block * packed_a_pitch + row // PANEL_ROWS * spec.a.size
            pack_block(spec, "a", a, block * block_length, row, out)

    for column in f.range(done, columns, spec.columns):
        first, last = (sums._replace(address=sums.address + column * F32.size) for sums in (before, after))
        if spec.lane != F32:
            for row in f.range(0, rows):
                c = f.load(F32.times(spec.columns), first.at(row))
                f.store((c + 0.0 if spec.one_fma else c).to(spec.lane), wide.at(row))  # no -0
        for block in f.range(0, blocks):
            pack_block(spec, "b", b, block * block_length, column, packed_b, prefetcher.step)
            source = Sums._make(map(block.equals(0).select, first, last))
            sums = (source, last) if spec.lane == F32 else (wide, wide)
            _sweep_rows(spec, packed_a + block * packed_a_pitch, packed_b, rows, *sums)
        if spec.lane != F32:
            for row in f.range(0, rows):
                f.store(f.load(spec.b.value, wide.at(row)).to(F32), last.at(row))
    return f


def _take_shortcut(spec: KernelSpec, given: Advance) -> Value:
    """Leave the kernel if `OneRow` serves every panel. Otherwise say where the first that it cannot serve starts."""
    f, size = given.rows.function, spec.arithmetic.b.size
    row, sums = OneRow(spec, given.a.codes, given.blocks, given.work), F32.times(spec.columns)
    prefetcher = Prefetcher(given.following, pace=UNROLL * spec.columns * size)
    column, lanes = f.variable(0), f.load(U32.times(spec.columns), f.table(tuple(range(spec.columns))))
    ordinary = Variable(f.constant(BOOL, 1))
    with f.repeat_while(lambda: ordinary.value):
        at = column.value
        with f.when(at >= given.columns):
            f.leave()
        b, c = given.b._replace(codes=given.b.codes + at * size), f.load(sums, given.before.address + at * F32.size)
        result, doubts = row.advance(b, c, prefetcher.step)
        ordinary.value = ~(doubts & (lanes < (given.columns - at).to(U32))).any()
        with f.when(ordinary.value):
            f.store(result, given.after.address + at * F32.size)
            column.value = at + spec.columns
    return column.value


def _sweep_rows(spec: KernelSpec, a: Value, b: Value, rows: Value, before: Sums, after: Sums) -> None:
    """One packed block for every row: in full strips, then one row at a time."""
    f, height = rows.function, spec.strip_rows

    def strip_at(row: Value, height: int, lookahead: Lookahead | None = None) -> Strip:
        return Strip(spec, a + row // PANEL_ROWS * spec.a.size, b, row % PANEL_ROWS, height, lookahead)

    def update(row: Value, strip: Strip) -> None:
        def read_c() -> Rows:
            return [f.load(spec.b.value, before.at(row + offset)) for offset in range(strip.rows)]

        for offset, result in enumerate(_block_step(strip, read_c)):
            f.store(result, after.at(row + offset))

    in_strips = rows & -height if height > 1 else f.integer(0)
    if height > 1:
        with f.when(in_strips > 0):
            kept = Lookahead.starting_at(strip_at(f.integer(0), height)).address
            for row in f.range(0, in_strips, height):
                following = strip_at((row + height).min(in_strips - height), height)
                update(row, strip_at(row, height, Lookahead(following, kept)))
    for row in f.range(in_strips, rows):
        update(row, strip_at(row, 1))


def _block_step(strip: Strip, read_c: Callable[[], Rows]) -> Rows:
    step = strip.spec.arithmetic.step
    match step:
        case Aligned() | Grouped():
            return nvidia_steps.aligned(strip, read_c)
        case LateAdd():
            return nvidia_steps.late_add(strip, read_c(), step)
        case Exact():
            return [amd_steps.exact(strip, read_c()[0], step)]
        case Pairwise():
            return [amd_steps.pairwise(strip, read_c()[0], step)]
        case Staged():
            return [amd_steps.staged(strip, read_c()[0], step)]
        case FmaChain():
            return strip.fold(read_c(), lambda _, total, a, b: fma(a, b, total), 0, step.block)
    assert_never(step)
