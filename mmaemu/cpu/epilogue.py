"""Kernels that visit each output of a task once: reading c, promoting a run, and finishing.

Each takes (rows, columns, pitch, total, ...). `total` is float32 [row, column], and the other rectangles share its
pitch. They run in the default mode, and read and write whole vectors.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import assert_never

from mmaemu.arithmetic.epilogue import MultiplyAdd, RoundTo, Stage, ZeroWithScales, reads_scales
from mmaemu.arithmetic.formats import FP32, Format
from mmaemu.cpu.codes import code_type, decode, encode
from mmaemu.cpu.function import Function
from mmaemu.cpu.rounding import fma
from mmaemu.cpu.target import Target
from mmaemu.cpu.values import F32, Value

# A float32 anchor for a c above HUGE could overflow, so such a c goes through its chain SHRINK times its size.
# Either way, every finite product that float32 lanes serve is cut to zero beside it.
HUGE, SHRINK = math.ldexp(1, 96), math.ldexp(1, -32)


@dataclass(frozen=True)
class Place:
    """A vector's worth of neighbouring outputs."""

    row: Value
    column: Value
    pitch: Value
    lanes: int

    def read(self, rectangle: Value, fmt: Format = FP32) -> Value:
        return decode(rectangle.function.load(code_type(fmt, self.lanes), self._address(rectangle, fmt.size)), fmt)

    def write(self, value: Value, rectangle: Value) -> None:
        rectangle.function.store(value, self._address(rectangle, value.type.bits // 8))

    def scales(self, row_scales: Value, column_scales: Value) -> tuple[Value, Value]:
        f = self.row.function
        of_row = f.load(F32, row_scales + self.row * F32.size).repeat(self.lanes)
        return of_row, f.load(of_row.type, column_scales + self.column * F32.size)

    def _address(self, rectangle: Value, size: int) -> Value:
        return rectangle + self.row * self.pitch + self.column * size


def write_start(target: Target, acc: Format, for_float32_lanes: bool) -> Function:
    """start(..., c): the total becomes the value of c's codes."""
    f = Function(target, 5)
    total, c = f.parameters[3:]
    for place in _places(f):
        value = place.read(c, acc)
        if for_float32_lanes:
            # They can nudge only 23 significant bits. The last one is below any grid that they serve.
            value = (abs(value) < math.inf).select((value.bits & ~1).view(F32), value)
            value = (abs(value) >= HUGE).select(value * SHRINK, value)
        place.write(value, total)
    return f


def write_regrow(target: Target) -> Function:
    """regrow(..., c): undo what `start` did to a huge c, once its chain has ended."""
    f = Function(target, 5)
    total, c = f.parameters[3:]
    for place in _places(f):
        value = place.read(total)
        place.write((abs(place.read(c)) >= HUGE).select(value * (1 / SHRINK), value), total)
    return f


def write_promote(target: Target, stages: tuple[Stage, ...]) -> Function:
    """promote(..., chain, row_scales, column_scales): the chain joins the total."""
    f = Function(target, 7)
    total, chain, row_scales, column_scales = f.parameters[3:]
    for place in _places(f):
        values = {"total": place.read(total)}
        if reads_scales(stages):
            values["a"], values["b"] = place.scales(row_scales, column_scales)
        place.write(_apply(stages, place.read(chain), values), total)
    return f


def write_finish(target: Target, stages: tuple[Stage, ...], bias: Format | None, out: Format) -> Function:
    """finish(..., codes, row_scales, column_scales, biases, result_scales): the output's codes."""
    f = Function(target, 9)
    total, codes, row_scales, column_scales, biases, result_scales = f.parameters[3:]
    for place in _places(f):
        values = {"bias": place.read(biases, bias)} if bias else {}
        if reads_scales(stages):
            values["a"], values["b"] = place.scales(row_scales, column_scales)
        if any(isinstance(stage, MultiplyAdd) and stage.factor == "result" for stage in stages):
            values["result"] = place.read(result_scales)
        place.write(encode(_apply(stages, place.read(total), values), out), codes)
    return f


def _apply(stages: tuple[Stage, ...], y: Value, values: dict[str, Value]) -> Value:
    values = values | {"+0": y.like(0.0), "-0": y.like(-0.0)}
    if reads_scales(stages):
        values["ab"] = values["a"] * values["b"]
    for stage in stages:
        match stage:
            case MultiplyAdd("1", addend):
                y += values[addend]
            case MultiplyAdd(factor, "-0"):
                y *= values[factor]
            case MultiplyAdd(factor, addend):
                y = fma(y, values[factor], values[addend])
            case ZeroWithScales():
                y = values["ab"].equals(0.0).select(values["+0"], y)
            case RoundTo(fmt):
                y = decode(encode(y, fmt), fmt)
            case _:
                assert_never(stage)
    return y


def _places(f: Function) -> Iterator[Place]:
    rows, columns, pitch = f.parameters[:3]
    lanes = f.target.vector_bytes // F32.size
    for row in f.range(0, rows):
        for column in f.range(0, columns, lanes):
            yield Place(row, column, pitch, lanes)
