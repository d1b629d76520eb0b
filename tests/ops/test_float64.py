"""The float64 instructions: against Hopper's recordings, against fractions, and each kernel against the reference."""

import pickle
from fractions import Fraction
from functools import partial

import numpy as np
import pytest

import mmaemu
from mmaemu import generators
from mmaemu.ops.matmul import plan_matmul
from mmaemu.testing import assert_bitwise_equal
from tests.support import DATA
from tests.support.float_modes import flush_to_zero
from tests.support.library_arrays import LAYOUTS, held_in

KERNELS = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
multiply = partial(mmaemu.matmul, in_format="fp64", acc_dtype=np.float64)


def case(name, m, k, n):
    return generators.make(name, m, k, n, "fp64", acc="fp64", block=4, aligned_bits=53)


def exact(a, b, c):
    total = Fraction(a) * Fraction(b) + Fraction(c)
    try:
        return float(total) if total else (a * b + c if a == 0 or b == 0 else 0.0)
    except OverflowError:
        return np.inf if total > 0 else -np.inf


@pytest.mark.parametrize("backend", ["reference", *KERNELS])
def test_the_h200_recording_with_its_nan_payloads(backend):
    a, b, c, d = (np.load(DATA / "instructions/forms/h200_fp64.npz")[name].view(np.float64) for name in "abcd")
    assert len(np.unique(d[np.isnan(d)].view(np.uint64))) > 50
    assert_bitwise_equal(multiply(a, b, c, backend=backend), d)


def test_one_step_rounds_once_also_among_the_subnormals():
    rng = np.random.default_rng(0)
    odd, dust = rng.integers(1 << 25, 1 << 26, (2, 2000)) * 2 + 1, rng.choice([1 + 2**-52, 1 - 2**-53, 1], 2000)
    near_ties = np.ldexp(odd[0], -540), np.ldexp(odd[1] * dust, -535), np.ldexp(rng.integers(-9, 9, 2000), -1026)
    halves = (
        np.ldexp(dust, -500),
        np.ldexp(rng.permutation(dust), -575),
        np.ldexp(rng.integers(1 << 52, size=2000), -1074),
    )
    drawn = [np.broadcast_arrays(*case(name, 12, 1, 12)) for name in generators.NAMES]
    a, b, c = (np.concatenate([x.ravel() for x in each]) for each in zip(near_ties, halves, *drawn, strict=True))
    a, b, c = (x[np.isfinite([a, b, c]).all(axis=0)] for x in (a, b, c))
    unpadded = mmaemu.PRESETS["hopper"].vary("fp64", block=1)
    got = multiply(*(x[:, None, None] for x in (a, b, c)), preset=unpadded, backend="reference")
    assert_bitwise_equal(got.ravel(), np.array(list(map(exact, a.tolist(), b.tolist(), c.tolist()))))


@pytest.mark.parametrize("backend", KERNELS)
@pytest.mark.parametrize("sizes", [(7, 21, 35), (3, 0, 2), (1, 260, 1)])
def test_kernels_on_every_generator(backend, sizes):
    a, b, c = map(np.stack, zip(*(case(name, *sizes) for name in generators.NAMES), strict=True))
    for start in (c, None):
        want = multiply(a, b, start, backend="reference")
        with flush_to_zero():
            assert_bitwise_equal(multiply(a, b, start, backend=backend), want)


@pytest.mark.parametrize("backend", KERNELS)
def test_kernels_over_several_tiles_in_any_layout(backend):
    a, b, c = case("nan_inf", 2 * 200, 9, 3 * 70)
    a, b, c = a.reshape(2, 1, 200, 9), b.reshape(9, 3, 70).swapaxes(0, 1), c[0, :70]
    want = multiply(a, b, c, backend="reference")
    assert_bitwise_equal(multiply(b.mT, a.mT, backend=backend), multiply(b.mT, a.mT, backend="reference"))
    for layout in (*LAYOUTS.values(), lambda x: x.astype(">f8")):
        assert_bitwise_equal(multiply(*map(layout, (a, b, c)), backend=backend), want)


@pytest.mark.parametrize("kind", ["torch", *(pytest.param(k, marks=pytest.mark.gpu) for k in ("torch-cuda", "cupy"))])
def test_other_array_kinds(kind):
    a, b, c = case("any_byte", 70, 9, 5)
    assert_bitwise_equal(multiply(*(held_in(kind, x) for x in (a, b, c))), multiply(a, b, c, backend="reference"))


def test_dask_and_torch_compile_pass_it_on():
    da, torch = pytest.importorskip("dask.array"), pytest.importorskip("torch")
    a, b, _ = case("ramps", 6, 9, 5)
    assert_bitwise_equal(multiply(da.from_array(a, 4), b).compute(), multiply(a, b))
    compiled = torch.compile(lambda x, y: multiply(x, y), fullgraph=True, backend="aot_eager")
    assert_bitwise_equal(compiled(torch.from_numpy(a), torch.from_numpy(b)), multiply(a, b))
    described = a.dtype, (4, 4)
    plan = plan_matmul(described, described, acc_dtype="fp64", in_format="fp64")
    assert pickle.loads(pickle.dumps(plan)).is_float64


def test_jax_passes_it_on_with_float64_gradients():
    jax = pytest.importorskip("jax")
    a, b, _ = case("gauss40", 6, 9, 5)
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        assert_bitwise_equal(jax.jit(multiply)(a, b), multiply(a, b))
        gradient = jax.grad(lambda x: multiply(x, jax.numpy.asarray(b)).sum())(a)
    np.testing.assert_allclose(gradient, np.ones((6, 5)) @ b.T, rtol=1e-12)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (partial(mmaemu.matmul, in_format="fp64"), "pass acc_dtype=np.float64"),
        (partial(mmaemu.matmul, acc_dtype=np.float64), "in_format='fp64'"),
        (partial(multiply, split_k=2), "one chain"),
        (partial(multiply, promote_every=4), "one chain"),
        (partial(multiply, preset="turing"), "these presets can: ampere"),
        (partial(mmaemu.trace, i=0, j=0, in_format="fp64", acc_dtype=np.float64), "cannot be analysed"),
        (partial(mmaemu.mm, in_format="fp64"), "fp64"),
        (lambda a, b: mmaemu.scaled_mm(a, b, 1, 1, in_format="fp64"), "fp64"),
    ],
)
def test_what_float64_cannot_do_is_refused(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(np.ones((1, 4)), np.ones((4, 1)))
