"""The inputs of the torch._scaled_mm calls recorded on an H100, rebuilt from their lines in data/library."""

import hashlib
import json

import numpy as np

from mmaemu.arithmetic.formats import as_format
from tests.support import DATA

LIBRARY_DATA = DATA / "library"


def recorded_calls():
    return [call for path in sorted(LIBRARY_DATA.glob("h100_scaled_mm*.json")) for call in json.loads(path.read_text())]


def digest(result):
    return hashlib.sha256(np.ascontiguousarray(result).tobytes()).hexdigest()


def arguments(call):
    """The keyword arguments of one call, as NumPy arrays. NumPy keeps RandomState's stream frozen."""
    rng = np.random.RandomState(call["seed"])
    m, n, k = call["m"], call["n"], call["k"]
    a, b = _operand(rng, call, m, "a"), _operand(rng, call, n, "b").T
    scale_a, scale_b = (_scale(rng, call, shape) for shape in _scale_shapes(call["scaling"], m, n, k))
    bias = None
    if call["bias"]:
        bias = rng.standard_normal(n)
        if call["data"] == "zeros":
            bias *= rng.random_sample(n) < 0.2
        if call["data"] == "cancel":  # the first row's result is then the low bits of its scaled sum
            bias = -(_dequantized(a, scale_a)[0] @ _dequantized(b, scale_b))
        bias = bias.astype(np.float32).astype(as_format(call["bias"]).dtype)
    out_dtype = as_format(call["out"]).dtype
    return {"a": a, "b": b, "scale_a": scale_a, "scale_b": scale_b, "bias": bias, "out_dtype": out_dtype,
            "use_fast_accum": call["fast"]}  # fmt: skip


def _operand(rng, call, rows, role):
    k, data, dtype = call["k"], call["data"], as_format(call[role]).dtype
    if data == "gauss40" and rows > 256:  # in pieces, which draw the same stream and stay in cache
        return np.concatenate([_operand(rng, call, min(256, rows - at), role) for at in range(0, rows, 256)])
    if data not in ("bytes", "specials"):
        x = rng.standard_normal((rows, k)) * 40
        if data == "bands":  # magnitudes change along K, so the order of float32 additions shows
            x *= (2.0 ** -rng.randint(0, 11, k // 128 + 1)).repeat(128)[:k]
        if data == "zeros":
            x *= rng.random_sample((rows, 1)) < 0.5
        return x.clip(-448, 448).astype(np.float32).astype(dtype)
    x = rng.randint(0, 256, (rows, k), dtype=np.uint8).view(dtype)
    drop = ~np.isfinite(x)
    if data == "specials":  # a few rows keep NaN or Inf codes, and a few are all zero
        drop &= rng.random_sample((rows, k)) > 8 / k
        drop |= rng.random_sample((rows, 1)) < 0.1
    x[drop] = 0
    return x


def _scale_shapes(scaling, m, n, k):
    rows, columns, runs = (-(-size // 128) for size in (m, n, k))
    return {
        "tensor": ((), ()),
        "row": ((m, 1), (1, n)),
        "128x128,1x128": ((rows, runs), (runs, n)),
        "1x128,128x128": ((m, runs), (runs, columns)),
        "1x128,1x128": ((m, runs), (runs, n)),
    }[scaling]


def _scale(rng, call, shape):
    x = rng.uniform(0.001, 0.02, shape)
    if call["data"] in ("specials", "zeros", "extremes"):
        x = x * rng.choice([-1, 1], shape)
    return np.asarray(x * 2.0 ** call.get("scale_exponent", 0), np.float32)


def _dequantized(x, scale):
    scale = np.atleast_2d(scale).astype(np.float64)
    for axis, size in enumerate(x.shape):
        if scale.shape[axis] not in (1, size):
            scale = scale.repeat(128, axis).take(range(size), axis)
    return x.astype(np.float64) * scale
