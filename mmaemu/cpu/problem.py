"""A plan with its arrays' strides, rearranged into the equivalent product that the kernels compute fastest."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from mmaemu.cpu.settings import ARRAYS
from mmaemu.plans.matmul import Plan, Shape

# An array's shape, strides and dtype.
Geometry = tuple[Shape, tuple[int, ...], np.dtype[Any]]

_OF_COLUMNS = {"b": "a", "block_b": "block_a", "scale_b": "scale_a"}
_MIRROR = {**_OF_COLUMNS, **{of_rows: of_columns for of_columns, of_rows in _OF_COLUMNS.items()}}


class View(NamedTuple):
    source: int  # the array's place among the caller's
    size: int
    swapped: bool  # whether its bytes are in the other order
    strides: tuple[int, ...]  # one for each axis of the plan's shape; zero where the array is broadcast


@dataclass(frozen=True)
class Problem:
    plan: Plan
    views: dict[str, View]

    @classmethod
    def of(cls, plan: Plan, geometries: tuple[Geometry | None, ...]) -> "Problem":
        views = {}
        for source, (name, geometry) in enumerate(zip(ARRAYS, geometries, strict=True)):
            if geometry is not None:
                shape, strides, dtype = geometry
                own = tuple(stride * (length > 1) for length, stride in zip(shape, strides, strict=True))
                padded = (0,) * (len(plan.shape) - len(shape)) + own
                views[name] = View(source, dtype.itemsize, not dtype.isnative, padded)
        return cls(plan, views)

    def transposed(self) -> "Problem":
        """(a b)^T = b^T a^T, bit for bit: every step treats a product's two factors alike."""
        plan, arithmetic = self.plan, self.plan.arithmetic
        arithmetic = replace(arithmetic, a=arithmetic.b, b=arithmetic.a)
        views = {
            _MIRROR.get(name, name): view._replace(strides=(*view.strides[:-2], view.strides[-1], view.strides[-2]))
            for name, view in self.views.items()
        }
        return Problem(
            replace(plan, arithmetic=arithmetic, m=plan.n, n=plan.m, epilogue=plan.epilogue.mirrored()), views
        )

    def folded(self) -> "Problem":
        """Members that share b become more rows of one product, so that b is decoded once for them all."""
        plan = self.plan
        if not plan.batch:
            return self
        views, count = {}, plan.batch[-1]
        for name, view in self.views.items():
            *outer, member, row, column = view.strides
            if name in _OF_COLUMNS:
                fits = member == 0
            elif name == "scale_a" and plan.epilogue.rows > 1:
                fits = member == row == 0
            else:
                row = member if plan.m == 1 else row
                fits = member == row * plan.m
            if not fits and count > 1:
                return self
            views[name] = view._replace(strides=(*outer, row, column))
        return Problem(replace(plan, batch=plan.batch[:-1], m=plan.m * count), views).folded()
