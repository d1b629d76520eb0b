"""Conversions between floating-point formats, as the code that Triton compiles for an NVIDIA card makes them."""

from typing import Any

import numpy as np

from mmaemu.arithmetic.formats import BF16, E4M3, E5M2, FP16, FP32, FP64, Codes, Format
from mmaemu.arithmetic.rounding import round_to, saturate_to
from mmaemu.arrays.host import Array, codes_of
from mmaemu.errors import NotReproducibleError
from mmaemu.hardware.chips import PRESETS
from mmaemu.hardware.preset import Preset
from mmaemu.runtime.floatmode import ieee_defaults

_FORMATS = {"fp8e4nv": E4M3, "fp8e5": E5M2, "fp16": FP16, "bf16": BF16, "fp32": FP32, "fp64": FP64}


def format_of(dtype: Any) -> Format:
    if dtype.scalar.name not in _FORMATS:
        raise NotReproducibleError(f"Triton's {dtype.scalar.name} is not modelled; use one of {', '.join(_FORMATS)}")
    return _FORMATS[dtype.scalar.name]


def convert(x: Array, source: Format, wanted: Format, toward_zero: bool, preset: Preset) -> Codes:
    """One rounding. FP8 saturates, and so does any rounding toward zero, except from Inf."""
    if wanted.size == 1 and (toward_zero or source.size == 1 or preset == PRESETS["ampere"]):
        raise NotReproducibleError(
            f"Triton converts {source} to {wanted} in software here, by steps that have not been recorded; "
            "convert before the kernel, or from a wider format to nearest on a card that has FP8"
        )
    if (source, wanted) == (BF16, FP32):  # a shift, which keeps the payload of a NaN
        return np.left_shift(codes_of(x), 16, dtype=np.uint32)
    with ieee_defaults(), np.errstate(all="ignore"):
        values = source.decode(codes_of(x))
        if (source, wanted) == (E5M2, BF16) and not np.isfinite(values).all():
            raise NotReproducibleError("Triton 3.6 turns E5M2's Inf and NaN into finite bf16; convert through float32")
        if wanted.size == 1:
            return wanted.encode(saturate_to(values, wanted))
        if toward_zero:
            values = np.where(np.isinf(values), values, np.clip(values, -wanted.largest, wanted.largest))
        return wanted.encode(round_to(values, wanted, "toward_zero" if toward_zero else "nearest_even"))
