"""Triton kernels, and the calls of them that were recorded on an H100.

`python -m tests.support.triton_kernels` prints the hashes of their results: from the GPU, or with TRITON_INTERPRET=1
from the interpreter under `emulate`. A process has one or the other, so the tests run this as a script.
"""

import hashlib
import json
import os
from contextlib import nullcontext
from itertools import product

import numpy as np
import torch
import triton
import triton.language as tl

import mmaemu

DTYPES = {
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "fp32": torch.float32,
}
DEVICE = "cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda"


@triton.jit
def linear(
    a, b, bias, out, k, b_row, b_column,
    M: tl.constexpr, N: tl.constexpr, STEP: tl.constexpr, FORM: tl.constexpr, ACC: tl.constexpr,
    IMPRECISE: tl.constexpr, PRECISION: tl.constexpr, WIDEN: tl.constexpr,
):  # fmt: skip
    rows, columns = tl.arange(0, M)[:, None], tl.arange(0, N)[None, :]
    total = tl.zeros((M, N), ACC)
    for start in range(0, k, STEP):
        along = start + tl.arange(0, STEP)
        x = tl.load(a + rows * k + along[None, :], along[None, :] < k, 0.0)
        y = tl.load(b + columns * b_column + along[:, None] * b_row, along[:, None] < k, 0.0)
        if WIDEN:
            y = y.to(x.dtype)
        if FORM == "chain":
            total = tl.dot(x, y, total, PRECISION, max_num_imprecise_acc=IMPRECISE, out_dtype=ACC)
        elif FORM == "plus":
            total += tl.dot(x, y, None, PRECISION, max_num_imprecise_acc=IMPRECISE, out_dtype=ACC)
        else:
            total = (
                tl.dot(x, y, tl.zeros((M, N), ACC), PRECISION, max_num_imprecise_acc=IMPRECISE, out_dtype=ACC) + total
            )
    if bias is not None:
        total = tl.maximum(total + tl.load(bias + columns).to(ACC), 0.0)
    tl.store(out + rows * N + columns, total)


@triton.jit
def one_tile(a, b, bias, out, M: tl.constexpr, K: tl.constexpr, FORM: tl.constexpr):
    rows, columns, along = tl.arange(0, M)[:, None], tl.arange(0, M)[None, :], tl.arange(0, K)
    x, y = tl.load(a + rows * K + along[None, :]), tl.load(b + columns * K + along[:, None])
    added = tl.load(bias + columns).to(tl.float32)
    if FORM == "straight":
        total = tl.dot(x, y) + added
    elif FORM == "constant loop":
        total = tl.zeros((M, M), tl.float32)
        steps = tl.cdiv(K, K)
        for _ in range(steps):
            total = tl.dot(x, y, total)
        total += added
    elif FORM == "used twice":
        first = tl.dot(x, y)
        total = tl.maximum(first, 0.0) - (first + added)
    elif FORM == "two dots":
        total = tl.dot(x, y) + tl.dot(tl.trans(y), tl.trans(x))
    else:
        total = tl.maximum(tl.dot(x, y).to(tl.bfloat16) + added.to(tl.bfloat16), 0.0).to(tl.float32)
    tl.store(out + rows * M + columns, total)


@triton.jit
def stacked(a, b, out, M: tl.constexpr, K: tl.constexpr):
    members, lines, along = tl.arange(0, 2)[:, None, None], tl.arange(0, M), tl.arange(0, K)
    x = tl.load(a + (members * M + lines[None, :, None]) * K + along[None, None, :])
    y = tl.load(b + (members * M + lines[None, None, :]) * K + along[None, :, None])
    tl.store(out + (members * M + lines[None, :, None]) * M + lines[None, None, :], tl.dot(x, y))


@triton.jit
def convert(x, out, ROUNDING: tl.constexpr, SIZE: tl.constexpr):
    places = tl.program_id(0) * SIZE + tl.arange(0, SIZE)
    tl.store(out + places, tl.load(x + places).to(out.dtype.element_ty, fp_downcast_rounding=ROUNDING))


def drawn(seed, name, *shape):
    rng = np.random.RandomState(seed)
    values = rng.standard_normal(shape) * 2.0 ** rng.randint(-4, 4, shape)
    return torch.from_numpy(values.astype(np.float32)).to(DTYPES[name]).to(DEVICE)


def run_linear(fmt, m, n, step, form="chain", k=300, warps=4, acc="fp32", out=None, bias=False, b_rows=False, **more):
    a, b = drawn(0, fmt, m, k), drawn(1, more.get("b", fmt), n, k).T
    b = b.contiguous() if b_rows else b
    result = torch.empty(m, n, dtype=DTYPES[out or acc], device=DEVICE)
    options = more.get("imprecise"), more.get("precision"), more.get("widen", False)
    added, acc = drawn(2, "bf16", n) if bias else None, {"fp32": tl.float32, "fp16": tl.float16}[acc]
    linear[(1,)](a, b, added, result, k, *b.stride(), m, n, step, form, acc, *options, num_warps=warps)
    return result


def run_one_tile(fmt, m, form):
    result = torch.empty(m, m, device=DEVICE)
    one_tile[(1,)](drawn(0, fmt, m, 64), drawn(1, fmt, m, 64), drawn(2, "fp32", m), result, m, 64, form)
    return result


def run_stacked(fmt):
    result = torch.empty(2, 64, 64, device=DEVICE)
    stacked[(1,)](drawn(0, fmt, 2, 64, 64), drawn(1, fmt, 2, 64, 64), result, 64, 64)
    return result


def run_convert(source, wanted, rounding=None):
    """Every code of a narrow format. Of float32, every upper half with a tie, its neighbours and the extremes below."""
    size = DTYPES[source].itemsize
    codes = np.arange(1 << min(8 * size, 16), dtype=f"u{size}")
    if size == 4:
        codes = (codes[:, None] << 16 | np.uint32([0, 1, 0x1000, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xFFFF])).ravel()
    if (source, wanted) == ("e5m2", "bf16"):  # Inf and NaN are refused
        codes[codes & 0x7C == 0x7C] = 0
    x = torch.from_numpy(codes.view(f"i{size}")).view(DTYPES[source]).to(DEVICE)
    result, step = torch.empty(len(x), dtype=DTYPES[wanted], device=DEVICE), min(len(x), 4096)
    convert[(len(x) // step,)](x, result, rounding, step)
    return result


def calls():
    formats = ("e4m3", "fp16", "bf16", "fp32")
    for fmt, m, form in product(formats, (32, 64), ("chain", "plus", "zeros")):
        yield run_linear, {"fmt": fmt, "m": m, "n": 32, "step": 64, "form": form, "k": 320}
    for fmt, m, k in product(formats, (16, 128), (64, 300)):
        yield run_linear, {"fmt": fmt, "m": m, "n": 16, "step": 64, "k": k, "bias": True, "b_rows": k > 64}
    for fmt, out in (("e5m2", "e5m2"), ("e4m3", "e4m3"), ("bf16", "bf16"), ("fp16", "fp16")):
        yield run_linear, {"fmt": fmt, "m": 64, "n": 64, "step": 32, "form": "plus", "bias": True, "out": out}
    for m, imprecise, form in product((32, 64), (0, 16, 32, 48, 128), ("chain", "plus")):
        yield run_linear, {"fmt": "e4m3", "m": m, "n": 32, "step": 128, "form": form, "imprecise": imprecise}
    for warps, n in ((1, 32), (2, 32), (8, 32), (16, 64), (4, 8), (4, 256)):
        yield run_linear, {"fmt": "e4m3", "b": "e5m2", "m": 64, "n": n, "step": 64, "warps": warps, "k": 320}
    for fmt, m, form in product(("e4m3", "fp16"), (16, 64), ("chain", "plus")):
        yield run_linear, {"fmt": fmt, "m": m, "n": 16, "step": 32, "form": form, "acc": "fp16"}
    for fmt, m in product(("bf16", "fp32"), (8, 64)):
        yield run_linear, {"fmt": fmt, "m": m, "n": 16, "step": 16}
    for m, form in product((16, 64), ("chain", "plus")):
        yield run_linear, {"fmt": "fp32", "m": m, "n": 16, "step": 32, "form": form, "precision": "ieee"}
    for fmt, b in (("fp16", "e4m3"), ("fp32", "fp16")):
        yield run_linear, {"fmt": fmt, "b": b, "m": 64, "n": 32, "step": 64, "widen": True, "k": 320}
    for fmt, m, form in product(
        ("e4m3", "bf16"), (16, 64), ("straight", "constant loop", "used twice", "two dots", "bf16")
    ):
        yield run_one_tile, {"fmt": fmt, "m": m, "form": form}
    for fmt in formats:
        yield run_stacked, {"fmt": fmt}
    for source, wanted in product(DTYPES, repeat=2):
        if source != wanted and DTYPES[source].itemsize + DTYPES[wanted].itemsize > 2:
            yield run_convert, {"source": source, "wanted": wanted}
    for wanted in ("fp16", "bf16"):
        yield run_convert, {"source": "fp32", "wanted": wanted, "rounding": "rtz"}


def name_of(run, options):
    return " ".join([run.__name__.removeprefix("run_"), *(f"{key}={value}" for key, value in options.items())])


def digests():
    with mmaemu.emulate("H100") if DEVICE == "cpu" else nullcontext():
        results = {name_of(run, options): run(**options) for run, options in calls()}
    return {name: hashlib.sha256(y.view(torch.uint8).cpu().numpy()).hexdigest()[:24] for name, y in results.items()}


if __name__ == "__main__":
    print(json.dumps(digests(), indent=0))
