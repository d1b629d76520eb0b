"""Running a planned call on device arrays, with whichever kernel a chooser names."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import permutations
from math import prod

from mmaemu.arithmetic.epilogue import Epilogue
from mmaemu.arithmetic.formats import FP32, Codes
from mmaemu.arithmetic.order import Order
from mmaemu.arithmetic.steps import Aligned
from mmaemu.cuda import memory
from mmaemu.cuda.driver import on_device
from mmaemu.cuda.job import Job, Slot, view_of
from mmaemu.cuda.kernel import Kernel
from mmaemu.cuda.kernels.copy_codes import COPY_CODES
from mmaemu.cuda.kernels.epilogue import arrays_read
from mmaemu.cuda.kernels.float64 import float64_program
from mmaemu.cuda.launch import Program
from mmaemu.cuda.modules import Gpu
from mmaemu.cuda.program import ending_program, matmul_program
from mmaemu.cuda.views import Layout, View, row_major
from mmaemu.plans.matmul import Operands, Plan

Chooser = Callable[[Job], Kernel]

_FILLS_A_MULTIPROCESSOR = 1 << 15  # outputs


def plan_program(
    plan: Plan,
    layouts: Sequence[Layout | None],
    aligned: tuple[bool, bool],
    choose: Chooser,
    gpu: Gpu,
    out: Layout | None = None,
) -> Program:
    """`layouts` are those of `Operands`. The result is row-major, unless `out` says otherwise."""
    if plan.is_float64:
        return float64_program(plan, layouts, gpu)
    job = _job(plan, [*layouts, out or (plan.shape, row_major(plan.shape))])
    if not prod(plan.shape):
        return Program(())
    if plan.keeps_c and Slot.C in job.views:
        return COPY_CODES.over(
            job.shape, gpu, x=job.per_output(Slot.C), out=job.per_output(Slot.OUT), size=job.out.size
        )
    if not plan.k:
        return ending_program(job, plan.arithmetic.acc, gpu)
    if _parts_may_be_runs(plan, gpu):
        in_runs = replace(
            job,
            order=Order(plan.k, plan.k, run=job.order.stretch),
            epilogue=replace(job.epilogue, promotion=Epilogue().promotion),
            c_starts_chain=Slot.C in job.views,
        )
        kernel = choose(in_runs.merged())
        if not in_runs.c_starts_chain or kernel.lets_c_start_a_run:
            return matmul_program(in_runs, kernel, aligned, gpu)
    return matmul_program(job, choose(job.merged()), aligned, gpu)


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
    return lambda: program.run(bases, plan.shape, plan.out, memory.KIND, place, *place, operands)


def _job(plan: Plan, layouts: Sequence[Layout | None]) -> Job:
    arithmetic, epilogue, bias = plan.arithmetic, plan.epilogue, plan.bias or FP32
    if arithmetic.a.size != arithmetic.b.size or (epilogue.rows * epilogue.columns).bit_count() != 1:
        raise ValueError(
            "on a GPU, a and b need codes of one width, and a scale 2^n rows or columns; pass backend='cpu'"
        )
    sizes = (arithmetic.a.size, arithmetic.b.size, arithmetic.acc.size, 1, 1, 4, 4, bias.size, 4, plan.out.size)
    views = {
        slot: view_of(slot, layout, size, len(plan.batch))
        for slot, layout, size in zip(Slot, layouts, sizes, strict=True)
        if layout
    }
    for name in arrays_read((*(epilogue.promotion if plan.order.run else ()), *epilogue.ending)):
        if Slot[name.upper()] not in views:
            raise ValueError(f"the epilogue reads {name!r}, which the call lacks")
    # The kernels fetch both sides' scales if a stage reads either, so one that is absent must still have an address.
    for slot, other in permutations((Slot.SCALE_A, Slot.SCALE_B)):
        if other in views and slot not in views:
            views[slot] = View(int(other), (0,) * (len(plan.shape) + 1))
    return Job(plan.shape, views, _walkable(plan), epilogue, arithmetic.a.size, bias, plan.out)


def _walkable(plan: Plan) -> Order:
    order, block, scale_block = plan.order, plan.arithmetic.step.block, plan.arithmetic.scale_block
    if scale_block and ((order.run or 0) % scale_block or (order.parts > 1 and order.stretch % scale_block)):
        raise ValueError(f"on a GPU, runs and parts need whole scale blocks of {scale_block}; pass backend='cpu'")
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
    contiguous = order.parts > 1 and order.stretch * order.parts >= order.k and not order.run
    fills_the_gpu = prod(plan.shape) >= _FILLS_A_MULTIPROCESSOR * gpu.device.multiprocessors
    if not (contiguous and fills_the_gpu and isinstance(plan.arithmetic.step, Aligned)):
        return False
    return order.turns() == Order(order.k, order.stretch, order.parts).turns()
