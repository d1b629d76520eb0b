"""Two forms of instruction that no backend needs to know, because each can be made of plain plans."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import lru_cache
from math import prod

import numpy as np

from mmaemu.arithmetic.formats import FP16, Codes, Format
from mmaemu.arithmetic.order import Order, ceil_div
from mmaemu.arithmetic.sparsity import Places, first_too_full, group_of, kept_places, magnitude_mask
from mmaemu.arithmetic.steps import Aligned, LateAdd
from mmaemu.arrays.numpy_kind import once_each
from mmaemu.plans.matmul import Operands, Plan

Multiply = Callable[[Plan, Operands[Codes]], Codes]

AT_A_TIME = 1 << 22  # values of an operand that are looked at or gathered


def run(plan: Plan, operands: Operands[Codes], multiply: Multiply, by_definition: bool) -> Codes:
    if 0 in plan.shape:
        return np.empty(plan.shape, plan.out.code_dtype)
    if plan.form == "half c":
        return _from_half_c(plan, operands, multiply)
    require_sparse(operands.a, plan.arithmetic.a)
    step = plan.arithmetic.step
    if by_definition or (plan.order.parts > 1 and plan.order.stretch % (2 * step.block)):
        return _on_kept(plan, operands, multiply)
    a, b, c = operands[:3]
    if isinstance(step, LateAdd):
        dealt = _dealt_in_pairs(a, step.passes), _dealt_in_pairs(b.swapaxes(-1, -2), step.passes).swapaxes(-1, -2)
        out = multiply(with_zeros(plan), Operands(*dealt, c))
    else:
        out = multiply(with_zeros(plan), operands)
    if len(columns := _not_finite(b, plan.arithmetic.b)):
        c = None if c is None else np.broadcast_to(c, plan.shape)[..., columns]
        out[..., columns] = _on_kept(replace(plan, n=len(columns)), Operands(a, b[..., columns], c), multiply)
    return out


def keeps_order(plan: Plan) -> bool:
    """Whether `with_zeros` takes a sparse plan's operands as they are."""
    step, order = plan.arithmetic.step, plan.order
    return isinstance(step, Aligned) and not (order.parts > 1 and order.stretch % (2 * step.block))


@lru_cache(maxsize=1024)
def with_zeros(plan: Plan) -> Plan:
    """A zero product changes no aligned sum, so where b is finite, a sparse block is a dense one of twice the size."""
    step, order = plan.arithmetic.step, plan.order
    if isinstance(step, LateAdd):
        step = replace(step, inner=replace(step.inner, block=2 * step.inner.block))
        order = replace(order, k=ceil_div(order.k, 4 * step.passes) * 4 * step.passes)
        order = order if order.parts > 1 else replace(order, stretch=max(order.k, 1))
    else:
        assert isinstance(step, Aligned)
        step = replace(step, block=2 * step.block)
    return replace(plan, arithmetic=replace(plan.arithmetic, step=step), order=order, form=None)


def require_sparse(a: Codes, fmt: Format) -> None:
    group, lines = group_of(fmt), a.shape[:-1]
    a = once_each(a) if a.strides[-1] else a
    for rows in _row_ranges(a.shape[:-1], a.shape[-1]):
        if found := first_too_full(a[rows], fmt):
            line, start = [int(axis[found[0]]) for axis in rows], found[1]
            place = ", ".join([*map(str, line), f"{start}:{start + group}"])
            raise ValueError(
                f"sparse=True needs {group // 2} of each {group} values of a along K to be zero, but a[{place}] has "
                f"fewer (a has shape {(*lines, a.shape[-1])}); prune a first, or leave out sparse=True"
            )


def _on_kept(plan: Plan, operands: Operands[Codes], multiply: Multiply) -> Codes:
    """The definition: the step runs on each row's kept values, and on the rows of b that they meet."""
    order, fmt = plan.order, plan.arithmetic.a
    kept = ceil_div(plan.k, group_of(fmt)) * group_of(fmt) // 2
    halved = replace(order, k=kept, stretch=order.stretch // 2, run=order.run and order.run // 2)
    a = np.broadcast_to(operands.a, (*plan.batch, plan.m, plan.k))
    b = np.broadcast_to(operands.b, (*plan.batch, plan.k, plan.n))
    out = np.empty(plan.shape, plan.out.code_dtype)
    for rows in _row_ranges(plan.shape[:-1], kept * plan.n):
        lines = a[rows]
        places = kept_places(lines, fmt)
        past_end, places = places >= plan.k, np.minimum(places, plan.k - 1)
        x, y = np.take_along_axis(lines, places, -1), b[(*(axis[:, None] for axis in rows[:-1]), places)]
        x[past_end] = y[past_end] = 0
        c = None if operands.c is None else np.broadcast_to(operands.c, plan.shape)[rows][:, None]
        by_row = replace(plan, batch=(len(x),), m=1, order=halved, form=None)
        out[rows] = multiply(by_row, Operands(x[:, None], y, c))[:, 0]
    return out


def _dealt_in_pairs(lines: Codes, passes: int) -> Codes:
    """The passes take kept pairs in turn, which are fours along K. This moves each four to two pairs of its pass."""
    *shape, k = lines.shape
    turns = ceil_div(k, 4 * passes)
    lines = once_each(lines) if lines.strides[-1] else lines
    padded = np.zeros((*lines.shape[:-1], turns * 4 * passes), lines.dtype)
    padded[..., :k] = lines
    dealt = padded.reshape(*lines.shape[:-1], turns, passes, 2, 2).swapaxes(-3, -2).reshape(padded.shape)
    return np.broadcast_to(dealt, (*shape, dealt.shape[-1]))


def _not_finite(b: Codes, fmt: Format) -> Places:
    """The columns that hold a NaN or an Inf in any member of the batch."""
    stored = once_each(b)
    largest = np.zeros(stored.shape[-1], fmt.code_dtype)
    step = max(AT_A_TIME * stored.shape[-2] // max(stored.size, 1), 1)
    for start in range(0, stored.shape[-2], step):
        magnitudes = stored[..., start : start + step, :] & magnitude_mask(fmt)
        largest = np.maximum(largest, magnitudes.max(tuple(range(b.ndim - 1))))
    return np.flatnonzero(np.broadcast_to(largest > fmt.largest_code, b.shape[-1:]))


def _from_half_c(plan: Plan, operands: Operands[Codes], multiply: Multiply) -> Codes:
    """A subnormal float16 c keeps its format's exponent, as a factor does. So it joins the first block as c times 1."""
    step, first = plan.arithmetic.step, np.empty(plan.shape, plan.out.code_dtype)
    assert isinstance(step, Aligned)
    assert operands.c is not None
    head, one = min(step.block, plan.k), FP16.encode(np.ones(1))
    a = np.broadcast_to(operands.a[..., :head], (*plan.batch, plan.m, head))
    b = np.broadcast_to(operands.b[..., :head, :], (*plan.batch, head, plan.n))
    longer = replace(plan.arithmetic, step=replace(step, block=step.block + 1))
    for rows in _row_ranges(plan.shape[:-1], (head + 1) * plan.n):
        c = np.broadcast_to(operands.c, plan.shape)[rows][:, None]
        x = np.concatenate([a[rows], np.broadcast_to(one, (len(c), 1))], axis=1)
        y = np.concatenate([np.broadcast_to(b[rows[:-1]], (len(c), head, plan.n)), c], axis=1)
        by_row = Plan(longer, (len(c),), 1, plan.n, Order(head + 1, head + 1), plan.out)
        first[rows] = multiply(by_row, Operands(x[:, None], y))[:, 0]
    rest = replace(plan, order=Order(plan.k - head, max(plan.k - head, 1)), form=None)
    return multiply(rest, Operands(operands.a[..., head:], operands.b[..., head:, :], first))


def _row_ranges(lines: tuple[int, ...], values_each: int) -> Iterator[tuple[Places, ...]]:
    """All the rows of a batch, some at a time, as an index for each axis."""
    step = max(AT_A_TIME // max(values_each, 1), 1)
    for start in range(0, prod(lines), step):
        yield np.unravel_index(np.arange(start, min(start + step, prod(lines))), lines)
