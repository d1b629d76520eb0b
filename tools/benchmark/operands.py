"""A problem's operands as NumPy arrays: seeded, so that any process can make them again, and cheap at any size."""

from functools import lru_cache
from math import prod
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

import mmaemu
from benchmark.problems import BLOCK_SCALES, Problem
from mmaemu import generators
from mmaemu.arithmetic.formats import FORMATS
from mmaemu.plans.matmul import Operands

Array = NDArray[Any]

POOLED = ("gauss40", "nan_rows", "wide")
DATA_NAMES = list(dict.fromkeys([*POOLED, *generators.NAMES]))
POOL_SIZE = 1 << 18
SCALE_BLOCK = 128


def make_operands(problem: Problem) -> Operands[Array]:
    batch = (problem.batch,) if problem.batch else ()
    m, k, n = problem.m, problem.k, problem.n
    a_format, b_format = problem.formats
    if problem.data in POOLED:
        a = _pooled((*batch, m, k), a_format, problem.acc, problem.data, seed=1)
        b_data = "gauss40" if problem.data == "nan_rows" else problem.data
        b = _pooled((*batch, k, n) if problem.row_major_b else (*batch, n, k), b_format, problem.acc, b_data, seed=2)
    else:
        a, b, _ = generators.make(problem.data, m, k, n, a_format, b_format, acc=problem.acc)
        b = b if problem.row_major_b else b.T
        a, b = (np.ascontiguousarray(np.broadcast_to(x, (*batch, *x.shape))) for x in (a, b))
    c = None
    if problem.c:
        c = _pooled((*batch, m, n), "fp16", problem.acc, "gauss40", seed=3).astype(FORMATS[problem.acc].dtype)
    return Operands(a, b if problem.row_major_b else b.swapaxes(-1, -2), c, **_scales(problem))


@lru_cache(maxsize=8)
def _pooled(shape: tuple[int, ...], name: str, acc: str, data: str, seed: int) -> Array:
    """Each row is a random window on one pool of values, so rows differ but cost only a copy."""
    fmt = FORMATS[name]
    rng = np.random.default_rng(seed)
    rows, length = prod(shape[:-1]), shape[-1]
    pool = np.resize(_pool(name, acc, data == "wide", seed).view(fmt.code_dtype), POOL_SIZE + length)
    codes = sliding_window_view(pool, length)[rng.integers(POOL_SIZE, size=rows)]
    if data == "nan_rows":
        if fmt.nan_code is None:
            raise ValueError(f"{fmt} has no NaN; choose other data")
        laden = np.flatnonzero(np.arange(rows) % 16 != 15)  # the rest leave finite outputs to check
        codes[laden, rng.integers(length, size=laden.size)] = fmt.nan_code
    return codes.reshape(shape).view(fmt.dtype)


@lru_cache
def _pool(name: str, acc: str, wide: bool, seed: int) -> Array:
    if not wide:
        return generators.make("gauss40", 512, POOL_SIZE // 512, 1, name, acc=acc, seed=seed).a.ravel()
    rng = np.random.default_rng(seed)
    reach = min(FORMATS[name].max_exponent, 40)
    return mmaemu.quantize(np.ldexp(rng.standard_normal(POOL_SIZE), rng.integers(-reach, reach, POOL_SIZE)), name)


def _scales(problem: Problem) -> dict[str, Array]:
    m, k, n = problem.m, problem.k, problem.n
    rng = np.random.default_rng(4)
    if problem.scales is None:
        return {}
    if problem.scales in BLOCK_SCALES:
        name, block = BLOCK_SCALES[problem.scales]
        fmt = FORMATS[name]
        one = fmt.bias << fmt.fraction_bits
        of_a, of_b = (rng.integers(one - 6, one + 6, (rows, k // block), np.uint8).view(fmt.dtype) for rows in (m, n))
        return {"block_a": of_a, "block_b": of_b.T}
    shapes = {
        "tensor": ((1, 1), (1, 1)),
        "row": ((m, 1), (1, n)),
        "block": ((m, k // SCALE_BLOCK), (k // SCALE_BLOCK, n // SCALE_BLOCK)),
    }[problem.scales]
    scale_a, scale_b = (rng.uniform(0.01, 0.04, shape).astype(np.float32) for shape in shapes)
    return {"scale_a": scale_a, "scale_b": scale_b}
