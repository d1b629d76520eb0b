"""Looking over the operands of a sparse product where they lie. The caller waits for the answer."""

from functools import lru_cache
from typing import Any

import numpy as np

from mmaemu.arithmetic.formats import Format
from mmaemu.arithmetic.order import ceil_div
from mmaemu.arithmetic.sparsity import group_of, magnitude_mask
from mmaemu.arrays.kind import DeviceKind
from mmaemu.cuda.driver import on_device
from mmaemu.cuda.kernels.tiled import counter
from mmaemu.cuda.kernels.too_many import TOO_MANY
from mmaemu.cuda.launch import Program, layouts_of
from mmaemu.cuda.memory import DeviceArray
from mmaemu.cuda.modules import Gpu
from mmaemu.cuda.structs import PerCall
from mmaemu.cuda.views import RESULT, Layout, View
from mmaemu.plans.matmul import Operands, Plan


def is_ordinary(plan: Plan, operands: Operands[Any], kind: DeviceKind, place: Any, index: int) -> bool:
    """Whether a is sparse enough, and b is finite."""
    stream, gpu, a, b = kind.stream(place), Gpu.of(index), plan.arithmetic.a, plan.arithmetic.b
    of_a, of_b = layouts_of(operands[:2], kind)
    found = DeviceArray.from_numpy(np.zeros(1, np.uint8), index, stream)
    with on_device(index):
        for program, array in (
            (_program(of_a, a, 0, group_of(a) // 2, gpu), operands.a),
            (_program(of_b, b, b.largest_code, 0, gpu), operands.b),
        ):
            program.enqueue([kind.pointer(array, stream), found.memory.address, 0], stream)
    return not found.numpy()[0]


@lru_cache(maxsize=1024)
def _program(layout: Layout, fmt: Format, limit: int, most: int, gpu: Gpu) -> Program:
    (*lines, length), group = layout[0], group_of(fmt)
    *strides, step = View.of(0, layout, fmt.size, len(layout[0])).strides
    arrays = {"x": View(0, (*strides, step * group)), "start": counter(*[0] * len(lines), group)}
    codes = {"step": step, "length": length, "size": fmt.size, "magnitude": magnitude_mask(fmt)}
    rule = {"group": group, "limit": limit, "most": most, "found": PerCall(RESULT)}
    return TOO_MANY.over((*lines, ceil_div(length, group)), gpu, 0, 1, **arrays, **codes, **rule)
