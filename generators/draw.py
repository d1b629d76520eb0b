"""What a generator is asked for, and the random draws that generators are built from."""

from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmaemu.arithmetic.formats import FP64, Codes, Format, Values
from mmaemu.arithmetic.rounding import saturate_to

Shape = tuple[int, ...]
Integers = NDArray[np.int64]
# a, b and c, each as raw codes or as float64 values that are still to be rounded into their format.
Drawn = tuple[NDArray[Any], NDArray[Any], NDArray[Any]]

POOL = 1 << 16


def lowest(fmt: Format) -> int:
    """The exponent of the smallest subnormal."""
    return fmt.min_exponent - fmt.fraction_bits


def as_codes(drawn: NDArray[Any], fmt: Format) -> Codes:
    if drawn.dtype.kind == "u":
        return drawn
    return fmt.encode(np.clip(drawn, -fmt.largest, fmt.largest) if fmt == FP64 else saturate_to(drawn, fmt))


@dataclass(frozen=True)
class Draw:
    """One case in the making. `block` and `aligned_bits` say where the edges of the unit under test lie."""

    m: int
    k: int
    n: int
    a: Format
    b: Format
    acc: Format
    block: int
    aligned_bits: int
    rng: np.random.Generator
    shrink: int = 0  # the exponent that block scales will take from each operand

    @property
    def operands(self) -> tuple[tuple[Format, int], tuple[Format, int]]:
        """Each operand's format and number of lines. A line is a row of a or a column of b, drawn as [lines, K]."""
        return (self.a, self.m), (self.b, self.n)

    def top(self, fmt: Format, same_signs: bool = False) -> int:
        """The highest exponent that operands can all have without their K products overflowing the accumulator."""
        growth = self.k.bit_length() if same_signs else (self.k.bit_length() + 1) // 2
        return max(min(fmt.max_exponent, (self.acc.max_exponent - 3 - growth) // 2), lowest(fmt))

    def between(self, low: Any, high: Any, shape: Shape) -> Integers:
        return self.rng.integers(np.minimum(low, high), high, shape, endpoint=True)

    def chance(self, probability: Any, shape: Shape) -> NDArray[np.bool_]:
        return self.rng.random(shape) < probability

    def signs(self, shape: Shape, negative: Any = 0.5) -> Values:
        return np.where(self.chance(negative, shape), -1.0, 1.0)

    def leaning_signs(self, lines: int) -> Values:
        """Lines that are all positive, all negative or mixed."""
        return self.signs((lines, self.k), self.between(0, 2, (lines, 1)) / 2)

    def numbers(self, exponents: Integers, signs: Values | None = None) -> Values:
        """Random significands at these exponents."""
        shape = exponents.shape
        return np.ldexp((1 + self.rng.random(shape)) * (self.signs(shape) if signs is None else signs), exponents)

    def accumulator(self, exponents: Any, zeros: float = 0.25) -> Values:
        """A c at these exponents, kept clear of overflow, with a share of signed zeros."""
        shape = (self.m, self.n)
        values = self.numbers(np.broadcast_to(np.minimum(exponents, self.acc.max_exponent - 2), shape))
        return values * ~self.chance(zeros, shape)

    def few(self, lines: int) -> Integers:
        """About one line in ten, so that whatever ruins them leaves most outputs alone."""
        return self.rng.permutation(lines)[: (lines + 4) // 10]

    def any_codes(self, fmt: Format, shape: Shape) -> Codes:
        return self.rng.integers(0, 1 << fmt.bits, shape, fmt.code_dtype)

    def gaussian(self, fmt: Format, deviation: float, shape: Shape) -> Codes:
        """Large arrays are sampled from a pool of rounded draws, which is many times faster than rounding each."""
        pool = as_codes(self.rng.standard_normal(min(prod(shape), POOL)) * deviation, fmt)
        if len(pool) == prod(shape):
            return pool.reshape(shape)
        codes = np.empty(prod(shape), fmt.code_dtype)
        for at in range(0, len(codes), POOL):
            piece = codes[at : at + POOL]
            picks = self.rng.bit_generator.random_raw(POOL // 4).view(np.uint16)
            pool.take(picks[: len(piece)], out=piece, mode="wrap")
        return codes.reshape(shape)
