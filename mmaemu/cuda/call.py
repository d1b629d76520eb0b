"""Running a planned call on device arrays, with whichever kernel a chooser names."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any

from mmaemu.arithmetic.formats import E4M3, FP32, Codes, Format
from mmaemu.arithmetic.order import Order
from mmaemu.arithmetic.steps import Aligned
from mmaemu.arrays.kind import DeviceKind, Strides
from mmaemu.cuda import memory
from mmaemu.cuda.driver import current_index, make_wait, on_device
from mmaemu.cuda.job import Job, Slot, View, row_major
from mmaemu.cuda.kernel import Kernel
from mmaemu.cuda.modules import Gpu
from mmaemu.cuda.program import Program, elementwise, matmul_program
from mmaemu.plans.matmul import Operands, Plan, Shape

Layout = tuple[Shape, Strides] | None
Chooser = Callable[[Job], Kernel]

_FILLS_A_MULTIPROCESSOR = 1 << 15  # outputs


def plan_program(
    plan: Plan, layouts: Sequence[Layout], aligned: tuple[bool, bool], choose: Chooser, gpu: Gpu
) -> Program:
    job = _job(plan, layouts)
    if not prod(plan.shape) or (plan.keeps_c and Slot.C in job.views):
        return elementwise("copy_c", job, gpu)
    if _parts_may_be_runs(plan, gpu):
        in_runs = replace(job, order=Order(plan.k, plan.k, run=job.order.stretch), c_starts_chain=Slot.C in job.views)
        kernel = choose(in_runs.merged())
        if not in_runs.c_starts_chain or kernel.holds_any_c or kernel.restores_totals:
            return matmul_program(in_runs, kernel, aligned, gpu)
    return matmul_program(job, choose(job.merged()), aligned, gpu)


def run(program: Program, bases: list[int], shape: Shape, out: Format, kind: DeviceKind, place: Any, index: int,
        stream: int, inputs: Sequence[Any], constant: float = 0.0) -> Any:  # fmt: skip
    """Allocate the result and the scratch memory from the caller's library, and queue the program on its stream."""
    result = kind.empty(shape, out, place)
    if not program.launches:
        return result
    scratch = kind.empty((program.scratch_bytes,), E4M3, place) if program.scratch_bytes else None
    bases = [*bases, kind.pointer(result, stream), 0 if scratch is None else kind.pointer(scratch, stream)]
    if current_index() == index:  # the usual case, spared the context manager's cost
        program.enqueue(bases, stream, constant)
    else:
        with on_device(index):
            program.enqueue(bases, stream, constant)
    return kind.hand_over(result, (inputs, scratch), partial(make_wait, index, stream))


def upload(operands: Operands[Codes], place: memory.Place) -> Operands[memory.DeviceArray]:
    return Operands._make(None if array is None else memory.DeviceArray.from_numpy(array, *place) for array in operands)


def prepare(
    plan: Plan, operands: Operands[memory.DeviceArray], choose: Chooser, gpu: Gpu
) -> Callable[[], memory.DeviceArray]:
    """A call on our own arrays with a given kernel, ready to be made any number of times."""
    place = operands.a.memory.place
    layouts = [None if array is None else (array.shape, array.strides) for array in operands]
    bases = [0 if array is None else array.memory.address for array in operands]
    with on_device(gpu.index):
        program = plan_program(plan, layouts, (True, True), choose, gpu)
    return lambda: run(program, bases, plan.shape, plan.out, memory.KIND, place, *place, operands)


def _job(plan: Plan, layouts: Sequence[Layout]) -> Job:
    arithmetic, scaling, bias = plan.arithmetic, plan.epilogue, plan.bias or FP32
    if arithmetic.a.size != arithmetic.b.size or (scaling.rows * scaling.columns).bit_count() != 1:
        raise ValueError(
            "on a GPU, a and b need codes of one width, and a scale 2^n rows or columns; pass backend='cpu'"
        )
    sizes = (arithmetic.a.size, arithmetic.b.size, arithmetic.acc.size, 1, 1, 4, 4, bias.size, 4, plan.out.size)
    views = {
        slot: View.of(slot, *layout, size, len(plan.batch))
        for slot, layout, size in zip(Slot, [*layouts, (plan.shape, row_major(plan.shape))], sizes, strict=False)
        if layout
    }
    return Job(plan.shape, views, _walkable(plan), scaling, arithmetic.a, bias, plan.out)


def _walkable(plan: Plan) -> Order:
    order, block = plan.order, plan.arithmetic.step.block
    if order.stretch * order.parts >= order.k:
        return order
    if order.parts > 1 and (order.stretch % block or (order.run or 0) % block):
        raise ValueError(f"on a GPU, dealt tiles and their runs need whole blocks of {block}; pass backend='cpu'")
    return order if order.parts > 1 else replace(order, stretch=order.k)


def _parts_may_be_runs(plan: Plan, gpu: Gpu) -> bool:
    """Whether to spare the parts their trip through memory, where the output alone keeps the GPU busy.

    Parts added first to last are runs promoted into a total from +0, since an Aligned step never gives -0.
    """
    order = plan.order
    first_to_last = order.parts > 1 and order.stretch * order.parts >= order.k and not (order.run or order.pairwise)
    fills_the_gpu = prod(plan.shape) >= _FILLS_A_MULTIPROCESSOR * gpu.device.multiprocessors
    return first_to_last and fills_the_gpu and isinstance(plan.arithmetic.step, Aligned)
