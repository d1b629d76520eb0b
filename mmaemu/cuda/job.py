"""A kernel's one argument: where its arrays lie and what to do with them. It mirrors kernels/job.cuh."""

import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from enum import IntEnum
from math import prod

from mmaemu.arithmetic.epilogue import Epilogue, MultiplyAdd, RoundTo, reads_scales
from mmaemu.arithmetic.formats import FP32, FP64, Format
from mmaemu.arithmetic.order import Order, ceil_div
from mmaemu.plans.matmul import Shape

BATCH_AXES = 3


class Slot(IntEnum):
    """The fields of `Operands`, then the arrays that a call makes."""

    A = 0
    B = 1
    C = 2
    BLOCK_A = 3
    BLOCK_B = 4
    SCALE_A = 5
    SCALE_B = 6
    BIAS = 7
    SCALE_RESULT = 8
    OUT = 9
    SCRATCH = 10


OF_A = (Slot.A, Slot.BLOCK_A, Slot.SCALE_A)
OF_B = (Slot.B, Slot.BLOCK_B, Slot.SCALE_B)


@dataclass(frozen=True)
class View:
    """Byte strides along the batch axes, M, N and K, at `offset` from the address of array `base`."""

    base: Slot
    strides: Shape
    offset: int = 0

    @classmethod
    def of(cls, slot: Slot, shape: Shape, strides: Shape, size: int, batch_axes: int) -> "View":
        """An array as `Operands` describes it, given its element strides. Axes of length 1 broadcast."""
        steps = [0 if length == 1 else stride * size for length, stride in zip(shape, strides, strict=True)]
        *batch, row, column = [0] * (batch_axes + 2 - len(steps)) + steps
        mnk = (row, 0, column) if slot in OF_A else (0, column, row) if slot in OF_B else (row, column, 0)
        return cls(slot, (*batch, *mnk))


def row_major(shape: Shape) -> Shape:
    return tuple(prod(shape[axis + 1 :]) for axis in range(len(shape)))


@dataclass(frozen=True)
class Job:
    """Work on an output of `shape`: batch axes, M and N. The view in the SCRATCH slot holds the parts' results."""

    shape: Shape
    views: dict[Slot, View]
    order: Order = field(default=Order(0, 1))
    epilogue: Epilogue = field(default=Epilogue())
    source: Format = FP32
    bias: Format = FP32
    out: Format = FP32
    c_starts_chain: bool = False
    whole_chunks: bool = False
    b_across: bool = False
    part_stride: int = 0

    def merged(self) -> "Job":
        """The same work with as few batch axes as its strides allow. Batch axes that share b join M."""
        job = self
        for axis in reversed(range(len(self.shape) - 2)):
            outer, inner = job.shape[axis : axis + 2]
            strides = {slot: view.strides[axis : axis + 2] for slot, view in job.views.items()}
            joins_rows = axis == len(job.shape) - 3
            may_join = not joins_rows or (
                job.epilogue.rows == 1 and not any(strides[slot][0] for slot in OF_B if slot in strides)
            )
            if outer == 1 or (may_join and all(far == near * inner for far, near in strides.values())):
                job = job._joined(axis, dropped=axis)
            elif may_join and inner == 1:
                job = job._joined(axis, dropped=axis + 1)
        return job

    def _joined(self, axis: int, dropped: int) -> "Job":
        """Make one axis of this one and the next, with the strides of the one that is not `dropped`."""
        views = {
            slot: replace(view, strides=view.strides[:dropped] + view.strides[dropped + 1 :])
            for slot, view in self.views.items()
        }
        shape = (*self.shape[:axis], self.shape[axis] * self.shape[axis + 1], *self.shape[axis + 2 :])
        return replace(self, shape=shape, views=views)

    def pieces(self, fits: Callable[["Job"], bool]) -> Iterator["Job"]:
        """Independent pieces of the output, halved until each `fits` and has few enough batch axes."""
        job = self.merged()
        granules = job._granules()
        counts = [ceil_div(length, granule) for length, granule in zip(job.shape, granules, strict=True)]
        if (len(job.shape) <= BATCH_AXES + 2 and fits(job)) or max(counts) == 1:
            yield job
            return
        axis = 0 if len(counts) > 2 else max((0, 1), key=lambda side: (counts[side] > 1, job.shape[side]))
        middle = (1 << (counts[axis] - 1).bit_length() - 1) * granules[axis]
        yield from job._cut(axis, 0, middle).pieces(fits)
        yield from job._cut(axis, middle, job.shape[axis]).pieces(fits)

    def _granules(self) -> Shape:
        return (*[1] * (len(self.shape) - 2), self.epilogue.rows, self.epilogue.columns)

    def _cut(self, axis: int, start: int, stop: int) -> "Job":
        def moved(slot: Slot, view: View) -> View:
            index = start // self._granules()[axis] if slot in (Slot.SCALE_A, Slot.SCALE_B) else start
            return replace(view, offset=view.offset + index * view.strides[axis])

        shape = (*self.shape[:axis], stop - start, *self.shape[axis + 1 :])
        return replace(self, shape=shape, views={slot: moved(slot, view) for slot, view in self.views.items()})

    def packed(self) -> bytes:
        """The bytes of the C++ struct that follow its addresses and its constant."""
        order, scaling, padding = self.order, self.epilogue, BATCH_AXES + 2 - len(self.shape)
        strides = []
        for slot in Slot:
            *batch, m, n, k = self.views[slot].strides if slot in self.views else [0] * (len(self.shape) + 1)
            strides += [*[0] * padding, *batch, *((m, k) if slot in OF_A else (n, k) if slot in OF_B else (m, n))]
        numbers = (
            *[1] * padding,
            *self.shape,
            *(order.k, min(order.stretch, max(order.k, 1)), order.parts, order.run or 0, order.pairwise),
            self.c_starts_chain,
            self.whole_chunks,
            self.b_across,
            *_epilogue_fields(scaling),
            *(count.bit_length() - 1 for count in (scaling.rows, scaling.columns)),
        )
        formats = (number for fmt in (self.source, self.bias, self.out) for number in format_fields(fmt))
        return _FIXED.pack(*strides, self.part_stride, *numbers, *formats)


def _epilogue_fields(epilogue: Epilogue) -> tuple[int, int, int]:
    """`scale_order`, `per_run` and `addend` of job.cuh."""
    if any(isinstance(stage, RoundTo) for stage in epilogue.ending):
        raise ValueError("the GPU kernels do not round twice; pass backend='cpu'")
    stages = [stage for stage in (*epilogue.promotion, *epilogue.ending) if isinstance(stage, MultiplyAdd)]
    scaled = [stage for stage in stages if reads_scales((stage,))] or [MultiplyAdd("ab", "+0")]
    reduced = epilogue.ending[:1] == (MultiplyAdd(addend="+0"),)
    addend = 3 if reduced else ("+0", "-0", "bias", "total").index(scaled[-1].addend) % 3
    return ("ab", "a", "b").index(scaled[0].factor), reads_scales(epilogue.promotion), addend


_FIXED = struct.Struct(f"{len(Slot) * (BATCH_AXES + 2)}q q {BATCH_AXES + 15}i" + " 8i I f" * 3)
ARGUMENT = struct.Struct(f"{len(Slot)}Q d {_FIXED.size}s")


def format_fields(fmt: Format) -> tuple[float, ...]:
    """The fields of `Format` in kernels/formats.cuh. Of float64, kernels need only the size."""
    if fmt == FP64:
        return (fmt.size, *[0] * 9)
    specials = ("ieee", "nan", "fnuz", "none").index(fmt.specials)
    widths = (fmt.size, int(fmt.signed), fmt.exponent_bits, fmt.fraction_bits, fmt.ignored_bits)
    return (*widths, fmt.bias, specials, fmt.min_exponent, fmt.nan_code or 0, fmt.largest)
