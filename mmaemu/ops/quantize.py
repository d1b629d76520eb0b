"""`mmaemu.quantize`: the one rounding that brings values into a tensor core's format."""

from collections.abc import Iterator
from functools import cache, partial
from math import prod
from numbers import Real
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from mmaemu.arithmetic.formats import BY_DTYPE, FP32, FP64, INPUT_FORMATS, Codes, Format, Values, as_format, dtype_name
from mmaemu.arithmetic.rounding import past_ties, round_to, saturate_to
from mmaemu.arrays import common_home
from mmaemu.arrays.deferred import any_lazy, any_traced
from mmaemu.arrays.kind import DeviceKind, Kind
from mmaemu.ops.arguments import describe, require_broadcast
from mmaemu.ops.conversions import as_float
from mmaemu.ops.tracing import traceable
from mmaemu.runtime.floatmode import ieee_defaults

Nearest = Literal["nearest_even", "nearest_away"]

CHUNK = 1 << 14
_ONE = 0x3FF << 52  # the code of 1.0 in float64
_JAX_ALIGNMENT = 64  # bytes


class _Rule(NamedTuple):
    out: Format
    ties_away: bool
    saturate: bool


@traceable
def quantize(x: Any, dtype: Any, scale: Any = 1, *, rounding: Nearest = "nearest_even") -> Any:
    """`x * scale`, saturated and rounded once, with the same bits on every array kind.

    `dtype` is a dtype or a format's name, and `scale` a number or an array that broadcasts to `x`. The product is
    formed in float64, so it is exact for float32 and narrower factors. Ties go to even, or with
    `rounding="nearest_away"` away from zero, as in PTX's `cvt.rna`. Inf saturates too. NaN stays NaN, or becomes
    +0 in FP6 and FP4, which have none. Where the array library lacks the dtype, the result holds raw uint8 codes.
    A Dask array gives a lazy result.
    """
    out = as_format(dtype)
    if out not in (*INPUT_FORMATS, FP32):
        raise ValueError(f"cannot quantize to {out}; choose from {', '.join(map(str, INPUT_FORMATS))}")
    if not isinstance(rounding, str) or rounding not in ("nearest_even", "nearest_away"):
        raise ValueError(f"rounding must be one of {get_args(Nearest)}; got {rounding!r}")
    if any_lazy((x, scale)):
        from mmaemu.ops.dask_arrays import quantize_lazily

        return quantize_lazily(x, scale, partial(quantize, dtype=out.name, rounding=rounding))
    return _quantize(x, scale, _Rule(out, rounding == "nearest_away", saturate=True))


def cast(x: Any, out: Format, rounding: Nearest = "nearest_even") -> Any:
    """IEEE conversion into a format that has Inf, as a library rounds its tf32 operands: nothing saturates."""
    return _quantize(x, 1.0, _Rule(out, rounding == "nearest_away", saturate=False))


def stored_codes(array: Any, kind: Kind) -> Codes:
    """The array's bits on the host. They are not copied, so they may be unaligned or in the other byte order."""
    if isinstance(array, np.ndarray) and (type(array) is np.ndarray or not np.ma.is_masked(array)):
        return np.asarray(array).view(f"{array.dtype.byteorder}u{array.itemsize}")
    return kind.to_codes(array)


def new_codes(shape: tuple[int, ...], fmt: Format, like: Codes | None = None) -> Codes:
    """Room for a result, in the memory order of `like`. JAX would copy a large one whole unless it were aligned."""
    size = prod(shape) * fmt.size
    if size < 1 << 20 or not (like is None or like.flags.c_contiguous):
        return np.empty(shape, fmt.code_dtype) if like is None else np.empty_like(like, fmt.code_dtype, subok=False)
    room = np.empty(size + _JAX_ALIGNMENT, np.uint8)
    return np.ndarray(shape, fmt.code_dtype, room, -room.ctypes.data % _JAX_ALIGNMENT)


def _quantize(x: Any, scale: Any, rule: _Rule) -> Any:
    number = isinstance(scale, Real) or (isinstance(scale, np.generic) and dtype_name(scale.dtype) in BY_DTYPE)
    source = _float_format(x, "x")
    scale_format = FP64 if number else _float_format(scale, "scale")
    if number:
        with ieee_defaults():
            scale = as_float(scale, "scale")
    else:
        require_broadcast(scale.shape, x.shape, "scale")
    if any_traced((x, scale)):
        from mmaemu.ops.jax_tracers import quantize_traced

        return quantize_traced(x, scale, rule.out, partial(_quantize, rule=rule))
    kind, place = common_home([("x", x), ("scale", None if number else scale)])
    if isinstance(kind, DeviceKind) and (index := kind.cuda_index(place)) is not None:
        from mmaemu.cuda.quantize import quantize_on_gpu

        options = {"ties_away": rule.ties_away, "saturate": rule.saturate}
        return quantize_on_gpu(x, source, scale, scale_format, rule.out, kind, place, index, **options)
    with ieee_defaults(), np.errstate(all="ignore"):
        factors = np.array(scale).view(np.uint64) if number else stored_codes(scale, kind)
        codes = _quantize_codes(stored_codes(x, kind), source, factors, scale_format, rule)
    return kind.from_codes(codes, rule.out, place)


def _float_format(array: Any, role: str) -> Format:
    name = dtype_name(describe(array, role)[0])
    if name not in BY_DTYPE:
        raise TypeError(f"{role} has dtype {name}; cast it to a floating-point dtype first")
    return BY_DTYPE[name]


def _quantize_codes(x: Codes, source: Format, scale: Codes, scale_format: Format, rule: _Rule) -> Codes:
    result = new_codes(x.shape, rule.out, like=x)
    if source.size <= 2 and scale.size == 1 and x.size > 4 << 8 * source.size:
        every_code = np.arange(1 << 8 * source.size, dtype=source.code_dtype)
        table = _quantize_codes(every_code, source, scale.reshape(()), scale_format, rule)
        for codes, rounded in _chunks([x], result):
            table.take(codes, out=rounded, mode="clip")
    elif source is FP32 and rule.out.ignored_bits and scale.size == 1 and scale.item() == _ONE:
        for codes, rounded in _chunks([x], result, 4 * CHUNK):
            _round_low_bits(codes, rounded, rule)
    else:
        for codes, factors, rounded in _chunks([x, scale], result):
            values = np.multiply(codes.view(source.dtype), factors.view(scale_format.dtype), dtype=np.float64)
            if rule.out.size == 1:
                _byte_table(rule).take(_leading_bits(values), out=rounded, mode="clip")
            else:
                rounded[...] = _rounded_codes(values, rule)
    return result


def _chunks(inputs: list[Codes], result: Codes, size: int = CHUNK) -> Iterator[Any]:
    """Matching pieces of the inputs and the result, in this machine's byte order and small enough to stay in cache."""
    flags: Any = ["external_loop", "buffered", "zerosize_ok"]
    access: Any = [["readonly", "nbo", "aligned"]] * len(inputs) + [["writeonly"]]
    with np.nditer([*inputs, result], flags, access, buffersize=size) as chunks:
        yield from chunks


def _round_low_bits(codes: Codes, rounded: Codes, rule: _Rule) -> None:
    """float32 into tf32, as integers: a carry out of the fraction goes into the exponent, as rounding would have it."""
    dropped, values = rule.out.ignored_bits, codes.view(np.float32)
    half = 1 << dropped - 1
    np.add(codes, half if rule.ties_away else (codes >> dropped & 1) + (half - 1), out=rounded)
    rounded &= (1 << 32) - 2 * half
    if not -rule.out.largest <= values.min() <= values.max() <= rule.out.largest:
        beyond = ~(np.abs(values) <= rule.out.largest)
        rounded[beyond] = _rounded_codes(values[beyond].astype(np.float64), rule)


def _rounded_codes(values: Values, rule: _Rule) -> Codes:
    rounded = (saturate_to if rule.saturate else round_to)(past_ties(values) if rule.ties_away else values, rule.out)
    return rule.out.encode(np.nan_to_num(rounded) if rule.out.nan_code is None else rounded)


def _leading_bits(values: Values) -> NDArray[np.int64]:
    """Sign, exponent, four fraction bits and a sticky bit: all that rounding to three or fewer depends on."""
    bits = values.view(np.uint64)
    return ((bits >> 48) + (bits + ((1 << 48) - 1) >> 48)).view(np.int64)


@cache
def _byte_table(rule: _Rule) -> Codes:
    return _rounded_codes((np.arange(1 << 17, dtype=np.uint64) << 47).view(np.float64), rule)
