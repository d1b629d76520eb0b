"""Many steps of decoding in few attention calls, each query with the arithmetic that it had when decoded alone."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby
from typing import Any, Literal, NamedTuple

from mmaemu.arithmetic.order import ceil_div
from mmaemu.hardware.preset import Preset
from mmaemu.library.attention import choose, described
from mmaemu.plans.attention import UNLIMITED, AttentionOperands, AttentionPlan

# How a step gave torch its grouped heads: with enable_gqa, with k and v repeated, or as so many queries of one head.
Grouping = Literal["shared", "repeated", "packed"]


class Run(NamedTuple):
    """Steps with the same walk, first key and last tile. They differ only as a causal mask makes them."""

    queries: slice
    keys: slice
    plan: AttentionPlan

    def cut(self, operands: AttentionOperands[Any]) -> AttentionOperands[Any]:
        q, k, v, mask = operands
        if mask is not None:
            mask = mask[..., self.queries if mask.shape[-2] > 1 else slice(None), self.keys]
        return AttentionOperands(q[:, :, self.queries], k[:, :, self.keys], v[:, :, self.keys], mask)


def runs_of_steps(
    operands: AttentionOperands[Any],
    scale: float | None,
    preset: str | Preset,
    recipes: tuple[str, ...] | None,
    window: int,
    grouping: Grouping,
    singly: bool,
) -> Iterator[Run]:
    """Each step had the last `window` keys up to its own, and the last step's own key is the last of all.

    A run multiplies the later steps' v by zero, so where that is not finite, steps must be taken `singly`.
    """
    q, k, v, mask = described(operands)
    (batch, heads, steps, dim), (_, kv_heads, keys, value_dim) = q[1], v[1]
    past = keys - steps
    if past < 0:
        raise ValueError(f"every step needs a key of its own; got {steps} queries and {keys} keys")
    query_shape = (batch, kv_heads, heads // kv_heads, dim) if grouping == "packed" else (batch, heads, 1, dim)

    def alone(step: int) -> Run:
        count = min(past + step + 1, window)
        shared = batch, heads if grouping == "repeated" else kv_heads, count
        arrays = (q[0], query_shape), (k[0], (*shared, dim)), (v[0], (*shared, value_dim))
        plan = choose(*arrays, mask and (mask[0], (1,) * (len(mask[1]) - 1) + (count,)), False, scale, preset, recipes)
        return Run(slice(step, step + 1), slice(past + step + 1 - count, past + step + 1), plan.plan)

    def likeness(run: Run) -> tuple[Any, ...]:
        tiles = ceil_div(run.plan.sizes.keys, run.plan.walk.tile)
        return run.plan.walk, run.keys.start, tiles, singly and run.queries.start

    for _, alike in groupby(map(alone, range(steps)), likeness):
        first, *others = alike
        last = others[-1] if others else first
        sizes = last.plan.sizes._replace(heads=heads, kv_heads=kv_heads, queries=1 + len(others))
        walk = replace(last.plan.walk, reach=UNLIMITED)
        plan = replace(last.plan, sizes=sizes, walk=walk, diagonal=first.plan.sizes.keys - 1)
        yield Run(slice(first.queries.start, last.queries.stop), last.keys, plan)
