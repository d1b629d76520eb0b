"""Before a kernel's first use on a device, it must give the reference's bits there on the conformance generators."""

from dataclasses import replace

import numpy as np

from mmaemu import generators, reference
from mmaemu.arithmetic.formats import Codes
from mmaemu.arithmetic.order import Order
from mmaemu.arithmetic.steps import Arithmetic
from mmaemu.cuda import call
from mmaemu.cuda.driver import private_stream
from mmaemu.cuda.errors import SelfTestError
from mmaemu.cuda.kernel import Kernel
from mmaemu.cuda.memory import Place
from mmaemu.cuda.modules import Gpu
from mmaemu.plans.matmul import Operands, Plan
from mmaemu.runtime.once import once

_M, _N, _K = 7, 9, 176


def require_pass(kernel: Kernel, gpu: Gpu) -> None:
    wrong, outputs = outcome(kernel, gpu)
    if wrong:
        raise SelfTestError(
            f"the kernel {kernel} failed its self-test on the {gpu.device.name}: {wrong} of {outputs} outputs "
            "differ from the reference. Pass backend='auto' or another kernel, and please report this GPU"
        )


@once
def outcome(kernel: Kernel, gpu: Gpu) -> tuple[int, int]:
    """How many outputs are wrong, of how many.

    The reference is run on a few rows and columns, which are then repeated to reach past one tile.
    """
    rows, columns = np.arange(kernel.tile.m + 3) % _M, np.arange(kernel.tile.n + 3) % _N
    has_room_for_runs = kernel.shared_bytes(promotes=True) <= gpu.device.shared_memory
    wrong = outputs = 0
    with private_stream() as stream:
        for plan, (a, b, c, block_a, block_b, *_), want in _cases(kernel.arithmetic, has_room_for_runs):
            scales = () if block_a is None or block_b is None else (block_a[:, rows], block_b[..., columns])
            assert c is not None
            operands = Operands(a[:, rows], b[..., columns], c[:, rows][..., columns], *scales)
            enlarged = replace(plan, m=len(rows), n=len(columns))
            got = _result(enlarged, operands, kernel, gpu, stream)
            wrong += int(np.count_nonzero(got != want[:, rows][..., columns]))
            outputs += got.size
    return wrong, outputs


def _result(plan: Plan, operands: Operands[Codes], kernel: Kernel, gpu: Gpu, stream: int) -> Codes:
    on_gpu = call.upload(operands, Place(gpu.index, stream))
    return call.prepare(plan, on_gpu, lambda job: kernel, gpu)().numpy().view(plan.out.code_dtype)


@once
def _cases(arithmetic: Arithmetic, in_runs: bool) -> list[tuple[Plan, Operands[Codes], Codes]]:
    """One batch with a member from each generator, with c and without, as one chain and in parts of runs."""
    cases = [generators.for_arithmetic(name, arithmetic, _M, _K, _N) for name in generators.NAMES]
    arrays = [
        [case.a, case.b, c, *(case.block_scales or ())] for case in cases for c in (case.c, np.zeros_like(case.c))
    ]
    operands = Operands(*(np.stack(each).view(f"u{each[0].itemsize}") for each in zip(*arrays, strict=True)))
    plan = Plan(arithmetic, (len(arrays),), _M, _N, Order(_K, _K), arithmetic.acc)
    plans = (plan, replace(plan, order=Order.contiguous(_K, 128, split_k=2, run=96 if in_runs else None)))
    return [(plan, operands, reference.run(plan, operands)) for plan in plans]
