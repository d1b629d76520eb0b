"""The calls of `scaled_mm` that `identify` tries."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache, partial
from itertools import product as combinations
from numbers import Real
from typing import Any

from mmaemu.analysis.calls import Given
from mmaemu.analysis.matches import Match, simplest_first
from mmaemu.analysis.search import MAX_SPLIT, Candidate, Trial, require_searchable
from mmaemu.analysis.sieve import Chains, adds_plainly
from mmaemu.arithmetic.order import ceil_div
from mmaemu.arrays import kind_of
from mmaemu.hardware.preset import Preset
from mmaemu.library.planning import NUMBER, plan_scaled_mm
from mmaemu.library.recipes import Recipe
from mmaemu.library.split_table import SplitTable
from mmaemu.ops.arguments import describe
from mmaemu.ops.conversions import converted
from mmaemu.ops.quantize import stored_codes
from mmaemu.plans.matmul import Operands, Plan

_PLANNERS_NAMES = {
    "in_format": "in_format",
    "scale_format": "scale_format",
    "swizzled": "swizzled",
    "layout": "scaling",
}


def scaled_trials(operands: Operands[Any], libraries: list[tuple[Recipe, Preset]], given: Given) -> list[Trial]:
    """One trial for each way in which the recipes read these scales. Nearly always they agree."""
    operands = _with_levels(operands)
    planner = _planner(operands, given.out.dtype, given.options)
    chains_of = cache(Chains.of)
    splits: dict[object, list[Plan]] = {}
    trials: dict[object, tuple[Operands[Any], dict[object, Candidate]]] = {}
    refusals = []
    for recipe, preset in libraries:
        try:
            (slow, conversions), (fast, _) = (planner(recipe, preset, each, 1) for each in (False, True))
        except ValueError as refusal:
            refusals.append(refusal)
            continue
        require_searchable(slow)
        read = converted(operands, conversions)
        reading = slow.epilogue.rows, slow.epilogue.columns, *(getattr(array, "shape", None) for array in read)
        _, found = trials.setdefault(reading, (read, {}))
        arithmetic, counts = slow.arithmetic, range(1, min(MAX_SPLIT, ceil_div(slow.k, recipe.split_tile)) + 1)
        for is_fast, unsplit in ({None: slow} if slow.order == fast.order else {False: slow, True: fast}).items():
            steps = recipe.name, unsplit.order, unsplit.epilogue  # a split changes these alike on every preset
            if steps not in splits:
                splits[steps] = [planner(recipe, preset, is_fast, count)[0] for count in counts]
            for count, split in zip(counts, splits[steps], strict=True):
                order, epilogue = split.order, split.epilogue
                if (arithmetic, order, epilogue) not in found:
                    plan = replace(unsplit, order=order, epilogue=epilogue)
                    found[arithmetic, order, epilogue] = _candidate(plan, chains_of(order, arithmetic.step.block))
                match = Match(preset.name, order.run, count, recipe=recipe.name, use_fast_accum=is_fast, given=given)
                found[arithmetic, order, epilogue].spellings.append(match)
    if not trials:
        raise refusals[0]
    return [
        Trial(_codes(read), sorted(found.values(), key=lambda each: simplest_first(each.spellings[0])))
        for read, found in trials.values()
    ]


def usual_libraries(recipes: list[Recipe], presets: list[Preset]) -> Iterator[tuple[Recipe, Preset]]:
    """Every pair, except that a recipe that holds one card's own table goes only with that card."""
    for recipe, preset in combinations(recipes, presets):
        if not isinstance(recipe.splits, SplitTable) or recipe.splits.origin.preset == preset.name:
            yield recipe, preset


def _with_levels(operands: Operands[Any]) -> Operands[Any]:
    """A scale may be [block scales, tensor scale]."""
    for side in "ab":
        levels = getattr(operands, f"scale_{side}")
        if isinstance(levels, list | tuple):
            if len(levels) not in (1, 2):
                raise ValueError(f"scale_{side} must be one array, or [block scales, tensor scale]")
            operands = operands._replace(**dict(zip((f"scale_{side}", f"block_{side}"), levels[::-1], strict=False)))
    return operands


def _planner(operands: Operands[Any], out_dtype: Any, options: Mapping[str, Any]) -> Any:
    def description(role: str, array: Any) -> Any:
        is_number = role.startswith("scale") and isinstance(array, Real) and not isinstance(array, bool)
        return None if array is None else NUMBER if is_number else describe(array, role)

    arrays = {role: description(role, array) for role, array in operands._asdict().items() if role != "c"}
    named = {theirs: options.get(ours) for theirs, ours in _PLANNERS_NAMES.items()}
    plan = partial(plan_scaled_mm.__wrapped__, **arrays, **named, out_dtype=out_dtype, workspace=None)
    return lambda recipe, preset, fast, split_k: plan(recipe=recipe, preset=preset, fast=fast, split_k=split_k)


def _candidate(plan: Plan, chains: Chains | None) -> Candidate:
    if chains is None or not adds_plainly(plan):
        return Candidate(plan, chains)
    family = plan.arithmetic, chains.starts[chains.filled].tobytes(), plan.order.run is None, plan.epilogue
    return Candidate(plan, chains, family)


def _codes(operands: Operands[Any]) -> Operands[Any]:
    return Operands._make(None if array is None else stored_codes(array, kind_of(array)) for array in operands)
