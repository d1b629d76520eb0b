"""The reference's bits for a sample of a problem's outputs: whole rows of a against whole columns of b."""

from typing import Any, NamedTuple

import numpy as np

from benchmark.calls import make_repeat
from benchmark.operands import SCALE_BLOCK, Array, make_operands
from benchmark.problems import Problem
from mmaemu.arithmetic.formats import Codes
from mmaemu.arrays import kind_of

OUTPUTS = 128 * 128


class Sample(NamedTuple):
    where: tuple[Array, ...]  # an open mesh on the result
    want: Codes

    def complaint(self, bits: Any) -> str | None:
        got = kind_of(bits).to_codes(bits)
        wrong = np.argwhere(got != self.want)
        if not len(wrong):
            return None
        first = tuple(wrong[0])
        place = [int(axis.flat[position]) for axis, position in zip(self.where, first, strict=True)]
        return (
            f"differs from the reference in {len(wrong)} of {self.want.size} sampled outputs; "
            f"first at {place}: got {int(got[first]):#x}, want {int(self.want[first]):#x}"
        )


def reference_sample(problem: Problem) -> Sample:
    if problem.interface == "attention":
        return _attention_sample(problem)
    rows = _spread(problem.m, max(128, OUTPUTS // problem.n))
    columns = _spread(problem.n, -(-OUTPUTS // len(rows)))
    scale_columns = columns
    if problem.scales == "block":  # these columns share one scale, so they are taken together
        columns, scale_columns = np.arange(problem.n - SCALE_BLOCK, problem.n), np.array([-1])
    items = [_spread(problem.batch, max(2, OUTPUTS // (len(rows) * len(columns))))] if problem.batch else []
    where = np.ix_(*items, rows, columns)

    whole = make_operands(problem)
    part = whole._replace(
        a=whole.a[np.ix_(*items, rows)],
        b=whole.b.swapaxes(-1, -2)[np.ix_(*items, columns)].swapaxes(-1, -2),
        c=None if whole.c is None else whole.c[where],
        block_a=_take(whole.block_a, rows, 0),
        block_b=_take(whole.block_b, columns, 1),
        scale_a=_take(whole.scale_a, rows, 0),
        scale_b=_take(whole.scale_b, scale_columns, 1),
    )
    want = make_repeat(problem.without_torch(), "reference", part)(1)
    return Sample(where, want.view(f"u{want.itemsize}"))


def _attention_sample(problem: Problem) -> Sample:
    heads, rows, whole = _spread(problem.batch, 2), _spread(problem.m, 128), make_operands(problem)
    part = whole._replace(a=whole.a[np.ix_(heads, rows)], b=whole.b[heads])
    want = make_repeat(problem, "reference", part)(1)
    return Sample(np.ix_(heads, rows, np.arange(problem.k)), want.view(f"u{want.itemsize}"))


def _spread(size: int, count: int) -> Array:
    """`count` random indices, the first and the last among them."""
    if count >= size:
        return np.arange(size)
    inner = 1 + np.random.default_rng(size).choice(size - 2, count - 2, replace=False)
    return np.sort(np.r_[0, inner, size - 1])


def _take(scales: Any, indices: Array, axis: int) -> Any:
    return scales if scales is None or scales.shape[axis] == 1 else scales.take(indices, axis)
