"""Formulas on a kernel's scalars and vectors."""

from collections.abc import Callable
from functools import reduce
from operator import add, and_, le, lshift, lt, mul, or_, rshift, sub, xor
from typing import Any

import numpy as np

from mmaemu.arithmetic.expressions import Engine, Expr, Lane
from mmaemu.cpu.jit.function import Function
from mmaemu.cpu.jit.rounding import fma
from mmaemu.cpu.jit.values import BOOL, U32, Type, Value

_OPERATIONS: dict[str, Callable[..., Value]] = {
    "add": add,
    "subtract": sub,
    "multiply": mul,
    "divide": lambda x, y: x.function.emit(x.type, f"fdiv {x}, {y.name}"),
    "bitwise_and": and_,
    "bitwise_or": or_,
    "bitwise_xor": xor,
    "left_shift": lshift,
    "right_shift": rshift,
    "less": lt,
    "less_equal": le,
    "equal": Value.equals,
    "where": Value.select,
    "fma": fma,
    "sqrt": lambda x: x.intrinsic("sqrt"),
    "floor": lambda x: x.intrinsic("floor"),
    "rint": lambda x: x.intrinsic("roundeven"),
}
_PERMUTED = 16  # words in an AVX-512 register


def inline(formula: Callable[..., Any], *values: Value) -> Any:
    """Write the formula into the values' function, and return its Value or tuple of Values. Scalars are repeated."""
    engine = _Llvm(values[0].function, max(value.type.lanes for value in values))
    result = formula(*(Expr(engine, _lane_of(value.type), value.repeat(engine.lanes)) for value in values))
    return result.raw if isinstance(result, Expr) else tuple(each.raw for each in result)


def type_of(lane: Lane) -> Type:
    if lane.kind == "b":
        return BOOL
    return Type("float" if lane.kind == "f" else "signed" if lane.kind == "i" else "unsigned", 8 * lane.itemsize)


def _lane_of(type_: Type) -> Lane:
    return np.dtype("?" if type_.bits == 1 else f"{type_.kind[0].replace('s', 'i')}{type_.bits // 8}")


class _Llvm(Engine):
    def __init__(self, function: Function, lanes: int) -> None:
        self.function, self.lanes = function, lanes

    def constant(self, number: np.generic) -> Value:
        return self.function.constant(type_of(number.dtype).times(self.lanes), number.item())

    def apply(self, operation: str, result: Lane, *operands: Expr) -> Value:
        x: Value = operands[0].raw
        if operation == "view":
            return x.view(type_of(result))
        if operation != "convert":
            return _OPERATIONS[operation](*(operand.raw for operand in operands))
        if (x.type.kind == "float") == (result.kind == "f"):
            return x.to(type_of(result))
        converted = x.convert(type_of(result))
        return self.function.emit(converted.type, f"freeze {converted}")

    def look_up(self, table: tuple[int, ...], index: Expr) -> Value:
        f = self.function
        if self.lanes % _PERMUTED or len(table) % (2 * _PERMUTED) or not f.target.has("avx512f"):
            return f.gather(U32, f.table(table), index.raw)
        starts = range(0, self.lanes, _PERMUTED)
        pieces = [_permuted(table, index.raw.shuffle(index.raw, range(at, at + _PERMUTED))) for at in starts]
        return reduce(_joined, pieces)

    def rarely(self, condition: Expr, chosen: Callable[[], Expr], otherwise: Expr) -> Value:
        result = self.function.variable(otherwise.raw)
        with self.function.when(condition.raw.any() if self.lanes > 1 else condition.raw):
            result.value = condition.raw.select(chosen().raw, otherwise.raw)
        return result.value


def _permuted(table: tuple[int, ...], index: Value) -> Value:
    """A look-up in registers, two at a time, which is several times as fast as a gather."""
    f, half = index.function, len(table) // 2
    if half > _PERMUTED:
        return (index & half).equals(0).select(_permuted(table[:half], index), _permuted(table[half:], index))
    words = (", ".join(str(f.constant(U32, entry)) for entry in part) for part in (table[:half], table[half:]))
    low, high = (Value(f, U32.times(_PERMUTED), f"<{part}>") for part in words)
    return f.intrinsic("x86.avx512.vpermi2var.d.512", low.type, low, index, high)


def _joined(first: Value, second: Value) -> Value:
    padded = second.shuffle(second, [lane % second.type.lanes for lane in range(first.type.lanes)])
    return first.shuffle(padded, range(first.type.lanes + second.type.lanes))
