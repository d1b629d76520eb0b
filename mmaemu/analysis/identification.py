"""`mmaemu.identify`: its arguments, and the candidates that it tries."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from itertools import product as combinations
from math import prod
from typing import Any, assert_never

import numpy as np

from mmaemu.analysis import triton_order
from mmaemu.analysis.matches import Match, Matches
from mmaemu.analysis.search import Candidate, Search
from mmaemu.analysis.sieve import Chains
from mmaemu.arithmetic.epilogue import Epilogue, MultiplyAdd, RoundTo, Stage
from mmaemu.arithmetic.formats import BF16, BY_DTYPE, E4M3, E5M2, FP16, FP32, Codes
from mmaemu.arithmetic.order import SPLIT_TILE_BYTES, Order, ceil_div
from mmaemu.arithmetic.steps import Aligned, Exact, FmaChain, Grouped, LateAdd, Pairwise, Staged, Step
from mmaemu.arrays import kind_of
from mmaemu.arrays.host import Array, codes_of, to_numpy
from mmaemu.dispatch import require_backend
from mmaemu.hardware.chips import PRESETS, resolve_preset
from mmaemu.hardware.preset import Preset
from mmaemu.ops import arguments
from mmaemu.ops.product import Product
from mmaemu.plans.matmul import Plan
from mmaemu.runtime.floatmode import ieee_defaults

INTERVALS = range(32, 1024 + 1, 32)
MAX_SPLIT = 32
MAX_K = 1 << 20
OUTPUT_FORMATS = (FP32, FP16, BF16, E4M3, E5M2)


def identify(
    a: Any,
    b: Any,
    observed: Any,
    c: Any = None,
    *,
    presets: str | Preset | Iterable[str | Preset] | None = None,
    in_format: Any = None,
    block_scales: tuple[Any, Any] | None = None,
    scale: Any = None,
    backend: str = "auto",
    budget: float | None = 1e11,
) -> Matches:
    """Every preset, promotion interval (32 to 1024) and split (to 32) under which `matmul` gives `observed`.

    observed   float32; or float16, bfloat16 or FP8, rounded once from the sum. Any NaN counts as equal to any other.
    presets    Those to try, `mmaemu.Preset`s included; by default all the shipped ones that take these formats.
    scale      A float32 factor applied to the sum, as torch._scaled_mm does with scale_a * scale_b.
    budget     Inputs that never round fit hundreds of orders. After this many products, and eight full passes, the
               candidates that remain are reported as `undecided`. None confirms them all.

    If nothing matches FP8 operands, the order of Triton's small tiles is tried too: see `analysis.triton_fp16`.
    """
    product = Product.of(a, b, c, block_scales, in_format)
    require_backend(backend)
    if scale is not None and prod(np.shape(scale)) != 1:
        raise TypeError("scale must be one number, the float32 product of two tensor-wise scales")
    if backend == "auto" and kind_of(a).cuda_index(kind_of(a).place(a)) is not None:
        backend = "cuda"
    outputs, chosen = _observed(observed, product, len(a.shape), len(b.shape)), _chosen(presets)
    scale_a, scale_b = (None, None) if scale is None else _as_two_scales(scale)

    def among(product: Product, presets: list[Preset], triton_fp16: bool = False) -> Matches:
        plans = [_ending_in(outputs, plan, scale is not None) for plan in _plans(product, presets, outputs.dtype)]
        candidates = _candidates(plans, product.c is not None, triton_fp16)
        operands = product.operands()._replace(scale_a=scale_a, scale_b=scale_b)
        confirmed, undecided = Search(operands, outputs, backend).run(candidates, budget)
        tried = sum(len(candidate.spellings) for candidate in candidates)
        return Matches(_spellings(confirmed), outputs.size, tried, _spellings(undecided))

    matches = among(product, chosen)
    formats = arguments.operand_formats(product.a.dtype, product.b.dtype, product.in_format)
    if not matches and PRESETS["hopper"] in chosen and triton_order.widens(*formats) and not block_scales:
        widened = Product(*triton_order.triton_fp16(product.a, product.b, formats), product.c)
        plainly_tried, matches = matches.tried, among(widened, [PRESETS["hopper"]], triton_fp16=True)
        matches.tried += plainly_tried
    matches.advice = "" if matches else _advice(outputs)
    return matches


def _as_two_scales(scale: Any) -> Codes:
    with ieee_defaults(), np.errstate(over="ignore"):
        return codes_of(np.array([[[scale.item() if hasattr(scale, "item") else scale]], [[1]]], np.float32))


def _plans(product: Product, presets: list[Preset], observed: np.dtype[Any]) -> list[Plan]:
    """One chain of each instruction that could have served."""
    if product.c is not None:
        accumulators = [product.c.dtype]
    else:
        accumulators = [FP32.dtype, FP16.dtype] if observed == FP16.dtype else [FP32.dtype]
    able, refusals = [], []
    for acc in accumulators:
        for preset in presets:
            try:
                able.append(product.plan(preset, acc))
            except ValueError as refusal:
                refusals.append(refusal)
    if not able:
        raise refusals[0]
    return able


def _ending_in(observed: Array, plan: Plan, scaled: bool) -> Plan:
    """`matmul`'s result, times the scale, rounded to the dtype that was observed."""
    out, acc = BY_DTYPE[observed.dtype.name], plan.arithmetic.acc
    ending: list[Stage] = [RoundTo(acc)] if acc != FP32 and (scaled or out != acc) else []
    return replace(plan, out=out, epilogue=Epilogue(ending=(*ending, *[MultiplyAdd("ab", "+0")] * scaled)))


def _candidates(plans: list[Plan], has_c: bool, triton_fp16: bool) -> list[Candidate]:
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
        arithmetic, name = plan.arithmetic, plan.preset.name
        block, tile = arithmetic.step.block, SPLIT_TILE_BYTES // arithmetic.a.size
        whole = max(block, arithmetic.scale_block)
        intervals = [None, *(run for run in INTERVALS if run <= longest and run % whole == 0)]
        # Promotion keeps c out of the chain, and turns a chain's -0 into +0.
        promotion_shows = has_c or _may_end_on_minus_zero(arithmetic.step)
        for split_k, run in combinations(range(1, min(MAX_SPLIT, ceil_div(k, tile)) + 1), intervals):
            if walked := walk(tile, block, split_k, run):
                order, chains, starts, bracketing = walked
                family = (arithmetic, starts, promotion_shows and run is None)
                known = found.get((family, bracketing))
                if known is None:
                    known = found[family, bracketing] = Candidate(replace(plan, order=order), chains, family)
                known.spellings.append(Match(name, run, split_k, arithmetic.acc.dtype_name, triton_fp16))
    return sorted(found.values(), key=lambda candidate: _complexity(candidate.spellings[0]))


def _may_end_on_minus_zero(step: Step) -> bool:
    match step:
        case Aligned() | LateAdd() | Grouped():
            return False
        case Exact() | Pairwise() | Staged() | FmaChain():
            return True
    assert_never(step)


def _observed(observed: Any, product: Product, a_axes: int, b_axes: int) -> Array:
    outputs = to_numpy(observed, "observed")
    if BY_DTYPE.get(outputs.dtype.name) not in OUTPUT_FORMATS:
        raise TypeError(
            f"observed has dtype {outputs.dtype.name}; pass the result in the dtype that the GPU gave it: "
            + ", ".join(fmt.dtype_name for fmt in OUTPUT_FORMATS)
        )
    scales = product.block_scales or ()
    batch, m, n, k = arguments.product_sizes(product.a.shape, product.b.shape, *(array.shape for array in scales))
    wanted = (*batch, *[m] * (a_axes > 1), *[n] * (b_axes > 1))
    if outputs.shape != wanted:
        raise ValueError(f"observed has shape {outputs.shape}, but a times b has shape {wanted}")
    if not (outputs.size and k):
        raise ValueError("there are no products here, so nothing can be identified; pass operands that are not empty")
    if k > MAX_K:
        raise ValueError(f"K = {k} is past identify's limit of {MAX_K}; compare with mmaemu.matmul directly")
    return outputs.reshape(*batch, m, n)


def _chosen(presets: str | Preset | Iterable[str | Preset] | None) -> list[Preset]:
    named = PRESETS if presets is None else [presets] if isinstance(presets, str | Preset) else presets
    chosen = list(dict.fromkeys(map(resolve_preset, named)))
    if not chosen:
        raise ValueError("presets is empty; leave it out to try every shipped preset")
    return chosen


def _complexity(match: Match) -> tuple[bool, int, int]:
    """Real kernels promote at powers of two, so another interval is more likely a split in disguise."""
    run = match.promote_every or 0
    return run.bit_count() > 1, match.split_k, run


def _spellings(candidates: list[Candidate]) -> list[Match]:
    return sorted((match for candidate in candidates for match in candidate.spellings), key=_complexity)


def _advice(observed: Array) -> str:
    for narrower in (BF16, FP16):
        with np.errstate(all="ignore"):
            if observed.dtype == FP32.dtype and (observed.astype(narrower.dtype) == observed).all():
                return f"Every output fits {narrower.dtype_name}. If the GPU returned that dtype, pass it as that."
    return "Check that b is [K, N] and that no scale, bias or c is missing. An ordinary float32 matmul matches nothing."
