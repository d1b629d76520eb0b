"""The launches that carry out a matmul: aligned copies of its operands, the kernel, and the sum of its parts."""

from collections.abc import Iterator
from dataclasses import replace
from math import prod

from mmaemu.arithmetic.epilogue import reads_scales
from mmaemu.arithmetic.formats import FP32, Format
from mmaemu.arithmetic.order import Turn, ceil_div
from mmaemu.cuda.job import JOB, Job, Slot
from mmaemu.cuda.kernel import CHUNK_BYTES, SECTOR_BYTES, Kernel
from mmaemu.cuda.kernels.add_parts import ADD_PARTS, STRIP_ROWS, in_launches
from mmaemu.cuda.kernels.align_rows import ALIGN_ROWS
from mmaemu.cuda.kernels.epilogue import USUAL_PROMOTIONS
from mmaemu.cuda.launch import THREADS, Launch, Program
from mmaemu.cuda.modules import Gpu, function
from mmaemu.cuda.source import kernel_source
from mmaemu.cuda.views import MOST_ELEMENTS, SCRATCH, View, row_major
from mmaemu.plans.matmul import Shape

MOST_SCRATCH = 512 << 20
_WORD_BYTES = 4
_CACHE_LINE_BYTES = 128
_WORTH_COPYING = 1 << 21  # products; below this, a second launch costs more than slow loads
_WORTH_WHOLE_SECTORS, _MANY_USES = 1 << 33, 1024  # products in all, and of each code


def matmul_program(job: Job, kernel: Kernel, aligned: tuple[bool, bool], gpu: Gpu) -> Program:
    """`aligned` says whether a and b start on a chunk's boundary."""
    if job.promotion not in USUAL_PROMOTIONS:
        kernel = replace(kernel, own_promotion=job.promotion)
    handle = function(kernel_source(kernel), "matmul", gpu)
    shared_bytes = kernel.shared_bytes(promotes=bool(job.order.run))
    launches, scratch_bytes = [], 0
    for piece in _pieces(job, kernel, aligned):
        launches += [_align_rows(*copy, job.code_size, gpu) for copy in piece.copies]
        work = piece.job if piece.parts is None else _into(piece.parts, piece.job)
        launches.append(Launch(handle, thread_blocks(work, kernel), kernel.threads, shared_bytes, JOB.pack(work)))
        if piece.parts is not None:
            launches += _sum_of_parts(piece.job, piece.parts, gpu)
        scratch_bytes = max(scratch_bytes, piece.scratch_bytes)
    return Program(tuple(launches), scratch_bytes)


def ending_program(job: Job, acc: Format, gpu: Gpu) -> Program:
    """For K = 0, where the sum is c, or +0."""
    has_c = Slot.C in job.views
    launches = (
        _add_parts(piece, piece.per_output(Slot.C), acc if has_c else FP32, [Turn(0, 0)] * has_c, gpu)
        for piece in job.pieces(_has_few_elements)
    )
    return Program(tuple(launches))


def thread_blocks(job: Job, kernel: Kernel) -> int:
    *batch, m, n = job.shape
    return prod(batch) * ceil_div(m, kernel.tile.m) * ceil_div(n, kernel.tile.n) * job.order.parts


def _has_few_elements(job: Job) -> bool:
    return prod(job.shape) <= MOST_ELEMENTS


def _pieces(job: Job, kernel: Kernel, aligned: tuple[bool, bool]) -> Iterator["_Piece"]:
    for work in job.pieces(_has_few_elements):
        piece = _Piece(work, kernel, aligned)
        if piece.scratch_bytes > MOST_SCRATCH and (halves := work.halves()):
            for half in halves:
                yield from _pieces(half, kernel, aligned)
        else:
            yield piece


class _Piece:
    """One piece of a call, with its scratch memory laid out: aligned copies of the operands, and the parts' results."""

    def __init__(self, job: Job, kernel: Kernel, aligned: tuple[bool, bool]) -> None:
        self.job, self.scratch_bytes = job, 0
        self.copies: list[tuple[Shape, View | None, View | None]] = []  # the shape, from where and to where
        self.parts: View | None = None
        order = job.order
        strides_of_spans = (kernel.tile.depth, order.run or 0, order.stretch if order.parts > 1 else 0)
        if all(stride * job.code_size % CHUNK_BYTES == 0 for stride in strides_of_spans):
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
            strides = View.dense(SCRATCH, job.shape, FP32.size).strides
            self.parts = self._reserve((*strides, 0), order.parts * part_bytes)
            self.job = replace(self.job, part_stride=part_bytes)

    def _in_chunks(self, slot: Slot, kernel: Kernel) -> bool:
        job, view = self.job, self.job.views[slot]
        *others, along_k = view.strides
        uses = job.shape[-1 if slot == Slot.A else -2]
        read_often = uses >= _MANY_USES and prod(job.shape) * job.order.k >= _WORTH_WHOLE_SECTORS
        alignment = kernel.method.row_alignment if read_often else CHUNK_BYTES
        return along_k == job.code_size and all(step % alignment == 0 for step in (view.offset, *others))

    def _across_pays(self, kernel: Kernel) -> bool:
        """Each row of tiles would sort b's bytes again, so many rows are better served by one copy."""
        view, (m, n) = self.job.views[Slot.B], self.job.shape[-2:]
        *others, along_n, along_k = view.strides
        in_words = along_n == 1 and all(step % _WORD_BYTES == 0 for step in (view.offset, n, along_k, *others))
        return kernel.reads_across and in_words and m <= 2 * kernel.tile.m

    def _copy(self, slot: Slot) -> None:
        job = self.job
        row_bytes = job.order.k * job.code_size
        granule = _CACHE_LINE_BYTES if row_bytes > 4 * _CACHE_LINE_BYTES else SECTOR_BYTES
        # Axes along which the operand is broadcast, the other operand's side among them, stay so.
        lengths = [length if step else 1 for length, step in zip(job.shape, job.views[slot].strides, strict=False)]
        shape = (*lengths, ceil_div(row_bytes, granule) * granule)
        steps = [step if length > 1 else 0 for length, step in zip(shape, row_major(shape), strict=True)]
        self.job = replace(job, views=job.views | {slot: self._reserve((*steps[:-1], job.code_size), prod(shape))})
        *batch, m, n = lengths
        self.copies.append(((*batch, m * n, job.order.k), job.per_line(slot), self.job.per_line(slot)))

    def _reserve(self, strides: Shape, length: int) -> View:
        view = View(SCRATCH, strides, self.scratch_bytes)
        self.scratch_bytes += ceil_div(length, 256) * 256
        return view


def _into(sums: View, job: Job) -> Job:
    """The same work, with its float32 sums stored as they are."""
    return replace(job, views=job.views | {Slot.OUT: sums}, epilogue=replace(job.epilogue, ending=()), out=FP32)


def _sum_of_parts(job: Job, parts: View, gpu: Gpu) -> Iterator[Launch]:
    first = _into(parts, job).per_output(Slot.OUT)
    *earlier, last = in_launches(job.order.turns())
    for turns in earlier:
        over_its_first_part = replace(parts, offset=parts.offset + turns[0].part * job.part_stride)
        yield _add_parts(_into(over_its_first_part, job), first, FP32, turns, gpu)
    yield _add_parts(job, first, FP32, last, gpu)


def _add_parts(job: Job, parts: View | None, parts_format: Format, turns: list[Turn], gpu: Gpu) -> Launch:
    *batch, m, n = job.shape
    strips = (*batch, ceil_div(m, STRIP_ROWS), n)
    return ADD_PARTS.launch(
        gpu,
        ceil_div(prod(strips), THREADS),
        THREADS,
        0,
        extent=strips,
        rows=m,
        parts=parts,
        part_stride=job.part_stride,
        parts_format=parts_format,
        scale_a=job.per_output(Slot.SCALE_A),
        scale_b=job.per_output(Slot.SCALE_B),
        reads_scales=reads_scales(job.epilogue.ending),
        scale_row_shift=job.scale_shifts[0],
        scale_column_shift=job.scale_shifts[1],
        ending=job.ending_fields(),
        out=job.per_output(Slot.OUT),
        out_format=job.out,
        count=len(turns),
        turns=turns,
    )


def _align_rows(shape: Shape, codes: View | None, out: View | None, size: int, gpu: Gpu) -> Launch:
    """A thread block takes 32 rows x 8 sectors, and holds each row with one chunk of padding."""
    *batch, rows, k = shape
    blocks = prod(batch) * ceil_div(rows, 32) * ceil_div(k * size, 8 * SECTOR_BYTES)
    shared_bytes = 32 * (8 * SECTOR_BYTES + CHUNK_BYTES)
    return ALIGN_ROWS.launch(gpu, blocks, THREADS, shared_bytes, extent=shape, codes=codes, out=out, size=size)
