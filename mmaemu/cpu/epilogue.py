"""Kernels that visit each output of a task once: reading c, promoting a run, and finishing.

Each takes a Visit. They run in the default mode, and read and write whole vectors.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, assert_never

from mmaemu.arithmetic.epilogue import AddScaledBias, MultiplyAdd, RoundTo, Stage, ZeroWithScales
from mmaemu.arithmetic.formats import FP32, Format
from mmaemu.cpu.jit.codes import code_type, decode, encode
from mmaemu.cpu.jit.function import Function
from mmaemu.cpu.jit.records import function_of
from mmaemu.cpu.jit.rounding import fma
from mmaemu.cpu.jit.target import Target
from mmaemu.cpu.jit.values import F32, Value

# A float32 anchor for a c above HUGE could overflow, so such a c goes through its chain SHRINK times its size.
# Either way, every finite product that float32 lanes serve is cut to zero beside it.
HUGE, SHRINK = math.ldexp(1, 96), math.ldexp(1, -32)


class Visit(NamedTuple):
    """A task's outputs. `total` is float32 [row, column], and the other rectangles share its pitch."""

    rows: Value
    columns: Value
    pitch: Value
    total: Value
    other: Value  # the rectangle that each kernel names
    row_scales: Value
    column_scales: Value
    biases: Value
    result_scales: Value


@dataclass(frozen=True)
class OutputVector:
    """A vector's worth of neighbouring outputs."""

    visit: Visit
    row: Value
    column: Value
    lanes: int

    def read(self, rectangle: Value, fmt: Format = FP32) -> Value:
        return decode(rectangle.function.load(code_type(fmt, self.lanes), self._address(rectangle, fmt.size)), fmt)

    def write(self, value: Value, rectangle: Value) -> None:
        rectangle.function.store(value, self._address(rectangle, value.type.bits // 8))

    def scales(self) -> tuple[Value, Value]:
        f = self.row.function
        of_row = f.load(F32, self.visit.row_scales + self.row * F32.size).repeat(self.lanes)
        return of_row, f.load(of_row.type, self.visit.column_scales + self.column * F32.size)

    def _address(self, rectangle: Value, size: int) -> Value:
        return rectangle + self.row * self.visit.pitch + self.column * size


def write_start(target: Target, acc: Format, for_float32_lanes: bool) -> Function:
    """The total becomes the value of c, whose codes are the other rectangle."""
    f, visit = function_of(target, Visit)
    for outputs in _vectors(visit):
        value = outputs.read(visit.other, acc)
        if for_float32_lanes:
            # They can nudge only 23 significant bits. The last one is below any grid that they serve.
            value = (abs(value) < math.inf).select((value.bits & ~1).view(F32), value)
            value = (abs(value) >= HUGE).select(value * SHRINK, value) + 0.0
        outputs.write(value, visit.total)
    return f


def write_regrow(target: Target) -> Function:
    """Undo what `start` did to a huge c, once its chain has ended. The other rectangle is still c."""
    f, visit = function_of(target, Visit)
    for outputs in _vectors(visit):
        value = outputs.read(visit.total)
        outputs.write((abs(outputs.read(visit.other)) >= HUGE).select(value * (1 / SHRINK), value), visit.total)
    return f


def write_promote(target: Target, stages: tuple[Stage, ...], bias: Format | None) -> Function:
    """The other rectangle, a chain or a part, joins the total."""
    f, visit = function_of(target, Visit)
    for outputs in _vectors(visit):
        outputs.write(_apply(stages, outputs.read(visit.other), outputs, bias), visit.total)
    return f


def write_finish(target: Target, stages: tuple[Stage, ...], bias: Format | None, out: Format) -> Function:
    """The other rectangle becomes the output's codes."""
    f, visit = function_of(target, Visit)
    for outputs in _vectors(visit):
        outputs.write(encode(_apply(stages, outputs.read(visit.total), outputs, bias), out), visit.other)
    return f


def _apply(stages: tuple[Stage, ...], y: Value, outputs: OutputVector, bias: Format | None) -> Value:
    """LLVM drops the loads that no stage uses."""
    visit, (a, b) = outputs.visit, outputs.scales()
    values = {"+0": y.like(0.0), "-0": y.like(-0.0), "a": a, "b": b, "ab": a * b}
    values |= {"total": outputs.read(visit.total), "result": outputs.read(visit.result_scales)}
    if bias:
        values["bias"] = outputs.read(visit.biases, bias)
        values["scaled bias"] = values["bias"] * values["result"]
    for stage in stages:
        match stage:
            case MultiplyAdd("1", addend):
                y += values[addend]
            case MultiplyAdd(factor, "-0"):
                y *= values[factor]
            case MultiplyAdd(factor, addend):
                y = fma(y, values[factor], values[addend])
            case AddScaledBias():
                y = fma(values["bias"], values["result"], y)
            case ZeroWithScales():
                y = values["ab"].equals(0.0).select(values["+0"], y)
            case RoundTo(fmt):
                y = decode(encode(y, fmt), fmt)
            case _:
                assert_never(stage)
    return y


def _vectors(visit: Visit) -> Iterator[OutputVector]:
    f = visit.rows.function
    lanes = f.target.vector_bytes // F32.size
    for row in f.range(0, visit.rows):
        for column in f.range(0, visit.columns, lanes):
            yield OutputVector(visit, row, column, lanes)
