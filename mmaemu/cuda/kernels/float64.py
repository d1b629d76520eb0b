"""The record of float64.cu."""

from collections.abc import Sequence

from mmaemu.arithmetic.formats import FP64
from mmaemu.cuda.kernels.tiled import FIELDS, SIDE, over_tiles
from mmaemu.cuda.launch import THREADS, Operation, Program
from mmaemu.cuda.modules import Gpu
from mmaemu.cuda.structs import INT, Struct
from mmaemu.cuda.views import Layout, View
from mmaemu.plans.matmul import Plan

FLOAT64 = Operation("float64", Struct("Float64Arguments", **FIELDS, k=INT, padded=INT))
_SHARED_BYTES = 2 * 16 * (SIDE + 1) * FP64.size


def float64_program(plan: Plan, layouts: Sequence[Layout | None], gpu: Gpu) -> Program:
    a, b, c = (each and View.of(slot, each, FP64.size, len(plan.shape)) for slot, each in enumerate(layouts[:3]))
    assert a
    assert b
    padded = bool(plan.k % plan.arithmetic.step.block)
    return over_tiles(FLOAT64, plan.shape, FP64.size, gpu, THREADS, _SHARED_BYTES, a, b, c, k=plan.k, padded=padded)
