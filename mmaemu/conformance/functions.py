"""The special-function unit and CUDA's functions against the card's own, on all 2^32 inputs."""

from collections.abc import Callable
from functools import partial

from mmaemu.arithmetic import functions, sfu
from mmaemu.arithmetic.codes import OnCodes
from mmaemu.arithmetic.expressions import U32, Expr
from mmaemu.arithmetic.formats import FP32
from mmaemu.conformance.checks import Check, Pending
from mmaemu.cuda import memory
from mmaemu.cuda.driver import on_device
from mmaemu.cuda.expressions import device_function
from mmaemu.cuda.launch import THREADS, Operation, Program
from mmaemu.cuda.modules import Gpu
from mmaemu.cuda.structs import ADDRESS, INT, PerCall, Struct

_ARGUMENTS = Struct("SweepArguments", reports=ADDRESS, share=INT)
_BLOCKS = 1 << 12
_INSTRUCTION = 'float y; asm("{}.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x)); return y;'
_LIBRARY = ("expf", "exp2f", "logf", "log2f", "sinf", "cosf", "tanhf", "erff", "rsqrtf")

# Each formula, and the body of the C++ function of x that it stands for. gridDim.y is 1: it keeps the compiler from
# working out a constant's logarithm with its own arithmetic.
FUNCTIONS: dict[str, tuple[Callable[[Expr], Expr], str]] = {
    **{f"{name}.approx": (getattr(sfu, name), _INSTRUCTION.format(name)) for name in ("ex2", "rcp", "rsqrt", "lg2")},
    **{name: (getattr(functions, name), f"return {name}(x);") for name in _LIBRARY},
    "powf(x, 1.7)": (lambda x: functions.powf(x, x.like(1.7)), "return powf(x, 1.7f);"),
    "powf(x, -5)": (lambda x: functions.powf(x, x.like(-5)), "return powf(x, -5.f);"),
    "powf(10000, x)": (lambda x: functions.powf(x.like(10000), x), "return powf(10000.f * gridDim.y, x);"),
}


def function_jobs(device: int) -> list[Pending]:
    """A job for each function. On another chip than Hopper, they say whether its unit is the same."""
    return [
        (Check(name, "fp32 -> fp32", "hopper's formula", "every input"), partial(_fill, name, device))
        for name in FUNCTIONS
    ]


def sweep(name: str) -> Operation:
    formula, body = FUNCTIONS[name]
    config = device_function("formula", OnCodes(formula, (FP32,), FP32), U32)
    return Operation("sweep", _ARGUMENTS, f"{config}__device__ inline float native(float x) {{ {body} }}")


def _fill(name: str, device: int, check: Check) -> None:
    launch = sweep(name).launch(Gpu.of(device), _BLOCKS, THREADS, 0, reports=PerCall(0), share=(1 << 32) // _BLOCKS)
    reports = memory.DeviceArray.empty((_BLOCKS, 4), U32, memory.Place(device))
    with on_device(device):
        Program((launch,)).enqueue([reports.memory.address], 0)
    rows = reports.numpy()
    count, x, formula, card = rows[(rows[:, 0] > 0).argmax()]
    problem = f"{name} of {x:#010x} is {card:#010x} on the card, and {formula:#010x} by the formula"
    check.count(1 << 32, int(rows[:, 0].sum(dtype="u8")), problem if count else "")
