"""Comparing arrays by their bits: `==` hides the sign of a zero and rejects equal NaNs."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from mmaemu.arithmetic.formats import BY_DTYPE, Codes, Format, dtype_name
from mmaemu.arrays import kind_of
from mmaemu.ops.quantize import stored_codes
from mmaemu.runtime.floatmode import ieee_defaults

PIECE = 1 << 16  # values compared at a time
_IN_VALUE = "in value"


@dataclass(frozen=True)
class Difference:
    """How two arrays of one dtype and shape differ. `values`, `kinds` and `ulps` need a floating-point format."""

    differing: int
    outputs: int
    first: list[int]
    codes: tuple[str, str]  # at `first`
    values: tuple[float, float] | None
    kinds: dict[str, int]
    ulps: int  # the greatest distance between finite values of one sign

    def text(self, names: tuple[str, str], labels: tuple[str, str] = ("got ", "want ")) -> str:
        summary = (
            f"{names[0]} differs from {names[1]} in {self.differing} of {self.outputs} outputs; "
            f"first at {self.first}: {labels[0]}{self.codes[0]}, {labels[1]}{self.codes[1]}"
        )
        if self.values is None:
            return summary
        sizes = {_IN_VALUE: f", by at most {self.ulps} ulp"}
        kinds = ", ".join(f"{count} {kind}{sizes.get(kind, '')}" for kind, count in self.kinds.items())
        return f"{summary} ({self.values[0]!r} against {self.values[1]!r})\nkinds: {kinds}"


def assert_bitwise_equal(got: Any, want: Any, *, names: tuple[str, str] = ("got", "want"), note: str = "") -> None:
    """Raise AssertionError unless the two arrays have the same dtype, shape and bits.

    They may be of different kinds and on different devices. The message calls them by `names` and ends with `note`.
    """
    __tracebackhide__ = True
    if message := describe_difference(got, want, names):
        raise AssertionError(f"{message}\n{note}" if note else message)


def describe_difference(got: Any, want: Any, names: tuple[str, str] = ("got", "want")) -> str | None:
    """How many outputs differ, where first, and in what ways; None if the arrays are the same."""
    ours, theirs = stored_codes(got, kind_of(got, names[0])), stored_codes(want, kind_of(want, names[1]))
    dtypes = dtype_name(got.dtype), dtype_name(want.dtype)
    if message := unlike(names, dtype=dtypes) or unlike(names, shape=(ours.shape, theirs.shape)):
        return message
    difference = compare(pieces(ours, theirs), ours.shape, BY_DTYPE.get(dtypes[0]))
    return difference.text(names) if difference else None


def unlike(names: tuple[str, str], **traits: tuple[object, object]) -> str:
    """A line for each trait, such as the shape, in which two arrays differ."""
    differing = {trait: pair for trait, pair in traits.items() if pair[0] != pair[1]}
    return "\n".join(
        f"{names[0]} has {trait} {x} but {names[1]} has {trait} {y}" for trait, (x, y) in differing.items()
    )


def pieces(x: Codes, y: Codes) -> Iterator[Any]:
    """Matching pieces of two arrays, in row-major order and in this machine's byte order."""
    flags: Any = ["external_loop", "buffered", "zerosize_ok"]
    access: Any = [["readonly", "nbo", "aligned"]] * 2
    yield from np.nditer([x, y], flags, access, order="C", buffersize=PIECE)


def compare(pairs: Iterable[tuple[Codes, Codes]], shape: tuple[int, ...], fmt: Format | None) -> Difference | None:
    """From all the `pieces` of two arrays of this shape."""
    start = differing = ulps = 0
    first, kinds = None, Counter[str]()
    for got, want in pairs:
        if len(places := np.flatnonzero(got != want)):
            ours, theirs = got[places], want[places]
            first = first or (start + places[0], ours[:1], theirs[:1])
            differing += len(places)
            masks = _kinds(ours, theirs, fmt) if fmt else {}
            kinds.update({kind: int(np.count_nonzero(mask)) for kind, mask in masks.items()})
            distances = np.maximum(ours, theirs) - np.minimum(ours, theirs)
            ulps = int(distances.max(initial=ulps, where=masks.get(_IN_VALUE, False)))
        start += len(got)
    if first is None:
        return None
    at, x, y = first
    codes = tuple(f"{code.item():#0{2 + 2 * code.itemsize}x}" for code in (x, y))
    with ieee_defaults():
        values = (fmt.decode(x).item(), fmt.decode(y).item()) if fmt else None
    place = [int(index) for index in np.unravel_index(at, shape)]
    return Difference(differing, prod(shape), place, (codes[0], codes[1]), values, dict(+kinds), ulps)


@ieee_defaults()
def _kinds(got: Codes, want: Codes, fmt: Format) -> dict[str, Any]:
    x, y = fmt.decode(got), fmt.decode(want)
    finite, zeros = np.isfinite(x) & np.isfinite(y), (x == 0) & (y == 0)
    same_sign = np.signbit(x) == np.signbit(y)
    return {
        _IN_VALUE: finite & same_sign,
        "in sign": finite & ~same_sign & ~zeros,
        "in the sign of zero": zeros & ~same_sign,
        "in NaN payload": np.isnan(x) & np.isnan(y),
        "NaN on one side only": np.isnan(x) != np.isnan(y),
        "Inf against another value": ~finite & ~np.isnan(x) & ~np.isnan(y),
    }
