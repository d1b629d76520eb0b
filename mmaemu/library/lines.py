"""A table's entries. A *line* holds the choices for one variant as a size runs from 1 upward: a layer at every M."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmaemu.library.choices import Shape

Integers = NDArray[np.integer[Any]]
Key = tuple[str, Shape]  # str(variant), and the sizes with 0 for those that run
Lines = Mapping[Key, Integers]  # the codes of choices; entry i is for the size i + 1


@dataclass(frozen=True, eq=False)
class Group:
    """The lines with nearly the same K. They resemble each other, so they are compressed and unpacked together.

    keys      [6, lines]: the index of each line's variant, its M, N, K and batch, and its length.
    entries   All lines one after another, as indices into `codes`.
    """

    variants: tuple[str, ...]
    keys: Integers
    codes: Integers
    entries: Integers

    def __post_init__(self) -> None:
        if {array.dtype.kind for array in (self.keys, self.codes, self.entries)} - {"i", "u"}:
            raise ValueError("keys, codes and entries must be integer arrays")
        if self.keys.shape[:-1] != (6,) or self.codes.ndim != 1 or self.entries.shape != (self.keys[5].sum(),):
            raise ValueError("keys must be [6, lines], and its last row the lengths of the lines in entries")
        if min(array.min(initial=0) for array in (self.keys, self.codes, self.entries)) < 0:
            raise ValueError("keys, codes and entries must not be negative")
        if (self.keys[0] >= len(self.variants)).any() or (self.entries >= len(self.codes)).any():
            raise ValueError("an index points past the variants or the codes")

    @classmethod
    def of(cls, lines: Lines) -> "Group":
        variants = tuple(sorted({variant for variant, _ in lines}))
        ordered = sorted(lines, key=lambda key: (*key[1], key[0]))
        keys = [(variants.index(variant), *shape, len(lines[variant, shape])) for variant, shape in ordered]
        codes, entries = np.unique(np.concatenate([lines[key] for key in ordered]), return_inverse=True)
        keys_by_row = np.array(keys, np.int32).T.copy()
        return cls(variants, keys_by_row, codes.astype(np.uint32), entries.astype(np.min_scalar_type(len(codes))))

    def code(self, key: Key, size: int) -> int:
        variant, shape = key
        if variant not in self.variants:
            return 0
        near = np.flatnonzero(self.keys[2] == shape.n)
        found = near[np.equal(self.keys[:5, near].T, (self.variants.index(variant), *shape)).all(axis=1)]
        if not (len(found) and 0 < size <= self.keys[5, found[0]]):
            return 0
        return int(self.codes[self.entries[self._starts[found[0]] + size - 1]])

    def lines(self) -> dict[Key, Integers]:
        codes, rows = self.codes[self.entries], zip(self.keys.T.tolist(), self._starts.tolist(), strict=True)
        return {(self.variants[row[0]], Shape._make(row[1:5])): codes[start : start + row[5]] for row, start in rows}

    @cached_property
    def _starts(self) -> Integers:
        return np.cumsum(self.keys[5]) - self.keys[5]


def group_of(shape: Shape) -> int:
    return (shape.k or shape.n) // 1024


def grouped(lines: Lines) -> dict[int, Group]:
    members: dict[int, dict[Key, Integers]] = defaultdict(dict)
    for key, line in lines.items():
        members[group_of(key[1])][key] = line
    return {number: Group.of(members[number]) for number in sorted(members)}


def lines_through(call: Shape) -> Iterator[tuple[Shape, int]]:
    """The lines on which a call may lie, each with the size that finds it there."""
    m, n, k, batch = call
    yield from ((Shape(0, n, k, batch), m), (Shape(m, n, 0, batch), k), (Shape(m, 0, k, batch), n))
    if m == n:
        yield Shape(0, 0, k, batch), m
    if m == k:
        yield Shape(0, n, 0, batch), m
    if n == k:
        yield Shape(m, 0, 0, batch), n
