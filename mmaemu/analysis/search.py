"""The search behind `identify`: sieve every candidate on a few outputs, then run the survivors on all of them."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import product as combinations
from math import isqrt, prod
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mmaemu.analysis import sieve
from mmaemu.analysis.matches import Match
from mmaemu.analysis.windows import Picks, Window, chain_over, operands_at, plan_at
from mmaemu.arithmetic.formats import FP32, Codes
from mmaemu.arithmetic.order import ceil_div
from mmaemu.arrays.host import Array, differs
from mmaemu.dispatch import execute, long_name, require_codes
from mmaemu.plans.matmul import Operands, Plan
from mmaemu.reference.matmul import Patch
from mmaemu.runtime.floatmode import ieee_defaults

MAX_K = 1 << 20
MAX_SPLIT = 32
SAMPLE = 8  # outputs in one pass of the sieve
WINDOW_VALUES = 1 << 21  # float32 values computed and compared at a time
ALWAYS_CONFIRMED = 8  # families that are run on every output whatever the budget


@dataclass(eq=False)
class Candidate:
    """One computation, with all its spellings.

    A `family` has the same chains and the same ending, and differs only in how it adds the chains in float32. None
    stands for a family of one.
    """

    plan: Plan
    chains: sieve.Chains | None = None
    family: object = None
    spellings: list[Match] = field(default_factory=list)


class Trial(NamedTuple):
    """Candidates that all read the same operands alike."""

    operands: Operands[Codes]
    candidates: list[Candidate]


def require_searchable(plan: Plan) -> None:
    if not plan.products:
        raise ValueError("there are no products here, so nothing can be identified; pass operands that are not empty")
    if plan.k > MAX_K:
        raise ValueError(f"K = {plan.k} is past identify's limit of {MAX_K}; compare with mmaemu.matmul directly")


@dataclass(frozen=True)
class Search:
    """All candidates read `operands` alike, and give outputs of `observed`'s dtype and shape."""

    operands: Operands[Codes]
    observed: Array
    backend: str

    @ieee_defaults()
    @np.errstate(all="ignore")
    def run(self, candidates: list[Candidate], budget: float | None) -> tuple[list[Candidate], list[Candidate]]:
        """Those that give every output, and those that were still in the running when the budget was spent."""
        telling, first = self._telling_picks(), candidates[0].plan
        require_codes(first, operands_at(first, self.operands, telling))
        waiting = self._sieve(candidates, telling)
        confirmed: list[Candidate] = []
        passes = 0
        while waiting:
            spent = passes * self.observed.size * first.k
            if budget is not None and passes >= ALWAYS_CONFIRMED and spent > budget:
                break
            head = waiting[0]
            family = [head] if head.family is None else [each for each in waiting if each.family == head.family]
            left = set(waiting).difference(family)
            waiting = [each for each in waiting if each in left]
            survivors, places = self._confirm(family)
            confirmed, passes = confirmed + survivors, passes + bool(survivors)
            waiting = self._sieve(waiting, places) if places and waiting else waiting
        return confirmed, waiting

    def _telling_picks(self) -> Picks:
        """Small outputs have the finest last place, so they keep the most of a sum that was rounded on its way out."""
        flat = np.random.default_rng(0).integers(self.observed.size, size=min(self.observed.size, 1 << 14))
        places = np.unravel_index(flat, self.observed.shape)
        sizes = np.abs(self.observed[places].astype(np.float64))
        ranked = np.argsort(np.where(sizes > 0, sizes, np.inf))
        chosen = np.r_[ranked[: SAMPLE // 2], ranked[:: ceil_div(len(ranked), SAMPLE // 2)][1:], 0]
        return tuple(axis[chosen] for axis in places)

    def wrong_at(self, candidates: list[Candidate], places: Picks) -> NDArray[np.bool_]:
        """[candidate, place]."""
        sample = operands_at(candidates[0].plan, self.operands, places)
        codes = np.stack(sieve.outputs([(each.plan, each.chains) for each in candidates], sample))
        return _differs(codes, self.observed[places])

    def _sieve(self, candidates: list[Candidate], places: Picks) -> list[Candidate]:
        wrong = self.wrong_at(candidates, places).any(axis=1)
        return [candidates[index] for index in np.flatnonzero(~wrong)]

    def _confirm(self, family: list[Candidate]) -> tuple[list[Candidate], Picks | None]:
        """The members that give every output, and some places at which one did not."""
        places = None
        plan, chains = family[0].plan, family[0].chains.count if family[0].chains and len(family) > 1 else 1
        for window in _windows(self.observed.shape, max(WINDOW_VALUES // chains, 1 << 12)):
            piece, observed = operands_at(plan, self.operands, window), self.observed[window]
            for member, wrong in list(zip(family, self._mistakes(family, piece, observed), strict=True)):
                if len(wrong):
                    family = [each for each in family if each is not member]
                    within = np.unravel_index(wrong[:: ceil_div(len(wrong), SAMPLE)], observed.shape)
                    places = tuple(axis + span.start for axis, span in zip(within, window, strict=True))
            if not family:
                break
        return family, places

    def _mistakes(self, family: list[Candidate], piece: Operands[Codes], observed: Array) -> Iterator[NDArray[np.intp]]:
        """For each member, the flat indices at which it is wrong."""
        first, plan = family[0], plan_at(family[0].plan, observed.shape)
        if len(family) == 1 or first.chains is None:
            for member in family:
                yield np.flatnonzero(_differs(execute(plan_at(member.plan, plan.shape), piece, self.backend), observed))
            return
        # Sums of 13-bit chains are nearly always exact in float32. Only the other outputs tell the members apart.
        table = np.empty((first.chains.count + 2, observed.size), np.float32)
        table[0], table[-1] = -0.0, 0.0 if piece.c is None else piece.c.view(plan.arithmetic.acc.dtype).ravel()
        for row, (start, stop) in zip(table[1:], first.chains.spans(plan.arithmetic.step.block), strict=False):
            row[:] = execute(*chain_over(plan, piece, start, stop), long_name(self.backend, plan.preset)).ravel()

        def total_of(member: Candidate, rows: sieve.Sums) -> sieve.Sums:
            assert member.chains
            return sieve.added(rows, member.chains.numbered(), member.plan.order, rows[-1])

        whole = Patch(plan, piece, np.arange(prod(plan.batch)), np.arange(plan.m), np.arange(plan.n))
        wrong = _finished_differs(whole, total_of(first, table).reshape(-1, plan.m, plan.n), observed.ravel())
        inexact = ~_adds_exactly(table)
        wrong_for_all, columns = np.flatnonzero(wrong & ~inexact), np.flatnonzero(inexact)
        if len(wrong_for_all) or not len(columns):
            yield from [wrong_for_all] * len(family)
            return
        picks, one, table = np.unravel_index(columns, plan.shape), np.arange(1), table[:, columns]
        sides = operands_at(
            plan, piece._replace(a=piece.a[..., :0], b=piece.b[..., :0, :], block_a=None, block_b=None), picks
        )
        few = Patch(plan_at(plan, (len(columns), 1, 1)), sides, np.arange(len(columns)), one, one)
        for member in family:
            yield columns[_finished_differs(few, total_of(member, table)[:, None, None], observed[picks])]


def _finished_differs(patch: Patch, totals: sieve.Sums, observed: Array) -> NDArray[np.bool_]:
    unchanged = not patch.plan.epilogue.ending and observed.dtype == totals.dtype
    return _differs((totals if unchanged else patch.finish(totals.astype(np.float64))).ravel(), observed)


def _differs(codes: Array, observed: Array) -> NDArray[np.bool_]:
    return differs(codes.view(observed.dtype), observed)


def _adds_exactly(terms: NDArray[np.float32]) -> NDArray[np.bool_]:
    """Whether each column's terms are multiples of a grid on which float32 holds every sum of any of them."""
    bound, exact = np.zeros_like(terms[0]), np.ones(terms.shape[1], bool)
    for row in terms:
        bound += np.abs(row)
    bound *= 1 + len(terms) * 2.0**-FP32.fraction_bits  # covers the roundings of the line above
    grid = np.ldexp(np.float32(1), np.frexp(bound)[1] - FP32.fraction_bits - 1)
    for row in terms:
        exact &= np.rint(row / grid) * grid == row
    return exact & np.isfinite(bound)


def _windows(shape: tuple[int, ...], outputs: int) -> Iterator[Window]:
    """Two growing corners, at which most wrong candidates stop, and then the whole output in squares."""
    for side in (16, 128):
        if prod(shape) > 16 * side * side and side * side <= outputs:
            yield (*(slice(0, 1) for _ in shape[:-2]), slice(0, side), slice(0, side))
    steps = [min(shape[-1], max(1 << isqrt(outputs).bit_length(), outputs // shape[-2]))]
    for size in shape[-2::-1]:
        steps.insert(0, min(size, max(outputs // prod(steps), 1)))
    spans = ([slice(at, at + step) for at in range(0, size, step)] for size, step in zip(shape, steps, strict=True))
    yield from combinations(*spans)
