"""Running one particular GPU kernel against the reference."""

from dataclasses import replace

import numpy as np
import pytest

from mmaemu import generators, reference
from mmaemu.arithmetic.order import Order
from mmaemu.cuda import call, device_info
from mmaemu.cuda.memory import Place
from mmaemu.cuda.methods import kernels_of
from mmaemu.cuda.modules import Gpu
from mmaemu.plans.matmul import Operands, Plan
from mmaemu.testing import assert_bitwise_equal


def codes(array):
    return None if array is None else array.view(f"u{array.itemsize}")


def case(each, name, m, k, n, **changes):
    a, b, c, scales = generators.for_arithmetic(name, each.arithmetic, m, k, n)
    plan = Plan(each.arithmetic, (), m, n, Order(k, k), each.arithmetic.acc)
    return replace(plan, **changes), Operands(*map(codes, (a, np.asfortranarray(b), c, *(scales or ()))))


def kernels_here(family, each):
    kernels = kernels_of(family, each.arithmetic, device_info().arch)
    return kernels or pytest.skip(f"this GPU does not have the instruction of {each}")


def check(kernels, cases_for):
    """Every case that fits this GPU is checked. If any does not, the test then skips: it has not passed."""
    __tracebackhide__ = True
    too_large = set()
    for kernel in kernels:
        for plan, operands in cases_for(kernel):
            if kernel.shared_bytes(bool(plan.order.run)) > device_info().shared_memory:
                too_large.add(str(kernel))
                continue
            run = call.prepare(plan, call.upload(operands, Place()), lambda job, kernel=kernel: kernel, Gpu.of(0))
            want = reference.run(plan, operands).view(plan.out.dtype)
            assert_bitwise_equal(run().numpy(), want, note=f"{kernel}, {plan.order}, {plan.epilogue}")
    if too_large:
        pytest.skip(f"this GPU has too little shared memory for some cases of {', '.join(sorted(too_large))}")
