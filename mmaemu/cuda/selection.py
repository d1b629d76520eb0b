"""Which kernel serves a call. All give the same bits, so only speed and the self-test decide."""

import warnings
from itertools import pairwise
from math import inf

import numpy as np

from mmaemu import generators
from mmaemu.arithmetic.order import Order, ceil_div
from mmaemu.arithmetic.steps import Arithmetic
from mmaemu.cuda import call, selftest
from mmaemu.cuda.driver import DeviceInfo, bindings, check, device_info, elapsed_ms, private_stream
from mmaemu.cuda.errors import CudaError, NoCompilerError, SelfTestError
from mmaemu.cuda.job import Job
from mmaemu.cuda.kernel import Kernel
from mmaemu.cuda.memory import Place
from mmaemu.cuda.methods import MAX_BLOCK, kernels_of, scope_of
from mmaemu.cuda.modules import Gpu
from mmaemu.cuda.program import thread_blocks
from mmaemu.cuda.source import kernel_source
from mmaemu.plans.matmul import FAMILIES, FAMILY_RANKS, Operands, Plan
from mmaemu.runtime import cache
from mmaemu.runtime.once import once


def families(arithmetic: Arithmetic, index: int = 0) -> tuple[str, ...]:
    """The kernel families that can compute this arithmetic on a device, fastest first."""
    return tuple(family for family in reversed(FAMILIES) if kernels_of(family, arithmetic, device_info(index).arch))


def require_family(family: str, arithmetic: Arithmetic, index: int) -> None:
    if arithmetic.step.block > MAX_BLOCK:
        raise ValueError(f"on a GPU, a block holds at most {MAX_BLOCK} products; pass backend='cpu' for this preset")
    if family in FAMILIES and family not in (able := families(arithmetic, index)):
        raise ValueError(
            f"backend {family!r} serves only {scope_of(family)}, not {arithmetic.a} x {arithmetic.b} into "
            f"{arithmetic.acc} on this preset; on the {device_info(index).name}, "
            f"use 'auto' or {' or '.join(map(repr, able))}"
        )


def choose(backend: str, arithmetic: Arithmetic, gpu: Gpu, job: Job) -> Kernel:
    """A named family's kernel or an error; for "auto" and "cuda", the fastest that has passed its self-test."""

    def tested(family: str) -> Kernel:
        kernel = best_tile(kernels_of(family, arithmetic, gpu.device.arch), job, gpu.device)
        selftest.require_pass(kernel, gpu)
        return kernel

    if backend in FAMILIES:
        return tested(backend)
    failures: list[CudaError] = []
    for rivals in FAMILY_RANKS:
        usable = []
        for family in (family for family in rivals if family in families(arithmetic, gpu.index)):
            try:
                usable.append(tested(family))
            except (NoCompilerError, SelfTestError) as error:
                failures.append(error)
        if usable:
            for failure in (failure for failure in failures if isinstance(failure, SelfTestError)):
                warnings.warn(f"{failure}. Another kernel gives the right bits instead.", RuntimeWarning, stacklevel=1)
            # Which of these is faster depends on the GPU's mix of tensor cores, CUDA cores and float64 units.
            return usable[0] if len(usable) == 1 else min(usable, key=lambda kernel: _time(kernel, job, gpu))
    raise failures[-1]


def best_tile(kernels: tuple[Kernel, ...], job: Job, device: DeviceInfo) -> Kernel:
    return min(kernels, key=lambda kernel: _load(kernel, job, device) / kernel.tile.rate)


def _load(kernel: Kernel, job: Job, device: DeviceInfo) -> float:
    """The outputs that the busiest multiprocessor works through, counting those that it lacks to be kept busy."""
    tile, room = kernel.tile, device.shared_memory // kernel.shared_bytes(promotes=bool(job.order.run))
    if not room:
        return inf
    blocks = ceil_div(thread_blocks(job, kernel), device.multiprocessors)
    at_once = min(blocks, room) if tile.resident > 1 else blocks
    return blocks * max(tile.blocks_to_fill / at_once, 1) * tile.m * tile.n


def _time(kernel: Kernel, job: Job, gpu: Gpu) -> float:
    return _load(kernel, job, gpu.device) * _time_per_output(kernel, gpu)


@once
def _time_per_output(kernel: Kernel, gpu: Gpu) -> float:
    """Measured once for each kind of GPU, with every multiprocessor busy."""
    device = gpu.device
    key = f"time {kernel_source(kernel).digest} {device.name} {device.driver_version}"
    return float(cache.cached(key, lambda: repr(_measure(kernel, gpu)).encode()))


def _measure(kernel: Kernel, gpu: Gpu) -> float:
    cu, tile, k = bindings(), kernel.tile, 2048
    members = 2 * tile.resident * gpu.device.multiprocessors
    plan = Plan(kernel.arithmetic, (members,), tile.m, tile.n, Order(k, k), kernel.arithmetic.acc)
    a, b, _, scales = generators.for_arithmetic("gauss40", kernel.arithmetic, tile.m, k, tile.n)
    a, b, *blocks = (each.view(f"u{each.itemsize}") for each in (a, np.asfortranarray(b), *(scales or ())))
    on_host = Operands(np.broadcast_to(a, (members, tile.m, k)), b, None, *blocks)
    with private_stream() as stream:
        operands = call.upload(on_host, Place(gpu.index, stream))
        multiply = call.prepare(plan, operands, lambda job: kernel, gpu)
        events = [check(cu.cuEventCreate(0)) for _ in range(5)]
        for event in events:
            multiply()
            check(cu.cuEventRecord(event, stream))
        check(cu.cuEventSynchronize(events[-1]))
        best = min(elapsed_ms(*pair) for pair in pairwise(events))
        for event in events:
            cu.cuEventDestroy(event)
        del multiply, operands  # freed here, where freeing cannot disturb a capture
    return best / (members * tile.m * tile.n)
