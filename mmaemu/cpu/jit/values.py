"""Typed scalars and vectors whose operators write LLVM instructions, so that kernels read like NumPy.

A vector may be several registers wide: LLVM splits it for the target. No instruction carries a fast-math flag, so
LLVM neither fuses nor reorders floating-point operations.
"""

import struct
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeAlias

if TYPE_CHECKING:
    from mmaemu.cpu.jit.function import Function


class Type(NamedTuple):
    kind: Literal["signed", "unsigned", "float"]
    bits: int
    lanes: int = 1

    def __str__(self) -> str:
        lane = {16: "half", 32: "float", 64: "double"}[self.bits] if self.kind == "float" else f"i{self.bits}"
        return lane if self.lanes == 1 else f"<{self.lanes} x {lane}>"

    @property
    def suffix(self) -> str:
        """How the names of intrinsics spell this type."""
        return f"v{self.lanes}" * (self.lanes > 1) + f"{'f' if self.kind == 'float' else 'i'}{self.bits}"

    @property
    def size(self) -> int:
        return self.bits * self.lanes // 8

    def times(self, lanes: int) -> "Type":
        return self._replace(lanes=lanes)

    def literal(self, number: float) -> str:
        if self.kind == "float":
            lane = "0x" + struct.pack(">d", number).hex()
        else:
            half = 1 << self.bits - 1
            lane = str((int(number) + half) % (2 * half) - half)
        return lane if self.lanes == 1 else f"splat ({self.times(1)} {lane})"


def unsigned(bits: int, lanes: int = 1) -> Type:
    return Type("unsigned", bits, lanes)


BOOL, U8, U16, U32 = map(unsigned, (1, 8, 16, 32))
I16, I32, I64 = (Type("signed", bits) for bits in (16, 32, 64))
F16, F32, F64 = (Type("float", bits) for bits in (16, 32, 64))

Operand: TypeAlias = "Value | float"


class Value:
    """The result of an instruction. Numbers and scalars that meet a vector are repeated across its lanes."""

    def __init__(self, function: "Function", type_: Type, name: str) -> None:
        self.function, self.type, self.name = function, type_, name

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("a kernel's value is not known while it is being written; use Function.when")

    def __add__(self, other: Operand) -> "Value":
        if self.type == I64 and isinstance(other, Displaced):
            return other + self
        return self._binary(other, "add", float="fadd")

    def __sub__(self, other: Operand) -> "Value":
        return self._binary(other, "sub", float="fsub")

    def __rsub__(self, other: Operand) -> "Value":
        return self.like(other) - self

    def __mul__(self, other: Operand) -> "Value":
        return self._binary(other, "mul", float="fmul")

    def __floordiv__(self, other: Operand) -> "Value":
        """Of counts, which are never negative; `%` likewise."""
        return self._binary(other, "udiv")

    def __mod__(self, other: Operand) -> "Value":
        return self._binary(other, "urem")

    def __and__(self, other: Operand) -> "Value":
        return self._binary(other, "and")

    def __or__(self, other: Operand) -> "Value":
        return self._binary(other, "or")

    def __xor__(self, other: Operand) -> "Value":
        return self._binary(other, "xor")

    def __invert__(self) -> "Value":
        return self ^ -1

    def __lshift__(self, other: Operand) -> "Value":
        return self._binary(other, "shl")

    def __rshift__(self, other: Operand) -> "Value":
        return self._binary(other, "lshr", signed="ashr")

    def __abs__(self) -> "Value":
        return self.intrinsic("fabs")

    def __lt__(self, other: Operand) -> "Value":
        return self._compare(other, "lt")

    def __le__(self, other: Operand) -> "Value":
        return self._compare(other, "le")

    def __gt__(self, other: Operand) -> "Value":
        return self._compare(other, "gt")

    def __ge__(self, other: Operand) -> "Value":
        return self._compare(other, "ge")

    def equals(self, other: Operand) -> "Value":
        return self._compare(other, "eq")

    def differs(self, other: Operand) -> "Value":
        """Like every comparison here, false where either side is NaN."""
        return self._compare(other, "ne")

    def ceil_div(self, other: Operand) -> "Value":
        return (self + other - 1) // other

    def min(self, other: Operand) -> "Value":
        return self.intrinsic(f"{self.type.kind[0]}min", other)

    def max(self, other: Operand) -> "Value":
        return self.intrinsic(f"{self.type.kind[0]}max", other)

    def any(self) -> "Value":
        return self.function.intrinsic(f"vector.reduce.or.{self.type.suffix}", BOOL, self)

    def select(self, chosen: "Value", otherwise: Operand) -> "Value":
        return self.function.emit(chosen.type, f"select {self}, {chosen}, {chosen.like(otherwise)}")

    def intrinsic(self, name: str, *others: Operand) -> "Value":
        return self.function.intrinsic(f"{name}.{self.type.suffix}", self.type, self, *map(self.like, others))

    def like(self, other: Operand) -> "Value":
        """`other` with this value's type."""
        if not isinstance(other, Value):
            return self.function.constant(self.type, other)
        other = other.repeat(self.type.lanes)
        assert other.type == self.type, f"{other.type!r} meets {self.type!r}"
        return other

    def repeat(self, lanes: int) -> "Value":
        if lanes == self.type.lanes:
            return self
        wide = self.type.times(lanes)
        first = self.function.emit(wide, f"insertelement {wide} poison, {self}, i32 0")
        return first.shuffle(first, [0] * lanes)

    def shuffle(self, other: "Value", picks: Sequence[int]) -> "Value":
        """The lanes numbered `picks` of this vector followed by `other`."""
        mask = f"<{len(picks)} x i32> <{', '.join(f'i32 {pick}' for pick in picks)}>"
        return self.function.emit(self.type.times(len(picks)), f"shufflevector {self}, {other}, {mask}")

    def to(self, lane: Type) -> "Value":
        """Widen or narrow each lane, from integer to integer or from float to float."""
        if lane.bits == self.type.bits:
            return self.view(lane)
        opcodes = {"float": ("fptrunc", "fpext"), "signed": ("trunc", "sext"), "unsigned": ("trunc", "zext")}
        narrow, widen = opcodes[self.type.kind]
        result = lane.times(self.type.lanes)
        return self.function.emit(result, f"{narrow if lane.bits < self.type.bits else widen} {self} to {result}")

    def convert(self, lane: Type) -> "Value":
        """From float to signed integer, cutting toward zero; or back, rounding as the processor's mode says.

        A lane that no integer holds comes out as any number.
        """
        result = lane.times(self.type.lanes)
        converted = self.function.emit(result, f"{'sitofp' if lane.kind == 'float' else 'fptosi'} {self} to {result}")
        return self.function.emit(result, f"freeze {converted}")

    def view(self, lane: Type) -> "Value":
        """The same bits as lanes of another type."""
        result = lane.times(self.type.size * 8 // lane.bits)
        return self.function.emit(result, f"bitcast {self} to {result}")

    @property
    def bits(self) -> "Value":
        return self.view(unsigned(self.type.bits))

    def _binary(self, other: Operand, opcode: str, **by_kind: str) -> "Value":
        if isinstance(other, Value) and other.type.lanes > self.type.lanes:
            return self.repeat(other.type.lanes)._binary(other, opcode, **by_kind)
        return self.function.emit(self.type, f"{by_kind.get(self.type.kind, opcode)} {self}, {self.like(other).name}")

    def _compare(self, other: Operand, relation: str) -> "Value":
        if self.type.kind == "float":
            opcode = "fcmp o"
        else:
            opcode = "icmp " if relation in ("eq", "ne") else f"icmp {self.type.kind[0]}"
        return self.function.emit(BOOL.times(self.type.lanes), f"{opcode}{relation} {self}, {self.like(other).name}")


class Displaced(Value):
    """A 64-bit integer whose constant term is kept apart through sums and multiples.

    Addresses in an unrolled loop then share a register. Otherwise LLVM gives each one a counter, and runs out.
    """

    def __init__(self, function: "Function", base: Value | None, offset: int) -> None:
        self._base, self._offset = base, offset
        name = I64.literal(offset) if base is None else base._binary(offset, "add").name
        super().__init__(function, I64, name)

    @staticmethod
    def parts(number: Operand) -> tuple[Value | None, int]:
        if isinstance(number, Displaced):
            return number._base, number._offset
        return (number, 0) if isinstance(number, Value) else (None, int(number))

    def __add__(self, other: Operand) -> Value:
        if isinstance(other, Value) and other.type != I64:
            return super().__add__(other)
        base, offset = self.parts(other)
        if self._base is not None:
            base = self._base if base is None else self._base + base
        return Displaced(self.function, base, self._offset + offset)

    def __mul__(self, other: Operand) -> Value:
        if isinstance(other, Value):
            return super().__mul__(other)
        return Displaced(self.function, None if self._base is None else self._base * other, self._offset * int(other))
