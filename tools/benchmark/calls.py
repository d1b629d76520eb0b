"""The call that a user would write for a problem, on one of our backends or a rival in this process."""

import os
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np

import mmaemu.cuda
from benchmark import without_wgmma
from benchmark.operands import Array
from benchmark.problems import WITHOUT_WGMMA, Problem
from mmaemu.arithmetic.formats import BY_DTYPE
from mmaemu.arrays import kind_of
from mmaemu.arrays.host import codes_of, to_numpy
from mmaemu.arrays.kind import DeviceKind
from mmaemu.plans.matmul import Operands

Repeat = Callable[[int], Any]  # makes the call so many times and returns the last result

DEVICE_LIBRARIES = ("torch", "DeviceArray", "CuPy")  # all work on the legacy default stream
ATTENTION_SCALE = 2**-14  # which brings the scores near 1


class UnavailableError(RuntimeError):
    """This machine lacks something that a run needs; the message says what."""


@cache
def example_array(arrays: str, on_device: str | None = None) -> Any:
    """An array in the library and on the device that hold a problem's `arrays`."""
    if arrays == "numpy":
        return np.empty(1)
    if arrays == "torch":
        if not find_spec("torch"):
            raise UnavailableError("torch is not installed")
        return import_module("torch").empty(1)
    if on_device in (None, "torch") and find_spec("torch") and import_module("torch").cuda.is_available():
        return import_module("torch").empty(1, device="cuda:0")
    if on_device in (None, "DeviceArray"):
        return mmaemu.cuda.DeviceArray.from_numpy(np.ones(1))
    if on_device == "CuPy" and find_spec("cupy"):
        return import_module("cupy").empty(1)
    raise UnavailableError(f"install a CUDA build of {on_device}, or leave out --arrays")


def put(array: Array, like: Any) -> Any:
    """The array in the library of `like`, with the same order in memory."""
    if not array.flags.c_contiguous:
        return put(np.ascontiguousarray(array.swapaxes(-1, -2)), like).swapaxes(-1, -2)
    kind = kind_of(like)
    return kind.from_codes(codes_of(array), BY_DTYPE[array.dtype.name], kind.place(like))


def make_repeat(problem: Problem, kernel: str, operands: Operands[Any]) -> Repeat:
    if problem.interface == "jax.jit":
        return _inside_jit(problem, kernel, operands)
    call = _call(problem, kernel, operands)

    def repeat(count: int) -> Any:
        with mmaemu.emulate(problem.preset, backend=kernel) if problem.interface == "emulate" else nullcontext():
            for _ in range(count - 1):
                call()
            return call()

    return repeat


def _inside_jit(problem: Problem, kernel: str, operands: Operands[Any]) -> Repeat:
    """JAX holds every array row-major, and has a stream of its own, which the last call waits for."""
    if not find_spec("jax"):
        raise UnavailableError("jax is not installed")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = import_module("jax")
    if problem.arrays == "device" and jax.default_backend() != "gpu":
        raise UnavailableError("install a CUDA build of jax")
    device = jax.devices("gpu" if problem.arrays == "device" else "cpu")[0]
    a, b = (jax.device_put(np.ascontiguousarray(to_numpy(x, "an operand")), device) for x in operands[:2])
    call = jax.jit(partial(mmaemu.matmul, preset=problem.preset, backend=kernel))

    def repeat(count: int) -> Any:
        for _ in range(count - 1):
            call(a, b)
        return call(a, b).block_until_ready()

    return repeat


def _call(problem: Problem, kernel: str, operands: Operands[Any]) -> Callable[[], Any]:
    a, b, fast = operands.a, operands.b, problem.promote_every is None
    options: dict[str, Any] = {"preset": problem.preset, "backend": kernel}
    if kernel == "numpy":
        return partial(np.matmul, *(to_numpy(x, "an operand").astype(np.float32, order="K") for x in (a, b)))
    if kernel in WITHOUT_WGMMA:
        kind = kind_of(a)
        if not isinstance(kind, DeviceKind) or kind.cuda_index(kind.place(a)) is None:
            raise UnavailableError("this kernel needs arrays on a GPU")
        return without_wgmma.prepare(problem, operands, kind)
    if problem.interface == "attention":  # cuDNN's walk is the same for a sample of the queries
        if isinstance(a, mmaemu.cuda.DeviceArray):
            raise UnavailableError("this call needs torch or CuPy")
        queries, keys = a[None], b.swapaxes(-1, -2)[None]
        return lambda: mmaemu.attention(queries, keys, keys, scale=ATTENTION_SCALE, recipe="cudnn", **options)[0]
    if kernel == "cublas" or problem.interface == "emulate":
        if kind_of(a).name != "torch":
            raise UnavailableError("this call needs torch")
        torch = import_module("torch")
        if a.element_size() > 1:
            return partial(torch.mm, a, b, out_dtype=torch.float32)
        if kernel == "cublas":
            one = torch.ones((), device=a.device)
            return partial(torch._scaled_mm, a, b, one, one, out_dtype=torch.float32, use_fast_accum=fast)
        scales = operands.scale_a, operands.scale_b
        return lambda: torch._scaled_mm(a, b, *scales, out_dtype=torch.bfloat16, use_fast_accum=fast)
    if "tf32" in problem.formats or "uint" in f"{a.dtype} {b.dtype}":
        options["in_format"] = problem.formats
    if problem.interface == "scaled_mm":
        options |= {"out_dtype": "bf16", "use_fast_accum": fast}
        return partial(mmaemu.scaled_mm, a, b, operands.scale_a, operands.scale_b, **options)
    if problem.interface == "mm":  # a split that is stated is also the sample's, whose shape differs
        return partial(mmaemu.mm, a, b, split_k=problem.split_k, **options)
    if problem.scales:
        options["block_scales"] = operands.block_a, operands.block_b
    options |= {"acc_dtype": problem.acc, "promote_every": problem.promote_every, "split_k": problem.split_k}
    return partial(mmaemu.matmul, a, b, operands.c, **options)
