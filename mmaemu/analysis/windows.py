"""Cutting some outputs, or a stretch of K, out of any plan and its operands."""

from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmaemu.arithmetic.formats import Codes
from mmaemu.arithmetic.order import Order, ceil_div
from mmaemu.arithmetic.steps import Arithmetic
from mmaemu.plans.matmul import Operands, Plan, Shape

Window = tuple[slice, ...]  # a box of outputs: one slice an axis
Picks = tuple[NDArray[np.intp], ...]  # single outputs: one array of indices an axis


@lru_cache(maxsize=256)
def plan_at(plan: Plan, shape: Shape) -> Plan:
    """The plan for `operands_at`'s outputs. Kept, because backends remember plans by their identity."""
    return replace(plan, batch=shape[:-2], m=shape[-2], n=shape[-1], epilogue=replace(plan.epilogue, rows=1, columns=1))


def operands_at(plan: Plan, operands: Operands[Codes], index: Window | Picks) -> Operands[Codes]:
    """Those that give `output[index]`, with a scale for each row and column. Picks give a stack of [1, 1] outputs."""
    *batch, rows, columns = index

    def of_rows(array: Any, lines: Any, count: int, shared_by: int) -> Any:
        array = np.atleast_2d(array)
        stack = np.broadcast_to(array, (*plan.batch, ceil_div(count, shared_by), array.shape[-1]))
        if not isinstance(lines, slice):
            return stack[(*batch, lines // shared_by)][:, None]
        return stack[(*batch,)][..., lines if shared_by == 1 else np.arange(*lines.indices(count)) // shared_by, :]

    def cut(name: str, array: Any) -> Any:
        if name in ("a", "block_a", "scale_a"):
            return of_rows(array, rows, plan.m, plan.epilogue.rows if name == "scale_a" else 1)
        if name in ("b", "block_b", "scale_b"):
            shared_by = plan.epilogue.columns if name == "scale_b" else 1
            return of_rows(np.atleast_2d(array).mT, columns, plan.n, shared_by).mT
        picked = np.broadcast_to(array, plan.shape)[index]
        return picked if isinstance(rows, slice) else picked[:, None, None]

    return Operands._make(None if array is None else cut(name, array) for name, array in operands._asdict().items())


def chain_over(plan: Plan, operands: Operands[Codes], start: int, stop: int) -> tuple[Plan, Operands[Codes]]:
    """One chain from +0 over this stretch of K, which must begin a block of scales, with no epilogue."""
    chain = Operands(operands.a[..., start:stop], operands.b[..., start:stop, :])
    if operands.block_a is not None and operands.block_b is not None:
        blocks = slice(start // plan.arithmetic.scale_block, ceil_div(stop, plan.arithmetic.scale_block))
        chain = chain._replace(block_a=operands.block_a[..., blocks], block_b=operands.block_b[..., blocks, :])
    return _chain_plan(plan.arithmetic, plan.shape, chain.a.shape[-1]), chain


@lru_cache(maxsize=256)
def _chain_plan(arithmetic: Arithmetic, shape: Shape, k: int) -> Plan:
    return Plan(arithmetic, shape[:-2], shape[-2], shape[-1], Order(k, k), arithmetic.acc)
