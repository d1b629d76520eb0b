"""The device's own instructions as evidence: they run with no self-test, and no model stands in their way."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mmaemu.arithmetic.order import Order
from mmaemu.arrays import kind_of
from mmaemu.cuda import call, selection
from mmaemu.cuda.driver import device_info, on_device
from mmaemu.cuda.instructions import Instruction, instructions_of
from mmaemu.cuda.kernel import Kernel
from mmaemu.cuda.kernels.compare import COMPARE
from mmaemu.cuda.kernels.count_up import COUNT_UP
from mmaemu.cuda.launch import Program
from mmaemu.cuda.memory import DeviceArray, Place
from mmaemu.cuda.methods import METHODS
from mmaemu.cuda.modules import Gpu
from mmaemu.cuda.structs import PerCall
from mmaemu.cuda.views import MOST_ELEMENTS, View
from mmaemu.plans.matmul import Operands, Plan

__all__ = ["Differences", "Instruction", "compare", "compare_every_c", "instructions", "run"]

_MOST_COMPARED = MOST_ELEMENTS  # one launch, within which `compare` counts its index


class Differences(NamedTuple):
    outputs: int
    count: int  # type: ignore[assignment]
    first: tuple[int, ...] | None


def instructions(index: int = 0) -> tuple[Instruction, ...]:
    return tuple(replace(instruction, index=index) for instruction in instructions_of(device_info(index).arch))


def run(instruction: Instruction, a: NDArray[Any], b: NDArray[Any], c: NDArray[Any] | None = None) -> NDArray[Any]:
    """The instruction, chained along K."""
    return _on_hardware(instruction, *_upload(instruction, a, b, c))().numpy()


def compare(instruction: Instruction, a: NDArray[Any], b: NDArray[Any], c: NDArray[Any] | None = None) -> Differences:
    """The instruction against its preset's `plain` kernel, without bringing the outputs back."""
    plan, operands = _upload(instruction, a, b, c)
    count, first = _comparison(instruction, plan, operands)()
    return Differences(prod(plan.shape), count, _place_of(first, plan) if count else None)


def compare_every_c(instruction: Instruction, a: NDArray[Any], b: NDArray[Any]) -> Differences:
    """`compare`, with c counting through all its codes over the outputs. `first` is the code, then the place."""
    plan, operands = _upload(instruction, a, b, np.zeros((), instruction.acc.dtype))
    c = DeviceArray.empty(plan.shape, instruction.acc.dtype, Place(instruction.index))
    comparison = _comparison(instruction, plan, operands._replace(c=c))
    size = instruction.acc.size
    count_up = COUNT_UP.over(
        plan.shape, Gpu.of(instruction.index), out=View.dense(0, plan.shape, size), size=size, first=PerCall(1)
    )
    outputs, count, first = 0, 0, None
    for start in range(0, 1 << instruction.acc.bits, prod(plan.shape)):
        _enqueue(count_up, instruction.index, c, start)
        differing, index = comparison()
        if differing and first is None:
            first = ((start + index) % (1 << instruction.acc.bits), *_place_of(index, plan))
        outputs, count = outputs + prod(plan.shape), count + differing
    return Differences(outputs, count, first)


def _upload(instruction: Instruction, a: Any, b: Any, c: Any) -> tuple[Plan, Operands[DeviceArray]]:
    batch, (m, k), n = np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2:], b.shape[-1]
    if b.shape[-2] != k or (a.itemsize, b.itemsize) != (instruction.a.size, instruction.b.size):
        raise ValueError(f"{instruction} cannot multiply {a.dtype} {a.shape} by {b.dtype} {b.shape}")
    if c is not None:
        c = np.broadcast_to(c.view(instruction.acc.dtype), (*batch, m, n))
    plan = Plan(instruction.arithmetic, batch, m, n, Order(k, max(k, 1)), instruction.acc)
    codes = Operands(*(None if array is None else kind_of(array).to_codes(array) for array in (a, b, c)))
    return plan, call.upload(codes, Place(instruction.index))  # type: ignore[arg-type]


def kernel_for(instruction: Instruction, arch: int) -> Kernel:
    """The smallest that runs the whole instruction, whichever preset is on trial as its model."""
    own = next(each for each in instructions_of(arch) if replace(instruction, preset=each.preset, index=0) == each)
    method = METHODS[own.name.replace(".", "_")]
    return Kernel(method, own.arithmetic, method.tiles(own.arithmetic, arch)[-1])


def _on_hardware(instruction: Instruction, plan: Plan, operands: Operands[DeviceArray]) -> Callable[[], DeviceArray]:
    smallest = kernel_for(instruction, device_info(instruction.index).arch)
    return call.prepare(plan, operands, lambda job: smallest, Gpu.of(instruction.index))


def _comparison(instruction: Instruction, plan: Plan, operands: Operands[DeviceArray]) -> Callable[[], tuple[int, int]]:
    """A function that gives the count of differing outputs, and the flat index of the first."""
    if prod(plan.shape) > _MOST_COMPARED:
        raise ValueError(f"at most {_MOST_COMPARED} outputs are compared at a time; make several calls")
    gpu = Gpu.of(instruction.index)
    hardware = _on_hardware(instruction, plan, operands)
    model = call.prepare(plan, operands, partial(selection.choose, "plain", plan.arithmetic, gpu), gpu)
    size = instruction.acc.size
    x, y = (View.dense(base, plan.shape, size) for base in (0, 1))
    compare = COMPARE.over(plan.shape, gpu, x=x, y=y, tally=PerCall(2), size=size)

    def differences() -> tuple[int, int]:
        tally = DeviceArray.from_numpy(np.array([0, _MOST_COMPARED], np.uint32), instruction.index)
        _enqueue(compare, instruction.index, hardware(), model(), tally)
        count, first = tally.numpy().tolist()
        return count, first

    return differences


def _enqueue(program: Program, index: int, *inputs: DeviceArray | int) -> None:
    with on_device(index):
        program.enqueue([each if isinstance(each, int) else each.memory.address for each in inputs], 0)


def _place_of(index: int, plan: Plan) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(index, plan.shape)))
