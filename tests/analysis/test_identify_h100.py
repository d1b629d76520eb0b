"""Corners of real outputs: an H100 80GB HBM3 with torch 2.11 (CUDA 13.0) and Triton 3.6.

Arrays are named <library>_<format>_<M x K x N or tile>_<options>. Triton's K is 512, and its options are
max_num_imprecise_acc and the layout of b. The inputs are drawn again here: RandomState's streams never change.
"""

import numpy as np
import pytest

import mmaemu
from mmaemu.analysis import Match, triton_fp16
from mmaemu.arithmetic.formats import FORMATS
from mmaemu.testing import assert_bitwise_equal, conform
from tests.support import DATA

OUTPUTS = dict(np.load(DATA / "records" / "h100-libraries.npz"))


def operands(fmt, shape, k, draw):
    a, w = (draw(np.random.RandomState(seed), (lines, k)) for seed, lines in enumerate(shape))
    return a.astype(np.float32).astype(FORMATS[fmt].dtype), w.astype(np.float32).astype(FORMATS[fmt].dtype).T


def identified(name, k, draw, out="fp32", drawn_shape=None):
    observed = OUTPUTS[name].view(FORMATS[out].dtype)
    a, b = operands(name.split("_")[1], drawn_shape or observed.shape, k, draw)
    return mmaemu.identify(a[:8], b[:, :64], observed, presets="hopper", backend="reference", budget=None)


def gaussian(random, shape):
    return random.standard_normal(shape) * 4


def wide(random, shape):
    return random.uniform(-1, 1, shape) * 2.0 ** random.randint(-8, 9, shape)


@pytest.mark.parametrize(
    ("name", "promote_every", "split_k"),
    [
        ("cublas_e4m3_2048x4096x4096_fast_fp32", None, 1),
        ("cublas_e4m3_2048x4096x4096_fast_bf16", None, 1),
        ("cublas_e4m3_2048x4096x4096_slow_fp32", 128, 1),
        ("cublas_e4m3_64x1024x64_slow_bf16", 128, 1),
        ("cublas_e4m3_32x6144x1024_fast_fp32", None, 2),
        ("cublas_e4m3_16x8192x128_fast_bf16", None, 3),
        ("cublas_e4m3_128x16384x256_fast_fp32", None, 5),
        ("matmul_bf16_256x1024x256_bf16", None, 1),
        ("matmul_bf16_2048x4096x4096_fp32", None, 1),
        ("matmul_bf16_1x4096x4096_fp32", None, 2),
        ("matmul_bf16_128x4096x256_fp32", None, 3),
        ("matmul_bf16_16x8192x256_fp32", None, 6),
        ("matmul_bf16_64x16384x64_fp32", None, 12),
        ("matmul_fp16_256x1024x256_fp32", None, 1),
    ],
)
def test_cublas(name, promote_every, split_k):
    k, out = int(name.split("x")[1]), name[-4:]
    assert identified(name, k, gaussian, out)[0] == Match("hopper", promote_every, split_k)


@pytest.mark.parametrize("name", [name for name in OUTPUTS if name.startswith("triton") and name.endswith("wide")])
def test_triton(name):
    _, fmt, tile, imprecise, *_ = name.split("_")
    widened = FORMATS[fmt].size == 1 and (int(tile.split("x")[0]) < 64 or imprecise == "0")
    promote_every = None if widened or imprecise == "default" else int(imprecise)
    assert identified(name, 512, wide, drawn_shape=(128, 128))[0] == Match("hopper", promote_every, triton_fp16=widened)


def test_small_tiles_deal_pairs_to_two_instructions():
    """Output k has -2^16 at place 0, 2^16 at place k and 2^-12 elsewhere, so it counts the products after k's block."""
    w = np.full((256, 256), 2.0**-6)
    w[:, 0] = w[range(256), range(256)] = 256
    a = w * np.r_[-1, np.ones(255)]
    a, b = triton_fp16(a.astype(FORMATS["e4m3"].dtype), w.T.astype(FORMATS["e4m3"].dtype))
    observed = OUTPUTS["triton_e4m3_32x32x64_default_nk_order"].view(np.float32)
    assert (observed[1:9] * 4096).tolist() == [240, 224, 224, 240, 240, 224, 224, 240]
    assert_bitwise_equal(mmaemu.matmul(a[:, None], b.T[..., None], backend="reference").ravel(), observed)


def test_conform_knows_the_small_tile_order():
    def kernel(a, b):
        return mmaemu.matmul(*triton_fp16(a, b), backend="reference")

    conform(kernel, triton_fp16=True, max_shape=(8, 512, 8))
    with pytest.raises(AssertionError, match="triton_fp16=True"):
        conform(kernel)
    with pytest.raises(ValueError, match="only e4m3 and e5m2"):
        conform(kernel, triton_fp16=True, in_format="bf16")
