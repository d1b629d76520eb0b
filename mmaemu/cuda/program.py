"""The launches that carry out a call, worked out once and then replayed with each call's addresses."""

import ctypes
import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any, NamedTuple

from mmaemu.arithmetic.formats import FP32
from mmaemu.arithmetic.order import ceil_div
from mmaemu.cuda.driver import bindings, check
from mmaemu.cuda.job import ARGUMENT, Job, Slot, View, row_major
from mmaemu.cuda.kernel import CHUNK_BYTES, Kernel
from mmaemu.cuda.modules import Gpu, function
from mmaemu.cuda.source import kernel_source, support_source

MOST_SCRATCH = 512 << 20
_MOST_ELEMENTS = 1 << 30  # in one launch, so that the kernels can count them in 32 bits
_SUPPORT_THREADS = 256
_WORD_BYTES = 4
_SECTOR_BYTES = 32
_CACHE_LINE_BYTES = 128
_WORTH_COPYING = 1 << 21  # products; below this, a second launch costs more than slow loads
_WORTH_WHOLE_SECTORS, _MANY_USES = 1 << 33, 1024  # products in all, and of each code


class Launch(NamedTuple):
    function: Any
    blocks: int
    threads: int
    shared_bytes: int
    addresses: tuple[tuple[int, int, int], ...]  # for each array present: its slot, its base and the offset from that
    packed: bytes


class _Argument(threading.local):
    """The driver reads the argument while other threads run Python, so each thread has its own."""

    def __init__(self) -> None:
        self.buffer = ctypes.create_string_buffer(ARGUMENT.size)
        self.pointers = (ctypes.c_void_p * 1)(ctypes.addressof(self.buffer))
        self.address = ctypes.addressof(self.pointers)


_argument = _Argument()
_NO_ADDRESSES = [0] * len(Slot)


@dataclass(frozen=True)
class Program:
    launches: tuple[Launch, ...]
    scratch_bytes: int = 0

    def enqueue(self, bases: Sequence[int], stream: int, constant: float = 0.0) -> None:
        """Launch in the current context. `bases` holds each slot's array's address."""
        launch_kernel = bindings().cuLaunchKernel
        for handle, blocks, threads, shared_bytes, addresses, packed in self.launches:
            data = _NO_ADDRESSES.copy()
            for slot, base, offset in addresses:
                data[slot] = bases[base] + offset
            ARGUMENT.pack_into(_argument.buffer, 0, *data, constant, packed)
            check(launch_kernel(handle, blocks, 1, 1, threads, 1, 1, shared_bytes, stream, _argument.address, 0))


def elementwise(entry: str, job: Job, gpu: Gpu) -> Program:
    """A support kernel over every element of the job's shape."""
    pieces = job.pieces(lambda piece: prod(piece.shape) <= _MOST_ELEMENTS) if prod(job.shape) else ()
    return Program(tuple(_support(entry, piece, prod(piece.shape), gpu) for piece in pieces))


def matmul_program(job: Job, kernel: Kernel, aligned: tuple[bool, bool], gpu: Gpu) -> Program:
    """`aligned` says whether a and b start on a chunk's boundary."""
    handle = function(kernel_source(kernel), "matmul", gpu)

    def fits(piece: Job) -> bool:
        return prod(piece.shape) <= _MOST_ELEMENTS and _Stages(piece, kernel, aligned).scratch_bytes <= MOST_SCRATCH

    pieces = [_Stages(piece, kernel, aligned) for piece in job.pieces(fits)]
    launches = []
    for piece in pieces:
        launches += [_align_rows(copy, gpu) for copy in piece.copies]
        work = piece.job
        shared_bytes = kernel.shared_bytes(promotes=bool(work.order.run))
        launches.append(_launch(handle, thread_blocks(work, kernel), kernel.threads, shared_bytes, work))
        if work.order.parts > 1:
            launches.append(_support("add_parts", work, prod(work.shape), gpu))
    return Program(tuple(launches), max(piece.scratch_bytes for piece in pieces))


def thread_blocks(job: Job, kernel: Kernel) -> int:
    *batch, m, n = job.shape
    return prod(batch) * ceil_div(m, kernel.tile.m) * ceil_div(n, kernel.tile.n) * job.order.parts


class _Stages:
    """One piece of a call, with its scratch memory laid out: aligned copies of the operands, and the parts' results."""

    def __init__(self, job: Job, kernel: Kernel, aligned: tuple[bool, bool]) -> None:
        self.job, self.scratch_bytes = job, 0
        self.copies: list[Job] = []
        order, size = job.order, job.source.size
        strides_of_spans = (kernel.tile.depth, order.run or 0, order.stretch if order.parts > 1 else 0)
        if all(stride * size % CHUNK_BYTES == 0 for stride in strides_of_spans):
            awkward = [slot for slot in (Slot.A, Slot.B) if not (aligned[slot] and self._in_chunks(slot, kernel))]
            whole_spans = all(stride % kernel.tile.depth == 0 for stride in strides_of_spans)
            b_across = Slot.B in awkward and aligned[Slot.B] and whole_spans and self._across_pays(kernel)
            copied = [slot for slot in awkward if slot == Slot.A or not b_across]
            if not copied or prod(job.shape) * order.k >= _WORTH_COPYING or order.k > 4 * kernel.tile.depth:
                for slot in copied:
                    self._copy(slot)
                self.job = replace(self.job, whole_chunks=True, b_across=b_across)
        if order.parts > 1:
            part_bytes = prod(job.shape) * FP32.size
            partials = View.of(Slot.SCRATCH, job.shape, row_major(job.shape), FP32.size, len(job.shape) - 2)
            self._put(Slot.SCRATCH, partials, order.parts * part_bytes)
            self.job = replace(self.job, part_stride=part_bytes)

    def _in_chunks(self, slot: Slot, kernel: Kernel) -> bool:
        """wgmma's own copies slow down on rows that start mid-sector, so one that is read often is first aligned."""
        job, view = self.job, self.job.views[slot]
        *others, along_k = view.strides
        uses = job.shape[-1 if slot == Slot.A else -2]
        read_often = uses >= _MANY_USES and prod(job.shape) * job.order.k >= _WORTH_WHOLE_SECTORS
        alignment = _SECTOR_BYTES if kernel.method == "wgmma" and read_often else CHUNK_BYTES
        return along_k == job.source.size and all(step % alignment == 0 for step in (view.offset, *others))

    def _across_pays(self, kernel: Kernel) -> bool:
        """Each row of tiles would sort b's bytes again, so many rows are better served by one copy."""
        view, (m, n) = self.job.views[Slot.B], self.job.shape[-2:]
        *others, along_n, along_k = view.strides
        in_words = along_n == 1 and all(step % _WORD_BYTES == 0 for step in (view.offset, n, along_k, *others))
        return kernel.reads_across and in_words and m <= 2 * kernel.tile.m

    def _copy(self, slot: Slot) -> None:
        job, view = self.job, self.job.views[slot]
        row_bytes = job.order.k * job.source.size
        granule = _CACHE_LINE_BYTES if row_bytes > 4 * _CACHE_LINE_BYTES else _SECTOR_BYTES
        # Axes along which the operand is broadcast, the other operand's side among them, stay so.
        *lengths, m, n = (length if step else 1 for length, step in zip(job.shape, view.strides, strict=False))
        shape = (*lengths, m, n, ceil_div(row_bytes, granule) * granule)
        steps = [step if length > 1 else 0 for length, step in zip(shape, row_major(shape), strict=True)]
        copy = self._put(slot, View(Slot.SCRATCH, (*steps[:-1], job.source.size)), prod(shape))

        def as_lines(view: View, slot: Slot) -> View:
            *batch, along_m, along_n, along_k = view.strides
            line = (along_m + along_n, 0, along_k) if slot == Slot.A else (along_m + along_n, along_k, 0)
            return replace(view, strides=(*batch, *line))

        views = {Slot.A: as_lines(view, Slot.A), Slot.OUT: as_lines(copy, Slot.OUT)}
        self.copies.append(replace(job, shape=(*lengths, m * n, 1), views=views))

    def _put(self, slot: Slot, view: View, length: int) -> View:
        view = replace(view, offset=self.scratch_bytes)
        self.job = replace(self.job, views=self.job.views | {slot: view})
        self.scratch_bytes += ceil_div(length, 256) * 256
        return view


def _align_rows(job: Job, gpu: Gpu) -> Launch:
    """A thread block takes 32 rows x 8 sectors, and holds each row with one chunk of padding."""
    *batch, rows, _ = job.shape
    blocks = prod(batch) * ceil_div(rows, 32) * ceil_div(job.order.k * job.source.size, 8 * _SECTOR_BYTES)
    shared_bytes = 32 * (8 * _SECTOR_BYTES + CHUNK_BYTES)
    return _launch(function(support_source(), "align_rows", gpu), blocks, _SUPPORT_THREADS, shared_bytes, job)


def _support(entry: str, job: Job, elements: int, gpu: Gpu) -> Launch:
    handle = function(support_source(), entry, gpu)
    return _launch(handle, ceil_div(elements, _SUPPORT_THREADS), _SUPPORT_THREADS, 0, job)


def _launch(handle: Any, blocks: int, threads: int, shared_bytes: int, job: Job) -> Launch:
    addresses = tuple((int(slot), int(view.base), view.offset) for slot, view in job.views.items())
    return Launch(handle, blocks, threads, shared_bytes, addresses, job.packed())
