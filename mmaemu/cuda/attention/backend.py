"""Choosing attention's GPU program, and running it on arrays that live there or are copied there."""

import warnings
from functools import lru_cache
from typing import Any

import numpy as np

from mmaemu.arithmetic.formats import Codes
from mmaemu.arithmetic.softmax import Softmax
from mmaemu.arithmetic.steps import Arithmetic
from mmaemu.arrays.kind import DeviceKind
from mmaemu.cuda import memory, selection
from mmaemu.cuda.attention.native import native_program, native_shape
from mmaemu.cuda.attention.stepwise import stepwise_program
from mmaemu.cuda.driver import current_index, on_device, private_stream
from mmaemu.cuda.errors import SelfTestError
from mmaemu.cuda.kernel import CHUNK_BYTES
from mmaemu.cuda.kernels.attention import NativeShape
from mmaemu.cuda.launch import Program, layouts_of
from mmaemu.cuda.modules import Gpu
from mmaemu.cuda.views import Layout
from mmaemu.plans.attention import AttentionOperands, AttentionPlan, MaskKind, Sizes, Walk
from mmaemu.reference import attention as reference
from mmaemu.runtime.once import once


def run_in_place(
    plan: AttentionPlan, operands: AttentionOperands[Any], backend: str, kind: DeviceKind, place: Any, index: int
) -> Any:
    stream = kind.stream(place)
    bases = [0 if array is None else kind.pointer(array, stream) for array in operands]
    aligned = tuple([not base % CHUNK_BYTES for base in bases[:3]])
    program = _program(plan, layouts_of(operands, kind), aligned, backend, index)
    return program.run([*bases, 0], plan.shape, plan.out, kind, place, index, stream, operands)


def run_from_host(plan: AttentionPlan, operands: AttentionOperands[Codes], backend: str) -> Codes:
    """Compute on the device of the thread's current context, or on the first."""
    place = memory.Place(current_index() or 0)
    with on_device(place.device):
        result = run_in_place(plan, _uploaded(operands, place), backend, memory.KIND, place, place.device)
        return memory.KIND.to_codes(result)


@lru_cache(maxsize=256)
def _program(
    plan: AttentionPlan, layouts: tuple[Layout | None, ...], aligned: tuple[bool, ...], backend: str, index: int
) -> Program:
    selection.require_family(backend, plan.arithmetic, index)
    gpu = Gpu.of(index)
    with on_device(index):
        shape = backend in ("auto", "cuda", "native") and native_shape(plan, gpu.device)
        if shape and _passes_self_test(plan.arithmetic, plan.walk.softmax, plan.mask, shape, gpu):
            return native_program(plan, layouts, aligned, shape, gpu)
        if shape:
            failure = f"attention's native kernel fails its self-test on the {gpu.device.name}"
            if backend == "native":
                raise SelfTestError(f"{failure}; pass backend='auto', and please report this")
            warnings.warn(f"{failure}. A slower kernel gives the right bits instead.", RuntimeWarning, stacklevel=1)
        return stepwise_program(plan, layouts, aligned, backend, gpu)


@once
def _passes_self_test(arithmetic: Arithmetic, softmax: Softmax, mask: MaskKind, shape: NativeShape, gpu: Gpu) -> bool:
    """Two tiles of keys. Each has a twin with the opposite values, so that the result is nearly all rounding."""
    sizes, fmt, rng = Sizes(1, 1, 1, 4, shape.tile + 16, *shape[:2]), arithmetic.a, np.random.default_rng(0)
    plan = AttentionPlan(arithmetic, sizes, Walk(softmax, shape.tile, shape.tile), 0.125, 0.125, mask=mask)
    half = sizes.keys // 2
    q, k, v = (rng.standard_normal((1, 1, *sides)) for sides in ((4, sizes.dim), (half, sizes.dim), (half, shape[1])))
    arrays = q, np.concatenate([k, k], 2), np.concatenate([v, -v], 2)
    biases = None if mask is None else np.ones((1, sizes.keys), np.uint8 if mask == "boolean" else np.uint16)
    q_codes, k_codes, v_codes = (array.astype(fmt.dtype).view(fmt.code_dtype) for array in arrays)
    operands = AttentionOperands(q_codes, k_codes, v_codes, biases)
    with private_stream() as stream:
        place = memory.Place(gpu.index, stream)
        uploaded = _uploaded(operands, place)
        program = native_program(plan, layouts_of(uploaded, memory.KIND), [True], shape, gpu)
        result = memory.KIND.to_codes(program(uploaded, plan.shape, fmt, memory.KIND, place, gpu.index))
        del uploaded  # freed here, where freeing cannot disturb a capture
    return np.array_equal(result, reference.run(plan, operands))


def _uploaded(operands: AttentionOperands[Codes], place: memory.Place) -> AttentionOperands[memory.DeviceArray]:
    return AttentionOperands._make(None if x is None else memory.DeviceArray.from_numpy(x, *place) for x in operands)
