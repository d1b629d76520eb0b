"""The float32 steps between attention's two products, as each library's kernel takes them.

A kernel visits a row's keys a tile at a time. It keeps the largest score so far, the sum of the weights and the output,
and shrinks the last two whenever the first grows. Every method here is a formula that all backends run.

Four threads share a row: lane t holds the keys 8j + 2t and 8j + 2t + 1, and adds their weights in that order.
"""

from dataclasses import dataclass
from math import e, inf, log, log2
from typing import Literal

import numpy as np

from mmaemu.arithmetic import sfu
from mmaemu.arithmetic.expressions import Expr, fma, where, with_sign_of
from mmaemu.arithmetic.functions import exp2f, expf, logf

LANES = 4
WARP_KEYS = 32
MOST_PARTS = 128
_LOG2_E = log2(e)


@dataclass(frozen=True)
class Softmax:
    """Where one kernel rounds.

    scaling     "folded": a score is multiplied by scale * log2(e). "fused": by the scale, in one rounding with the
                mask, then by log2(e). "stepwise": the same in three roundings. "late": "folded" after the maximum.
    summing     "tiles": each lane adds up a tile, then joins that to its sum. "running": it adds each weight straight
                to its sum. "warps": all lanes add up 32 keys, then join that to the row's one sum.
    fast_math   Whether it calls the special-function unit bare, and flushes subnormal results to zero.
    restarts    Whether each tile's second product is a chain from +0, and not the shrunk output's continuation.
    """

    scaling: Literal["folded", "fused", "stepwise", "late"]
    summing: Literal["tiles", "running", "warps"]
    fast_math: bool = False
    restarts: bool = False

    def factor(self, scale: float) -> float:
        """What `score`, `weight` and `shrink` multiply by, for a float32 scale."""
        if self.scaling in ("fused", "stepwise"):
            return scale
        return float(np.float32(scale * (_LOG2_E if self.scaling == "late" else float(np.float32(_LOG2_E)))))

    def stretch(self, tile: int) -> int:
        """Keys whose weights the lanes add up before they turn to the row's sum."""
        return WARP_KEYS if self.summing == "warps" else tile

    def score(self, product: Expr, bias: Expr, factor: Expr) -> Expr:
        """Only "fused" and "stepwise" kernels take a mask. Without one, `bias` is zero."""
        match self.scaling:
            case "folded":
                return product * factor
            case "fused":
                return fma(product, factor, bias) * _LOG2_E
            case "stepwise":
                return (product * factor + bias) * _LOG2_E
        return product

    def exponent(self, score: Expr, top: Expr, factor: Expr) -> Expr:
        level = where(top.equals(-inf), 0, top)
        return score * factor - level * factor if self.scaling == "late" else score - level

    def drop(self, old_top: Expr, top: Expr, factor: Expr, guarded: Expr) -> Expr:
        """The exponent of `shrink`. Unless `guarded`, a row whose scores are all -Inf so far turns to NaN."""
        drop = old_top - where(top.equals(-inf) & guarded, 0, top)
        return drop * factor if self.scaling == "late" else drop

    def power(self, x: Expr) -> Expr:
        return sfu.ex2(x) if self.fast_math else exp2f(x)

    def weight(self, score: Expr, top: Expr, factor: Expr) -> Expr:
        return self.power(self.exponent(score, top, factor))

    def shrink(self, old_top: Expr, top: Expr, factor: Expr, guarded: Expr) -> Expr:
        return self.power(self.drop(old_top, top, factor, guarded))

    def open_sum(self, total: Expr, shrink: Expr, first: Expr) -> Expr:
        """What a lane adds the rest of its weights to."""
        return fma(total, shrink, first) if self.summing == "running" else first

    def close_sum(self, total: Expr, shrink: Expr, added: Expr) -> Expr:
        """For "warps", `added` is that of all lanes, and only a tile's first 32 keys shrink the total."""
        if self.summing == "running":
            return added
        return fma(total, shrink, added) if self.summing == "tiles" else total * shrink + added

    def across_lanes(self, s0: Expr, s1: Expr, s2: Expr, s3: Expr) -> Expr:
        return (s0 + s2) + (s1 + s3) if self.summing == "running" else (s0 + s1) + (s2 + s3)

    def shrunk(self, out: Expr, shrink: Expr) -> Expr:
        """Where the next tile's chain starts."""
        return self._flushed(self._flushed(out) * shrink)

    def joined(self, earlier: Expr, shrink: Expr, chain: Expr) -> Expr:
        """If it `restarts`: the output after a tile that is not the last."""
        return fma(earlier, shrink, chain)

    def reciprocal(self, total: Expr) -> Expr:
        divisor = where(total.equals(0), 1, total)
        return sfu.rcp(divisor) if self.fast_math else 1 / divisor

    def result(self, earlier: Expr, shrink: Expr, chain: Expr, reciprocal: Expr) -> Expr:
        """From the last tile's chain. Only a kernel that `restarts` has any earlier output left to add."""
        if self.restarts:
            return fma(reciprocal, chain, reciprocal * shrink * earlier)
        return self.shrunk(chain, reciprocal)

    def _flushed(self, x: Expr) -> Expr:
        return where(abs(x) < sfu.SMALLEST_NORMAL, with_sign_of(x.like(0), x), x) if self.fast_math else x


def larger(x: Expr, y: Expr) -> Expr:
    """A NaN may win or lose: either way, its weight makes the whole row NaN."""
    return where(x > y, x, y)


# FlashAttention may split the keys into parts. It then weighs each part's result by the logarithm of its sum.


def part_logarithm(top: Expr, total: Expr, scale: Expr) -> Expr:
    return where(total > 0, fma(top, scale, sfu.lg2(total) * log(2)), -inf)


def part_weight(logarithm: Expr, level: Expr) -> Expr:
    """`level` is first the largest of the parts' logarithms, and then the `whole_logarithm` of those weights."""
    return expf(logarithm - where(level.equals(-inf), 0, level))


def whole_logarithm(total: Expr, top: Expr) -> Expr:
    return where(total > 0, logf(total) + top, inf)
