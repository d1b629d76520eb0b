"""The call that a user would write for a problem, on one of our backends or a rival in this process."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from importlib import import_module
from typing import Any

import ml_dtypes
import numpy as np

import mmaemu
from benchmark.libraries import UnavailableError
from benchmark.problems import Problem
from mmaemu.arithmetic.formats import FORMATS, dtype_name
from mmaemu.arrays import kind_of
from mmaemu.plans.matmul import Operands

Repeat = Callable[[int], Any]  # makes the call so many times and returns the last result


def make_repeat(problem: Problem, kernel: str, operands: Operands[Any]) -> Repeat:
    scope: Callable[[], AbstractContextManager[Any]] = nullcontext
    if kernel == "numpy":
        call: Callable[[], Any] = partial(np.matmul, _float32(operands.a, problem, 0), _float32(operands.b, problem, 1))
    elif kernel == "cublas":
        call = _cublas(problem, operands)
    elif problem.interface == "matmul":
        call = _matmul(problem, kernel, operands)
    elif problem.interface == "scaled_mm":
        call = _scaled(partial(mmaemu.scaled_mm, preset=problem.preset, backend=kernel), problem, operands)
    else:
        torch = _torch(operands)
        scope = partial(mmaemu.emulate, problem.preset, backend=kernel)
        call = _scaled(lambda *arrays, **options: torch._scaled_mm(*arrays, **options), problem, operands)

    def repeat(count: int) -> Any:
        with scope():
            for _ in range(count - 1):
                call()
            return call()

    return repeat


def _matmul(problem: Problem, kernel: str, operands: Operands[Any]) -> Callable[[], Any]:
    options: dict[str, Any] = {"preset": problem.preset, "backend": kernel}
    if "tf32" in problem.formats or any(dtype_name(x.dtype).startswith("uint") for x in operands[:2]):
        options["in_format"] = problem.formats
    if problem.scales:
        options["block_scales"] = operands.block_a, operands.block_b
    options.update(acc_dtype=FORMATS[problem.acc].dtype.type, promote_every=problem.promote_every)
    return partial(mmaemu.matmul, operands.a, operands.b, operands.c, split_k=problem.split_k, **options)


def _scaled(function: Callable[..., Any], problem: Problem, operands: Operands[Any]) -> Callable[[], Any]:
    bfloat16 = (import_module("torch") if kind_of(operands.a).name == "torch" else ml_dtypes).bfloat16
    arrays = operands.a, operands.b, operands.scale_a, operands.scale_b
    return partial(function, *arrays, out_dtype=bfloat16, use_fast_accum=problem.promote_every is None)


def _cublas(problem: Problem, operands: Operands[Any]) -> Callable[[], Any]:
    torch, (a, b) = _torch(operands), operands[:2]
    if a.element_size() > 1:
        return partial(torch.mm, a, b, out_dtype=torch.float32)
    one = torch.ones((), device=a.device)
    fast = problem.promote_every is None
    return partial(torch._scaled_mm, a, b, one, one, out_dtype=torch.float32, use_fast_accum=fast)


def _torch(operands: Operands[Any]) -> Any:
    if kind_of(operands.a).name != "torch":
        raise UnavailableError("this call needs torch")
    return import_module("torch")


def _float32(array: Any, problem: Problem, side: int) -> Any:
    return kind_of(array).to_codes(array).view(FORMATS[problem.formats[side]].dtype).astype(np.float32, order="K")
