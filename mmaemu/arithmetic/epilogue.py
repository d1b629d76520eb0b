"""What a library does with an accumulated sum: scales, bias and the output's rounding, as data and in NumPy."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, assert_never

import numpy as np

from mmaemu.arithmetic.formats import Codes, Format, Values
from mmaemu.arithmetic.rounding import add, fma, multiply, round_to, saturate_to


@dataclass(frozen=True)
class MultiplyAdd:
    """y = y * factor + addend, with one float32 rounding.

    factor   "1"; the scale of "a", of "b" or of the "result"; or "ab", the float32 product of the first two.
    addend   "+0"; "-0", which makes a plain multiplication; the "bias"; "scaled bias", the float32 product of the bias
             and the result's scale; or, in a promotion, the "total" so far.
    """

    factor: Literal["1", "a", "b", "ab", "result"] = "1"
    addend: Literal["+0", "-0", "bias", "scaled bias", "total"] = "-0"


@dataclass(frozen=True)
class AddScaledBias:
    """y = bias * the result's scale + y, with one float32 rounding."""


@dataclass(frozen=True)
class ZeroWithScales:
    """y = +0 wherever the float32 product of the two scales is zero, even if y is NaN."""


@dataclass(frozen=True)
class RoundTo:
    """Round y to nearest-even in float16 or bfloat16, as a kernel does that stores a result and reads it back."""

    format: Format


Stage = MultiplyAdd | AddScaledBias | ZeroWithScales | RoundTo
ADD_BIAS, ADD_TOTAL = MultiplyAdd(addend="bias"), MultiplyAdd(addend="total")
PRODUCTS = {"ab": ("a", "b"), "scaled bias": ("bias", "result")}


@dataclass(frozen=True)
class Epilogue:
    """All that happens to sums outside the instruction. A backend executes these stages in order, and adds none.

    promotion   How each run of the Order joins the total. If it reads scales, the run that starts at k takes column
                k // run of scale_a and that row of scale_b.
    ending      What follows once the parts are added, before the rounding to the output's format. It reads the first
                column of scale_a and the first row of scale_b.
    rows        How many neighbouring rows of a share one scale; `columns` likewise for b.
    """

    promotion: tuple[Stage, ...] = (ADD_TOTAL,)
    ending: tuple[Stage, ...] = ()
    rows: int = 1
    columns: int = 1

    def mirrored(self) -> "Epilogue":
        """The same for the transposed product, in which a and b change places."""
        others = {"a": "b", "b": "a"}
        promotion, ending = (
            tuple(
                replace(stage, factor=others.get(stage.factor, stage.factor))  # type: ignore[arg-type]
                if isinstance(stage, MultiplyAdd)
                else stage
                for stage in stages
            )
            for stages in (self.promotion, self.ending)
        )
        return Epilogue(promotion, ending, rows=self.columns, columns=self.rows)


def reads_scales(stages: tuple[Stage, ...]) -> bool:
    return any(map(_reads_scales, stages))


def _reads_scales(stage: Stage) -> bool:
    match stage:
        case MultiplyAdd(factor):
            return factor in ("a", "b", "ab")
        case ZeroWithScales():
            return True
        case AddScaledBias() | RoundTo():
            return False
    assert_never(stage)


def stage_input(name: str, read: Callable[[str], Values]) -> Values:
    """A factor or an addend. `read` gives the values of "a", "b", "result", "bias" or "total"."""
    if name in PRODUCTS:
        return multiply(*map(read, PRODUCTS[name]))
    return np.array(float(name)) if name in ("1", "+0", "-0") else read(name)


def apply_stage(stage: Stage, y: Values, read: Callable[[str], Values]) -> Values:
    value = partial(stage_input, read=read)
    match stage:
        case MultiplyAdd("1", addend):
            return add(y, value(addend))
        case MultiplyAdd(factor, addend):
            return fma(y, value(factor), value(addend))
        case AddScaledBias():
            return fma(value("bias"), value("result"), y)
        case ZeroWithScales():
            return np.where(value("ab") == 0, 0.0, y)
        case RoundTo(fmt):
            return round_to(y, fmt)
    assert_never(stage)


def output_codes(y: Values, out: Format) -> Codes:
    """Round to nearest-even; one-byte formats saturate first."""
    return out.encode(saturate_to(y, out) if out.size == 1 else round_to(y, out))
