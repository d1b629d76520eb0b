"""Maps and folds on NumPy arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from mmaemu.arithmetic.formats import Codes
from mmaemu.plans.formulas import Fold, Input, Map
from mmaemu.reference.expressions import evaluate


def run(plan: Map | Fold, arrays: Sequence[Any]) -> None:
    """Each array is a flat view of memory from its first element on, or a code passed by value."""
    *inputs, out = (_view(array, layout, plan.shape) for array, layout in zip(arrays, plan.arrays, strict=True))
    if isinstance(plan, Map):
        out[...] = evaluate(plan.formula, *inputs)
        return
    for index, result in enumerate(_fold(plan, arrays[0], inputs[1:])):
        _view(arrays[-1][index * out.size :], plan.arrays[-1], plan.shape)[...] = result


def _fold(plan: Fold, memory: Codes, others: Sequence[Codes]) -> Any:
    folding, picks = plan.folding, plan.order.picks
    starts = np.tensordot(plan.arrays[0].strides or (), np.indices(plan.shape), 1)
    state = np.zeros((folding.states, *plan.shape, picks.shape[-1]), np.float32)
    for step in range(picks.shape[1]):
        chosen = picks[starts % len(picks), step]
        elements = memory[starts[..., None] + np.maximum(chosen, 0)]
        stepped = evaluate(folding.step, *state, elements, *(other[..., None] for other in others))
        state = np.where(chosen >= 0, np.broadcast_arrays(*stepped), state)
    for start, count in plan.order.merges:
        state[..., :count] = evaluate(folding.merge, *state[..., :count], *state[..., start : start + count])
    return evaluate(folding.finish, *state[..., 0], *others)


def _view(array: Any, layout: Input, shape: tuple[int, ...]) -> Any:
    if layout.strides is None:
        return np.array(array, layout.lane)
    return as_strided(array, shape, [stride * layout.lane.itemsize for stride in layout.strides])
