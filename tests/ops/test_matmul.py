"""The interface of `matmul`: shapes, array kinds, options and errors. The arithmetic is tested elsewhere."""

import gc
import subprocess
import sys
import tracemalloc
import types
from itertools import count

import ml_dtypes
import numpy as np
import pytest

import mmaemu
from mmaemu import matmul
from mmaemu.testing import assert_bitwise_equal
from tests.support.library_arrays import ALL_KINDS, LAYOUTS, assert_same_home, block_scales, codes_of, held_in, values

A, B, C = values((5, 300)), values((300, 7)), values((5, 7), "fp32")


def small_integers(shape):
    return np.random.default_rng(list(shape)).integers(-3, 4, shape).astype(np.float32)


@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [
        ((4, 33), (33, 5)),
        ((33,), (33,)),
        ((33,), (33, 5)),
        ((4, 33), (33,)),
        ((33,), (2, 3, 33, 5)),
        ((2, 3, 4, 33), (33,)),
        ((2, 1, 4, 33), (3, 33, 5)),
        ((1, 1, 1), (1, 1)),
        ((0, 33), (33, 5)),
        ((4, 33), (33, 0)),
        ((4, 0), (0, 5)),
        ((0,), (0,)),
        ((0, 4, 33), (1, 33, 5)),
        ((2, 0, 0), (0, 0)),
    ],
)
@pytest.mark.parametrize("kind", ALL_KINDS)
def test_shapes_follow_numpy(a_shape, b_shape, kind):
    a, b = small_integers(a_shape), small_integers(b_shape)
    c = small_integers(np.shape(a @ b))
    held = [held_in(kind, np.asarray(x)) for x in (a.astype(np.float16), b.astype(np.float16), c)]
    assert_bitwise_equal(matmul(*held[:2]), np.asarray(a @ b + np.float32(0)))
    assert_bitwise_equal(matmul(*held), np.asarray(a @ b + c))


@pytest.mark.parametrize("shape", [(), (1,), (7,), (5, 1), (1, 7)])
def test_c_broadcasts(shape):
    c = values(shape, "fp32")
    assert_bitwise_equal(matmul(A, B, c), matmul(A, B, np.broadcast_to(c, (5, 7)).copy()))


def test_without_k_the_result_is_c_to_the_bit():
    c = np.array([[0x80000000, 0x7FC00123, 1]], np.uint32).view(np.float32)
    result = matmul(A[:1, :0], B[:0, :3], c)
    assert_bitwise_equal(result, c)
    assert not np.shares_memory(result, c)


@pytest.mark.parametrize("fmt", ["e4m3", "e5m2", "fp16", "bf16", "tf32"])
@pytest.mark.parametrize("kind", ALL_KINDS)
def test_every_kind_gives_the_same_bits_and_keeps_its_inputs(kind, fmt):
    arrays = values((2, 5, 70), fmt), values((7, 70), fmt).T, C
    held = [held_in(kind, array) for array in arrays]
    result = matmul(*held, in_format=fmt)
    assert_same_home(result, held[0])
    assert_bitwise_equal(result, matmul(*arrays, in_format=fmt, backend="reference"))
    for after, before in zip(held, arrays, strict=True):
        assert_bitwise_equal(codes_of(after), codes_of(before))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("fmt", ["e4m3", "bf16", "tf32"])
def test_layout_in_memory_changes_nothing(layout, fmt):
    arrays = values((2, 5, 70), fmt), values((70, 7), fmt), C
    assert_bitwise_equal(matmul(*map(LAYOUTS[layout], arrays), in_format=fmt), matmul(*arrays, in_format=fmt))


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_numpy_arrays_as_users_hold_them(tmp_path):
    a, b = values((5, 40), "fp16"), values((40, 7), "fp16")
    want = matmul(a, b, C)
    np.save(tmp_path / "a.npy", a)
    record = np.zeros(a.shape, [("tag", "u1"), ("value", "f2")])
    record["value"] = a
    mapped = np.load(tmp_path / "a.npy", mmap_mode="r")
    for held in (mapped, a.astype(">f2"), np.matrix(a), np.ma.array(a), record["value"]):
        assert_bitwise_equal(matmul(held, b, C.astype(">f4")), want)
    assert_bitwise_equal(matmul(a, b, np.float32(3)), matmul(a, b, np.full((5, 7), 3, np.float32)))
    overlapping = np.lib.stride_tricks.sliding_window_view(a.ravel(), 40)[:9]
    assert_bitwise_equal(matmul(overlapping, b), matmul(overlapping.copy(), b))
    with pytest.raises(TypeError, match="masked"):
        matmul(np.ma.masked_greater(a, 0), b)


def test_torch_tensors_as_users_hold_them():
    torch = pytest.importorskip("torch")
    a, b = held_in("torch", values((5, 40), "bf16")), held_in("torch", values((40, 7), "bf16"))
    want = matmul(a, b)
    with torch.inference_mode():
        inferred = a.clone()
    for held in (torch.nn.Parameter(a), a.clone().requires_grad_() * 1, inferred, a.T.contiguous().T):
        assert_bitwise_equal(matmul(held, b), want)
    assert_bitwise_equal(matmul(a[:1].expand(3, 40), b), want[:1].repeat(3, 1))
    for unusable in (a.to_sparse(), a.to("meta")):
        with pytest.raises(TypeError, match="dense tensors that hold data"):
            matmul(unusable, b)


def test_libraries_that_another_thread_is_importing_are_passed_over(monkeypatch):
    want = matmul(A, B)
    for name in ("torch", "jax", "jax.core", "dask.array"):
        monkeypatch.setitem(sys.modules, name, types.ModuleType(name))
    assert matmul(A, B).tobytes() == want.tobytes()
    with pytest.raises(TypeError, match="not list"):
        matmul([[1.0]], B)


def test_a_jax_callback_can_call_matmul():
    jax = pytest.importorskip("jax")
    a, b = held_in("jax", A), held_in("jax", B)
    result = jax.ShapeDtypeStruct((5, 7), np.float32)
    assert_bitwise_equal(jax.jit(lambda a, b: jax.pure_callback(matmul, result, a, b))(a, b), matmul(A, B))


@pytest.mark.parametrize("in_format", [("e4m3", "e5m2"), ["E4M3", ml_dtypes.float8_e5m2], ("float8_e4m3fn", "e5m2")])
def test_raw_codes(in_format):
    b = values((300, 7), "e5m2")
    assert_bitwise_equal(matmul(A.view(np.uint8), b.view(np.uint8), in_format=in_format), matmul(A, b))


def test_promotion_and_splits_are_made_of_plain_calls():
    def piece(start, stop, c=None):
        return matmul(A[:, start:stop], B[start:stop], c)

    promoted = C + piece(0, 128) + piece(128, 256) + piece(256, 300)
    assert_bitwise_equal(matmul(A, B, C, promote_every=np.int64(128)), promoted)
    assert_bitwise_equal(matmul(A, B, C, split_k=2), piece(0, 256, C) + piece(256, 300))
    assert_bitwise_equal(matmul(A, B, C, split_k=99), piece(0, 128, C) + piece(128, 256) + piece(256, 300))


@pytest.mark.parametrize("acc_dtype", [np.float16, "float16", "fp16", np.dtype("f2")])
def test_spellings_of_the_accumulator(acc_dtype):
    assert matmul(A, B, acc_dtype=acc_dtype).dtype == np.float16


def test_vectors_take_block_scales():
    scale_a, scale_b = block_scales((5, 10)), block_scales((10, 7))
    want = matmul(A, B, preset="b200", block_scales=(scale_a, scale_b))
    assert_bitwise_equal(matmul(A[2], B, preset="b200", block_scales=(scale_a[2], scale_b)), want[2])
    assert_bitwise_equal(matmul(A, B[:, 3], preset="b200", block_scales=[scale_a, scale_b[:, 3]]), want[:, 3])


@pytest.mark.parametrize("kind", ALL_KINDS)
def test_block_scales_as_raw_codes(kind):
    pair = block_scales((5, 10)), block_scales((10, 7))
    a, b, *codes = (held_in(kind, array.view(np.uint8)) for array in (A, B, *pair))
    got = matmul(a, b, preset="b200", block_scales=codes, in_format="e4m3", scale_format="e8m0")
    assert_bitwise_equal(got, matmul(A, B, preset="b200", block_scales=pair))


SCALES = block_scales((5, 10)), block_scales((10, 7))
MX = {"preset": "blackwell", "block_scales": SCALES}


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"a": A.tolist()}, TypeError, "a must be a NumPy, torch, CuPy or JAX array, not list"),
        ({"b": None}, TypeError, "b must be .* not NoneType"),
        ({"c": 1.0}, TypeError, "c must be .* not float"),
        ({"a": A.astype(np.float32)}, TypeError, "a has dtype float32.*quantize.*in_format='tf32'"),
        ({"b": B.astype(np.float64)}, TypeError, "b has dtype float64"),
        ({"a": A.view(np.uint8)}, TypeError, "which format its codes are in"),
        ({"a": A.view("V1")}, TypeError, r"np\.save.*\.view\("),
        ({"a": A.view(np.int8)}, TypeError, "a has dtype int8"),
        ({"a": A[0, 0]}, ValueError, "at least one dimension"),
        ({"b": B.T}, ValueError, "K = 300 but b has K = 7.*w.T"),
        ({"a": np.stack([A] * 2), "b": np.stack([B] * 3)}, ValueError, "batch dimensions .* do not broadcast"),
        ({"b": values((300, 7), "fp16")}, ValueError, "cannot multiply e4m3 by fp16.*no preset can"),
        ({"c": C.astype(np.float16)}, TypeError, "c has dtype float16 but acc_dtype is float32"),
        ({"c": C.T}, ValueError, r"c has shape \(7, 5\), which does not broadcast to \(5, 7\)"),
        ({"c": C[None]}, ValueError, "does not broadcast"),
        ({"preset": "pascal"}, ValueError, "unknown preset 'pascal'.*hopper"),
        ({"preset": ["hopper"]}, TypeError, "preset must be a name"),
        ({"preset": "cdna3"}, ValueError, "these presets can: .*hopper"),
        ({"acc_dtype": np.int32}, ValueError, "acc_dtype must be float32 or float16"),
        ({"promote_every": 0}, ValueError, "promote_every must lie between 1"),
        ({"promote_every": True}, TypeError, "promote_every must be an integer"),
        ({"split_k": 1.0}, TypeError, "split_k must be an integer"),
        ({"split_k": "auto"}, TypeError, "split_k must be an integer"),
        ({"split_k": 10**9}, ValueError, "between 1 and 4096"),
        ({"in_format": "e5m2"}, TypeError, "reads float8_e5m2 values or uint8 codes, but a has dtype float8_e4m3fn"),
        ({"in_format": "e9m9"}, ValueError, "not a floating-point format"),
        ({"in_format": "e8m0"}, ValueError, "in_format cannot be e8m0"),
        ({"in_format": ("e4m3",) * 3}, ValueError, "one format or a pair"),
        ({"a": A.view(np.uint8), "in_format": ("e2m1", None), "preset": "b200"}, ValueError, "no e2m1 codes"),
        ({"backend": "gpu"}, ValueError, "unknown backend 'gpu'"),
        ({"backend": "v4"}, ValueError, "serves only preset 'ada'"),
        ({"block_scales": SCALES}, ValueError, "these presets can: blackwell"),
        ({"scale_format": "e8m0"}, ValueError, "there are no block_scales"),
        ({**MX, "block_scales": SCALES[0]}, TypeError, "a pair of arrays"),
        ({**MX, "block_scales": (SCALES[0], C)}, TypeError, "both be float8_e8m0fnu"),
        ({**MX, "scale_format": "e4m3"}, TypeError, "with scale_format='e4m3'"),
        ({**MX, "block_scales": (SCALES[0], SCALES[1].T)}, ValueError, r"must end in \(5, 10\) and \(10, 7\)"),
        ({**MX, "promote_every": 48}, ValueError, "multiple of the scale block, 32"),
    ],
)
def test_errors_name_the_cause(changes, error, message):
    matmul(A, B)  # a cached plan must not let an equal-looking option through
    with pytest.raises(error, match=message):
        matmul(**{"a": A, "b": B, **changes})


def test_kinds_do_not_mix():
    with pytest.raises(TypeError, match="a is a NumPy array but b is a torch array"):
        matmul(A, held_in("torch", B))


PAST_THE_LIMITS = """
import resource, numpy as np, mmaemu, mmaemu.library
with open("/proc/self/statm") as statm:
    cap = int(statm.read().split()[0]) * resource.getpagesize() + (64 << 20)
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
one = mmaemu.quantize(np.ones(()), "e4m3")
for a, b in [((1, 2**28 + 1), (2**28 + 1, 1)), ((2**20, 8), (8, 2**20)), ((2**31, 1), (1, 1)), ((2**37, 1, 1), (1, 1))]:
    for call in (mmaemu.matmul, lambda a, b: mmaemu.scaled_mm(a, b, 1, 1)):
        try:
            call(np.broadcast_to(one, a), np.broadcast_to(one, b))
        except ValueError as error:
            print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="caps the address space through /proc")
def test_limits_are_refused_under_a_memory_cap():
    run = subprocess.run([sys.executable, "-c", PAST_THE_LIMITS], capture_output=True, text=True, timeout=60)
    assert run.stdout.count("past the limit") == 8, run.stderr


def test_ten_thousand_calls_keep_no_memory():
    a, b, numbers = A[:2, :32], B[:32, :2], count(1)

    def calls(rounds):
        for _ in range(rounds):
            matmul(a, b)
            mmaemu.scaled_mm(a, b, next(numbers), 0.5, out_dtype=np.float32)
        gc.collect()
        return sys.getallocatedblocks()

    settled = calls(4200)  # fills the bounded cache of scales that were given as numbers
    assert calls(5000) - settled < 500
    tracemalloc.start()  # sees NumPy's buffers too, but slows each call
    calls(1)
    before = tracemalloc.get_traced_memory()[0]
    for _ in range(200):
        matmul(A, B)
    gc.collect()
    after = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert after - before < 200 * C.nbytes


def test_codes_held_too_wide_are_not_sent_to_quantize():
    codes = np.ones((2, 2), np.uint32)
    with pytest.raises(TypeError, match="to uint8 if it holds codes"):
        matmul(codes, codes, in_format="e4m3")
