"""Comparing arrays by their bits: `==` hides the sign of a zero and rejects equal NaNs."""

from typing import Any

import numpy as np

from mmaemu.arithmetic.formats import BY_DTYPE, Codes, Format, dtype_name
from mmaemu.arrays import kind_of
from mmaemu.runtime.floatmode import ieee_defaults


def assert_bitwise_equal(got: Any, want: Any, *, names: tuple[str, str] = ("got", "want"), note: str = "") -> None:
    """Raise AssertionError unless the two arrays have the same dtype, shape and bits.

    They may be of different kinds and on different devices. The message calls them by `names` and ends with `note`.
    """
    __tracebackhide__ = True
    if message := describe_difference(got, want, names):
        raise AssertionError(f"{message}\n{note}" if note else message)


def describe_difference(got: Any, want: Any, names: tuple[str, str] = ("got", "want")) -> str | None:
    """How many outputs differ, where first, and in what ways; None if the arrays are the same."""
    got_codes, want_codes = kind_of(got, names[0]).to_codes(got), kind_of(want, names[1]).to_codes(want)
    got_dtype, want_dtype = dtype_name(got.dtype), dtype_name(want.dtype)
    if got_dtype != want_dtype:
        return f"{names[0]} has dtype {got_dtype} but {names[1]} has dtype {want_dtype}"
    if got_codes.shape != want_codes.shape:
        return f"{names[0]} has shape {got_codes.shape} but {names[1]} has shape {want_codes.shape}"
    differs = got_codes != want_codes
    if not differs.any():
        return None
    first = [int(index) for index in np.unravel_index(np.argmax(differs), differs.shape)]
    ours, theirs = got_codes[differs], want_codes[differs]
    digits = 2 + 2 * ours.itemsize
    summary = (
        f"{names[0]} differs from {names[1]} in {len(ours)} of {differs.size} outputs; "
        f"first at {first}: got {int(ours[0]):#0{digits}x}, want {int(theirs[0]):#0{digits}x}"
    )
    if got_dtype not in BY_DTYPE:
        return summary
    fmt = BY_DTYPE[got_dtype]
    with ieee_defaults():
        values = f"{fmt.decode(ours[:1]).item()!r} against {fmt.decode(theirs[:1]).item()!r}"
        return f"{summary} ({values})\nkinds: {', '.join(_kinds(ours, theirs, fmt))}"


def _kinds(got: Codes, want: Codes, fmt: Format) -> list[str]:
    x, y = fmt.decode(got), fmt.decode(want)
    finite, zeros = np.isfinite(x) & np.isfinite(y), (x == 0) & (y == 0)
    same_sign = np.signbit(x) == np.signbit(y)
    near = finite & same_sign
    distance = (np.maximum(got, want) - np.minimum(got, want))[near].max(initial=0)
    kinds = {
        f"in value, by at most {distance} ulp": near,
        "in sign": finite & ~same_sign & ~zeros,
        "in the sign of zero": zeros & ~same_sign,
        "in NaN payload": np.isnan(x) & np.isnan(y),
        "NaN on one side only": np.isnan(x) != np.isnan(y),
        "Inf against another value": ~finite & ~np.isnan(x) & ~np.isnan(y),
    }
    return [f"{np.count_nonzero(mask)} {kind}" for kind, mask in kinds.items() if mask.any()]
