"""Block steps as data: how a unit adds `block` products to its accumulator. Every backend is generated from these."""

from dataclasses import dataclass, replace
from numbers import Integral
from typing import Literal, get_args

from mmaemu.arithmetic.formats import Format

Rounding = Literal["toward_zero", "nearest_even"]

# Within these limits an aligned block sum is an integer below 2^53, which float64 and int64 both hold.
MAX_BLOCK = 256
MAX_ALIGNED_BITS = 40


def _require_between(step: object, name: str, low: int, high: int) -> None:
    """Check a field, and turn a NumPy integer into an int: kernels are generated from the fields' text."""
    value = getattr(step, name)
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an int, not {type(value).__name__}")
    object.__setattr__(step, name, value := int(value))
    if not low <= value <= high:
        raise ValueError(f"{name} must lie between {low} and {high}; got {value}")


def _require_multiple(block: int, of: int, why: str) -> None:
    if block % of:
        raise ValueError(f"block must be a multiple of {of} {why}; got {block}")


def _require_aligned(inner: object) -> None:
    if not isinstance(inner, Aligned):
        raise TypeError(f"inner must be an Aligned step, not {type(inner).__name__}")


@dataclass(frozen=True)
class Aligned:
    """NVIDIA's step: cut c and the products to `aligned_bits` below the largest exponent, add, and round once.

    The largest exponent is at least `floor`. The sum keeps `result_bits` fraction bits, or as many as the accumulator
    has if that is fewer.
    """

    block: int
    aligned_bits: int
    result_bits: int = 23
    rounding: Rounding = "toward_zero"
    floor: int | None = None

    def __post_init__(self) -> None:
        _require_between(self, "block", 1, MAX_BLOCK)
        _require_between(self, "aligned_bits", 1, MAX_ALIGNED_BITS)
        _require_between(self, "result_bits", 1, 23)
        if self.floor is not None:
            _require_between(self, "floor", -300, 127)
        if self.rounding not in get_args(Rounding):
            raise ValueError(f"rounding must be one of {get_args(Rounding)}; got {self.rounding!r}")

    def kept_bits(self, acc: Format) -> int:
        return min(self.result_bits, acc.fraction_bits)


@dataclass(frozen=True)
class LateAdd:
    """Chain `passes` inner blocks from +0, then add c by an IEEE addition in the accumulator's format.

    Neighbouring pairs of products are dealt to the passes in turn.
    """

    inner: Aligned
    passes: int = 1

    def __post_init__(self) -> None:
        _require_aligned(self.inner)
        _require_between(self, "passes", 1, MAX_BLOCK // self.inner.block)
        if self.passes > 1:
            _require_multiple(self.inner.block, 2, "to deal pairs to several passes")

    @property
    def block(self) -> int:
        return self.inner.block * self.passes

    def members(self, index: int) -> list[int]:
        """The positions within the block that pass `index` takes."""
        return [k for k in range(self.block) if k // 2 % self.passes == index]


@dataclass(frozen=True)
class Grouped:
    """Blackwell's FP4 step: `inner` applied to exact sums of `group` products, with their scales' exponents alone."""

    inner: Aligned
    group: int = 16

    def __post_init__(self) -> None:
        _require_aligned(self.inner)
        _require_between(self, "group", 1, 16)
        if 16 % self.group:
            raise ValueError(f"group must divide 16, so that its products share their scales; got {self.group}")
        if self.block > 64 or self.inner.aligned_bits > 36:
            raise ValueError(f"a Grouped step takes at most 64 products and 36 aligned_bits; got {self}")

    @property
    def block(self) -> int:
        return self.inner.block * self.group


@dataclass(frozen=True)
class Exact:
    """CDNA1's step: add c and the products exactly, and round once to nearest-even."""

    block: int

    def __post_init__(self) -> None:
        _require_between(self, "block", 1, 16)


@dataclass(frozen=True)
class Pairwise:
    """CDNA2's step: float32 products added as a tree, then c; every operation rounds and flushes subnormals."""

    block: int

    def __post_init__(self) -> None:
        _require_between(self, "block", 1, 32)
        if self.block.bit_count() != 1:
            raise ValueError(f"block must be a power of two to form a tree; got {self.block}")


@dataclass(frozen=True)
class Staged:
    """CDNA3's step: align and add the products alone, then meet c on a second grid and round to nearest-even.

    The products are summed in `lanes` interleaved sets. Their sum keeps `sum_bits` below the larger of its exponent
    and c's, and c keeps `aligned_bits`. A c more than `drop_c_below` binades below that exponent counts as zero.
    """

    block: int
    aligned_bits: int = 24
    sum_bits: int = 32
    lanes: int = 1
    drop_c_below: int | None = None

    def __post_init__(self) -> None:
        _require_between(self, "block", 1, 64)
        _require_between(self, "aligned_bits", 1, MAX_ALIGNED_BITS)
        _require_between(self, "sum_bits", max(self.aligned_bits, 26), MAX_ALIGNED_BITS)
        _require_between(self, "lanes", 1, self.block)
        _require_multiple(self.block, self.lanes, "to fill the lanes")
        if self.drop_c_below is not None:
            _require_between(self, "drop_c_below", 0, 300)


@dataclass(frozen=True)
class FmaChain:
    """One IEEE fused multiply-add for each product in turn, as in ordinary cores and in float32 and float64 units.

    `block` shows only where a chain is padded with +0, which turns a sum of -0 into +0. Longer blocks run faster.
    """

    block: int = 1

    def __post_init__(self) -> None:
        _require_between(self, "block", 1, 64)


Step = Aligned | LateAdd | Grouped | Exact | Pairwise | Staged | FmaChain


@dataclass(frozen=True)
class Arithmetic:
    """One instruction: a step with its formats. This is all that a compiled kernel is specialised on.

    `widen_to` is the format that the operands are converted to first, which gives their subnormals its exponents.
    Each block scale, of format `scale`, covers `scale_block` values along K. `nan_code` is the Unit's.
    """

    step: Step
    a: Format
    b: Format
    acc: Format
    widen_to: Format | None = None
    scale: Format | None = None
    scale_block: int = 0
    nan_code: int | None = None

    def output_format(self, out: Format) -> Format:
        """`out` as this hardware writes it: in the accumulator's format, a NaN is the instruction's own."""
        return replace(out, chosen_nan=self.nan_code) if self.nan_code is not None and out == self.acc else out

    def min_exponent(self, operand: Format) -> int:
        """The lowest exponent that a nonzero value of `operand` can count as."""
        return (self.widen_to or operand).min_exponent
