"""The one kernel that Python calls. It claims tasks and walks each along K, calling the job's other kernels."""

from typing import cast

from mmaemu.arithmetic.order import Turn
from mmaemu.cpu.control import get_mode, mode, set_mode
from mmaemu.cpu.function import Function
from mmaemu.cpu.records import ARRAYS, CANCELLED, CLAIMED, FINISHED, Access, Settings
from mmaemu.cpu.target import Target
from mmaemu.cpu.values import I64, U32, Operand, Value

WORD = I64.size
ACCESSES_AT = len(Settings._fields) * WORD
ACCESS_SIZE = len(Access._fields) * WORD
AXES_AT = ACCESSES_AT + len(ARRAYS) * ACCESS_SIZE
TURN_SIZE = len(Turn._fields) * WORD
AXIS_SIZE = (1 + len(ARRAYS)) * WORD


def write_walk(target: Target) -> Function:
    """walk(call, settings, scratch, patience) returns whether every task is finished.

    When no task is left to claim, it looks up to `patience` times for other threads to finish theirs.
    """
    f = Function(target, 4)
    call, settings, scratch, patience = f.parameters
    callers_mode = get_mode(f)
    set_mode(f, mode(target))
    tasks = Record(settings, Settings._fields).tasks
    claimed = f.variable(f.increment_shared(call + CLAIMED * WORD))
    with f.repeat_while(lambda: claimed.value < tasks):
        Task(call, settings, scratch, claimed.value, callers_mode).compute()
        f.increment_shared(call + FINISHED * WORD)
        claimed.value = f.increment_shared(call + CLAIMED * WORD)
    set_mode(f, callers_mode)
    for _ in f.range(-1, patience):
        with f.when(f.load_shared(call + FINISHED * WORD).equals(tasks)):
            f.leave(1)
    return f


class Record:
    """A table in memory. A field is loaded at each use, which is cheaper than keeping it across calls."""

    def __init__(self, address: Value, fields: tuple[str, ...]) -> None:
        self._address, self._fields = address, fields

    def __getattr__(self, name: str) -> Value:
        return self._address.function.load(I64, self._address + self._fields.index(name) * WORD)


class Task:
    """Writes the code for one rectangle of outputs."""

    def __init__(self, call: Value, settings: Value, scratch: Value, index: Value, callers_mode: Value) -> None:
        f = self.f = call.function
        self.call, self.settings, self.scratch, self.callers_mode = call, settings, scratch, callers_mode
        job = self.job = cast(Settings[Value], Record(settings, Settings._fields))
        down, across = (job.m + job.task_rows - 1) // job.task_rows, (job.n + job.task_columns - 1) // job.task_columns
        self.row, self.column = index % down * job.task_rows, index // down % across * job.task_columns
        self.rows, self.columns = job.task_rows.min(job.m - self.row), job.task_columns.min(job.n - self.column)
        self.origins = f.array(I64, len(ARRAYS))
        origins, member = f.load(I64.times(len(ARRAYS)), call), f.variable(index // down // across)
        moved = f.variable(origins)
        for axis in f.range(settings + AXES_AT, settings + AXES_AT + job.batch_axes * AXIS_SIZE, AXIS_SIZE):
            length = f.load(I64, axis)
            moved.value += f.load(origins.type, axis + WORD) * (member.value % length)
            member.value //= length
        f.store(moved.value, self.origins)

    def compute(self) -> None:
        f, job = self.f, self.job
        size, first = job.task_rows * job.pitch, self.scratch + job.totals
        free = f.variable(first)  # the top of a stack of sums: the total, and the parts of one group
        for address in f.range(job.turns, job.turns + job.parts * TURN_SIZE, TURN_SIZE):
            turn = Record(address, Turn._fields)
            self._part(turn.part, free.value)
            free.value += size
            for _ in f.range(0, turn.additions):
                free.value -= size
                self._visit(job.add, free.value - size, free.value, 0, 0)
        self._finish(first)

    def _part(self, part: Value, total: Value) -> None:
        f, job = self.f, self.job
        chain = self.scratch + job.chain
        has_c, has_runs = part.equals(0) & self._access("c").copy.differs(0), job.run.differs(0)
        for starts_at_c in f.either(has_c):
            if starts_at_c:
                self._read_rectangle("c", chain)
                self._visit(job.start, total, chain)
            else:
                with f.when(has_runs):
                    self._zero(self._access("out"), total, job.pitch, self.rows, self.columns * U32.size)
        cycle = job.stretch * job.parts
        length = job.k // cycle * job.stretch + (job.k % cycle - part * job.stretch).max(0).min(job.stretch)
        run, sums = has_runs.select(job.run, length), has_runs.select(chain, total)
        for start in f.range(0, length, run):
            stop = (start + run).min(length)
            for at in f.range(start, stop, job.depth):
                self._advance(part, at, (at + job.depth).min(stop), sums, at.equals(start) & (has_runs | ~has_c))
            with f.when(has_runs):
                with f.when(job.scales_per_run.differs(0)):
                    self._read_scales(self._position(part, start) // run)
                self._visit(job.promote, total, chain, *self._scales())
        with f.when(has_c & job.regrow.differs(0)):
            self._visit(job.regrow, total, chain)

    def _advance(self, part: Value, start: Value, stop: Value, sums: Value, from_zero: Value) -> None:
        f, job = self.f, self.job
        with f.when(f.load_shared(self.call + CANCELLED * WORD).differs(0)):
            set_mode(f, self.callers_mode)
            f.leave()
        blocks = (stop - start + job.block - 1) // job.block
        staged = [value for name in ("a", "b") for value in self._stage_operand(name, part, start, stop, blocks)]
        before = from_zero.select(job.zeros, sums), from_zero.select(f.integer(0), job.pitch)
        sizes, following = (blocks, self.rows, self.columns), self._lines_of_b(self._position(part, stop), stop - start)
        set_mode(f, job.advance_mode)
        f.call(job.advance, *sizes, self.scratch + job.work, *staged, *before, sums, job.pitch, *following)
        set_mode(f, mode(f.target))

    def _lines_of_b(self, k: Value, depth: Value) -> tuple[Value, Value, Value]:
        """Where this task's part of b starts from `k` on, and the stride and length of its contiguous lines."""
        b = self._access("b")
        along_k = b.row_stride.equals(b.size)
        first = self._origin("b") + k * b.row_stride + self.column * b.column_stride
        return first, along_k.select(b.column_stride, b.row_stride), along_k.select(depth, self.columns) * b.size

    def _stage_operand(self, name: str, part: Value, start: Value, stop: Value, blocks: Value) -> list[Value]:
        """Copy codes and their block scales into lines, one for each k, padding the last block with zeros."""
        f, job, staged = self.f, self.job, []
        pitch = getattr(job, f"{name}_pitch")
        first, count = (self.row, self.rows) if name == "a" else (self.column, self.columns)
        for array in (name, f"block_{name}"):
            out, access = self.scratch + getattr(job, f"staged_{array}"), self._access(array)
            across, along = (access.row_stride, access.column_stride)[:: 1 if name == "a" else -1]
            with f.when(access.copy.differs(0)):
                at = f.variable(start)
                with f.repeat_while(lambda: at.value < stop):  # noqa: B023
                    k, step = self._position(part, at.value), along
                    lines = (stop - at.value).min(job.stretch - at.value % job.stretch)
                    if array != name:  # a scale is repeated for each k that it covers
                        lines = lines.min(job.scale_block - k % job.scale_block)
                        k, step = k // job.scale_block, k.like(0)
                    source, line = self._origin(array) + first * across + k * along, out + (at.value - start) * pitch
                    f.call(access.copy, line, pitch, source, step, across, lines, count, pitch)
                    at.value += lines
                padding = blocks * job.block - (stop - start)
                with f.when(padding > 0):
                    self._zero(access, out + (stop - start) * pitch, pitch, padding, count * access.size)
            staged.append(out)
        return [*staged, pitch]

    def _finish(self, total: Value) -> None:
        f, job = self.f, self.job
        with f.when(self._access("scale_a").copy.differs(0) & job.scales_per_run.equals(0)):
            self._read_scales(f.integer(0))
        codes, biases, result_scales = (self.scratch + at for at in (job.chain, job.biases, job.result_scales))
        for name, rectangle in (("bias", biases), ("scale_result", result_scales)):
            with f.when(self._access(name).copy.differs(0)):
                self._read_rectangle(name, rectangle)
        self._visit(job.finish, total, codes, *self._scales(), biases, result_scales)
        out, corner = self._access("out"), self._corner("out")
        rows, columns = self.rows, self.columns
        for by_rows in f.either(out.column_stride.equals(out.size)):
            if by_rows:
                f.call(out.copy, corner, out.row_stride, codes, job.pitch, out.size, rows, columns, columns)
            else:
                f.call(out.copy, corner, out.column_stride, codes, out.size, job.pitch, columns, rows, rows)

    def _read_scales(self, run: Value) -> None:
        job, a, b = self.job, self._access("scale_a"), self._access("scale_b")
        of_a, of_b = self._origin("scale_a") + run * a.column_stride, self._origin("scale_b") + run * b.row_stride
        row_scales, column_scales = self._scales()
        _spread(row_scales, of_a, a.row_stride, self.row, self.rows, job.rows_per_scale)
        _spread(column_scales, of_b, b.column_stride, self.column, self.columns, job.columns_per_scale)

    def _read_rectangle(self, name: str, out: Value) -> None:
        access, pitch = self._access(name), self.job.pitch
        strides = access.row_stride, access.column_stride
        self.f.call(access.copy, out, pitch, self._corner(name), *strides, self.rows, self.columns, pitch)

    def _zero(self, access: Access[Value], out: Value, pitch: Value, lines: Value, size: Value) -> None:
        self.f.call(access.copy, out, pitch, self.job.zeros, 0, access.size, lines, size // access.size, pitch)

    def _visit(self, kernel: Value, total: Value, *others: Operand) -> None:
        self.f.call(kernel, self.rows, self.columns, self.job.pitch, total, *others)

    def _position(self, part: Value, at: Value) -> Value:
        job = self.job
        return (at // job.stretch * job.parts + part) * job.stretch + at % job.stretch

    def _scales(self) -> tuple[Value, Value]:
        job = self.job
        return self.scratch + job.row_scales, self.scratch + job.column_scales

    def _corner(self, name: str) -> Value:
        access = self._access(name)
        return self._origin(name) + self.row * access.row_stride + self.column * access.column_stride

    def _origin(self, name: str) -> Value:
        return self.f.load(I64, self.origins + ARRAYS.index(name) * WORD)

    def _access(self, name: str) -> Access[Value]:
        address = self.settings + (ACCESSES_AT + ARRAYS.index(name) * ACCESS_SIZE)
        return cast(Access[Value], Record(address, Access._fields))


def _spread(out: Value, scales: Value, stride: Value, first: Value, count: Value, shared_by: Value) -> None:
    """Give each of `count` rows or columns from `first` its own copy of the scale that it shares."""
    f = out.function
    source, left = f.variable(scales + first // shared_by * stride), f.variable(shared_by - first % shared_by)
    for index in f.range(0, count):
        f.store(f.load(U32, source.value), out + index * U32.size)
        is_last = left.value.equals(1)
        source.value += is_last.select(stride, 0)
        left.value = is_last.select(shared_by, left.value - 1)
