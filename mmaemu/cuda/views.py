"""Strided arrays as kernels see them, and how work over many axes is cut into pieces that one launch can take."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any, Self

from mmaemu.arithmetic.order import ceil_div
from mmaemu.arrays.kind import Strides
from mmaemu.cuda.structs import ADDRESS, I64, INT, PerCall, Repeated, Struct
from mmaemu.plans.matmul import Shape

AXES = 5  # that one launch takes
MOST_ELEMENTS = 1 << 30  # in one launch, so that the kernels can count them in 32 bits
RESULT, SCRATCH = -2, -1  # the arrays that a call makes, which follow its inputs

Layout = tuple[Shape, Strides]  # strides in elements


def row_major(shape: Shape) -> Strides:
    return tuple(prod(shape[axis + 1 :]) for axis in range(len(shape)))


@dataclass(frozen=True)
class View:
    """Byte strides from `offset` within an array. `base` is its index among the call's inputs, RESULT or SCRATCH."""

    base: int
    strides: Strides
    offset: int = 0

    @classmethod
    def of(cls, base: int, layout: Layout, size: int, axes: int) -> "View":
        """An array of `size`-byte elements, broadcast by NumPy's rules to this many axes."""
        steps = [0 if length == 1 else stride * size for length, stride in zip(*layout, strict=True)]
        return cls(base, (*[0] * (axes - len(steps)), *steps))

    @classmethod
    def dense(cls, base: int, shape: Shape, size: int) -> "View":
        return cls.of(base, (shape, row_major(shape)), size, len(shape))


def _strided_fields(view: View | None) -> dict[str, Any]:
    if view is None:
        return {"data": 0, "strides": ()}
    return {"data": PerCall(view.base, view.offset), "strides": (*[0] * (AXES - len(view.strides)), *view.strides)}


# Both put the last axis last, and pad in front. An absent array, given as None, has a null address.
STRIDED = Struct("Strided", _strided_fields, data=ADDRESS, strides=Repeated(I64, AXES))
EXTENT = Struct("Extent", lambda shape: {"lengths": (*[1] * (AXES - len(shape)), *shape)}, lengths=Repeated(INT, AXES))


@dataclass(frozen=True)
class Work:
    """The elements of `shape`, and where each array lies along its axes. The last `whole` axes are left as they are."""

    shape: Shape
    views: dict[Any, View]
    whole: int = field(default=0, kw_only=True)

    def merged(self) -> Self:
        """The same work with as few axes as its strides allow."""
        work = self
        for axis in reversed(range(len(self.shape) - 1 - self.whole)):
            outer, inner = work.shape[axis : axis + 2]
            follow_on = all(view.strides[axis] == view.strides[axis + 1] * inner for view in work.views.values())
            if outer == 1 or (follow_on and work._may_join(axis)):
                work = work._joined(axis, dropped=axis)
            elif inner == 1 and work._may_join(axis):
                work = work._joined(axis, dropped=axis + 1)
        return work

    def pieces(self, fits: Callable[[Self], bool]) -> Iterator[Self]:
        """Independent pieces, halved until each `fits` and has few enough axes."""
        work = self.merged()
        if (len(work.shape) <= AXES and fits(work)) or not (halves := work.halves()):
            yield work
            return
        for half in halves:
            yield from half.pieces(fits)

    def halves(self) -> tuple[Self, ...]:
        """Merged work cut in two, or nothing if it cannot be cut."""
        granules = self._granules()
        counts = [ceil_div(length, granule) for length, granule in zip(self.shape, granules, strict=True)]
        if max(counts) == 1:
            return ()
        axis = 0 if len(counts) > 2 else max(range(len(counts)), key=lambda at: (counts[at] > 1, self.shape[at]))
        middle = (1 << (counts[axis] - 1).bit_length() - 1) * granules[axis]
        return self._cut(axis, 0, middle), self._cut(axis, middle, self.shape[axis])

    def _may_join(self, axis: int) -> bool:
        """Whether this axis and the next can be one, if their strides agree."""
        return True

    def _granules(self) -> Shape:
        """Along each axis, a piece starts at a multiple of this."""
        free = len(self.shape) - self.whole
        return (*[1] * free, *(max(length, 1) for length in self.shape[free:]))

    def _index_in(self, key: Any, axis: int, start: int) -> int:
        """Which of an array's elements along this axis belongs to the work's element `start`."""
        return start

    def _joined(self, axis: int, dropped: int) -> Self:
        """Make one axis of this one and the next, with the strides of the one that is not `dropped`."""
        views = {
            key: replace(view, strides=view.strides[:dropped] + view.strides[dropped + 1 :])
            for key, view in self.views.items()
        }
        shape = (*self.shape[:axis], self.shape[axis] * self.shape[axis + 1], *self.shape[axis + 2 :])
        return replace(self, shape=shape, views=views)

    def _cut(self, axis: int, start: int, stop: int) -> Self:
        views = {
            key: replace(view, offset=view.offset + self._index_in(key, axis, start) * view.strides[axis])
            for key, view in self.views.items()
        }
        return replace(self, shape=(*self.shape[:axis], stop - start, *self.shape[axis + 1 :]), views=views)
