"""A call reduced to what a backend needs: the instruction, the sizes, the order along K and the epilogue."""

from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from typing import Generic, Literal, NamedTuple, TypeVar

from mmaemu.arithmetic.epilogue import Epilogue
from mmaemu.arithmetic.formats import FP64, Format
from mmaemu.arithmetic.order import Order
from mmaemu.arithmetic.steps import Arithmetic
from mmaemu.hardware.preset import Preset

Array = TypeVar("Array")
Shape = tuple[int, ...]
Form = Literal["sparse", "half c"]

# The families of GPU kernels, fastest first. Which of equal rank is faster depends on the card, so they are timed.
# Each method's record names its family. They are listed here so that checking a backend's name loads no CUDA.
FAMILY_RANKS = (("native",), ("tensor", "fma"), ("wide", "plain"))
FAMILIES = tuple(family for rivals in FAMILY_RANKS for family in rivals)[::-1]  # slowest first


class Operands(NamedTuple, Generic[Array]):
    """A call's arrays. Each broadcasts, by NumPy's rules, to the plan's batch followed by the shape given here."""

    a: Array  # [M, K]
    b: Array  # [K, N]
    c: Array | None = None  # [M, N], in the accumulator's format
    block_a: Array | None = None  # [M, K / scale_block], the instruction's own scales
    block_b: Array | None = None  # [K / scale_block, N]
    scale_a: Array | None = None  # [M / epilogue.rows, runs or 1], float32
    scale_b: Array | None = None  # [runs or 1, N / epilogue.columns], float32
    bias: Array | None = None  # [M, N], in the plan's bias format
    scale_result: Array | None = None  # [M, N], float32


@dataclass(frozen=True, eq=False)
class Plan:
    """Everything about a call but its data. Plans are cached, so backends may remember things by their identity."""

    arithmetic: Arithmetic
    batch: Shape
    m: int
    n: int
    order: Order
    out: Format
    epilogue: Epilogue = field(default=Epilogue())
    bias: Format | None = None
    preset: Preset | None = None  # the caller's, which a backend's short name must match; no backend reads it
    form: Form | None = None  # a call that dispatch makes of other plans: see forms.py

    @property
    def k(self) -> int:
        return self.order.k

    @cached_property
    def shape(self) -> Shape:
        return (*self.batch, self.m, self.n)

    @cached_property
    def is_float64(self) -> bool:
        """Each backend has a small kernel of its own for these: one chain, with no parts and no epilogue."""
        return self.arithmetic.acc == FP64

    @property
    def keeps_c(self) -> bool:
        """Whether nothing is done to c, if there is one, so that the result is its codes: NaN payloads included."""
        same_format = self.out.dtype == self.arithmetic.acc.dtype
        return self.k == 0 and same_format and not self.epilogue.ending

    @property
    def products(self) -> int:
        return prod(self.shape) * self.k
