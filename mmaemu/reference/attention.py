"""Attention in NumPy: the reference's matmul and the softmax's formulas, a tile of keys at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from itertools import product
from math import gcd

import numpy as np
from numpy.typing import NDArray

from mmaemu.arithmetic.expressions import fma
from mmaemu.arithmetic.formats import FP32, Codes
from mmaemu.arithmetic.order import Order
from mmaemu.arithmetic.rounding import round_to
from mmaemu.arithmetic.softmax import LANES, part_logarithm, part_weight, whole_logarithm
from mmaemu.plans.attention import AttentionOperands, AttentionPlan
from mmaemu.plans.matmul import Operands, Plan
from mmaemu.reference import matmul
from mmaemu.reference.expressions import evaluate
from mmaemu.runtime.floatmode import ieee_defaults

Floats = NDArray[np.float32]

MOST_QUERIES, MOST_ROWS = 128, 1024  # at a time


def run(plan: AttentionPlan, operands: AttentionOperands[Codes]) -> Codes:
    sizes, (q, k, v, mask) = plan.sizes, operands
    out = np.empty(plan.shape, plan.out.code_dtype)
    mask = None if mask is None else np.broadcast_to(mask, (*plan.shape[:3], sizes.keys))
    with ieee_defaults(), np.errstate(all="ignore"):
        for index in _pieces(plan):
            member, heads, queries = index
            shared = member, np.arange(sizes.heads)[heads] // sizes.group
            rows = Rows(plan, q[index], k, v, shared, None if mask is None else mask[index], queries.start)
            out[index] = rows.narrowed(rows.result())
    return out


def _pieces(plan: AttentionPlan) -> Iterator[tuple[int, slice, slice]]:
    """Queries that visit the same keys, in some heads of one member of the batch."""
    sizes, queries = plan.sizes, gcd(plan.walk.reach, MOST_QUERIES)
    heads = MOST_ROWS // min(queries, sizes.queries)
    for member, head, query in product(
        range(sizes.batch), range(0, sizes.heads, heads), range(0, sizes.queries, queries)
    ):
        yield member, slice(head, head + heads), slice(query, query + queries)


@dataclass(frozen=True)
class Rows:
    """Its arrays are [head, query, ...]. `shared` picks each head's k and v."""

    plan: AttentionPlan
    q: Codes
    k: Codes
    v: Codes
    shared: tuple[int, NDArray[np.intp]]
    mask: Codes | None
    first_query: int

    def result(self) -> Floats:
        results, logarithms = zip(*map(self._part, range(self.plan.parts)), strict=True)
        if self.plan.parts == 1:
            return results[0]
        top, combiners = np.max(logarithms, axis=0), self.plan.walk.combiners
        weights = [evaluate(part_weight, logarithm, top) for logarithm in logarithms]
        sums = [reduce(np.add, weights[thread::combiners], np.zeros_like(top)) for thread in range(combiners)]
        while half := len(sums) // 2:
            sums = [low + high for low, high in zip(sums[:half], sums[half:], strict=True)]
        whole, out = evaluate(whole_logarithm, sums[0], top), np.zeros_like(results[0])
        for result, logarithm in zip(results, logarithms, strict=True):
            out = evaluate(fma, evaluate(part_weight, logarithm, whole), result, out)
        return out

    def narrowed(self, x: Floats) -> Codes:
        return self.plan.out.encode(round_to(x.astype(np.float64), self.plan.out))

    def _part(self, part: int) -> tuple[Floats, Floats]:
        """Its result, and the logarithm by which that is weighed against other parts."""
        plan, softmax, factor = self.plan, self.plan.walk.softmax, np.array(self.plan.factor, np.float32)
        shrink, sums, chain = (np.zeros((*self.q.shape[:2], n), np.float32) for n in (1, LANES, plan.sizes.value_dim))
        top, earlier = shrink - np.inf, chain
        for step, keys in enumerate(plan.tiles(part, plan.visited(self.first_query))):
            if softmax.restarts:
                earlier = evaluate(softmax.joined, earlier, shrink, chain)
            scores = self._scores(keys, factor)
            old_top, top = top, np.maximum(top, scores.max(axis=-1, keepdims=True))
            shrink = evaluate(softmax.shrink, old_top, top, factor, np.array(step < plan.walk.guarded))
            weights = evaluate(softmax.weight, scores, top, factor)
            sums = self._added(sums, shrink, weights)
            start = None if softmax.restarts else evaluate(softmax.shrunk, chain, shrink)
            chain = self._product(self.narrowed(weights), self._tile_of(self.v, keys), start)
        total = sums[..., :1] if softmax.summing == "warps" else self._across_lanes(sums)
        result = evaluate(softmax.result, earlier, shrink, chain, evaluate(softmax.reciprocal, total))
        return result, evaluate(part_logarithm, top, total, np.array(plan.scale, np.float32))

    def _scores(self, keys: range, factor: Floats) -> Floats:
        plan, bias = self.plan, np.zeros((), np.float32)
        if self.mask is not None:
            codes = self.mask[..., keys.start : keys.stop]
            if plan.mask == "boolean":
                bias = np.where(codes, bias, np.float32(plan.walk.excluded))
            else:
                bias = plan.out.decode(codes).astype(np.float32)
        products = self._product(self.q, self._tile_of(self.k, keys).swapaxes(-1, -2))
        last_seen = np.arange(self.q.shape[1])[:, None] + self.first_query + plan.diagonal
        scores = evaluate(plan.walk.softmax.score, products, bias, factor)
        return np.where(np.array(keys) <= last_seen, scores, np.float32(-np.inf))

    def _added(self, sums: Floats, shrink: Floats, weights: Floats) -> Floats:
        walk, softmax, rows = self.plan.walk, self.plan.walk.softmax, weights.shape[:2]
        weights = np.pad(weights, ((0, 0), (0, 0), (0, walk.tile - weights.shape[-1])))
        for stretch in np.split(weights, walk.tile // walk.stretch, axis=-1):
            first, *others = stretch.reshape(*rows, -1, LANES, 2).transpose(2, 4, 0, 1, 3).reshape(-1, *rows, LANES)
            added = reduce(np.add, others, evaluate(softmax.open_sum, sums, shrink, first))
            if softmax.summing == "warps":
                added = self._across_lanes(added)
            sums, shrink = evaluate(softmax.close_sum, sums, shrink, added), np.ones_like(shrink)
        return sums

    def _across_lanes(self, sums: Floats) -> Floats:
        return evaluate(self.plan.walk.softmax.across_lanes, *np.split(sums, LANES, axis=-1))

    def _tile_of(self, array: Codes, keys: range) -> Codes:
        return array[(*self.shared, slice(keys.start, keys.stop))]

    def _product(self, a: Codes, b: Codes, c: Floats | None = None) -> Floats:
        (heads, m, k), n = a.shape, b.shape[-1]
        plan = Plan(self.plan.arithmetic, (heads,), m, n, Order(k, k), FP32)
        return matmul.run(plan, Operands(a, b, None if c is None else c.view(np.uint32))).view(np.float32)
