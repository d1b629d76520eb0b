"""Number formats as data, and the passage between their codes and float64."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Codes = NDArray[np.unsignedinteger[Any]]
Values = NDArray[np.float64]


@dataclass(frozen=True, repr=False)
class Format:
    """A binary floating-point format. Its codes are the unsigned integers that hold its bits.

    `specials` says where NaN and Inf are: "ieee" in the top binade, "nan" in the all-ones magnitude with no Inf,
    "fnuz" in the code of -0 with no Inf, and "none" nowhere. `ignored_bits` are low bits that hardware drops unread.
    `chosen_nan` takes the place of the usual `nan_code`, for hardware whose results carry another NaN.
    """

    name: str
    dtype_name: str
    exponent_bits: int
    fraction_bits: int
    bias: int
    specials: Literal["ieee", "nan", "fnuz", "none"]
    ignored_bits: int = 0
    signed: bool = True
    chosen_nan: int | None = None

    def __repr__(self) -> str:
        return self.name

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(getattr(ml_dtypes, self.dtype_name, self.dtype_name))

    @cached_property
    def code_dtype(self) -> np.dtype[Any]:
        return np.dtype(f"u{self.size}")

    @cached_property
    def size(self) -> int:
        """Bytes per stored value."""
        return self.dtype.itemsize

    @property
    def bits(self) -> int:
        return self.signed + self.exponent_bits + self.fraction_bits + self.ignored_bits

    @property
    def min_exponent(self) -> int:
        """The exponent of the smallest normal number, which subnormals share."""
        return (self.fraction_bits > 0) - self.bias

    @property
    def max_exponent(self) -> int:
        top_is_special = self.specials == "ieee" or self.fraction_bits == 0
        return (1 << self.exponent_bits) - 1 - top_is_special - self.bias

    @property
    def largest(self) -> float:
        steps_below_two = 2 if self.specials == "nan" and self.fraction_bits else 1
        return (2 - steps_below_two * 2.0**-self.fraction_bits) * 2.0**self.max_exponent

    @cached_property
    def largest_code(self) -> int:
        """Only NaN and Inf have a higher magnitude, except for the NaN of "fnuz"."""
        return int(self.encode(np.array([self.largest]))[0]) | (1 << self.ignored_bits) - 1

    @property
    def nan_code(self) -> int | None:
        """The NaN that results carry: all ones without the sign, wherever that is a NaN."""
        if self.specials == "none" or self.chosen_nan is not None:
            return self.chosen_nan
        return 1 << self.bits - 1 if self.specials == "fnuz" else (1 << self.bits - self.signed) - 1

    def decode(self, codes: Codes) -> Values:
        """The exact values of `codes`. Bits above the format's width are ignored."""
        if self.size == 1:
            return self._byte_values[codes]
        return self._convert(codes)

    def encode(self, values: Values) -> Codes:
        """The codes of values that the format holds exactly; every NaN becomes `nan_code`."""
        with np.errstate(invalid="ignore"):
            narrowed = np.asarray(values, np.float32) if self.size < 4 else values  # exact, and casts much faster
            codes = np.array(narrowed, self.dtype, order="C").view(self.code_dtype)
        if self.nan_code is not None:
            codes[np.isnan(values)] = self.nan_code
        return codes

    @cached_property
    def _byte_values(self) -> Values:
        values = self._convert(np.arange(256, dtype=np.uint8))
        if not self.fraction_bits:  # E8M0's smallest is a float32 subnormal, which the caller's mode may have flushed
            values[0] = math.ldexp(1, self.min_exponent)
        return values

    def _convert(self, codes: Codes) -> Values:
        read = codes & self.code_dtype.type((1 << self.bits) - (1 << self.ignored_bits))
        with np.errstate(invalid="ignore"):
            return np.asarray(read).view(self.dtype).astype(np.float64)


E4M3 = Format("e4m3", "float8_e4m3fn", 4, 3, 7, "nan")
E5M2 = Format("e5m2", "float8_e5m2", 5, 2, 15, "ieee")
E4M3FNUZ = Format("e4m3fnuz", "float8_e4m3fnuz", 4, 3, 8, "fnuz")
E5M2FNUZ = Format("e5m2fnuz", "float8_e5m2fnuz", 5, 2, 16, "fnuz")
E2M3 = Format("e2m3", "float6_e2m3fn", 2, 3, 1, "none")
E3M2 = Format("e3m2", "float6_e3m2fn", 3, 2, 3, "none")
E2M1 = Format("e2m1", "float4_e2m1fn", 2, 1, 1, "none")
FP16 = Format("fp16", "float16", 5, 10, 15, "ieee")
BF16 = Format("bf16", "bfloat16", 8, 7, 127, "ieee")
TF32 = Format("tf32", "float32", 8, 10, 127, "ieee", ignored_bits=13)
FP32 = Format("fp32", "float32", 8, 23, 127, "ieee")
FP64 = Format("fp64", "float64", 11, 52, 1023, "ieee")
E8M0 = Format("e8m0", "float8_e8m0fnu", 8, 0, 127, "nan", signed=False)
UE4M3 = Format("ue4m3", "float8_e4m3fn", 4, 3, 7, "nan", signed=False)

INPUT_FORMATS = (E4M3, E5M2, E4M3FNUZ, E5M2FNUZ, E2M3, E3M2, E2M1, FP16, BF16, TF32)
UNIT_INPUTS = (*INPUT_FORMATS, FP32, FP64)  # the last two are multiplied only where a call names them
ACCUMULATORS = (FP32, FP16, FP64)
SCALE_FORMATS = (E8M0, UE4M3)

FORMATS = {fmt.name: fmt for fmt in (*UNIT_INPUTS, *SCALE_FORMATS)}
BY_DTYPE = {fmt.dtype_name: fmt for fmt in FORMATS.values() if fmt not in (TF32, UE4M3)}
_SPELLINGS = {**FORMATS, **BY_DTYPE, "e4m3fn": E4M3, "xf32": TF32, "fp4": E2M1, "ue8m0": E8M0}


def dtype_name(dtype: Any) -> str:
    """The name of a NumPy, torch, CuPy or JAX dtype or scalar type, as NumPy spells it."""
    if isinstance(dtype, type):
        return np.dtype(dtype).name
    return dtype.name if isinstance(dtype, np.dtype) else str(dtype).removeprefix("torch.")


def as_format(spec: Any) -> Format:
    """The format meant by a name such as "e4m3", or by a dtype of any array library."""
    if isinstance(spec, Format):
        return spec
    name = dtype_name(spec).lower()
    if name not in _SPELLINGS:
        raise ValueError(f"{name!r} is not a floating-point format known to mmaemu; use one of {', '.join(FORMATS)}")
    return _SPELLINGS[name]
