"""Plans and operands for the CPU backend's tests, and a comparison of one particular kernel with the reference."""

from dataclasses import replace

import numpy as np

from mmaemu import generators, reference
from mmaemu.arithmetic.order import Order
from mmaemu.cpu import backend
from mmaemu.cpu.jit.target import X86_LEVELS, native_target, x86_level
from mmaemu.library.scaling import epilogue_of
from mmaemu.plans.matmul import Operands, Plan
from mmaemu.testing import assert_bitwise_equal


def runnable_targets():
    """This processor, and every lower x86-64 level that it runs."""
    native = native_target()
    levels = [name for name, (_, features) in X86_LEVELS.items() if all(map(native.has, features))]
    return {"native": native, **{name: x86_level(name) for name in levels}}


def codes(array):
    return None if array is None else array.view(f"u{array.itemsize}")


def plan_of(arithmetic, m, k, n, batch=(), scaling=None, rescaled=False, **changes):
    epilogue = epilogue_of(scaling, changes.get("bias") is not None, rescaled)
    return replace(Plan(arithmetic, batch, m, n, Order(k, k), arithmetic.acc, epilogue), **changes)


def generated(arithmetic, name, m, k, n, seed=0):
    a, b, c, scales = generators.for_arithmetic(name, arithmetic, m, k, n, seed)
    return Operands(*map(codes, (a, b, c, *(scales or ()))))


def from_every_generator(arithmetic, m, k, n, seed=0):
    """A batch with one member from each generator."""
    members = zip(*(generated(arithmetic, name, m, k, n, seed) for name in generators.NAMES), strict=True)
    operands = Operands(*(None if arrays[0] is None else np.stack(arrays) for arrays in members))
    return plan_of(arithmetic, m, k, n, (len(generators.NAMES),)), operands


def assert_agrees(plan, operands, *specs):
    """With no spec, the backend chooses. A named one runs whether or not it would pass its self-test."""
    __tracebackhide__ = True
    want = reference.run(plan, operands).view(plan.out.dtype)
    for spec in specs or [None]:
        got = backend.run_with(spec, plan, operands) if spec else backend.run(plan, operands)
        assert_bitwise_equal(got.view(plan.out.dtype), want, names=("cpu", "the reference"), note=f"{spec}")
