"""The calls of `matmul` and `mm` that `identify` tries."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from itertools import product as combinations
from typing import Any, assert_never, get_args

import numpy as np

from mmaemu.analysis.matches import Match, simplest_first
from mmaemu.analysis.search import MAX_SPLIT, Candidate, Trial, require_searchable
from mmaemu.analysis.sieve import Chains
from mmaemu.arithmetic.epilogue import ADD_BIAS, Epilogue, MultiplyAdd, RoundTo, Stage
from mmaemu.arithmetic.formats import BY_DTYPE, FP16, FP32, TF32, Codes, Format
from mmaemu.arithmetic.order import SPLIT_TILE_BYTES, Order, ceil_div
from mmaemu.arithmetic.steps import Aligned, Exact, FmaChain, Grouped, LateAdd, Pairwise, Staged, Step
from mmaemu.arrays.host import Array, codes_of
from mmaemu.hardware.preset import Preset
from mmaemu.ops.product import Product
from mmaemu.ops.quantize import Nearest, cast
from mmaemu.plans.matmul import Operands, Plan
from mmaemu.runtime.floatmode import ieee_defaults

INTERVALS = range(32, 1024 + 1, 32)


def plain_trials(product: Product, bias: Array | None, presets: list[Preset], like: Match) -> Iterator[Trial]:
    """One trial for each distinct conversion of the operands. Their matches differ from `like` in what is searched."""
    given = like.given
    plans = [_ending_in(plan, like, bias) for plan in _plans(product, presets, given.out, bias is not None)]
    operands = product.operands()._replace(bias=None if bias is None else codes_of(bias))
    if given.scale is not None:
        with ieee_defaults(), np.errstate(over="ignore"):
            scale_a, scale_b = codes_of(np.array([[[given.scale]], [[1]]], np.float32))
        operands = operands._replace(scale_a=scale_a, scale_b=scale_b)
    conversions = _to_tf32(operands) if plans[0].arithmetic.a is TF32 else [(operands, [None])]
    given = replace(given, loses_bits=len(conversions) > 1)
    for converted, roundings in conversions:
        # mm rounds its operands, so a bias on truncated ones is some other kernel's.
        recipe = "cublas" if bias is not None and (any(roundings) or not given.loses_bits) else None
        alike = [replace(like, recipe=recipe, rounding=rounding, given=given) for rounding in roundings]
        yield Trial(converted, _candidates(plans, product.c is not None, alike))


def _to_tf32(operands: Operands[Codes]) -> list[tuple[Operands[Codes], list[str | None]]]:
    """The operands under each rounding, with those that come to the same merged. The instruction itself truncates."""
    found: list[tuple[Operands[Codes], list[str | None]]] = [(operands, [None])]
    if not any(np.bitwise_or.reduce(codes, axis=None) % (1 << TF32.ignored_bits) for codes in operands[:2]):
        return found
    for rounding in get_args(Nearest):
        floats = (codes.view(FP32.dtype.newbyteorder(codes.dtype.byteorder)) for codes in (operands.a, operands.b))
        a, b = (codes_of(cast(values, TF32, rounding)) for values in floats)
        last, roundings = found[-1]
        if any(roundings) and np.array_equal(a, last.a) and np.array_equal(b, last.b):
            roundings.append(rounding)
        else:
            found.append((operands._replace(a=a, b=b), [rounding]))
    return found


def _plans(product: Product, presets: list[Preset], out: Format, has_bias: bool) -> list[Plan]:
    """One chain of each instruction that could have served."""
    accumulators: list[Any] = [FP32.dtype, FP16.dtype] if out == FP16 and not has_bias else [FP32.dtype]
    able, refusals = [], []
    for acc, preset in combinations(accumulators if product.c is None else [product.c.dtype], presets):
        try:
            able.append(product.plan(preset, acc))
        except ValueError as refusal:
            refusals.append(refusal)
    if not able:
        raise refusals[0]
    require_searchable(able[0])
    return able


def _ending_in(plan: Plan, like: Match, bias: Array | None) -> Plan:
    """`matmul`'s result, times the scale or plus the bias, rounded to the dtype that was observed."""
    out, acc, scaled = like.given.out, plan.arithmetic.acc, like.given.scale is not None
    ending: list[Stage] = [RoundTo(acc)] if acc != FP32 and (scaled or out != acc) else []
    ending += [MultiplyAdd("ab", "+0")] * scaled + [ADD_BIAS] * (bias is not None)
    addend = None if bias is None else BY_DTYPE[bias.dtype.name]
    return replace(plan, out=out, epilogue=Epilogue(ending=tuple(ending)), bias=addend)


def _candidates(plans: list[Plan], has_c: bool, alike: list[Match]) -> list[Candidate]:
    k = plans[0].k
    longest = k + (INTERVALS.step - 1) * has_c  # without c, an interval beyond K is the same as none

    @cache
    def walk(tile: int, block: int, split_k: int, run: int | None) -> tuple[Order, Chains, bytes, bytes] | None:
        order = Order.contiguous(k, tile, split_k, run)
        chains = Chains.of(order, block)
        return (order, chains, chains.starts[chains.filled].tobytes(), chains.bracketing()) if chains else None

    found: dict[object, Candidate] = {}
    for plan in plans:
        assert plan.preset
        arithmetic, name, acc = plan.arithmetic, plan.preset.name, plan.arithmetic.acc.dtype_name
        block, tile = arithmetic.step.block, SPLIT_TILE_BYTES // arithmetic.a.size
        whole = max(block, arithmetic.scale_block)
        intervals = [None, *(run for run in INTERVALS if run <= longest and run % whole == 0 and not plan.bias)]
        # Promotion keeps c out of the chain, and turns a chain's -0 into +0.
        promotion_shows = has_c or _may_end_on_minus_zero(arithmetic.step)
        for split_k, run in combinations(range(1, min(MAX_SPLIT, ceil_div(k, tile)) + 1), intervals):
            if walked := walk(tile, block, split_k, run):
                order, chains, starts, bracketing = walked
                family = (arithmetic, starts, promotion_shows and run is None)
                known = found.get((family, bracketing))
                if known is None:
                    known = found[family, bracketing] = Candidate(replace(plan, order=order), chains, family)
                known.spellings += [
                    Match(name, run, split_k, acc, like.triton_fp16, like.recipe, None, like.rounding, like.given)
                    for like in alike
                ]
    return sorted(found.values(), key=lambda candidate: simplest_first(candidate.spellings[0]))


def _may_end_on_minus_zero(step: Step) -> bool:
    match step:
        case Aligned() | LateAdd() | Grouped():
            return False
        case Exact() | Pairwise() | Staged() | FmaChain():
            return True
    assert_never(step)
