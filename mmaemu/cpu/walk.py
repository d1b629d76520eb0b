"""The kernel that Python calls for a product. It walks each task along K, calling the other kernels."""

from typing import Literal

from mmaemu.arithmetic.order import Turn
from mmaemu.cpu.advance import Advance, Lines, Sums
from mmaemu.cpu.epilogue import Visit
from mmaemu.cpu.jit.control import mode, set_mode
from mmaemu.cpu.jit.copying import Copy, Strided
from mmaemu.cpu.jit.function import Function
from mmaemu.cpu.jit.records import Stored
from mmaemu.cpu.jit.target import Target
from mmaemu.cpu.jit.tasks import Worker
from mmaemu.cpu.jit.values import I64, U32, Value
from mmaemu.cpu.settings import ARRAYS, Access, Axis, Settings, Staging


def write_walk(target: Target) -> Function:
    worker = Worker(target)
    for index in worker.tasks():
        Task(worker, index).compute()
    return worker.function


class Task:
    """Writes the code for one rectangle of outputs."""

    def __init__(self, worker: Worker, index: Value) -> None:
        self.f, self.worker, self.scratch = worker.function, worker, worker.scratch
        given = self.given = Stored(worker.settings, Settings[Value])[0]
        down, across = given.m.ceil_div(given.task_rows), given.n.ceil_div(given.task_columns)
        self.row, self.column = index % down * given.task_rows, index // down % across * given.task_columns
        self.rows = given.task_rows.min(given.m - self.row)
        self.columns = given.task_columns.min(given.n - self.column)
        self.offsets = self._offsets_of(index // down // across)

    def compute(self) -> None:
        f, given = self.f, self.given
        for name, rectangle in (("bias", given.scratch.biases), ("scale_result", given.scratch.result_scales)):
            with f.when(self._has(name)):
                self._read_rectangle(name, self.scratch + rectangle)
        size, first = given.task_rows * given.scratch.pitch, self.scratch + given.scratch.totals
        free = f.variable(first)  # just above the top of the stack of sums
        for turn in Stored(given.turns, Turn).first(given.parts):
            self._part(f.integer(turn.part), free.value)
            free.value += size
            for _ in f.range(0, turn.additions):
                free.value -= size
                self._visit(given.kernels.add, free.value - size, free.value)
        self._finish(first)

    def _offsets_of(self, member: Value) -> Stored[Value]:
        """How far into each of ARRAYS one member of the flattened batch starts."""
        f, words = self.f, I64.times(len(ARRAYS))
        left, offsets, kept = f.variable(member), f.variable(f.constant(words, 0)), f.array(I64, len(ARRAYS))
        for axis in Stored(self.given.axes, Axis[Value]).first(self.given.batch_axes):
            offsets.value += f.load(words, axis.strides) * (left.value % axis.length)
            left.value //= axis.length
        f.store(offsets.value, kept)
        return Stored(kept, Value)

    def _part(self, part: Value, total: Value) -> None:
        f, given = self.f, self.given
        chain = self.scratch + given.scratch.chain
        has_c, has_runs = part.equals(0) & self._has("c"), given.run.differs(0)
        for starts_at_c in f.either(has_c):
            if starts_at_c:
                self._read_rectangle("c", chain)
                self._visit(given.kernels.start, total, chain)
            else:
                with f.when(has_runs | given.k.equals(0)):  # or else the first block starts from zero
                    self._zero(self._access("out"), total, given.scratch.pitch, self.rows, self.columns * U32.size)
        cycle = given.stretch * given.parts
        length = given.k // cycle * given.stretch + (given.k % cycle - part * given.stretch).max(0).min(given.stretch)
        run, sums = has_runs.select(given.run, length), has_runs.select(chain, total)
        for start in f.range(0, length, run):
            stop = (start + run).min(length)
            for at in f.range(start, stop, given.depth):
                self._advance(part, at, (at + given.depth).min(stop), sums, at.equals(start) & (has_runs | ~has_c))
            with f.when(has_runs):
                with f.when(given.promotion_reads_scales.differs(0)):
                    self._read_scales(self._position(part, start) // run)
                self._visit(given.kernels.promote, total, chain)
        with f.when(has_c & given.kernels.regrow.differs(0)):
            self._visit(given.kernels.regrow, total, chain)

    def _advance(self, part: Value, start: Value, stop: Value, sums: Value, from_zero: Value) -> None:
        f, given = self.f, self.given
        self.worker.stop_if_cancelled()
        blocks, pitch = (stop - start).ceil_div(given.block), given.scratch.pitch
        arguments = Advance(
            blocks=blocks,
            rows=self.rows,
            columns=self.columns,
            work=self.scratch + given.scratch.work,
            a=self._stage("a", part, start, stop, blocks),
            b=self._stage("b", part, start, stop, blocks),
            before=Sums(from_zero.select(given.zeros, sums), from_zero.select(f.integer(0), pitch)),
            after=Sums(sums, pitch),
            following=self._lines_of_b(self._position(part, stop), stop - start),
        )
        set_mode(f, given.advance_mode)
        f.call(given.kernels.advance, arguments)
        set_mode(f, mode(f.target))

    def _lines_of_b(self, k: Value, depth: Value) -> Lines:
        """This task's part of b from `k` on."""
        b = self._access("b")
        along_k = b.row_stride.equals(b.size)
        first = self._origin("b") + k * b.row_stride + self.column * b.column_stride
        return Lines(first, along_k.select(b.column_stride, b.row_stride), along_k.select(depth, self.columns) * b.size)

    def _stage(self, name: Literal["a", "b"], part: Value, start: Value, stop: Value, blocks: Value) -> Staging[Value]:
        """Copy codes and their block scales into lines, one for each k, padding the last block with zeros."""
        f, given = self.f, self.given
        room = given.scratch.a if name == "a" else given.scratch.b
        staging = Staging(self.scratch + room.codes, self.scratch + room.scales, pitch := room.pitch)
        first, count = (self.row, self.rows) if name == "a" else (self.column, self.columns)
        for array, out in ((name, staging.codes), (f"block_{name}", staging.scales)):
            access = self._access(array)
            across, along = (access.row_stride, access.column_stride)[:: 1 if name == "a" else -1]
            with f.when(self._has(array)):
                at = f.variable(start)
                with f.repeat_while(lambda: at.value < stop):  # noqa: B023
                    k, step = self._position(part, at.value), along
                    lines = (stop - at.value).min(given.stretch - at.value % given.stretch)
                    if array != name:  # a scale is repeated for each k that it covers
                        lines = lines.min(given.scale_block - k % given.scale_block)
                        k, step = k // given.scale_block, k.like(0)
                    source = Strided(self._origin(array) + first * across + k * along, step, across)
                    f.call(access.copy, Copy(out + (at.value - start) * pitch, pitch, source, lines, count, room=pitch))
                    at.value += lines
                padding = blocks * given.block - (stop - start)
                with f.when(padding > 0):
                    self._zero(access, out + (stop - start) * pitch, pitch, padding, count * access.size)
        return staging

    def _finish(self, total: Value) -> None:
        f, given, room = self.f, self.given, self.given.scratch
        with f.when(given.ending_reads_scales.differs(0)):
            self._read_scales(f.integer(0))
        codes = self.scratch + room.chain
        self._visit(given.kernels.finish, total, codes)
        out, corner, rows, columns = self._access("out"), self._corner("out"), self.rows, self.columns
        for by_rows in f.either(out.column_stride.equals(out.size)):
            if by_rows:
                copy = Copy(corner, out.row_stride, Strided(codes, room.pitch, out.size), rows, columns, room=columns)
            else:
                copy = Copy(corner, out.column_stride, Strided(codes, out.size, room.pitch), columns, rows, room=rows)
            f.call(out.copy, copy)

    def _read_scales(self, run: Value) -> None:
        given, a, b = self.given, self._access("scale_a"), self._access("scale_b")
        of_a = Strided(self._origin("scale_a") + run * a.column_stride, a.row_stride, a.column_stride)
        of_b = Strided(self._origin("scale_b") + run * b.row_stride, b.column_stride, b.row_stride)
        _spread(self.scratch + given.scratch.row_scales, of_a, a, self.row, self.rows, given.rows_per_scale)
        _spread(self.scratch + given.scratch.column_scales, of_b, b, self.column, self.columns, given.columns_per_scale)

    def _read_rectangle(self, name: str, out: Value) -> None:
        access, pitch = self._access(name), self.given.scratch.pitch
        source = Strided(self._corner(name), access.row_stride, access.column_stride)
        self.f.call(access.copy, Copy(out, pitch, source, self.rows, self.columns, room=pitch))

    def _zero(self, access: Access[Value], out: Value, pitch: Value, lines: Value, size: Value) -> None:
        zeros = Strided(self.given.zeros, self.f.integer(0), access.size)
        self.f.call(access.copy, Copy(out, pitch, zeros, lines, size // access.size, room=pitch))

    def _visit(self, kernel: Value, total: Value, other: Value) -> None:
        room = self.given.scratch
        factors = (self.scratch + at for at in (room.row_scales, room.column_scales, room.biases, room.result_scales))
        self.f.call(kernel, Visit(self.rows, self.columns, room.pitch, total, other, *factors))

    def _position(self, part: Value, at: Value) -> Value:
        given = self.given
        return (at // given.stretch * given.parts + part) * given.stretch + at % given.stretch

    def _corner(self, name: str) -> Value:
        access = self._access(name)
        return self._origin(name) + self.row * access.row_stride + self.column * access.column_stride

    def _origin(self, name: str) -> Value:
        return self.worker.array(self._access(name).source) + self.offsets[ARRAYS.index(name)]

    def _has(self, name: str) -> Value:
        return self._access(name).copy.differs(0)

    def _access(self, name: str) -> Access[Value]:
        return Stored(self.given.accesses, Access[Value])[ARRAYS.index(name)]


def _spread(out: Value, scales: Strided, access: Access[Value], first: Value, count: Value, shared_by: Value) -> None:
    """Give each of `count` rows or columns from `first` its own copy of the scale that it shares."""
    f, stride, swapped = out.function, scales.row_stride, access.swapped.differs(0)
    source, left = f.variable(scales.address + first // shared_by * stride), f.variable(shared_by - first % shared_by)
    for index in f.range(0, count):
        code = f.load(U32, source.value)
        f.store(swapped.select(code.intrinsic("bswap"), code), out + index * U32.size)
        is_last = left.value.equals(1)
        source.value += is_last.select(stride, 0)
        left.value = is_last.select(shared_by, left.value - 1)
