"""Products and `quantize` on Dask arrays: lazy, the same bits, errors at once, and a worker lost midway."""

import os
import signal
import subprocess
import sys

import numpy as np
import pytest

import mmaemu
from mmaemu import matmul
from mmaemu.testing import assert_bitwise_equal
from tests.support.library_arrays import block_scales, held_in, scales, values

dask = pytest.importorskip("dask")
da = pytest.importorskip("dask.array")

A, B, C = values((2, 1, 9, 300)), values((3, 300, 7), "e5m2"), values((9, 7), "fp32")
MINE = mmaemu.Preset("mine", [mmaemu.Unit(("e4m3", "e5m2"), mmaemu.Aligned(8, 11, 11))])


def lazy(array, size=4):
    """Chunked along every axis, K too."""
    return da.from_array(array, chunks=[100 if length == 300 else size for length in array.shape])


def assert_same_result(got, want):
    assert isinstance(got, da.Array)
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    assert_bitwise_equal(np.asarray(got.compute(scheduler="sync")), want)


@pytest.mark.parametrize("options", [{}, {"promote_every": 128, "split_k": 2}, {"preset": MINE}, {"preset": "a100"}])
def test_chunks_change_no_bit(options):
    assert_same_result(matmul(lazy(A), lazy(B, 2), lazy(C, 5), **options), matmul(A, B, C, **options))


@pytest.mark.parametrize(
    "shapes", [((), ()), ((131, 1), (1, 140)), ((131,), (140,)), ((2, 3), (3, 140)), ((131, 3), (3, 2))]
)
def test_scaled_mm_is_lazy_with_every_layout_of_scales(shapes):
    arrays = values((131, 300)), values((300, 140), "e5m2"), *map(scales, shapes), values((140,), "bf16")
    chunked = [lazy(array, size) for array, size in zip(arrays, (50, 99, 1 + len(shapes[0]) * 20, 33, 70), strict=True)]
    assert_same_result(mmaemu.scaled_mm(*chunked, 0.5), mmaemu.scaled_mm(*arrays, 0.5))


def test_every_chunk_has_the_whole_calls_split():
    a, b = values((16, 16128)), values((16128, 320))
    got = mmaemu.scaled_mm(da.from_array(a, (5, 4000)), da.from_array(b, (9000, 100)), 1, 2.0, out_dtype="fp32")
    assert_same_result(got, mmaemu.scaled_mm(a, b, 1, 2.0, out_dtype="fp32", split_k=6))


def test_swizzled_scales_are_lazy():
    a, b, tiles = values((9, 300)), values((300, 7)), block_scales((3 * 512,))
    options = {"preset": "B200", "split_k": 1, "swizzled": True, "out_dtype": "bf16"}
    got = mmaemu.scaled_mm(lazy(a), b, lazy(tiles, 700), tiles, **options)
    assert_same_result(got, mmaemu.scaled_mm(a, b, tiles, tiles, **options))


def test_mm_is_lazy():
    x = np.float32([[0, 3.14]] * 9)
    rounded = mmaemu.mm(x, x.T, in_format="tf32", split_k=1)
    assert_same_result(mmaemu.mm(lazy(x), x.T, in_format="tf32", split_k=1), rounded)
    a, b, bias = values((2, 9, 300), "bf16"), values((300, 7), "bf16"), values((7,), "bf16")
    assert_same_result(mmaemu.mm(lazy(a), lazy(b, 3), bias, split_k=2), mmaemu.mm(a, b, bias, split_k=2))


@pytest.mark.parametrize("which", range(3))
def test_one_dask_array_makes_the_call_lazy(which):
    arrays = [lazy(array) if index == which else array for index, array in enumerate((A, B, C))]
    assert_same_result(matmul(*arrays), matmul(A, B, C))


@pytest.mark.parametrize(
    "shapes",
    [
        [(300,), (300,)],
        [(300,), (3, 300, 7), (7,)],
        [(9, 300), (300,), (9,)],
        [(9, 300), (300, 7), (9, 1)],
        [(9, 300), (300, 7), ()],
        [(9, 0), (0, 7), (7,)],
        [(0, 300), (300, 7)],
        [(0, 9, 300), (1, 300, 7)],
    ],
)
def test_shapes_follow_numpy(shapes):
    arrays = [values(shape, "fp16") for shape in shapes]
    assert_same_result(matmul(*map(lazy, arrays), acc_dtype="fp16"), matmul(*arrays, acc_dtype="fp16"))


def test_block_scales_and_raw_codes():
    pair = block_scales((2, 1, 9, 10)), block_scales((10, 7))
    options = {"preset": "b200", "in_format": ("e4m3", "e5m2")}
    got = matmul(lazy(A.view(np.uint8)), lazy(B), block_scales=[lazy(scales, 3) for scales in pair], **options)
    assert_same_result(got, matmul(A, B, block_scales=pair, **options))


def test_the_result_keeps_the_chunks_of_m_and_n():
    assert matmul(lazy(A[0, 0]), lazy(B[0], 5)).chunks == ((4, 4, 1), (5, 2))


def test_joining_k_keeps_chunks_within_dasks_limit():
    a, b = da.zeros((4096, 1 << 20), chunks=4096, dtype=np.float16), da.zeros((1 << 20, 8), dtype=np.float16)
    assert max(matmul(a, b).chunks[0]) * (2 << 20) <= dask.utils.parse_bytes(dask.config.get("array.chunk-size"))


def test_calls_that_differ_only_in_options_or_format_stay_apart():
    a, b = lazy(A), lazy(B)
    other = mmaemu.Preset("mine", [mmaemu.Unit(("e4m3", "e5m2"), mmaemu.Aligned(8, 12, 12))])
    calls = [matmul(a, b), matmul(a, b, split_k=2), matmul(a, b, preset=MINE), matmul(a, b, preset=other)]
    calls.append(matmul(lazy(A.view(B.dtype)), b))
    assert len({call.name for call in calls}) == len(calls)
    assert matmul(a, b).name == calls[0].name


def never_computed(array):
    return lazy(array).map_blocks(lambda chunk: pytest.fail("a chunk was computed"), meta=array[:0, :0])


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"b": B[0].T}, ValueError, "K = 300 but b has K = 7"),
        ({"b": B.astype(np.float32)}, TypeError, "b has dtype float32"),
        ({"b": [1.0]}, TypeError, "b must be"),
        ({"b": lazy(B[0])[lazy(np.ones(300, bool))]}, ValueError, "compute_chunk_sizes"),
        ({"c": C.T}, ValueError, "does not broadcast"),
        ({"preset": "cdna3"}, ValueError, "these presets can"),
        ({"backend": "gpu"}, ValueError, "unknown backend"),
        ({"backend": "v4"}, ValueError, "serves only preset 'ada'"),
    ],
)
def test_errors_come_before_anything_is_computed(changes, error, message):
    given = {"a": never_computed(A[0, 0]), "b": never_computed(B[0])}
    assert matmul(**given).shape == (9, 7)
    with pytest.raises(error, match=message):
        matmul(**{**given, **changes})


def test_other_kinds_do_not_mix_in():
    with pytest.raises(TypeError, match="b is a torch array"):
        matmul(lazy(A), held_in("torch", B))


def test_dask_is_loaded_only_by_its_user():
    script = "import sys, numpy, mmaemu; x = numpy.ones(2, 'f2'); mmaemu.matmul(x, x); sys.exit('dask' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.skipif(sys.platform == "win32", reason="kills a worker with SIGKILL")
def test_a_cluster_that_loses_a_worker_gives_the_same_bits():
    distributed = pytest.importorskip("distributed")
    a, b = values((48, 300)), values((300, 24), "e5m2")
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": 50}
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **loopback) as cluster,
        cluster.get_client() as client,
    ):
        gate = distributed.Event()

        def wait_at_the_second_half(chunk, block_id=None):
            assert block_id[0] < 6 or gate.wait(40)
            return chunk

        held_up = lazy(a).map_blocks(wait_at_the_second_half, meta=a[:0, :0])
        result = matmul(held_up, lazy(b, 8), promote_every=128)
        first_half = result[:24].persist()
        distributed.wait(first_half, timeout=40)
        held = client.has_what()
        victim = max(held, key=lambda worker: len(held[worker]))
        pid = client.run(os.getpid, workers=[victim])[victim]

        whole = client.compute(da.concatenate([first_half, result[24:]]))
        os.kill(pid, signal.SIGKILL)  # it holds finished chunks, and the rest are still to come
        assert not whole.done()
        gate.set()
        assert_bitwise_equal(whole.result(40), matmul(a, b, promote_every=128))
        assert pid not in client.run(os.getpid).values()


@pytest.mark.parametrize("shape", [None, (), (9, 1), (7,), (9, 7)], ids=str)
@pytest.mark.parametrize("lazy_operands", ["x", "x scale", "scale"])
def test_quantize_is_lazy_too(shape, lazy_operands):
    scale = 3 if shape is None else values((9, 7), "fp32").ravel()[: int(np.prod(shape))].reshape(shape)
    lazy_scale = "scale" in lazy_operands and shape is not None
    x = lazy(C) if "x" in lazy_operands or not lazy_scale else C
    got = mmaemu.quantize(x, "e4m3", lazy(scale, 3) if lazy_scale else scale)
    assert_same_result(got, mmaemu.quantize(C, "e4m3", scale))


def test_quantize_checks_its_arguments_at_once():
    with pytest.raises(TypeError, match="x has dtype int"):
        mmaemu.quantize(da.arange(5), "e4m3")
    with pytest.raises(ValueError, match="does not broadcast"):
        mmaemu.quantize(lazy(C), "e4m3", np.ones(3))


def test_other_calls_say_that_they_are_not_lazy():
    with pytest.raises(TypeError, match="x is a Dask array"):
        mmaemu.quantize_blocks(lazy(C), "mxfp8")
