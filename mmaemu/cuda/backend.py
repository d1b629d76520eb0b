"""The two ways into the GPU: arrays that already live there, and host arrays that are copied there and back."""

from functools import partial
from typing import Any

from mmaemu.arithmetic.formats import Codes
from mmaemu.arrays.kind import DeviceKind
from mmaemu.cuda import call, memory, selection
from mmaemu.cuda.driver import current_index, on_device
from mmaemu.cuda.kernel import CHUNK_BYTES
from mmaemu.cuda.launch import Program
from mmaemu.cuda.modules import Gpu
from mmaemu.cuda.views import Layout
from mmaemu.plans.matmul import Operands, Plan

_MOST_PROGRAMS = 4096
_programs: dict[tuple[Any, ...], Program] = {}


def run_in_place(plan: Plan, operands: Operands[Any], backend: str, kind: DeviceKind, place: Any, index: int) -> Any:
    stream, bases = kind.stream(place), [0] * len(operands)
    layouts: list[Layout | None] = [None] * len(operands)
    for slot, array in enumerate(operands):
        if array is not None:
            bases[slot], layouts[slot] = kind.pointer(array, stream), (array.shape, kind.strides(array))
    aligned = not bases[0] % CHUNK_BYTES, not bases[1] % CHUNK_BYTES
    key = (plan, backend, index, aligned, *layouts)
    program = _programs.get(key)
    if program is None:
        selection.require_family(backend, plan.arithmetic, index)
        gpu = Gpu.of(index)
        choose = partial(selection.choose, backend, plan.arithmetic, gpu)
        with on_device(index):
            program = call.plan_program(plan, layouts, aligned, choose, gpu)
        if len(_programs) >= _MOST_PROGRAMS:
            _programs.clear()
        _programs[key] = program
    return program.run(bases, plan.shape, plan.out, kind, place, index, stream, operands)


def run_from_host(plan: Plan, operands: Operands[Codes], backend: str) -> Codes:
    """Compute on the device of the thread's current context, or on the first."""
    place = memory.Place(current_index() or 0)
    with on_device(place.device):
        result = run_in_place(plan, call.upload(operands, place), backend, memory.KIND, place, place.device)
        return memory.KIND.to_codes(result)
