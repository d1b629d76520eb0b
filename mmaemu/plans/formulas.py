"""What a backend is asked to do with formulas: apply one to each element, or fold rows in a given order."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from mmaemu.arithmetic.expressions import Expr, Lane


class Input(NamedTuple):
    """Codes with a stride, in elements, for each axis of the plan. With no strides, one code passed by value."""

    lane: Lane
    strides: tuple[int, ...] | None


@dataclass(frozen=True)
class Strided:
    """`arrays` are the inputs and then the result."""

    shape: tuple[int, ...]
    arrays: tuple[Input, ...]

    def merged(self) -> Self:
        """The same work in the order of the result's memory, with as few axes as the strides allow and at least one."""
        strides = [array.strides or (0,) * len(self.shape) for array in self.arrays]
        axes = [(length, steps) for length, *steps in zip(self.shape, *strides, strict=True) if length != 1]
        fastest_first = sorted(axes, key=lambda axis: axis[1][-1]) or [(1, [1] * len(strides))]
        lengths, columns = zip(*reversed(joined(fastest_first)), strict=True)
        arrays = (
            array if array.strides is None else Input(array.lane, steps)
            for array, steps in zip(self.arrays, zip(*columns, strict=True), strict=True)
        )
        return replace(self, shape=lengths, arrays=tuple(arrays))


def joined(axes: Sequence[tuple[int, list[int]]]) -> list[tuple[int, list[int]]]:
    """Join the axes that follow on in every array. Each is a length and the arrays' strides, the fastest first."""
    result = list(axes[:1])
    for length, steps in axes[1:]:
        inner, inner_steps = result[-1]
        if steps == [inner * step for step in inner_steps]:
            result[-1] = inner * length, inner_steps
        else:
            result.append((length, steps))
    return result


@dataclass(frozen=True)
class Map(Strided):
    """Each code of the result is `formula` of the inputs' codes. Equal formulas share a compiled kernel."""

    formula: Callable[..., Expr]


class Folding(Hashable, Protocol):
    """How a row becomes `results` codes. A state is `states` float32 values, which start as zeros."""

    @property
    def states(self) -> int: ...

    @property
    def results(self) -> int: ...

    def step(self, *state_and_codes: Expr) -> tuple[Expr, ...]:
        """The next state, given an element of the row and then the row's other inputs."""

    def merge(self, *two_states: Expr) -> tuple[Expr, ...]: ...

    def finish(self, *state_and_codes: Expr) -> tuple[Expr, ...]:
        """The results, given the row's other inputs."""


@dataclass(frozen=True, eq=False)
class RowOrder:
    """Which elements of a row each of a kernel's accumulators takes, and how the accumulators then become one.

    picks    [phase, step, accumulator]: an element's distance from the row's start, or -1. The phase is that start's
             distance from the first row's, modulo a power of two, since kernels treat unaligned rows differently.
    merges   For each (start, count) in turn, accumulator i below count takes in accumulator start + i.
    """

    picks: NDArray[np.int32]
    merges: tuple[tuple[int, int], ...]

    @property
    def is_large(self) -> bool:
        """Whether it takes too much memory to be kept between calls."""
        return self.picks.size > 1 << 20

    @cached_property
    def table(self) -> NDArray[np.int32]:
        """The merges and then the picks, as kernels read them."""
        return np.concatenate([np.array(self.merges, np.int32).ravel(), self.picks.ravel()])


@dataclass(frozen=True)
class Fold(Strided):
    """`shape` counts rows, and the first input holds them. A row's results lie `prod(shape)` elements apart."""

    folding: Folding
    order: RowOrder
