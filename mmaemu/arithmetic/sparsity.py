"""2:4 sparsity: which half of a row a sparse instruction keeps. The other half meets nothing, not even a NaN in b."""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from mmaemu.arithmetic.formats import BF16, E4M3, E5M2, FP16, TF32, Codes, Format

Places = NDArray[np.intp]

SPARSE_FORMATS = (E4M3, E5M2, FP16, BF16, TF32)
MAX_KEPT = 64  # products in a block


def group_of(fmt: Format) -> int:
    """Half of each so many neighbours along K are kept."""
    return 2 if fmt == TF32 else 4


def magnitude_mask(fmt: Format) -> int:
    return (1 << fmt.bits - 1) - 1


def patterns(a: Codes, fmt: Format) -> NDArray[np.uint8]:
    """For each group along the last axis, a bit for each of its nonzero values."""
    group = group_of(fmt)
    found = np.zeros((*a.shape[:-1], -(-a.shape[-1] // group)), np.uint8)
    for place in range(group):
        nonzero = a[..., place::group] & magnitude_mask(fmt) != 0
        found[..., : nonzero.shape[-1]] |= nonzero.view(np.uint8) * np.uint8(1 << place)
    return found


def first_too_full(a: Codes, fmt: Format) -> tuple[int, ...] | None:
    """The index at which the first group with too many nonzeros starts."""
    found = patterns(a, fmt)
    for _ in range(group_of(fmt) // 2):
        found &= found - np.uint8(1)  # clears the lowest bit that is set
    if not found.any():
        return None
    *line, group = map(int, np.unravel_index((found != 0).argmax(), found.shape))
    return (*line, group * group_of(fmt))


def kept_places(a: Codes, fmt: Format) -> Places:
    """Where along the last axis each kept value lies. In a last group that is not whole, that may be past its end."""
    found, group = patterns(a, fmt), group_of(fmt)
    places = _kept_within(group)[found] + group * np.arange(found.shape[-1])[:, None]
    return places.reshape(*a.shape[:-1], found.shape[-1] * group // 2)


@cache
def _kept_within(group: int) -> Places:
    """By pattern, the nonzeros and then the last zeros, as cuSPARSELt chooses."""
    ranked = (sorted(range(group), key=lambda place: (pattern >> place & 1, place)) for pattern in range(1 << group))
    return np.array([sorted(places[group // 2 :]) for places in ranked])
