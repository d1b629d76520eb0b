"""`mmaemu.trace`: the reference's steps for one output, with what each of them lost."""

import operator
from collections.abc import Iterator, Sequence
from typing import Any, assert_never

import numpy as np

from mmaemu.analysis.traces import Action, Stage, Term, Trace, exact_sum
from mmaemu.arithmetic import blocks
from mmaemu.arithmetic.blocks import Terms
from mmaemu.arithmetic.formats import Format, Values
from mmaemu.arithmetic.rounding import add, round_to
from mmaemu.arithmetic.steps import Aligned, Arithmetic, Exact, Grouped, LateAdd, Pairwise, Staged
from mmaemu.hardware.chips import resolve_preset
from mmaemu.hardware.preset import Preset
from mmaemu.ops.product import Product
from mmaemu.reference.matmul import Tile
from mmaemu.runtime.floatmode import ieee_defaults

MAX_K = 1 << 20

Span = tuple[int, int]


def trace(
    a: Any,
    b: Any,
    i: int,
    j: int,
    c: Any = None,
    *,
    batch: int | Sequence[int] = (),
    preset: str | Preset = "hopper",
    acc_dtype: Any = np.float32,
    promote_every: int | None = None,
    split_k: int = 1,
    in_format: Any = None,
    block_scales: tuple[Any, Any] | None = None,
    backend: str = "auto",
) -> Trace:
    """Output [*batch, i, j] of `matmul`, stage by stage. Print it for a table, or its `window()` for a picture.

    The options are `matmul`'s. Every backend gives the same bits, so `backend` changes nothing.
    """
    options: dict[str, Any] = {
        "preset": preset,
        "acc_dtype": acc_dtype,
        "promote_every": promote_every,
        "split_k": split_k,
    }
    product = Product.of(a, b, c, block_scales, in_format)
    whole = product.plan(**options)
    if whole.k > MAX_K:
        raise ValueError(f"K = {whole.k} is past trace's limit of {MAX_K}; trace a piece of K, with its start as c")
    place = _place((*(batch if isinstance(batch, Sequence) else [batch]), i, j), whole.shape)
    single = product.window(whole.shape, tuple(np.array([index]) for index in place))
    value = float(single.compute(**options, backend="reference").item())
    tile = Tile(single.plan(**options), single.operands(), *[np.arange(1)] * 3)
    with ieee_defaults(), np.errstate(all="ignore"):
        start = np.zeros(1) if single.c is None else single.c.astype(np.float64).reshape(1)
        stages = tuple(_stages(tile, start))
        parts = (tile.products(part, 0, whole.order.length(part)) for part in range(whole.order.parts))
        products = [block.value.ravel() for part in parts for block in part]
        exact = exact_sum(np.concatenate([start, *products]).tolist())
    arithmetic = whole.arithmetic
    title = (
        f"{resolve_preset(preset).name}, {arithmetic.a} x {arithmetic.b} into {arithmetic.acc}, output {list(place)}"
    )
    return Trace(title, stages, value, exact, whole.out)


def _place(indices: tuple[Any, ...], shape: tuple[int, ...]) -> tuple[int, ...]:
    if len(indices) != len(shape):
        raise ValueError(f"the output has shape {shape}, so batch must hold {len(shape) - 2} indices")
    if not all(hasattr(index, "__index__") for index in indices):
        raise TypeError(f"i, j and batch must be integers; got {list(indices)}")
    place = tuple(map(operator.index, indices))
    if not all(-size <= index < size for index, size in zip(place, shape, strict=True)):
        raise ValueError(f"there is no output {list(place)} in a result of shape {shape}")
    return tuple(index % size for index, size in zip(place, shape, strict=True))


def _stages(tile: Tile, c: Values) -> Iterator[Stage]:
    order, arithmetic = tile.plan.order, tile.plan.arithmetic
    block, zero = arithmetic.step.block, np.zeros(1)
    result = c
    for part in range(order.parts):
        offset = part * order.stretch
        total = zero if part else c
        for start, stop in order.chains(part):
            chain = zero if order.run else total
            for at, products in zip(range(start, stop, block), tile.products(part, start, stop), strict=True):
                span = (offset + at, offset + min(at + block, stop))
                yield from (stages := _block_stages(products[:, 0, 0], chain, arithmetic, span))
                chain = np.array([stages[-1].result])
            if order.run:
                span = (offset + start, offset + stop)
                yield _plain("promote", span, {"total": total, "chain": chain}, total := add(total, chain))
            else:
                total = chain
        if part:
            span = (offset, offset + order.length(part))
            yield _plain("add part", span, {"total": result, "part": total}, result := add(result, total))
        else:
            result = total
    if tile.plan.out.size < 4 and (order.run or order.parts > 1):
        yield _plain("output", (0, order.k), {"total": result}, round_to(result, tile.plan.out))


def _block_stages(products: Terms, c: Values, arithmetic: Arithmetic, span: Span) -> list[Stage]:
    step, acc = arithmetic.step, arithmetic.acc
    names = [f"k={k}" for k in range(span[0], span[0] + step.block)]
    match step:
        case Aligned():
            return [_aligned("block", span, names, products, c, step, acc)]
        case Grouped():
            groups = [f"k={k}..{k + step.group - 1}" for k in range(span[0], span[0] + step.block, step.group)]
            return [_aligned("block", span, groups, blocks.group_sums(products, step.group), c, step.inner, acc)]
        case LateAdd():
            passes, chain = [], np.zeros(1)
            for members in map(step.members, range(step.passes)):
                dealt = [names[k] for k in members]
                passes.append(_aligned("pass", span, dealt, products[members], chain, step.inner, acc))
                chain = np.array([passes[-1].result])
            return [*passes, _plain("add c", span, {"c": c, "passes": chain}, add(chain, c, acc))]
        case Exact() | Pairwise():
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
