"""How one instruction is computed on one target: the method, the lanes, and where packed operands lie."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple, assert_never

from mmaemu.arithmetic.formats import BF16, E4M3, E5M2, FP16, FP32, Format
from mmaemu.arithmetic.order import ceil_div
from mmaemu.arithmetic.steps import Aligned, Arithmetic, Exact, FmaChain, Grouped, LateAdd, Pairwise, Staged, Step
from mmaemu.cpu.jit.target import Target
from mmaemu.cpu.jit.values import F32, F64, U8, U16, U32, Type, unsigned

PANEL_ROWS = 16
PANEL_VECTORS = 4  # so that one register holds a panel's exponents

LOWEST_ORDINARY = -101  # from this exponent up, the grids of `one_row.py` are normal in float32

Method = Literal["integers", "one_fma", "step_for_step"]  # the fastest first, among those that suit an instruction


class Needs(NamedTuple):
    """What a step asks of the packed operands."""

    lane: Type  # of the method that goes step for step
    exponents: bool
    sets: int = 1  # a block's products fall into this many sets, each with a largest exponent of its own
    dealt: int = 1  # how many neighbours go to one set before the next has its turn
    flushes: bool = False  # whether subnormal operands count as +0
    own_exponents: bool = True  # False if only the block scales' exponents count


def needs_of(step: Step) -> Needs:
    match step:
        case Aligned():
            return Needs(F64, exponents=True)
        case LateAdd():
            return Needs(F64, exponents=True, sets=step.passes, dealt=2)
        case Grouped():
            return Needs(F64, exponents=True, own_exponents=False)
        case Exact():
            return Needs(F64, exponents=False)
        case Pairwise():
            return Needs(F32, exponents=False, flushes=True)
        case Staged():
            return Needs(F64, exponents=True, sets=step.lanes)
        case FmaChain():
            return Needs(F32, exponents=False)
    assert_never(step)


@dataclass(frozen=True)
class Packing:
    """One block of a panel, set after set. A set holds its members' values, their exponents, then sign planes.

    A plane has one bit a member, and planes come in pairs: the positive members, then the negative ones.
    """

    value: Type
    exponent: Type
    members: int
    exponent_count: int
    plane_count: int
    sets: int

    @property
    def exponents_at(self) -> int:
        return self.members * self.value.size

    @property
    def planes_at(self) -> int:
        return self.exponents_at + self.exponent_count * self.exponent.size

    @property
    def set_size(self) -> int:
        return self.planes_at + 2 * self.plane_count * self.exponent.size

    @property
    def size(self) -> int:
        return self.sets * self.set_size


@dataclass(frozen=True)
class KernelSpec:
    """Vectors run across the columns of b, a panel at a time. Rows of a are read one scalar at a time."""

    arithmetic: Arithmetic
    target: Target
    method: Method
    vectors: int = PANEL_VECTORS  # registers across a panel; fewer suit tiny matrices
    one_row: bool = False  # whether each task has only one

    @property
    def is_exact(self) -> bool:
        """Whether the method can compute this instruction on this target."""
        match self.method:
            case "integers":
                return self._fits_integers()
            case "one_fma":
                return self.target.has_fma and isinstance(self.arithmetic.step, Aligned | LateAdd)
            case "step_for_step":
                return True
        assert_never(self.method)

    @property
    def has_shortcut(self) -> bool:
        """Whether `one_row.py` is tried first."""
        arithmetic, step, fmt = self.arithmetic, self.arithmetic.step, self.arithmetic.a
        return (
            self.one_row
            and isinstance(step, Aligned)
            and not self.step_for_step
            and fmt in (E4M3, E5M2, FP16, BF16)
            and (arithmetic.b, arithmetic.acc, arithmetic.scale) == (fmt, FP32, None)
            and arithmetic.min_exponent(fmt) == fmt.min_exponent
            and step.rounding == "toward_zero"
            and step.block in (4, 8, 16, 32)
            and step.aligned_bits <= 25
            and 4 * step.block << step.aligned_bits <= 2**31  # the products' sum fits 32 bits
            and (step.floor is None or step.floor <= LOWEST_ORDINARY)
        )

    @cached_property
    def needs(self) -> Needs:
        return needs_of(self.arithmetic.step)

    @property
    def one_fma(self) -> bool:
        return self.method == "one_fma"

    @property
    def step_for_step(self) -> bool:
        """The other methods run with the processor rounding toward zero."""
        return self.method == "step_for_step"

    @cached_property
    def lane(self) -> Type:
        if self.one_fma:
            return F32 if self._fits_float32() else F64
        return F32 if self.method == "integers" else self.needs.lane

    @property
    def adapts_c(self) -> bool:
        """Whether a c that starts a chain could be -0, or too large or too precise for the lanes."""
        return self.one_fma and self.lane == F32

    @property
    def columns(self) -> int:
        return self.vectors * self.target.vector_bytes // self.lane.size

    @property
    def strip_rows(self) -> int:
        """Rows whose sums fill half the registers together; with their scales, for the integer method."""
        per_row = self.vectors * (1 if self.one_fma else 2)
        return 1 if self.step_for_step or self.one_row else min(self.target.registers // (2 * per_row), 4)

    @property
    def exponent(self) -> Type:
        return U8 if self.lane == F32 else U16

    @property
    def rows_together(self) -> int:
        """How many rows' exponents or planes one load spreads over a register. They take neighbouring lanes."""
        return 2 if self.one_fma and not self.one_row else 1

    @property
    def members(self) -> int:
        return self.arithmetic.step.block // self.needs.sets

    @cached_property
    def a(self) -> Packing:
        """Exponents and planes are repeated to fill 32 bits, which a load can spread over a register unaided."""
        return self._packing(PANEL_ROWS, U32)

    @cached_property
    def b(self) -> Packing:
        """Exponents and planes are repeated for each of `rows_together`."""
        return self._packing(self.columns, unsigned(self.exponent.bits * self.rows_together))

    def work_size(self, rows: int, blocks: int) -> int:
        """Bytes for one block of b, the sums of one panel, and all of a."""
        return self.b.size + rows * self.b.value.size + ceil_div(rows, PANEL_ROWS) * blocks * self.a.size

    def exponent_range(self, fmt: Format) -> tuple[int, int]:
        """The lowest and highest exponents that a nonzero operand counts as, with its block scale, NaN or not."""
        arithmetic = self.arithmetic
        low = max(arithmetic.min_exponent(fmt), fmt.min_exponent - fmt.fraction_bits)
        low, high = (low, fmt.max_exponent + 1) if self.needs.own_exponents else (0, 0)
        if arithmetic.scale:
            return low + arithmetic.scale.min_exponent, high + arithmetic.scale.max_exponent + 1
        return low, high

    @cached_property
    def product_range(self) -> tuple[int, int]:
        (a_low, a_high), (b_low, b_high) = self._ranges
        return a_low + b_low, a_high + b_high

    @cached_property
    def span(self) -> int:
        """Packed exponents count up from this, and a zero has 0. So a sum that includes a zero is under 2 * span."""
        return max(high - low for low, high in self._ranges) + 1

    @property
    def packed_special(self) -> int:
        """The packed exponent of NaN and Inf in the integer method, above any sum of two others."""
        return 4 * self.span

    def packed_product(self, exponent: int) -> int:
        """The sum of two packed exponents for a product with this exponent."""
        return exponent - self.product_range[0] + 2 * self.span

    @property
    def nudge_bits(self) -> int:
        """A product times 2^-nudge_bits is less than both its own last place and its grid's."""
        a, b = self.arithmetic.a, self.arithmetic.b
        return max(self.aligned.aligned_bits + 2, a.fraction_bits + b.fraction_bits + 2)

    @property
    def aligned(self) -> Aligned:
        step = self.arithmetic.step
        assert isinstance(step, Aligned | LateAdd | Grouped)
        return step if isinstance(step, Aligned) else step.inner

    @property
    def _ranges(self) -> list[tuple[int, int]]:
        return [self.exponent_range(fmt) for fmt in (self.arithmetic.a, self.arithmetic.b)]

    def _packing(self, lanes: int, exponent: Type) -> Packing:
        exponents = self.members if self.needs.exponents else 0
        planes = ceil_div(self.members, self.exponent.bits) if self.one_fma else 0
        return Packing(self.lane.times(lanes), exponent.times(lanes), self.members, exponents, planes, self.needs.sets)

    def _fits_float32(self) -> bool:
        """Whether the one-FMA method is exact in float32. In float64 it is for every step that can be described."""
        arithmetic, step = self.arithmetic, self.aligned
        return (
            isinstance(arithmetic.step, Aligned)
            and (4 * step.block + 3 << step.aligned_bits) + step.block < 1 << 22  # the sum stays in the anchor's binade
            and arithmetic.a.fraction_bits + self.nudge_bits <= FP32.fraction_bits  # a nudged operand is exact
            and step.block < 256  # counts fit in bytes
            and self.span <= 64  # and so do sums of exponents
            and (step.floor or 0) <= 32
            and (arithmetic.acc != FP32 or step.rounding == "toward_zero")  # nothing overflows
        )

    def _fits_integers(self) -> bool:
        arithmetic, step, acc = self.arithmetic, self.arithmetic.step, self.arithmetic.acc
        return (
            isinstance(step, Aligned)
            and 4 * step.block + 2 << step.aligned_bits <= 1 << 31  # the sum fits 32 bits
            and 2 * self.packed_special < 256  # exponents fit in bytes, so products are exact and normal in float32
            and arithmetic.scale is None
            and (acc != FP32 or step.rounding == "toward_zero")  # the conversion to float32 is the rounding
            # With no products, c comes through whole.
            and min(step.aligned_bits, step.result_bits) >= FP32.fraction_bits
            and (step.floor is None or step.floor <= acc.min_exponent)
        )
