"""Formulas from stored codes to stored codes, with CUDA's conversions on the way in and out."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from mmaemu.arithmetic.expressions import F32, U32, Expr, where
from mmaemu.arithmetic.formats import BF16, E5M2, FP16, FP32, Format

_NAN = 0x7FFFFFFF


@dataclass(frozen=True)
class OnCodes:
    """A float32 `function` between codes. With `keeps_nan`, the first NaN among the inputs comes out unchanged."""

    function: Callable[..., Expr]
    inputs: tuple[Format, ...]
    out: Format
    keeps_nan: bool = False

    def __call__(self, *codes: Expr) -> Expr:
        values = list(map(widen, codes, self.inputs))
        if self.function is converted:
            return _converted(values[0], self.out)
        result = narrow(self.function(*values), self.out)
        for code, value, fmt in reversed(list(zip(codes, values, self.inputs, strict=True))):
            if self.keeps_nan and fmt == self.out:
                result = where(value.is_nan, code, result)
        return result


def converted(x: Expr) -> Expr:
    """As a function of `OnCodes`, a conversion with no arithmetic in it."""
    return x


def widen(code: Expr, fmt: Format) -> Expr:
    """The value of a float32, bfloat16, float16 or E5M2 code."""
    bits = code.to(U32) << 32 - fmt.bits
    if fmt in (FP32, BF16):
        return bits.view(F32)
    assert fmt in (FP16, E5M2)
    size = bits >> 3 & 0x0FFFFFFF
    subnormal = (size + (113 << 23)).view(F32) - 2.0**-14
    magnitude = where(size < 1 << 23, subnormal.bits, where(size < 31 << 23, size + (112 << 23), 255 << 23))
    sign = bits & 1 << 31
    return where(size > 31 << 23, sign | _NAN if fmt == E5M2 else _NAN, magnitude | sign).view(F32)


def narrow(x: Expr, fmt: Format) -> Expr:
    """Round to nearest. What overflows is Inf, or NaN where there is no Inf, and every NaN is all ones but the sign."""
    dropped = 23 - fmt.fraction_bits
    if fmt == FP32:
        code = x.bits
    elif fmt == BF16:
        code = _rounded(x.bits, dropped)
    else:
        past_largest = int(np.array(fmt.largest).astype(fmt.dtype).view(fmt.code_dtype)) + 1
        normal = _rounded(abs(x).bits - (127 - fmt.bias << 23), dropped)
        anchor = x.like(2.0 ** (fmt.min_exponent + dropped))  # adding it leaves a subnormal's code in the last bits
        code = where(abs(x) < 2.0**fmt.min_exponent, (abs(x) + anchor).bits - anchor.bits, normal)
        code = where(code < past_largest, code, past_largest) | _sign(x, fmt)
    return where(x.is_nan, _NAN >> 32 - fmt.bits, code).to(fmt.code_dtype)


def _converted(x: Expr, fmt: Format) -> Expr:
    """Widening keeps a NaN's bits, and torch's conversions to FP8 its sign."""
    if fmt == FP32:
        return x.bits
    return narrow(x, fmt) | _sign(x, fmt).to(fmt.code_dtype) if fmt.size == 1 else narrow(x, fmt)


def _rounded(bits: Expr, dropped: int) -> Expr:
    return bits + ((1 << dropped - 1) - 1) + (bits >> dropped & 1) >> dropped


def _sign(x: Expr, fmt: Format) -> Expr:
    return x.bits >> 31 << fmt.bits - 1
