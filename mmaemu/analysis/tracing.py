"""`mmaemu.trace`: the reference's steps for one output, with what each of them lost."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from mmaemu.analysis.recorder import Recorder
from mmaemu.analysis.traces import Trace
from mmaemu.analysis.windows import operands_at, plan_at
from mmaemu.arithmetic.formats import Codes
from mmaemu.dispatch import require_codes
from mmaemu.hardware.preset import Preset
from mmaemu.ops.product import Product
from mmaemu.plans.matmul import Operands, Plan
from mmaemu.reference.matmul import Patch
from mmaemu.runtime.floatmode import ieee_defaults

MAX_K = 1 << 20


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
    product = Product.of(a, b, c, block_scales, in_format)
    plan = product.plan(preset, acc_dtype, promote_every, split_k)
    return trace_plan(plan, product.operands(), (*(batch if isinstance(batch, Sequence) else [batch]), i, j))


def trace_plan(plan: Plan, operands: Operands[Codes], indices: tuple[Any, ...]) -> Trace:
    """One output of any plan, as the reference computes it."""
    if plan.k > MAX_K:
        raise ValueError(f"K = {plan.k} is past trace's limit of {MAX_K}; trace a piece of K, with its start as c")
    place = _place(indices, plan.shape)
    single, lines = plan_at(plan, (1, 1, 1)), operands_at(plan, operands, tuple(np.array([index]) for index in place))
    require_codes(single, lines)
    recorder, first, arithmetic = Recorder(single), np.arange(1), plan.arithmetic
    with ieee_defaults(), np.errstate(all="ignore"):
        value = plan.out.decode(Patch(single, lines, first, first, first, recorder).result()).item()
        exact = recorder.exact
    hardware = f"{plan.preset.name}, " if plan.preset else ""
    title = f"{hardware}{arithmetic.a} x {arithmetic.b} into {arithmetic.acc}, output {list(place)}"
    return Trace(title, tuple(recorder.stages), value, exact, plan.out)


def _place(indices: tuple[Any, ...], shape: tuple[int, ...]) -> tuple[int, ...]:
    if len(indices) != len(shape):
        raise ValueError(f"the output has shape {shape}, so batch must hold {len(shape) - 2} indices")
    if not all(hasattr(index, "__index__") for index in indices):
        raise TypeError(f"i, j and batch must be integers; got {list(indices)}")
    place = tuple(map(operator.index, indices))
    if not all(-size <= index < size for index, size in zip(place, shape, strict=True)):
        raise ValueError(f"there is no output {list(place)} in a result of shape {shape}")
    return tuple(index % size for index, size in zip(place, shape, strict=True))
