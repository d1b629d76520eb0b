"""Arrays that live on the GPU: addresses, streams, contexts, threads and memory."""

import gc
import os
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import mmaemu
from mmaemu import generators
from mmaemu.cuda import DeviceArray, OutOfMemoryError, backend, selftest
from mmaemu.cuda.driver import bindings, check, on_device
from mmaemu.cuda.memory import pool_of
from mmaemu.testing import assert_bitwise_equal

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
pytestmark = pytest.mark.gpu

KERNELS = ["auto", "h1", "h4", "ht"]
A, B, C = generators.make("finite_codes", 40, 160, 48)
WANT = mmaemu.matmul(A, B, C, backend="reference")
BUSY_CYCLES = 1 << 30  # about half a second


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    return torch if torch.cuda.is_available() else pytest.skip("this torch was built without CUDA")


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@pytest.fixture
def jax():
    jax = pytest.importorskip("jax")
    return jax if jax.default_backend() == "gpu" else pytest.skip("this JAX was installed without CUDA")


def tensors(torch, *arrays):
    on_gpu = (torch.from_numpy(x.view(f"i{x.itemsize}")).cuda() for x in arrays)
    return [x.view(getattr(torch, like.dtype.name)) for x, like in zip(on_gpu, arrays, strict=True)]


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("k", [160, 1600])
def test_operands_at_every_byte_offset(torch, kernel, k):
    """Short rows are read where they lie, and long ones through an aligned copy."""
    a, b, _ = generators.make("finite_codes", 20, k, 24)
    want = mmaemu.matmul(a, b, backend="reference")

    def shifted(array, offset):
        room = torch.full((array.size + 32,), 0x7F, dtype=torch.uint8, device="cuda")
        view = room[offset : offset + array.size].view(array.shape)
        return view.copy_(torch.from_numpy(array.view(np.uint8))).view(torch.float8_e4m3fn)

    for offset in range(16):
        for at_a, at_b in ((offset, 0), (0, offset), (offset, 15 - offset)):
            got = mmaemu.matmul(shifted(a, at_a), shifted(b.T, at_b).T, backend=kernel)
            assert_bitwise_equal(got.cpu().numpy(), want, note=f"offsets {at_a} and {at_b}")


@pytest.mark.parametrize("kernel", KERNELS)
def test_torch_work_is_queued_on_the_current_stream_without_waiting(torch, kernel):
    a, b, c = tensors(torch, A, B, C)
    late, stream = torch.zeros_like(a), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        mmaemu.matmul(late, b, c, backend=kernel)
        torch.cuda.synchronize()
        torch.cuda._sleep(BUSY_CYCLES)
        late.copy_(a)
        got = mmaemu.matmul(late, b, c, backend=kernel)
        assert not stream.query()
        assert got.device == a.device
        assert_bitwise_equal(got.cpu().numpy(), WANT)


@pytest.mark.parametrize("kernel", KERNELS)
def test_a_first_call_can_be_captured_in_a_graph(torch, monkeypatch, kernel):
    monkeypatch.setattr(backend, "_programs", {})
    selftest.outcome.cache_clear()
    a, b, c = tensors(torch, A, B, C)
    late, graph = torch.zeros_like(a), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = mmaemu.matmul(late, b, c, split_k=2, backend=kernel)
    late.copy_(a)
    graph.replay()
    assert_bitwise_equal(got.cpu().numpy(), mmaemu.matmul(A, B, C, split_k=2, backend="reference"))


@pytest.mark.parametrize("kernel", KERNELS)
def test_cupy_work_is_queued_on_the_current_stream_without_waiting(cupy, kernel):
    a, b, c = (cupy.asarray(x) for x in (A.view(np.uint8)[:, ::-1].copy(), B.view(np.uint8), C))
    spin = cupy.RawKernel(
        'extern "C" __global__ void spin(long long n) { n += clock64(); while (clock64() < n); }', "spin"
    )
    late = cupy.zeros_like(a)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        mmaemu.matmul(late[:, ::-1], b, c, in_format="e4m3", backend=kernel)
        cupy.cuda.Device().synchronize()
        spin((1,), (1,), (np.int64(BUSY_CYCLES),))
        late.data.copy_from_device_async(a.data, a.nbytes)
        got = mmaemu.matmul(late[:, ::-1], b, c, in_format="e4m3", backend=kernel)
        assert not stream.done
        assert_bitwise_equal(got.get(), WANT)


@pytest.mark.parametrize("kernel", KERNELS)
def test_jax_work_is_ordered_between_its_inputs_and_its_users(jax, kernel):
    a, b, c = map(jax.numpy.asarray, (A, B, C))

    @jax.jit
    def slowly(c):
        busy = jax.lax.fori_loop(0, 60, lambda _, x: jax.numpy.tanh(x @ x), jax.numpy.ones((4096, 4096)), unroll=True)
        return jax.numpy.where(busy[0, 0] > 0, c, 0)

    mmaemu.matmul(a, b, slowly(c), backend=kernel).block_until_ready()
    got = mmaemu.matmul(a, b, slowly(c), backend=kernel)
    assert got.device == a.device
    assert_bitwise_equal(np.asarray(-got), -WANT)


def test_jax_waits_for_a_slow_kernel(jax):
    a, b, _ = generators.make("gauss40", 2, 1 << 19, 2)
    want, a, b = mmaemu.matmul(a, b, backend="cpu"), jax.numpy.asarray(a), jax.numpy.asarray(b)
    for rows in (slice(0, 1), slice(1, 2)) * 4:
        assert_bitwise_equal(np.asarray(-mmaemu.matmul(a[rows], b, backend="plain")), -want[rows])


def test_jax_vectors_and_scratch_memory(jax):
    a, b, _ = generators.make("gauss40", 1, 2000, 300)
    got = mmaemu.matmul(jax.numpy.asarray(a[0]), jax.numpy.asarray(b), split_k=3)
    assert_bitwise_equal(np.asarray(got), mmaemu.matmul(a[0], b, split_k=3, backend="reference"))


@pytest.mark.parametrize("kernel", ["cuda", "ht"])
def test_a_second_context(kernel):
    cu = bindings()
    assert_bitwise_equal(mmaemu.matmul(A, B, C, backend=kernel), WANT)
    device = check(cu.cuDeviceGet(0))
    context = check(cu.cuCtxCreate(None, 0, device) if cu.CUDA_VERSION >= 13000 else cu.cuCtxCreate(0, device))
    try:
        assert_bitwise_equal(mmaemu.matmul(A, B, C, backend=kernel), WANT)
        large = np.arange(5 << 20, dtype=np.uint32)
        assert np.array_equal(DeviceArray.from_numpy(large).numpy(), large)
        assert int(check(cu.cuCtxGetCurrent())) == int(context)
    finally:
        cu.cuCtxDestroy(context)
    assert_bitwise_equal(mmaemu.matmul(A, B, C, backend=kernel), WANT)


def test_threads_that_have_no_context_of_their_own():
    b = DeviceArray.from_numpy(B)
    gc.collect()  # or a thread may collect another test's torch objects, and so gain a context

    def multiply(rows):
        a, c = (DeviceArray.from_numpy(x[:rows]) for x in (A, C))
        results = [mmaemu.matmul(a, b, c, backend=kernel) for kernel in KERNELS * 10]
        assert not int(check(bindings().cuCtxGetCurrent()))
        return [result.numpy() for result in results]

    with ThreadPoolExecutor(8) as pool:
        for rows, results in enumerate(pool.map(multiply, range(1, 41)), start=1):
            for got in results:
                assert_bitwise_equal(got, WANT[:rows])


def test_torch_tensors_in_a_second_thread(torch):
    with ThreadPoolExecutor(1) as pool:
        assert_bitwise_equal(pool.submit(mmaemu.matmul, *tensors(torch, A, B, C)).result().cpu().numpy(), WANT)


def test_mixed_devices_and_kinds_are_refused(torch):
    a, b, c = tensors(torch, A, B, C)
    with pytest.raises(ValueError, match="a is on device cuda:0 but c is on cpu"):
        mmaemu.matmul(a, b, c.cpu())
    with pytest.raises(TypeError, match="a is a torch array but b is a NumPy array"):
        mmaemu.matmul(a, B)


def test_a_second_gpu(torch):
    if torch.cuda.device_count() < 2:
        pytest.skip("this machine has one GPU")
    a, b, c = (x.to("cuda:1") for x in tensors(torch, A, B, C))
    got = mmaemu.matmul(a, b, c)
    assert got.device == a.device
    assert_bitwise_equal(got.cpu().numpy(), WANT)


@pytest.mark.parametrize(("device", "kernel"), [("cuda", "cpu"), ("cuda", "reference"), ("cpu", "cuda")])
def test_the_result_is_where_the_inputs_are_wherever_it_was_computed(torch, device, kernel):
    got = mmaemu.matmul(*(x.to(device) for x in tensors(torch, A, B, C)), backend=kernel)
    assert got.device.type == device
    assert_bitwise_equal(got.cpu().numpy(), WANT)


@pytest.mark.parametrize("kernel", ["h1", "h4", "ht"])
@pytest.mark.parametrize(("k", "n"), [(1920, 5760), (4096, 12288), (8192, 24576)])
def test_whole_evo2_outputs_equal_torchs_own(torch, kernel, k, n):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("only a Hopper GPU gives these bits by itself")
    torch.manual_seed(0)
    a, w = (mmaemu.quantize(torch.randn(rows, k, device="cuda"), "e4m3", 40) for rows in (2048, n))
    one = torch.ones((), device="cuda")
    want = torch._scaled_mm(a, w.T, one, one, out_dtype=torch.float32, use_fast_accum=True)
    assert torch.equal(mmaemu.matmul(a, w.T, backend=kernel).view(torch.int32), want.view(torch.int32))


@pytest.mark.parametrize("kernel", ["auto", "ht"])
def test_a_large_split_that_is_run_as_promotions(torch, kernel):
    a, b, _ = generators.make("ramps", 50, 700, 60)
    rows, columns = np.arange(2500) % 50, np.arange(3000) % 60
    got = mmaemu.matmul(*tensors(torch, a[rows], b[:, columns]), split_k=3, backend=kernel)
    assert_bitwise_equal(got.cpu().numpy(), mmaemu.matmul(a, b, split_k=3, backend="reference")[rows][:, columns])


def test_an_output_past_two_to_the_31_elements(torch):
    if torch.cuda.mem_get_info()[0] < 14 << 30:
        pytest.skip("this needs 14 GB of free GPU memory")
    a, b = tensors(torch, A[:, :32], B[:32])
    want = torch.from_numpy(mmaemu.matmul(A[:, :32], B[:32], backend="reference")).cuda().view(torch.int32)
    a, b = a.view(torch.uint8).repeat(1200, 1), b.view(torch.uint8).repeat(1, 1000)
    for kernel in KERNELS:
        got = mmaemu.matmul(a, b, in_format="e4m3", backend=kernel).view(torch.int32)
        assert got.numel() > 1 << 31
        assert (got.view(1200, 40, 1000, 48) == want[:, None]).all()
        del got
    torch.cuda.empty_cache()


@pytest.mark.parametrize("size", [0, 5, (8 << 20) + 1, (41 << 20) + 3])
def test_copies_of_any_size_arrive_whole(size):
    data = np.random.default_rng(size).integers(0, 256, (2, size), np.uint8)
    with ThreadPoolExecutor(2) as pool:
        back = list(pool.map(lambda row: DeviceArray.from_numpy(row).numpy(), data))
    assert np.array_equal(back, data)


def test_too_little_memory_is_an_error_that_leaves_the_gpu_usable():
    with pytest.raises(OutOfMemoryError, match="multiply in pieces"):
        mmaemu.matmul(np.broadcast_to(A[:1], (1 << 18, 160)), np.broadcast_to(B[:, :1], (160, 1 << 18)), backend="cuda")
    assert_bitwise_equal(mmaemu.matmul(A, B, C, backend="cuda"), WANT)


def test_ten_thousand_calls_leave_no_memory_behind():
    cu, (a, b, c) = bindings(), map(DeviceArray.from_numpy, (A, B, C))

    def in_use_after(calls):
        for call in range(calls):
            mmaemu.matmul(a, b, c, split_k=2) if call % 10 else mmaemu.matmul(A, B, C, backend="cuda")
        gc.collect()
        with on_device(0):
            check(cu.cuStreamSynchronize(0))
        on_gpu = check(cu.cuMemPoolGetAttribute(pool_of(0), cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_USED_MEM_CURRENT))
        return int(on_gpu), tracemalloc.get_traced_memory()[0]

    in_use_after(20)
    tracemalloc.start()
    try:
        before, after = in_use_after(20), in_use_after(10_000)
    finally:
        tracemalloc.stop()
    assert after[0] == before[0]
    assert after[1] - before[1] < 50_000


@pytest.mark.parametrize(
    "target", ["e4m3", "e5m2", "e4m3fnuz", "e5m2fnuz", "e2m3", "e3m2", "e2m1", "fp16", "bf16", "tf32"]
)
def test_quantize_gives_the_hosts_bits(target):
    halves = np.arange(1 << 16, dtype=np.uint16).reshape(256, 256)
    near_ties = (halves.view(np.float16).astype(np.float64).view(np.uint64) + (1 << 12)).view(np.float64)
    sources = [halves.view(np.float16), halves.view("bfloat16").T, near_ties, halves.astype(np.float32) / 7, A]
    for x in sources:
        row_scales = np.linspace(-3, 7, len(x), dtype=np.float32)[:, None]
        for scale, on_gpu in ((1, 1), (0.1, 0.1), (row_scales, DeviceArray.from_numpy(row_scales))):
            got = mmaemu.quantize(DeviceArray.from_numpy(x), target, on_gpu).numpy()
            assert_bitwise_equal(got, mmaemu.quantize(x, target, scale), note=f"from {x.dtype}")
