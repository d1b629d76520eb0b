"""The floating-point control register: MXCSR on x86-64, FPCR on ARM64.

LLVM assumes the default mode and may move arithmetic across a switch. So a function that switches does no
floating-point arithmetic itself: it calls the ones that do.
"""

from mmaemu.cpu.jit.function import Function
from mmaemu.cpu.jit.target import Target
from mmaemu.cpu.jit.values import I64, U32, Operand, Value


def mode(target: Target, toward_zero: bool = False) -> int:
    """The register's value for keeping subnormals, masking exceptions, and rounding to nearest or toward zero."""
    return (3 << 22) * toward_zero if target.is_arm else 0x1F80 | (3 << 13) * toward_zero


def get_mode(f: Function) -> Value:
    if f.target.is_arm:
        return f.intrinsic("aarch64.get.fpcr", I64)
    slot = f.array(U32, 1)
    f.procedure("x86.sse.stmxcsr", f.pointer(slot))
    return f.load(U32, slot).to(I64)


def set_mode(f: Function, new: Operand) -> None:
    if f.target.is_arm:
        f.procedure("aarch64.set.fpcr", str(f.integer(new)))
        return
    slot = f.array(U32, 1)
    f.store(f.integer(new).to(U32), slot)
    f.procedure("x86.sse.ldmxcsr", f.pointer(slot))
