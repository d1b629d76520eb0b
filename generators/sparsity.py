"""Spreading a generator's case over twice its K, so that its values are those that a sparse instruction keeps."""

from itertools import combinations
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmaemu.arithmetic.formats import Format
from mmaemu.arithmetic.sparsity import Places, group_of
from mmaemu.generators.draw import Draw


def random_places(fmt: Format, lines: int, kept: int, rng: np.random.Generator) -> Places:
    """Where along K each of a line's `kept` values lies."""
    group = group_of(fmt)
    choices, groups = np.array(list(combinations(range(group), group // 2))), 2 * kept // group
    within = choices[rng.integers(len(choices), size=(lines, groups))]
    return (within + group * np.arange(groups)[:, None]).reshape(lines, kept)


def spread(draw: Draw, a: NDArray[Any], b: NDArray[Any], others: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Every second row meets b as it was drawn. The rest keep other places, where b holds `others`."""
    kept = len(b)
    places = random_places(draw.a, draw.m + 1, kept, draw.rng)
    places[1::2] = places[0]
    wide_a, wide_b = np.zeros((draw.m, 2 * kept), a.dtype), np.repeat(others, 2, axis=0)
    np.put_along_axis(wide_a, places[1:], a, axis=1)
    wide_b[places[0]] = b
    return np.ascontiguousarray(wide_a[:, : draw.k]), wide_b[: draw.k]
