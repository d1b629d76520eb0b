"""A few outputs under about a thousand plans at once.

Most plans share their chains: all that start at one place along K are prefixes of the longest. So one chain is run
from each start, side by side, and a plan's total is a float32 sum of entries from that table. Parts that are dealt
their stretches share no chain with other plans. The reference finishes the totals, and computes any other plan whole.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, reduce

import numpy as np
from numpy.typing import NDArray

from mmaemu.analysis.windows import plan_at
from mmaemu.arithmetic.blocks import Terms, block_step
from mmaemu.arithmetic.epilogue import ADD_TOTAL, MultiplyAdd, apply_stage
from mmaemu.arithmetic.formats import FP32, Codes, Values
from mmaemu.arithmetic.order import Order, ceil_div
from mmaemu.arithmetic.steps import Arithmetic
from mmaemu.plans.matmul import Operands, Plan
from mmaemu.reference.matmul import Patch

Integers = NDArray[np.int64]
Sums = NDArray[np.float32]


@dataclass(frozen=True)
class Chains:
    """The chains of a contiguous order, as [part, run] bounds counted in blocks. The last part may have empty ones."""

    starts: Integers
    stops: Integers

    @classmethod
    def of(cls, order: Order, block: int) -> "Chains | None":
        """None unless every chain is one stretch of K that starts at a whole block."""
        contiguous = order.parts == 1 or (order.stretch * order.parts >= order.k and order.stretch % block == 0)
        if not (order.k and contiguous) or (order.run or block) % block:
            return None
        stretch = order.length(0)
        parts = order.stretch * np.arange(order.parts)[:, None]
        starts = parts + np.arange(0, stretch, order.run or stretch)
        stops = np.minimum(starts + (order.run or stretch), np.minimum(parts + stretch, order.k))
        return cls(ceil_div(np.minimum(starts, order.k), block), ceil_div(stops, block))

    @property
    def filled(self) -> NDArray[np.bool_]:
        return self.stops > self.starts

    @property
    def count(self) -> int:
        return int(self.filled.sum())

    def spans(self, block: int) -> list[list[int]]:
        return (np.stack([self.starts, self.stops], axis=-1)[self.filled] * block).tolist()

    def numbered(self) -> Integers:
        """The chains counted from 1 along K, with 0 for the empty ones."""
        return self.filled.cumsum().reshape(self.starts.shape) * self.filled

    def bracketing(self) -> bytes:
        """Equal where the same chains are added in the same tree, given that parts are added first to last."""
        filled = self.filled
        opens_bracket = np.zeros_like(filled)  # the first part's bracket changes nothing
        opens_bracket[1:, 0] = filled[1:].sum(axis=1) > 1
        if opens_bracket.any():
            opens_bracket[1:, 0] = True
        return (2 * self.starts + opens_bracket)[filled].tobytes()


def outputs(plans: Sequence[tuple[Plan, Chains | None]], sample: Operands[Codes]) -> list[Codes]:
    """What each plan gives for `sample`, a stack of [1, 1] outputs from `operands_at`."""
    count, one = len(sample.a), np.arange(1)

    def patch(plan: Plan) -> Patch:
        return Patch(plan_at(plan, (count, 1, 1)), sample, np.arange(count), one, one)

    results: dict[Plan, Codes] = {}
    sharing: dict[Arithmetic, list[tuple[Plan, Chains | None]]] = {}
    for plan, chains in plans:
        if _joins_by_scales(plan) if chains else _deals_whole_blocks(plan):
            sharing.setdefault(plan.arithmetic, []).append((plan, chains))
        else:
            results[plan] = patch(plan).result()
    for group in sharing.values():
        first = group[0][0]
        endings: dict[object, dict[Plan, Sums]] = {}
        for plan, total in _totals(patch(replace(first, order=Order(first.k, first.k))), group):
            endings.setdefault((plan.epilogue.ending, plan.bias, plan.out), {})[plan] = total
        for totals in endings.values():
            stack = np.array([*totals.values()], np.float64)[..., None, None]
            results |= zip(totals, patch(next(iter(totals))).finish(stack), strict=True)
    return [results[plan].ravel() for plan, _ in plans]


def adds_plainly(plan: Plan) -> bool:
    """Whether nothing but float32 additions joins the plan's chains."""
    return not plan.order.run or plan.epilogue.promotion == (ADD_TOTAL,)


def _joins_by_scales(plan: Plan) -> bool:
    """Whether its runs meet nothing but the two scales and the total."""
    stages = plan.epilogue.promotion
    return adds_plainly(plan) or all(
        isinstance(stage, MultiplyAdd) and stage.factor != "result" and "bias" not in stage.addend for stage in stages
    )


def _deals_whole_blocks(plan: Plan) -> bool:
    order, block = plan.order, plan.arithmetic.step.block
    return order.k > 0 and adds_plainly(plan) and not (order.stretch % block or (order.run or block) % block)


def _totals(patch: Patch, plans: Sequence[tuple[Plan, Chains | None]]) -> Iterator[tuple[Plan, Sums]]:
    """Each plan's float32 totals, one a member. The patch's own order is one chain."""
    members, operands, arithmetic = len(patch.members), patch.operands, patch.plan.arithmetic
    blocks = list(patch.products(0, 0, patch.plan.k))
    products = Terms(
        np.stack([block.value[..., 0, 0] for block in blocks], axis=1),
        np.stack([block.exponent[..., 0, 0] for block in blocks], axis=1),
    )
    c = np.zeros(members) if operands.c is None else arithmetic.acc.decode(operands.c[:, 0, 0])

    @cache
    def dealt(order: Order) -> tuple[Sums, Integers]:
        return _dealt_chains(products, c, order, arithmetic)

    for plan in (plan for plan, chains in plans if not chains):
        yield plan, added(*dealt(replace(plan.order, pairwise=False)), plan.order, c.astype(np.float32))

    # Start -1 stands for the chain that begins at 0 from c.
    contiguous = [(plan, chains, chains.starts.copy()) for plan, chains in plans if chains]
    reach = np.zeros(len(blocks) + 2, np.int64)
    for plan, chains, start in contiguous:
        start[0, 0] = 0 if plan.order.run else -1
        np.maximum.at(reach, start, chains.stops - chains.starts)
    table, first_entry = _prefixes(products, c, reach, arithmetic)

    for plan, chains, start in contiguous:
        entries = (first_entry[start] + chains.stops - chains.starts) * chains.filled
        if adds_plainly(plan):
            yield plan, added(table, entries, plan.order, c.astype(np.float32))
        else:
            yield plan, _promoted(table[entries], chains, plan, operands, c)


def _promoted(sums: Sums, chains: Chains, plan: Plan, sample: Operands[Codes], c: Values) -> Sums:
    """The total of chains [part, run, member] that each go through the promotion's stages. Parts go side by side."""
    filled = chains.filled
    runs = chains.starts * plan.arithmetic.step.block // (plan.order.run or 1) * filled
    scales = {"a": sample.scale_a, "b": sample.scale_b}
    values = {name: FP32.decode(codes.reshape(len(c), -1).T) for name, codes in scales.items() if codes is not None}
    totals = np.zeros((len(sums), len(c)))
    totals[0] = c
    for at in range(sums.shape[1]):
        inputs = {name: each[runs[:, at] * (len(each) > 1)] for name, each in values.items()} | {"total": totals}
        y = sums[:, at].astype(np.float64)
        for stage in plan.epilogue.promotion:
            y = apply_stage(stage, y, inputs.__getitem__)
        totals = np.where(filled[:, at, None], y, totals)
    return plan.order.add_parts(totals.astype(np.float32).__getitem__, np.add)


def _dealt_chains(products: Terms, c: Values, order: Order, arithmetic: Arithmetic) -> tuple[Sums, Integers]:
    """`added`'s table and entries for parts that take stretches in turn. All their chains go side by side."""
    block, longest = arithmetic.step.block, order.length(0)
    run = min(order.run or longest, longest)
    within = np.arange(0, longest, run)[:, None] + np.arange(0, run, block)
    rounds, rest = np.divmod(within, order.stretch)
    places = (rounds * order.parts + np.arange(order.parts)[:, None, None]) * order.stretch + rest  # [part, run, step]
    chains = np.zeros((*places.shape[:2], len(c)))
    chains[0, 0] = 0 if order.run else c
    for step in np.moveaxis(places, -1, 0):
        going = step < order.k
        chains[going] = block_step(products[:, step[going] // block], chains[going], arithmetic)
    filled = places[..., 0] < order.k
    table = np.concatenate([np.full((1, len(c)), -0.0), chains[filled]]).astype(np.float32)
    return table, filled.cumsum().reshape(filled.shape) * filled


def added(table: Sums, entries: Integers, order: Order, c: Sums) -> Sums:
    """The total of the chains table[entries], [part, run]. Entry 0 must be -0, which adds nothing.

    Without runs, the first chain already holds c.
    """
    sums = table[entries.T]
    if order.run:
        sums[0, 0] += c
        sums[0, 1:] += np.float32(0)
    return order.add_parts(_in_turn(sums).__getitem__, np.add)


def _in_turn(terms: Sums) -> Sums:
    """np.sum would add in pairs. accumulate does not, but is slow across wide rows."""
    return np.add.accumulate(terms)[-1] if terms[0].size < 256 else reduce(np.add, terms)


def _prefixes(products: Terms, c: Values, reach: Integers, arithmetic: Arithmetic) -> tuple[Sums, Integers]:
    """Entry first_entry[s] + n holds the chain of n blocks from start s."""
    first_entry = np.cumsum(reach) - reach
    table = np.full((reach.sum() + 1, len(c)), -0.0, np.float32)
    starts = np.flatnonzero(reach)
    chains = np.where((starts == len(reach) - 1)[:, None], c, 0.0)
    for done in range(reach.max()):
        going = reach[starts] > done
        starts, chains = starts[going], chains[going]
        chains = block_step(products[:, starts % (len(reach) - 1) + done], chains, arithmetic)
        table[first_entry[starts] + done + 1] = chains
    return table, first_entry
