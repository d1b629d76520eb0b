"""A few outputs under about a thousand orders at once.

The orders share their chains: all that start at one place along K are prefixes of the longest. So one chain is run
from each start, side by side, and an order's result is a float32 sum of entries from that table.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np
from numpy.typing import NDArray

from mmaemu.arithmetic.blocks import Terms, block_step
from mmaemu.arithmetic.formats import Codes, Values
from mmaemu.arithmetic.order import Order, ceil_div
from mmaemu.arithmetic.steps import Arithmetic
from mmaemu.plans.matmul import Operands, Plan
from mmaemu.reference.matmul import Tile

Integers = NDArray[np.int64]
Sums = NDArray[np.float32]


@dataclass(frozen=True)
class Chains:
    """The chains of a contiguous order, as [part, run] bounds counted in blocks. The last part may have empty ones."""

    starts: Integers
    stops: Integers

    @classmethod
    def of(cls, order: Order, block: int) -> "Chains":
        stretch = min(order.stretch, order.k)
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
        """Equal for two orders that add the same chains in the same tree. The first part's bracket changes nothing."""
        filled = self.filled
        opens_bracket = np.zeros_like(filled)
        opens_bracket[1:, 0] = filled[1:].sum(axis=1) > 1
        if opens_bracket.any():
            opens_bracket[1:, 0] = True
        return (2 * self.starts + opens_bracket)[filled].tobytes()


def totals(plan: Plan, operands: Operands[Codes], orders: Sequence[tuple[Order, Chains]]) -> Sums:
    """The float32 totals, [order, member], of a stack of [1, 1] outputs. Every chain must start at a whole block."""
    (members,), arithmetic = plan.batch, plan.arithmetic
    blocks = list(Tile(plan, operands, np.arange(members), np.arange(1), np.arange(1)).products(0, 0, plan.k))
    products = Terms(
        np.stack([block.value[..., 0, 0] for block in blocks], axis=1),
        np.stack([block.exponent[..., 0, 0] for block in blocks], axis=1),
    )
    c = np.zeros(members) if operands.c is None else arithmetic.acc.decode(operands.c[:, 0, 0])

    # Start -1 stands for the chain that begins at 0 from c.
    starts = [chains.starts.copy() for _, chains in orders]
    reach = np.zeros(len(blocks) + 2, np.int64)
    for (order, chains), start in zip(orders, starts, strict=True):
        start[0, 0] = 0 if order.run else -1
        np.maximum.at(reach, start, chains.stops - chains.starts)
    table, first_entry = _prefixes(products, c, reach, arithmetic)

    results = np.empty((len(orders), members), np.float32)
    for result, (order, chains), start in zip(results, orders, starts, strict=True):
        entries = (first_entry[start] + chains.stops - chains.starts) * chains.filled
        result[:] = added(table, entries, c.astype(np.float32) if order.run else None)
    return results


def added(table: Sums, entries: Integers, promoted_into: Sums | None) -> Sums:
    """The chains table[entries], [part, run], added in order. Entry 0 must be -0, which adds nothing."""
    sums = table[entries.T]
    if promoted_into is not None:
        sums[0, 0] += promoted_into
        sums[0, 1:] += np.float32(0)
    return _in_turn(_in_turn(sums))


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
