"""Attention's worker. A task takes some queries of some heads that share k and v through all their keys."""

from typing import Generic, NamedTuple

from mmaemu.cpu.advance import Advance, Lines, Sums
from mmaemu.cpu.attention.softmax import STATE_SIZE, Combine, Finish, Outputs, Weigh
from mmaemu.cpu.jit.control import mode, set_mode
from mmaemu.cpu.jit.copying import Copy, Strided
from mmaemu.cpu.jit.function import Function
from mmaemu.cpu.jit.records import Stored, Word
from mmaemu.cpu.jit.target import Target
from mmaemu.cpu.jit.tasks import Worker
from mmaemu.cpu.jit.values import F32, Value
from mmaemu.cpu.settings import Staging

ARRAYS = ("q", "k", "v", "mask", "out")
CODE_SIZE = 2


class Strides(NamedTuple, Generic[Word]):
    """In bytes, and zero along a broadcast axis."""

    member: Word
    head: Word
    row: Word
    column: Word


class Area(NamedTuple, Generic[Word]):
    """Lines in a thread's memory."""

    start: Word
    pitch: Word


class Scratch(NamedTuple, Generic[Word]):
    q: Area[Word]  # codes, [dim, row]
    k: Area[Word]  # codes, [dim, key]
    v: Area[Word]  # codes, [key, value dim]
    p: Area[Word]  # the weights' codes, [key, row]
    products: Area[Word]  # [row, key], like the next two
    mask: Area[Word]
    weights: Area[Word]
    chains: Area[Word]  # [part, row, value dim]
    earlier: Area[Word]
    states: Area[Word]
    logarithms: Area[Word]
    work: Area[Word]


class Kernels(NamedTuple, Generic[Word]):
    advance: Word
    copy: Word
    copy_mask: Word  # zero without one
    start: Word
    weigh: Word
    finish: Word
    combine: Word


class Settings(NamedTuple, Generic[Word]):
    """A plan's numbers under their own names, floats as their bits, and how the work is laid out."""

    kv_heads: Word
    group: Word
    queries: Word
    keys: Word
    dim: Word
    value_dim: Word
    diagonal: Word
    parts: Word
    tile: Word
    stretch: Word
    reach: Word
    backward: Word
    share: Word
    guarded: Word
    block: Word
    scale: Word
    factor: Word
    excluded: Word
    task_heads: Word
    task_queries: Word
    advance_mode: Word
    zeros: Word
    q: Strides[Word]
    k: Strides[Word]
    v: Strides[Word]
    mask: Strides[Word]
    out: Strides[Word]
    kernels: Kernels[Word]
    scratch: Scratch[Word]


def write_walk(target: Target) -> Function:
    worker = Worker(target)
    for index in worker.tasks():
        Task(worker, index).compute()
    return worker.function


class Task:
    """Writes the code for one task. Its rows are its first head's queries, then the next head's."""

    def __init__(self, worker: Worker, index: Value) -> None:
        self.worker, self.f = worker, worker.function
        given = self.given = Stored(worker.settings, Settings[Value])[0]
        down, across = given.queries.ceil_div(given.task_queries), given.group.ceil_div(given.task_heads)
        self.query = (down - 1 - index % down) * given.task_queries  # under a causal mask, the longest tasks first
        in_group, shared = index // down % across * given.task_heads, index // down // across
        self.member, self.kv_head = shared // given.kv_heads, shared % given.kv_heads
        self.head = self.kv_head * given.group + in_group
        self.queries = given.task_queries.min(given.queries - self.query)
        self.heads = given.task_heads.min(given.group - in_group)
        self.rows = self.heads * self.queries

    def compute(self) -> None:
        f, given = self.f, self.given
        for head in f.range(0, self.heads):
            q = _transposed(self._matrix("q", self.head + head, self.query))
            self._stage("q", q, given.dim, self.queries, head * self.queries)
        visited = ((self.query + given.diagonal + 1).ceil_div(given.reach) * given.reach).min(given.keys)
        logarithms = self._area("logarithms").address
        for part in f.range(0, given.parts):
            first = part * given.share
            stop = (first + given.share).min(visited).max(first)
            tiles, outputs = (stop - first).ceil_div(given.tile), self._outputs(part, f.integer(0), self.rows)
            f.call(given.kernels.start, outputs)
            for step in f.range(0, tiles):
                self.worker.stop_if_cancelled()
                key = first + given.backward.differs(0).select(tiles - 1 - step, step) * given.tile
                self._tile(part, key, given.tile.min(stop - key), (given.guarded - step).max(0))
            f.call(given.kernels.finish, Finish(outputs, logarithms + part * F32.size, given.scale))
        results = self._area("chains")
        part_size = self.rows * results.pitch
        f.call(given.kernels.combine, Combine(self.rows, given.value_dim, results, part_size, given.parts, logarithms))
        for head in f.range(0, self.heads):
            out = self._matrix("out", self.head + head, self.query)
            codes = Strided(results.at(head * self.queries), results.pitch, f.integer(CODE_SIZE))
            copy = Copy(out.address, out.row_stride, codes, self.queries, given.value_dim, given.value_dim)
            f.call(given.kernels.copy, copy)

    def _tile(self, part: Value, key: Value, keys: Value, guarded: Value) -> None:
        f, given = self.f, self.given
        products, mask, weights = self._area("products"), self._area("mask"), self._area("weights")
        k, v = self._matrix("k", self.kv_head, key), self._matrix("v", self.kv_head, key)
        seen = self.query + given.diagonal + 1 - key
        scored = keys.min(seen + self.queries - 1).max(1)  # no row reads the products of later keys
        self._stage("k", _transposed(k), given.dim, scored, f.integer(0))
        self._multiply("q", "k", given.dim, scored, Sums(given.zeros, f.integer(0)), products, v)
        for head in f.range(0, self.heads):
            row = head * self.queries
            with f.when(given.kernels.copy_mask.differs(0)):
                source = self._matrix("mask", self.head + head, self.query)
                source = source._replace(address=source.address + key * source.column_stride)
                f.call(given.kernels.copy_mask, Copy(mask.at(row), mask.pitch, source, self.queries, keys, given.tile))
            weigh = Weigh(
                outputs=self._outputs(part, row, self.queries),
                products=Sums(products.at(row), products.pitch),
                mask=mask.at(row),
                weights=weights.at(row),
                keys=keys,
                seen=seen,
                stretch=given.stretch,
                guarded=guarded,
                factor=given.factor,
                excluded=given.excluded,
            )
            f.call(given.kernels.weigh, weigh)
        self._stage("p", Strided(weights.address, f.integer(CODE_SIZE), weights.pitch), keys, self.rows, f.integer(0))
        self._stage("v", v, keys, given.value_dim, f.integer(0))
        chain = self._outputs(part, f.integer(0), self.rows).chain
        following = self._matrix("k", self.kv_head, given.backward.differs(0).select(key - given.tile, key + keys))
        self._multiply("p", "v", keys, given.value_dim, chain, chain, following)

    def _multiply(self, a: str, b: str, k: Value, columns: Value, before: Sums, after: Sums, next_b: Strided) -> None:
        f, given = self.f, self.given
        staged_a, staged_b = (Staging(area.address, f.integer(0), area.pitch) for area in map(self._area, (a, b)))
        following = Lines(next_b.address, next_b.row_stride, given.dim * CODE_SIZE)
        blocks, work = k.ceil_div(given.block), self._area("work").address
        arguments = Advance(blocks, self.rows, columns, work, staged_a, staged_b, before, after, following)
        set_mode(f, given.advance_mode)
        f.call(given.kernels.advance, arguments)
        set_mode(f, mode(f.target))

    def _stage(self, name: str, source: Strided, lines: Value, columns: Value, first_column: Value) -> None:
        """Copy one factor of a product, a line for each step along K, and fill its last block with zeros."""
        f, given, area = self.f, self.given, self._area(name)
        out, room = area.address + first_column * CODE_SIZE, area.pitch // CODE_SIZE - first_column
        f.call(given.kernels.copy, Copy(out, area.pitch, source, lines, columns, room))
        padding = lines.ceil_div(given.block) * given.block - lines
        with f.when(padding > 0):
            zeros = Strided(given.zeros, f.integer(0), f.integer(CODE_SIZE))
            f.call(given.kernels.copy, Copy(out + lines * area.pitch, area.pitch, zeros, padding, columns, room))

    def _outputs(self, part: Value, row: Value, rows: Value) -> Outputs:
        chains, earlier = self._area("chains"), self._area("earlier")
        states = self._area("states").address + row * STATE_SIZE
        chain = Sums(chains.at(part * self.rows + row), chains.pitch)
        return Outputs(rows, self.given.value_dim, states, chain, Sums(earlier.at(row), earlier.pitch))

    def _matrix(self, name: str, head: Value, row: Value) -> Strided:
        strides = getattr(self.given, name)
        offset = self.member * strides.member + head * strides.head + row * strides.row
        return Strided(self.worker.array(ARRAYS.index(name)) + offset, strides.row, strides.column)

    def _area(self, name: str) -> Sums:
        area = getattr(self.given.scratch, name)
        return Sums(self.worker.scratch + area.start, area.pitch)


def _transposed(matrix: Strided) -> Strided:
    return Strided(matrix.address, matrix.column_stride, matrix.row_stride)
