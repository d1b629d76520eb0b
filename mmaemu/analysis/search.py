"""The search behind `identify`: sieve every candidate on a few outputs, then run the survivors on all of them."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import product as combinations
from math import isqrt, prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmaemu.analysis import sieve
from mmaemu.analysis.matches import Match
from mmaemu.arithmetic.epilogue import output_codes
from mmaemu.arithmetic.formats import BY_DTYPE, FP32
from mmaemu.arithmetic.order import Order, ceil_div
from mmaemu.arithmetic.rounding import fma
from mmaemu.arithmetic.steps import Arithmetic
from mmaemu.arrays.host import Array, differs
from mmaemu.hardware.preset import Preset
from mmaemu.ops.product import Places, Product

SAMPLE = 8  # outputs in one pass of the sieve
WINDOW_VALUES = 1 << 21  # float32 values computed and compared at a time
ALWAYS_CONFIRMED = 8  # families that are run on every output whatever the budget

Window = tuple[slice, ...]


@dataclass(eq=False)
class Candidate:
    """One computation, with all its spellings. A `family` shares its chains, and differs only in how it adds them."""

    preset: Preset
    arithmetic: Arithmetic
    order: Order
    chains: sieve.Chains
    family: object
    spellings: list[Match] = field(default_factory=list)


@dataclass(frozen=True)
class Search:
    product: Product
    observed: Array
    scale: float | None
    backend: str

    def run(self, candidates: list[Candidate], budget: float | None) -> tuple[list[Candidate], list[Candidate]]:
        """Those that give every output, and those that were still in the running when the budget was spent."""
        telling, first = self._telling_places(), candidates[0]
        # The sieve reads codes unchecked, so let matmul refuse those that are not of their format.
        sample = self.product.window(self.observed.shape, telling)
        sample.compute(preset=first.preset, acc_dtype=first.arithmetic.acc.dtype, backend="reference")
        waiting = self._sieve(candidates, telling)
        confirmed: list[Candidate] = []
        passes = 0
        while waiting:
            spent = passes * self.observed.size * self.product.a.shape[-1]
            if budget is not None and passes >= ALWAYS_CONFIRMED and spent > budget:
                break
            family = [each for each in waiting if each.family == waiting[0].family]
            waiting = [each for each in waiting if each.family != waiting[0].family]
            survivors, places = self._confirm(family)
            confirmed, passes = confirmed + survivors, passes + bool(survivors)
            waiting = self._sieve(waiting, places) if places else waiting
        return confirmed, waiting

    def _telling_places(self) -> Places:
        """Small outputs have the finest last place, so they keep the most of a sum that was rounded on its way out."""
        flat = np.random.default_rng(0).integers(self.observed.size, size=min(self.observed.size, 1 << 14))
        places = np.unravel_index(flat, self.observed.shape)
        sizes = np.abs(self.observed[places].astype(np.float64))
        ranked = np.argsort(np.where(sizes > 0, sizes, np.inf))
        chosen = np.r_[ranked[: SAMPLE // 2], ranked[:: ceil_div(len(ranked), SAMPLE // 2)][1:], 0]
        return tuple(axis[chosen] for axis in places)

    def _sieve(self, candidates: list[Candidate], places: Places) -> list[Candidate]:
        sample = self.product.window(self.observed.shape, places)
        by_instruction: dict[Arithmetic, list[Candidate]] = {}
        for candidate in candidates:
            by_instruction.setdefault(candidate.arithmetic, []).append(candidate)
        passed = set()
        for arithmetic, group in by_instruction.items():
            plan = sample.plan(group[0].preset, arithmetic.acc.dtype)
            totals = sieve.totals(plan, sample.operands(), [(each.order, each.chains) for each in group])
            wrong = self._differs(totals.astype(arithmetic.acc.dtype), self.observed[places])
            passed |= {group[index] for index in np.flatnonzero(~wrong.any(axis=1))}
        return [candidate for candidate in candidates if candidate in passed]

    def _confirm(self, family: list[Candidate]) -> tuple[list[Candidate], Places | None]:
        """The members that give every output, and some places at which one did not."""
        places = None
        chains = family[0].chains.count if len(family) > 1 else 1
        for window in _windows(self.observed.shape, max(WINDOW_VALUES // chains, 1 << 12)):
            piece, observed = self.product.window(self.observed.shape, window), self.observed[window]
            for member, wrong in list(zip(family, self._mistakes(family, piece, observed), strict=True)):
                if len(wrong):
                    family = [each for each in family if each is not member]
                    within = np.unravel_index(wrong[:: ceil_div(len(wrong), SAMPLE)], observed.shape)
                    places = tuple(axis + span.start for axis, span in zip(within, window, strict=True))
            if not family:
                break
        return family, places

    def _mistakes(self, family: list[Candidate], piece: Product, observed: Array) -> Iterator[NDArray[np.intp]]:
        """For each member, the flat indices at which it is wrong."""
        first = family[0]
        options: dict[str, Any] = {"preset": first.preset, "acc_dtype": first.arithmetic.acc.dtype}
        if len(family) == 1:
            order = {"promote_every": first.order.run, "split_k": first.spellings[0].split_k}
            yield np.flatnonzero(self._differs(piece.compute(**options, **order, backend=self.backend), observed))
            return
        # Sums of 13-bit chains are nearly always exact in float32. Only the other outputs tell the members apart.
        table = np.empty((first.chains.count + 2, observed.size), np.float32)
        table[0], table[-1] = -0.0, 0.0 if piece.c is None else piece.c.ravel()
        for row, (start, stop) in zip(table[1:], first.chains.spans(first.arithmetic.step.block), strict=False):
            row[:] = piece.along_k(start, stop, first.arithmetic).compute(**options, backend=self.backend).ravel()
        observed = observed.ravel()

        def wrong_among(member: Candidate, columns: Any) -> NDArray[np.bool_]:
            picked = table[:, columns]
            total = sieve.added(picked, member.chains.numbered(), picked[-1] if member.order.run else None)
            return self._differs(total.astype(first.arithmetic.acc.dtype), observed[columns])

        inexact = ~_adds_exactly(table)
        wrong_for_all, columns = np.flatnonzero(wrong_among(first, slice(None)) & ~inexact), np.flatnonzero(inexact)
        for member in family:
            yield columns[wrong_among(member, columns)] if len(columns) and not len(wrong_for_all) else wrong_for_all

    def _differs(self, sums: Array, observed: Array) -> NDArray[np.bool_]:
        if self.scale is not None or sums.dtype != observed.dtype:
            values, out = sums.astype(np.float64), BY_DTYPE[observed.dtype.name]
            values = values if self.scale is None else fma(values, np.array(self.scale), np.zeros(()))
            sums = output_codes(values, out).view(out.dtype)
        return differs(sums, observed)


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
