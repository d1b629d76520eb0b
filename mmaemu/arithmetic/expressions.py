"""The few operations in which a formula is written once, for NumPy, LLVM and CUDA C++ to run.

A formula is a Python function of `Expr`s. Each operator is one IEEE or wrapping integer operation, which no engine
fuses or reorders. Only the bits of a NaN differ between engines, until `codes.narrow` gives it the card's.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

Lane: TypeAlias = np.dtype[Any]
BOOL, U8, U16, U32, I32, I64, F32, F64 = map(np.dtype, ("?", "u1", "u2", "u4", "i4", "i8", "f4", "f8"))

Operand: TypeAlias = "Expr | float"


class Engine(ABC):
    """Carries out operations, or writes code that will."""

    @abstractmethod
    def constant(self, number: np.generic) -> Any: ...

    @abstractmethod
    def apply(self, operation: str, result: Lane, *operands: "Expr") -> Any:
        """`operation` is one of the names that `Expr` passes."""

    @abstractmethod
    def look_up(self, table: tuple[int, ...], index: "Expr") -> Any: ...

    @abstractmethod
    def rarely(self, condition: "Expr", chosen: Callable[[], "Expr"], otherwise: "Expr") -> Any: ...


def _operator(operation: str, result: Lane | None = None, swapped: bool = False) -> Callable[["Expr", Operand], "Expr"]:
    def method(self: "Expr", other: Operand) -> "Expr":
        first, second = (self.like(other), self) if swapped else (self, self.like(other))
        return first.apply(operation, second, result=result)

    return method


class Expr:
    """One value for each element. A Python number that meets it takes its type.

    Comparisons are false where either side is NaN. A shift's count must be below the number of bits.
    """

    def __init__(self, engine: Engine, lane: Lane, raw: Any) -> None:
        self.engine, self.lane, self.raw = engine, lane, raw

    def __bool__(self) -> bool:
        raise TypeError("a formula cannot branch on a value; use where")

    __add__ = __radd__ = _operator("add")
    __mul__ = __rmul__ = _operator("multiply")
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", swapped=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", swapped=True)
    __and__, __or__, __xor__ = _operator("bitwise_and"), _operator("bitwise_or"), _operator("bitwise_xor")
    __lshift__, __rshift__ = _operator("left_shift"), _operator("right_shift")
    __lt__, __gt__ = _operator("less", BOOL), _operator("less", BOOL, swapped=True)
    __le__, __ge__ = _operator("less_equal", BOOL), _operator("less_equal", BOOL, swapped=True)
    equals = _operator("equal", BOOL)

    def __invert__(self) -> "Expr":
        return self ^ -1

    def __neg__(self) -> "Expr":
        return (self.bits ^ 1 << 31).view(F32) if self.lane == F32 else 0 - self

    def __abs__(self) -> "Expr":
        return (self.bits & 0x7FFFFFFF).view(F32)

    @property
    def bits(self) -> "Expr":
        return self.view(U32)

    @property
    def is_nan(self) -> "Expr":
        return ~self.equals(self)

    def sqrt(self) -> "Expr":
        return self.apply("sqrt")

    def floor(self) -> "Expr":
        return self.apply("floor")

    def rint(self) -> "Expr":
        return self.apply("rint")

    def to(self, lane: Lane) -> "Expr":
        """As C converts. A float that the integer type cannot hold gives any value, which must be selected away."""
        return self if lane == self.lane else self.apply("convert", result=lane)

    def view(self, lane: Lane) -> "Expr":
        return self if lane == self.lane else self.apply("view", result=lane)

    def look_up(self, table: tuple[int, ...]) -> "Expr":
        """The 32-bit entry at this index, which must be in range even where the result is selected away."""
        return Expr(self.engine, U32, self.engine.look_up(table, self))

    def like(self, other: Operand, lane: Lane | None = None) -> "Expr":
        """`other` with this value's type, or with `lane`."""
        lane = lane or self.lane
        if isinstance(other, Expr):
            assert other.lane == lane, f"{other.lane} meets {lane}"
            return other
        return Expr(self.engine, lane, self.engine.constant(np.array([other]).astype(lane)[0]))

    def apply(self, operation: str, *others: "Expr", result: Lane | None = None) -> "Expr":
        lane = result or self.lane
        return Expr(self.engine, lane, self.engine.apply(operation, lane, self, *others))


def fma(x: Operand, y: Operand, z: Operand) -> Expr:
    """x * y + z in float32, rounded once."""
    known = next(each for each in (x, y, z) if isinstance(each, Expr))
    return known.like(x).apply("fma", known.like(y), known.like(z))


def where(condition: Expr, chosen: Operand, otherwise: Operand) -> Expr:
    """Two Python numbers give float32."""
    lane = next((each.lane for each in (chosen, otherwise) if isinstance(each, Expr)), F32)
    return condition.apply("where", condition.like(chosen, lane), condition.like(otherwise, lane), result=lane)


def rarely(condition: Expr, chosen: Callable[[], Expr], otherwise: Expr) -> Expr:
    """`where`, for a costly choice that is skipped unless some element needs it."""
    return Expr(otherwise.engine, otherwise.lane, otherwise.engine.rarely(condition, chosen, otherwise))


def with_sign_of(magnitude: Expr, x: Expr) -> Expr:
    return (abs(magnitude).bits | x.bits & 1 << 31).view(F32)


def word(bits: int) -> float:
    """The float32 with these bits."""
    return float(np.uint32(bits).view(F32))
