"""`backend="auto"` on the host: the reference until compiling would have paid, and compiled kernels from then on."""

from collections import defaultdict
from collections.abc import Callable
from functools import cache
from math import prod

from mmaemu import reference
from mmaemu.arithmetic.formats import Codes
from mmaemu.arithmetic.order import ceil_div
from mmaemu.arithmetic.steps import Arithmetic
from mmaemu.cpu.jit.target import CpuError
from mmaemu.plans.matmul import Operands, Plan

# An instruction gets about as much of the reference's time as loading its kernel from the cache takes.
ALLOWANCE_SECONDS = 0.05

_spent: defaultdict[Arithmetic, float] = defaultdict(float)


def run(plan: Plan, operands: Operands[Codes]) -> Codes:
    if _affords_reference(plan):
        return reference.run(plan, operands)
    try:
        return compiled()(plan, operands)
    except CpuError:
        return reference.run(plan, operands)


@cache
def compiled() -> Callable[[Plan, Operands[Codes]], Codes]:
    from mmaemu.cpu import backend

    return backend.run


def _affords_reference(plan: Plan) -> bool:
    if _spent[plan.arithmetic] > ALLOWANCE_SECONDS:
        return False
    _spent[plan.arithmetic] += _reference_seconds(plan)
    return _spent[plan.arithmetic] <= ALLOWANCE_SECONDS


def _reference_seconds(plan: Plan) -> float:
    """A rough estimate: so much a call, a block, and an output of a block."""
    block = plan.arithmetic.step.block
    blocks = ceil_div(plan.k, min(block, plan.order.run or block)) or 1
    return 2e-4 + blocks * (5e-5 + prod(plan.shape) * (block + 8) * 4e-9)
