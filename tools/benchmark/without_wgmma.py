"""`tensor` as every GPU but Hopper runs it, through mma.sync. On Hopper no backend's name asks for that."""

from collections.abc import Callable
from functools import partial
from typing import Any

import mmaemu
from benchmark.problems import Problem
from mmaemu.arithmetic.formats import FORMATS, FP32
from mmaemu.arithmetic.order import Order
from mmaemu.arrays.kind import DeviceKind
from mmaemu.cuda import call, selection
from mmaemu.cuda.driver import on_device
from mmaemu.cuda.kernels.tensor_wgmma import TENSOR_WGMMA
from mmaemu.cuda.methods import kernels_of
from mmaemu.cuda.modules import Gpu
from mmaemu.plans.matmul import Operands, Plan


def prepare(problem: Problem, operands: Operands[Any], kind: DeviceKind) -> Callable[[], Any]:
    """The launches that `matmul` would make if the family had no other kernels."""
    m, k, n, gpu = problem.m, problem.k, problem.n, Gpu.of(0)
    a, b = (FORMATS[name] for name in problem.formats)
    arithmetic = mmaemu.PRESETS[problem.preset].arithmetic(a, b, FP32)
    family = kernels_of("tensor", arithmetic, gpu.device.arch) if arithmetic else ()
    if not (arithmetic and family) or problem != Problem(m, k, n, problem.preset, problem.formats, data=problem.data):
        raise ValueError("a kernel that ends in :mma.sync times only a plain FP8 product, with no options")
    kernels = tuple(kernel for kernel in family if kernel.method is not TENSOR_WGMMA)
    plan, place = Plan(arithmetic, (), m, n, Order(k, k), FP32), kind.place(operands.a)
    stream = kind.stream(place)
    layouts = [None if array is None else (array.shape, kind.strides(array)) for array in operands]
    bases = [0 if array is None else kind.pointer(array, stream) for array in operands]
    with on_device(0):
        choose = partial(selection.best_tile, kernels, device=gpu.device)
        program = call.plan_program(plan, layouts, (True, True), choose, gpu)
    return partial(program.run, bases, plan.shape, plan.out, kind, place, 0, stream, operands)
