"""The order in which a call walks along K: parts that are added at the end, and runs within a part."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

SPLIT_TILE_BYTES = 128

Sum = TypeVar("Sum")
Count = TypeVar("Count", int, NDArray[np.int64])


class Turn(NamedTuple):
    """Put this part's sum on a stack; then, `additions` times, add the top of the stack to the sum below it."""

    part: int
    additions: int


@dataclass(frozen=True)
class Order:
    """K is cut into stretches of `stretch` values, which are dealt in turn to `parts` parts. No part is empty.

    A part is one chain of block steps from c (the first part) or +0. With `run` set, each `run` values of a part
    are a chain from +0 instead, promoted into a float32 total that starts from c or +0. The parts' results are added
    in float32, in the order of `turns`.
    """

    k: int
    stretch: int
    parts: int = 1
    run: int | None = None
    pairwise: bool = False
    groups: tuple[int, ...] = ()

    @classmethod
    def contiguous(cls, k: int, tile: int, split_k: int = 1, run: int | None = None) -> "Order":
        """Each part takes the next equal share, rounded up, of the tiles of `tile` values."""
        stretch = max(ceil_div(ceil_div(k, tile), split_k), 1) * tile
        return cls.dealt(k, stretch, split_k, run)

    @classmethod
    def dealt(cls, k: int, tile: int, split_k: int, run: int | None = None, pairwise: bool = False) -> "Order":
        """The tiles of `tile` values go to the parts in turn."""
        return cls(k, tile, max(min(split_k, ceil_div(k, tile)), 1), run, pairwise)

    def turns(self) -> list[Turn]:
        """How the parts are added: one by one, first to last.

        With `groups`, that happens within each `groups[0]` neighbours first, then within each `groups[1]` of their
        sums, and so on: (2, 2, 2) is a tree over eight parts. If `pairwise`, the last part starts the total, and each
        part of the first half joins it together with its counterpart in the second.
        """
        return list(_pairwise_turns(self.parts) if self.pairwise else _grouped_turns(self.parts, self.groups))

    def add_parts(self, sum_of: Callable[[int], Sum], add: Callable[[Sum, Sum], Sum]) -> Sum:
        """Follow `turns`, asking for each part's sum when it is needed."""
        stack: list[Sum] = []
        for part, additions in self.turns():
            stack.append(sum_of(part))
            for _ in range(additions):
                stack[-2:] = [add(stack[-2], stack[-1])]
        return stack[0]

    def stack_depth(self) -> int:
        """The most sums that `turns` holds at once."""
        return max(accumulate((1 - turn.additions for turn in self.turns()[:-1]), initial=0)) + 1

    def length(self, part: int) -> int:
        """How many values of K a part holds. The first part is the longest."""
        rounds, rest = divmod(self.k, self.stretch * self.parts)
        return rounds * self.stretch + min(max(rest - part * self.stretch, 0), self.stretch)

    def chains(self, part: int) -> Iterator[tuple[int, int]]:
        """Where each chain starts and stops, counted within its part."""
        length = self.length(part)
        run = self.run or max(length, 1)
        return ((start, min(start + run, length)) for start in range(0, length, run))

    def positions(self, part: int, start: int, stop: int) -> NDArray[np.intp]:
        """The indices along K of a part's values `start` to `stop`."""
        rounds, within = np.divmod(np.arange(start, stop), self.stretch)
        return (rounds * self.parts + part) * self.stretch + within


@lru_cache(maxsize=256)
def _grouped_turns(parts: int, groups: tuple[int, ...]) -> tuple[Turn, ...]:
    def additions(part: int) -> int:
        """A sum joins those before it in its group. If it ends the group, the group's sum goes on likewise."""
        count, index = 0, part
        for size in groups:
            index, place = divmod(index, size)
            count += place > 0
            if place < size - 1 and part < parts - 1:
                return count
        return count + (index > 0)

    return tuple(Turn(part, additions(part)) for part in range(parts))


def _pairwise_turns(parts: int) -> list[Turn]:
    last, half = parts - 1, ceil_div(parts, 2)
    turns = [Turn(last, 0)]
    for part in range(min(half, last)):
        turns += [Turn(part, 0), Turn(part + half, 2)] if part + half < last else [Turn(part, 1)]
    return turns


def ceil_div(count: Count, size: int) -> Count:
    return -(-count // size)
