"""`mmaemu.quantize`: the one rounding that brings values into a tensor core's format."""

from collections.abc import Iterator
from functools import cache, partial
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmaemu.arithmetic.formats import BY_DTYPE, FP32, FP64, INPUT_FORMATS, Codes, Format, Values, as_format, dtype_name
from mmaemu.arithmetic.rounding import saturate_to
from mmaemu.arrays import common_home
from mmaemu.arrays.kind import DeviceKind
from mmaemu.ops.arguments import any_lazy, describe, require_broadcast
from mmaemu.ops.conversions import as_float
from mmaemu.runtime.floatmode import ieee_defaults

CHUNK = 1 << 14


def quantize(x: Any, dtype: Any, scale: Any = 1) -> Any:
    """`x * scale`, saturated and rounded once to nearest-even, with the same bits on every array kind.

    `dtype` is a dtype or a format's name, and `scale` a number or an array that broadcasts to `x`. The product is
    formed in float64, so it is exact for float32 and narrower factors. Inf saturates too. NaN stays NaN, or becomes
    +0 in FP6 and FP4, which have none. Where the array library lacks the dtype, the result holds raw uint8 codes.
    A Dask array gives a lazy result.
    """
    out = as_format(dtype)
    if out not in (*INPUT_FORMATS, FP32):
        raise ValueError(f"cannot quantize to {out}; choose from {', '.join(map(str, INPUT_FORMATS))}")
    number = isinstance(scale, Real) or (isinstance(scale, np.generic) and dtype_name(scale.dtype) in BY_DTYPE)
    if any_lazy((x, scale)):
        from mmaemu.ops.dask_arrays import quantize_lazily

        return quantize_lazily(x, scale, partial(quantize, dtype=out.name))
    kind, place = common_home([("x", x), ("scale", None if number else scale)])
    source = _float_format(x, "x")
    scale_format = FP64 if number else _float_format(scale, "scale")
    if number:
        scale = as_float(scale, "scale")
    else:
        require_broadcast(scale.shape, x.shape, "scale")
    if isinstance(kind, DeviceKind) and (index := kind.cuda_index(place)) is not None:
        from mmaemu.cuda.quantize import quantize_in_place

        return quantize_in_place(x, source, scale, scale_format, out, kind, place, index)
    with ieee_defaults(), np.errstate(all="ignore"):
        factors = np.array(scale).view(np.uint64) if number else kind.to_codes(scale)
        return kind.from_codes(_quantize_codes(kind.to_codes(x), source, factors, scale_format, out), out, place)


def _float_format(array: Any, role: str) -> Format:
    name = dtype_name(describe(array, role)[0])
    if name not in BY_DTYPE:
        raise TypeError(f"{role} has dtype {name}; cast it to a floating-point dtype first")
    return BY_DTYPE[name]


def _quantize_codes(x: Codes, source: Format, scale: Codes, scale_format: Format, out: Format) -> Codes:
    result = np.empty_like(x, out.code_dtype, subok=False)
    if source.size <= 2 and scale.size == 1 and x.size > 4 << 8 * source.size:
        every_code = np.arange(1 << 8 * source.size, dtype=x.dtype)
        table = _quantize_codes(every_code, source, scale.reshape(()), scale_format, out)
        for codes, rounded in _chunks([x], np.intp, result):
            table.take(codes, out=rounded, mode="clip")
        return result
    for values, factors, rounded in _chunks([x.view(source.dtype), scale.view(scale_format.dtype)], np.float64, result):
        if out.size == 1:
            _byte_table(out).take(_leading_bits(values * factors), out=rounded, mode="clip")
        else:
            rounded[...] = _rounded_codes(values * factors, out)
    return result


def _chunks(inputs: list[Any], dtype: type, result: Codes) -> Iterator[Any]:
    """Matching pieces of the inputs, as `dtype`, and of the result, small enough to stay in cache."""
    flags: Any = ["external_loop", "buffered", "zerosize_ok"]
    access: Any = [["readonly"]] * len(inputs) + [["writeonly"]]
    dtypes = [dtype] * len(inputs) + [result.dtype]
    with np.nditer([*inputs, result], flags, access, dtypes, buffersize=CHUNK) as chunks:
        yield from chunks


def _rounded_codes(values: Values, out: Format) -> Codes:
    rounded = saturate_to(values, out)
    return out.encode(np.nan_to_num(rounded) if out.nan_code is None else rounded)


def _leading_bits(values: Values) -> NDArray[np.int64]:
    """Sign, exponent, four fraction bits and a sticky bit: all that rounding to three or fewer depends on."""
    bits = values.view(np.uint64)
    return ((bits >> 48) + (bits + ((1 << 48) - 1) >> 48)).view(np.int64)


@cache
def _byte_table(out: Format) -> Codes:
    return _rounded_codes((np.arange(1 << 17, dtype=np.uint64) << 47).view(np.float64), out)
