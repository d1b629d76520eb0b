"""Watching the reference compute one output, and writing down each sum with its terms."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, assert_never

import numpy as np

from mmaemu.analysis.traces import Action, Stage, Term
from mmaemu.arithmetic import blocks, epilogue
from mmaemu.arithmetic.blocks import Terms
from mmaemu.arithmetic.formats import Format, Values
from mmaemu.arithmetic.rounding import add
from mmaemu.arithmetic.steps import Aligned, Arithmetic, Exact, FmaChain, Grouped, LateAdd, Pairwise, Staged
from mmaemu.plans.matmul import Plan
from mmaemu.reference.matmul import Watcher

Span = tuple[int, int]  # the first index along K, and one past the last
Lossless = Fraction | float  # a float only for NaN and Inf


@dataclass
class _Sum:
    """What one of the reference's sums would be if nothing were lost, and the part of K that it covers."""

    lossless: Lossless
    span: Span | None = None

    def cover(self, other: Span | None) -> None:
        both = [each for each in (self.span, other) if each]
        self.span = (min(both)[0], max(stop for _, stop in both)) if both else None


class Recorder(Watcher):
    def __init__(self, plan: Plan) -> None:
        self.stages: list[Stage] = []
        self._plan = plan
        self._sums: list[_Sum] = []

    @property
    def exact(self) -> float:
        return float(self._sums[0].lossless)

    def starts(self, value: Values) -> None:
        self._sums.append(_Sum(_lossless_sum([value.item()])))

    def adds_block(self, part: int, start: int, stop: int, products: Terms, before: Values) -> None:
        positions = self._plan.order.positions(part, start, stop).tolist()
        span = positions[0], positions[-1] + 1
        padding = range(span[1], span[1] + len(products.value) - len(positions))
        self.stages += _block_stages(
            products[:, 0, 0], before[0, 0], self._plan.arithmetic, [*positions, *padding], span
        )
        self._sums[-1].lossless += _lossless_sum(products.value.ravel().tolist())
        self._sums[-1].cover(span)

    def applies(self, stage: epilogue.Stage, before: Values, read: Callable[[str], Values], after: Values) -> None:
        top = self._sums[-1]

        def lossless(name: str) -> Lossless:
            if name == "total":
                return self._sums[-2].lossless
            factors = epilogue.PRODUCTS.get(name, [name])
            return math.prod(_lossless_sum([epilogue.stage_input(each, read).item()]) for each in factors)

        action: Action
        match stage:
            case epilogue.MultiplyAdd(factor, addend):
                action = "promote" if addend == "total" else "scale" if addend in ("+0", "-0") else "add bias"
                name = ("chain" if len(self._sums) > 1 else "total") + f" * {factor}" * (factor != "1")
                terms = {addend: epilogue.stage_input(addend, read), name: before * epilogue.stage_input(factor, read)}
                top.lossless = top.lossless * lossless(factor) + lossless(addend)
            case epilogue.AddScaledBias():
                action, terms = "add bias", {"total": before, "scaled bias": read("bias") * read("result")}
                top.lossless += lossless("scaled bias")
            case epilogue.ZeroWithScales() | epilogue.RoundTo():
                action, terms = "round", {"total": before}
            case _:
                assert_never(stage)
        self.stages.append(_plain(action, top.span or (0, 0), terms, after))

    def promotes(self) -> None:
        total = self._sums.pop(-2)
        self._sums[-1].cover(total.span)

    def adds_parts(self, lower: Values, upper: Values, after: Values) -> None:
        part = self._sums.pop()
        self.stages.append(_plain("add part", part.span or (0, 0), {"total": lower, "part": upper}, after))
        self._sums[-1].lossless += part.lossless
        self._sums[-1].cover(part.span)

    def ends(self, value: Values) -> None:
        plan, out = self._plan, self._plan.out
        straight = out.dtype == plan.arithmetic.acc.dtype and not (plan.order.run or plan.order.parts > 1)
        if out.size < 4 and (plan.epilogue.ending or not straight):
            result = out.decode(epilogue.output_codes(value, out))
            self.stages.append(_plain("output", (0, plan.k), {"total": value}, result))


def _lossless_sum(values: list[float]) -> Lossless:
    if not all(map(math.isfinite, values)):
        return sum(values)
    total = Fraction(0)
    while piece := math.fsum(values):  # each round takes away the leading 53 bits of what is left
        total, values = total + Fraction(piece), [*values, -piece]
    return total


def _block_stages(products: Terms, c: Values, arithmetic: Arithmetic, positions: list[int], span: Span) -> list[Stage]:
    """`positions` has an index along K for each product, those of the padding included."""
    step, acc = arithmetic.step, arithmetic.acc
    names = [f"k={k}" for k in positions]
    match step:
        case Aligned():
            return [_aligned("block", span, names, products, c, step, acc)]
        case Grouped():
            groups = [f"k={k}..{k + step.group - 1}" for k in positions[:: step.group]]
            return [_aligned("block", span, groups, blocks.group_sums(products, step.group), c, step.inner, acc)]
        case LateAdd():
            passes, chain = [], np.zeros(1)
            for members in map(step.members, range(step.passes)):
                dealt = [names[k] for k in members]
                passes.append(_aligned("pass", span, dealt, products[members], chain, step.inner, acc))
                chain = np.array([passes[-1].result])
            return [*passes, _plain("add c", span, {"c": c, "passes": chain}, add(chain, c, acc))]
        case Exact() | Pairwise() | FmaChain():
            terms = {"c": c, **dict(zip(names, products.value, strict=True))}
            return [_plain("block", span, terms, blocks.block_step(products, c, arithmetic))]
        case Staged():
            summed = blocks.staged_products(products, step)
            lanes = products.exponent.reshape(-1, step.lanes).max(axis=0).clip(blocks.NO_FLOOR)
            grids = np.resize(lanes, products.value.shape) - step.aligned_bits
            first = _cut("products", span, names, products.value, grids, summed.value, step.aligned_bits)
            last = blocks.block_step(products, c, arithmetic)
            return [first, _plain("add c", span, {"c": c, "products": summed.value}, last)]
    assert_never(step)


def _aligned(
    action: Action, span: Span, names: list[str], products: Terms, c: Values, step: Aligned, acc: Format
) -> Stage:
    grid = blocks.largest_exponent(products, c, step, acc) - step.aligned_bits
    values, result = np.vstack([c, products.value]), blocks.aligned_sum(products, c, step, acc)
    return _cut(action, span, ["c", *names], values, grid, result, step.aligned_bits)


def _cut(action: Action, span: Span, names: list[str], values: Values, grids: Any, result: Values, bits: int) -> Stage:
    kept = np.ldexp(blocks.align(values, grids), grids)
    terms = tuple(map(Term, names, values.ravel().tolist(), kept.ravel().tolist()))
    grid = int(grids.max())
    if grid + bits <= blocks.NO_FLOOR:  # nothing but zeros
        return Stage(action, *span, terms, result.item())
    return Stage(action, *span, terms, result.item(), grid + bits, grid)


def _plain(action: Action, span: Span, terms: dict[str, Values], result: Values) -> Stage:
    return Stage(action, *span, tuple(Term(name, x.item(), x.item()) for name, x in terms.items()), result.item())
