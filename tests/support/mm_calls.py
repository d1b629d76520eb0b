"""The 16-bit and tf32 torch calls recorded on an H100 and an H200, rebuilt from their lines in data/library."""

import json
import math

import numpy as np

from mmaemu.arithmetic.formats import as_format
from tests.support.library_calls import LIBRARY_DATA


def recorded(name):
    return json.loads((LIBRARY_DATA / f"{name}.json").read_text())


def linear_operands(call):
    """x, w and the bias of a line of linear.json. The exact product is zero, so each output shows the order."""
    rng, half = np.random.RandomState(call["seed"]), call["k"] // 2
    x = rng.standard_normal((call["m"], half)) * 2.0 ** rng.randint(-3, 3, half)
    w = rng.standard_normal((call["n"], half))
    order = rng.permutation(2 * half)
    bias = rng.standard_normal(call["n"]) * 1e-4 if call["bias"] else None
    arrays = np.hstack([x, x])[:, order], np.hstack([w, -w])[:, order], bias
    dtype = as_format(call["dtype"]).dtype
    return [None if each is None else np.ascontiguousarray(each, np.float32).astype(dtype) for each in arrays]


def kernel_corner(call):
    """The first rows of a, columns of b and addends of a line of kernels.json. The real operands repeated them."""
    rng, (m, n, k) = np.random.RandomState(call["seed"]), (call[size] for size in "mnk")
    rows, columns = (min(m, 5), min(n, 13)) if min(m, n) > 2 else (min(m, 31), min(n, 31))
    x, w = rng.standard_normal((rows, k)) * 2.0 ** rng.randint(-6, 5, k), rng.standard_normal((columns, k))
    if call["cancel"]:
        half, every_other = k // 2, slice(0, None, 2)
        in_x, in_w = (slice(None), every_other) if n > 2 else (every_other, slice(None))
        x[in_x, half : 2 * half], w[in_w, half : 2 * half] = x[in_x, :half], -w[in_w, :half]
        x[in_x, 2 * half :] *= 2.0**-10
    order, dtype = rng.permutation(k), as_format(call["fmt"]).dtype
    addend = rng.standard_normal((rows, columns)) * np.where(rng.rand(columns) < 0.7, k**0.5 * 4, 1e-4)
    if call["near"]:  # the addend nearly cancels the product, which bares the ending's roundings
        products = x.astype(dtype).astype(float)[:, None] * w.astype(dtype).astype(float)
        addend = -np.apply_along_axis(math.fsum, -1, products) * call["alpha"] / (call["beta"] or 1)
        addend[:, ::5] *= rng.choice([0.0, -0.0, 1e-6])
        x[1:2] *= 0
    return x[:, order].astype(dtype), w[:, order].T.astype(dtype), addend.astype(np.float32 if call["f32"] else dtype)


def repeated(corner, shape, letter="n"):
    tiled = np.tile(corner, [-(-size // own) for size, own in zip(shape, corner.shape, strict=True)])
    return np.array(tiled[: shape[0], : shape[1]], order="C" if letter == "n" else "F")
