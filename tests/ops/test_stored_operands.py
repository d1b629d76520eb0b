"""Operands are read where they lie: in either byte order, unaligned, broadcast, or holding nothing."""

import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import mmaemu
from mmaemu import dispatch, generators
from mmaemu.arrays.host import to_numpy
from mmaemu.testing import assert_bitwise_equal
from tests.support.random_plans import LAYOUTS

on_the_host = pytest.mark.parametrize("backend", ["reference", "cpu"])
on_every_backend = pytest.mark.parametrize(
    "backend", ["auto", "reference", "cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
)
FP4 = {"in_format": "e2m1", "preset": "blackwell"}


def big_endian(array):
    return array.view(f"u{array.itemsize}").byteswap().view(array.dtype.newbyteorder(">"))


def unaligned(array):
    held = np.zeros(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    held[...] = array
    return held


@on_every_backend
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ["fp16", "bf16", "tf32", "e4m3"])
def test_big_endian_operands(backend, layout, name):
    case = generators.make("gauss40", 37, 70, 41, name)
    want = mmaemu.matmul(*case, in_format=name, backend="reference")
    held = (
        big_endian(LAYOUTS[layout](array)) if layout != "spread" else LAYOUTS[layout](big_endian(array))
        for array in case
    )
    assert_bitwise_equal(mmaemu.matmul(*held, in_format=name, backend=backend), want)


@on_every_backend
@pytest.mark.parametrize("hold", [big_endian, unaligned])
def test_scales_and_bias_as_stored(backend, hold):
    a, b, c = generators.make("gauss40", 20, 64, 33)
    sides = c[:, :1].copy(), c[:1], c[1].astype(ml_dtypes.bfloat16)
    options = {"out_dtype": ml_dtypes.bfloat16, "split_k": 1}
    want = mmaemu.scaled_mm(a, b, *sides, **options, backend="reference")
    assert_bitwise_equal(mmaemu.scaled_mm(a, b, *map(hold, sides), **options, backend=backend), want)


def test_big_endian_bfloat16_is_read_by_its_bytes():
    x = np.frombuffer(b"\x3f\x80\x40\x40", np.dtype(ml_dtypes.bfloat16).newbyteorder(">"))
    assert (mmaemu.matmul(x, x), mmaemu.trace(x, x, 0, 0).value, to_numpy(x, "x").tolist()) == (10, 10, [1, 3])


def peak_of(call):
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@on_the_host
@pytest.mark.parametrize("hold", [big_endian, unaligned])
def test_no_operand_is_copied_whole(monkeypatch, backend, hold):
    monkeypatch.setattr("mmaemu.reference.matmul.PATCH_PRODUCTS", 1 << 14)
    monkeypatch.setattr("mmaemu.reference.matmul.DECODED_VALUES", 1 << 14)
    monkeypatch.setattr("mmaemu.runtime.cores._limit", 1)
    a, b = np.ones((1, 1024), np.float16), hold(np.ones((1024, 4096), np.float16))
    mmaemu.matmul(a, b[:, :512], backend=backend)
    assert peak_of(lambda: mmaemu.matmul(a, b, backend=backend)) < b.nbytes / 2


def test_a_broadcast_big_endian_array_stays_broadcast():
    assert to_numpy(np.broadcast_to(np.ones(3, ">f2"), (10**15, 3)), "x").strides == (0, 2)


def test_each_stored_fp4_byte_is_checked_once_and_in_pieces(monkeypatch):
    """Checking every one of these 2^46 values would take hours, which Ctrl-C could not end."""
    monkeypatch.setattr(dispatch, "CHECKED_AT_A_TIME", 100)
    row = np.zeros(1024, np.uint8)
    row[777] = 0x21
    with pytest.raises(ValueError, match="a holds bytes that are no e2m1 codes"):
        mmaemu.matmul(np.broadcast_to(row, (64, 1 << 30, 1024)), np.zeros((1024, 1), np.uint8), **FP4)


@on_every_backend
@pytest.mark.parametrize("k", [0, 64])
@pytest.mark.parametrize("shape", [(0, 10**9, 10**9), (10**12, 0, 1), (10**6, 10**9, 0)])
def test_an_empty_result_costs_nothing(backend, shape, k):
    members, m, n = shape
    a, b = (np.broadcast_to(np.uint8(1), each) for each in ((members, m, k), (k, n)))
    c = np.broadcast_to(np.ones((), ">f4"), shape)
    assert mmaemu.matmul(a, b, c, **FP4, backend=backend).shape == shape
    assert mmaemu.scaled_mm(a, b, 1.0, 1.0, in_format="e4m3", split_k=1, backend=backend).shape == shape
