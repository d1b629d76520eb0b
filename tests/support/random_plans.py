"""A Hypothesis strategy for whole plans with their operands, for any backend."""

from dataclasses import replace
from typing import get_args, get_type_hints

import numpy as np
from hypothesis import strategies as st

from mmaemu import generators
from mmaemu.arithmetic.formats import BF16, FORMATS, FP16, FP32
from mmaemu.arithmetic.order import Order, ceil_div
from mmaemu.library.scaling import Scaling
from mmaemu.plans.matmul import Operands
from tests.support.cpu_cases import codes, generated, plan_of
from tests.support.instructions import instruction

FP8 = instruction("hopper", "e4m3").arithmetic
ARITHMETICS = [
    FP8,
    instruction("ada", "e5m2", "e4m3", "fp16").arithmetic,
    instruction("hopper", "bf16").arithmetic,
    instruction("ampere", "tf32").arithmetic,
    instruction("blackwell", "e4m3", scale="e8m0", scale_block=32).arithmetic,
]
OUT_FORMATS = [FORMATS[name] for name in ("fp32", "bf16", "fp16", "e4m3", "e5m2", "e4m3fnuz", "e5m2fnuz")]
LAYOUTS = {
    "rows": np.ascontiguousarray,
    "columns": lambda array: np.ascontiguousarray(array.swapaxes(-1, -2)).swapaxes(-1, -2),
    "reversed": lambda array: np.flip(np.flip(array).copy()),
    "spread": lambda array: np.repeat(array, 2, axis=-1)[..., ::2],
}
ADDENDS = get_args(get_type_hints(Scaling)["addend"])
SIDES = st.sampled_from([1, 2, 5, 16, 17, 33, 70])
SHARING = st.sampled_from([1, 1, 3, 128])
SCALINGS = st.builds(
    Scaling,
    st.sampled_from(["together", "a_first", "b_first"]),
    st.booleans(),
    st.sampled_from(ADDENDS),
    SHARING,
    SHARING,
)


@st.composite
def calls(draw):
    arithmetic, rng = draw(st.sampled_from(ARITHMETICS)), np.random.default_rng(draw(st.integers(0, 1 << 16)))
    m, n, k = draw(SIDES), draw(SIDES), draw(st.sampled_from([1, 17, 64, 130, 300]))
    batch = draw(st.sampled_from([(), (), (3,), (2, 1), (2, 3)]))
    scaling, bias = draw(st.none() | SCALINGS), draw(st.sampled_from([None, FP32, BF16, FP16]))
    runs = st.sampled_from([7, 32, 128])
    run = draw(runs if scaling and scaling.per_run else st.none() | runs)
    order = Order.dealt(k, draw(st.sampled_from([5, 24, 64, 128])), draw(st.integers(1, 7)), run, draw(st.booleans()))
    rescaled = draw(st.booleans())
    plan = plan_of(arithmetic, m, k, n, batch, scaling, rescaled, order=order, bias=bias)

    def held(matrix, broadcasts=False):
        """Any way that a caller could hold it. Members differ, unless it is shared between them."""
        if matrix is None:
            return None
        if broadcasts:
            matrix = matrix[tuple(slice(draw(st.sampled_from([None, 1]))) for _ in range(2))]
        members = [draw(st.sampled_from([length, 1])) for length in batch[draw(st.integers(0, len(batch))) :]]
        stack = [rng.permuted(matrix) for _ in range(int(np.prod(members)))] if members else matrix
        return LAYOUTS[draw(st.sampled_from(list(LAYOUTS)))](np.reshape(stack, (*members, *matrix.shape)))

    def normal(fmt, *shape):
        return held(codes(rng.standard_normal(shape).astype(fmt.dtype)), broadcasts=True)

    a, b, c, *blocks = generated(arithmetic, draw(st.sampled_from(["gauss40", *generators.NAMES])), m, k, n)[:5]
    operands = Operands(held(a), held(b), held(c, broadcasts=True) if draw(st.booleans()) else None, *map(held, blocks))
    if scaling:
        count = ceil_div(k, run) if scaling.per_run else 1
        operands = operands._replace(
            scale_a=normal(FP32, ceil_div(m, scaling.rows), count),
            scale_b=normal(FP32, count, ceil_div(n, scaling.columns)),
        )
    operands = operands._replace(
        bias=bias and normal(bias, m, n), scale_result=normal(FP32, m, n) if rescaled else None
    )
    return replace(plan, out=draw(st.sampled_from([FP32, *OUT_FORMATS]))), operands
