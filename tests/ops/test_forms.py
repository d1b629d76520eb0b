"""Sparse instructions, and Volta's float16 c."""

from functools import partial

import numpy as np
import pytest

import mmaemu
from mmaemu import Aligned, LateAdd, Preset, Unit, generators
from mmaemu.arithmetic.formats import as_format
from mmaemu.conformance import Record
from mmaemu.errors import NotReproducibleError
from mmaemu.plans import forms
from mmaemu.testing import assert_bitwise_equal
from tests.support import DATA
from tests.support.library_arrays import ALL_KINDS, LAYOUTS, assert_same_home, held_in

KERNELS = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
CUSPARSELT = DATA / "instructions/forms/h200_cusparselt.npz"
ODD = Preset("odd", [Unit("fp16", LateAdd(Aligned(2, 20), passes=3), sparse=True)])
sparse = partial(mmaemu.matmul, sparse=True)


def every_generator(*sizes, **options):
    return list(
        map(np.stack, zip(*(generators.make(name, *sizes, **options) for name in generators.NAMES), strict=True))
    )


@pytest.mark.parametrize("fmt", ["fp16", "bf16", "e4m3"])
def test_cusparselt_on_an_h200(fmt):
    recorded, dtype = np.load(CUSPARSELT), as_format(fmt).dtype
    got = sparse(recorded[f"{fmt}_a"], recorded[f"{fmt}_b"], in_format=fmt)
    got = got if fmt == "e4m3" else got.astype(dtype)
    assert_bitwise_equal(got, recorded[f"{fmt}_d"].view(got.dtype))
    met = np.isnan(sparse(recorded["groups"].astype(dtype), np.diag([np.nan] * 4).astype(dtype)))
    assert [np.flatnonzero(row).tolist() for row in met] == recorded["kept"].tolist()


@pytest.mark.parametrize("backend", KERNELS)
@pytest.mark.parametrize(
    ("preset", "fmt", "acc"),
    [
        ("hopper", "e5m2", "fp32"),
        ("hopper", "fp16", "fp16"),
        ("hopper", "tf32", "fp32"),
        ("hopper-mma-sync", "e5m2", "fp32"),
    ],
)
def test_kernels_give_the_definition(backend, preset, fmt, acc):
    for k, order in ((141, {}), (6, {}), (0, {}), (390, {"split_k": 2, "promote_every": 128})):
        case = every_generator(5, k, 11, a=fmt, acc=acc, sparse=True)
        multiply = partial(sparse, *case, preset=preset, in_format=fmt, acc_dtype=acc, **order)
        assert_bitwise_equal(multiply(backend=backend), multiply(backend="reference"))


@pytest.mark.parametrize("backend", KERNELS)
def test_kernels_give_the_h200s_bits(backend):
    samples = Record.load(DATA / "records/h200-every-instruction.npz").samples
    chosen = [each for each in samples if each.instruction.endswith(".sp") and each.formats[1].name in ("e5m2", "bf16")]
    for each in chosen[::3]:
        options = {"preset": each.preset, "acc_dtype": each.d.dtype, "backend": backend}
        assert_bitwise_equal(sparse(each.a, each.b, each.c, **options), each.d)
    assert len(chosen) == 8


@pytest.mark.parametrize("order", [{}, {"split_k": 3}, {"promote_every": 24}])
def test_a_block_that_fits_no_tile(order):
    multiply = partial(sparse, *every_generator(3, 150, 6, a="fp16", sparse=True), preset=ODD, **order)
    assert_bitwise_equal(multiply(backend="auto"), multiply(backend="reference"))


@pytest.mark.parametrize("layout", [*LAYOUTS.values(), lambda x: x.astype(x.dtype.newbyteorder())])
@pytest.mark.parametrize("options", [{"sparse": True}, {"sparse": True, "preset": ODD}, {"preset": "volta"}])
def test_layouts_broadcasts_and_small_pieces(layout, options, monkeypatch):
    acc = "fp32" if "sparse" in options else "fp16"
    a, b, c = generators.make("nan_inf", 6, 22, 30, "fp16", acc=acc, sparse=True)
    a, b, c = a.reshape(2, 1, 3, 22), b.reshape(22, 3, 10).swapaxes(0, 1), c[0, :10]
    want = [[mmaemu.matmul(x[0], y, c, backend="reference", **options) for y in b] for x in a]
    monkeypatch.setattr(forms, "AT_A_TIME", 50)
    assert_bitwise_equal(mmaemu.matmul(*map(layout, (a, b, c)), **options), np.array(want))


@pytest.mark.parametrize("kind", ALL_KINDS)
@pytest.mark.parametrize("name", ["gauss40", "nan_inf"])
def test_array_kinds(kind, name):
    a, b, c = generators.make(name, 9, 70, 20, "fp16", sparse=True)
    held = [held_in(kind, x) for x in (a, b, c)]
    assert_bitwise_equal(got := sparse(*held), sparse(a, b, c, backend="reference"))
    assert_same_home(got, held[0])
    a[7, 64:67] = 1
    with pytest.raises(ValueError, match=r"a\[7, 64:68\]"):
        sparse(held_in(kind, a), held[1])


def test_dask_jax_and_torch_compile_pass_it_on():
    da, jax, torch = map(pytest.importorskip, ("dask.array", "jax", "torch"))
    a, b, _ = generators.make("nan_inf", 9, 70, 20, "fp16", sparse=True)
    want = sparse(a, b)
    assert want.tobytes() != mmaemu.matmul(a, b).tobytes()
    assert_bitwise_equal(sparse(da.from_array(a, 4), da.from_array(b, 8)).compute(), want)
    assert_bitwise_equal(jax.jit(sparse)(a, b), want)
    compiled = torch.compile(lambda x, y: sparse(x, y), fullgraph=True, backend="aot_eager")
    assert_bitwise_equal(compiled(torch.from_numpy(a), torch.from_numpy(b)), want)


def test_a_full_group_is_refused_with_its_place():
    a = np.zeros((2, 3, 7), np.float32)
    a[1, 2, 4:6] = np.nan, 1e-40
    with pytest.raises(ValueError, match=r"1 of each 2 values .* a\[1, 2, 4:6\]"):
        sparse(a, a.mT, in_format="tf32")
    with pytest.raises(ValueError, match=r"2 of each 4 values .* a\[0, 0:4\]"):
        sparse(np.broadcast_to(np.float16(1), (2, 3)), np.ones((3, 2), np.float16))


@pytest.mark.parametrize("preset", ["ampere", "blackwell", "cdna3", "hopper-wmma"])
def test_cards_with_no_evidence_raise(preset):
    a = np.zeros((2, 2), np.float16)
    with pytest.raises(NotReproducibleError, match="use one of these presets: hopper, hopper-mma-sync"):
        sparse(a, a, preset=preset)


@pytest.mark.parametrize("backend", ["reference", *KERNELS])
def test_voltas_float16_c_counts_with_its_own_smallest_exponent(backend):
    a, b, c = np.float16([[2**-20, 0, 0, 0, 2**-10]]), np.float16([[2**-20, 0, 0, 0, 2**-14]]).T, np.float16([[2**-24]])
    multiply = partial(mmaemu.matmul, a, b, preset="volta", backend=backend)
    assert (multiply(c).item(), multiply(c.astype(np.float32)).item()) == (2**-23, 2**-23 + 2**-40)


def test_a_float16_c_is_refused_elsewhere():
    a = np.ones((2, 2), np.float16)
    with pytest.raises(TypeError, match="make them the same"):
        mmaemu.matmul(a, a, a, preset="turing")
    with pytest.raises(ValueError, match="one chain"):
        mmaemu.matmul(a, a, a, preset="volta", split_k=2)
    with pytest.raises(ValueError, match="cannot be analysed"):
        mmaemu.trace(a, a, 0, 0, c=a, preset="volta")


@pytest.mark.parametrize(
    "fields",
    [
        {"inputs": "fp16", "step": mmaemu.Exact(4), "sparse": True},
        {"inputs": "fp16", "step": Aligned(65, 20), "sparse": True},
        {"inputs": ("fp16", "e4m3"), "step": Aligned(4, 20), "sparse": True},
        {"inputs": "bf16", "step": Aligned(4, 20), "half_c": True},
        {"inputs": "fp64", "step": Aligned(4, 20), "acc": "fp64"},
        {"inputs": "fp32", "step": Aligned(4, 20)},
    ],
)
def test_units_that_no_kernel_could_run_are_refused(fields):
    with pytest.raises(ValueError, match=r"sparse|half_c|FmaChain"):
        Unit(**fields)
