"""What `mm` reads from its arguments in order to find cuBLAS's kernel, and what it refuses."""

import numpy as np
import pytest

from mmaemu import NotReproducibleError, matmul, mm
from mmaemu.library import Shape, Variant, gemm
from mmaemu.library.posing import Operand, placement_of, pose
from mmaemu.library.splits import SHIPPED, Question, UnsureWorkspace
from mmaemu.testing import assert_bitwise_equal
from tests.support.library_arrays import held_in, values

MIB = 1 << 20
X, W = values((80, 4096), "bf16"), values((1024, 4096), "bf16")
ODD = values((51865, 384), "fp16")  # Whisper's vocabulary


def wide(a, b, **options):
    return mm(a, b, out_dtype="fp32", **options)


def posed(a, b, through_lt=False):
    return pose(*(Operand.of(x.shape, placement_of(x), 2) for x in (a, b)), through_lt)


@pytest.mark.parametrize(
    ("a", "b", "layout", "alignment"),
    [
        (X, W.T, "nt", (16, 16)),
        (X[:, :1024], W, "nn", (16, 16)),
        (X.T[:, :64], W[:64], "tn", (16, 16)),
        (X[:, 2:66], W.T[1:65], "nt", (4, 2)),
        (X[:, ::2], W.T[::2], "nn", (16, 16)),  # torch copies these
        (X[::-1], W.T, "nt", (16, 16)),
        (X[:1], W.T, "nt", (16, 16)),
        (W, X.reshape(-1, 1)[4:4100], "nn", (16, 8)),
    ],
)
def test_layout_and_alignment_follow_the_strides(a, b, layout, alignment):
    assert posed(a, b)[1:3] == (layout, alignment)


def test_a_stack_of_columns_is_posed_as_rows():
    assert posed(np.zeros((3, 16, 8), np.float16), np.zeros((3, 8, 1), np.float16))[:2] == (Shape(1, 16, 8, 3), "tt")


def parts(m, layout="nt", preset="H100", n=1024, k=4096):
    return Question(preset, Shape(m, n, k), Variant.of_mm("bf16", layout=layout)).answer("h100-32mib").parts


def first_m(differs):
    return next(m for m in range(1, len(X)) if differs(m))


def test_the_layout_and_the_card_choose_the_count():
    m = first_m(lambda m: parts(m) != parts(m, "nn"))
    assert_bitwise_equal(wide(X[:m], W.T), matmul(X[:m], W.T, split_k=parts(m)))
    assert_bitwise_equal(wide(X[:m], W.T.copy()), matmul(X[:m], W.T, split_k=parts(m, "nn")))
    m = first_m(lambda m: parts(m) != parts(m, preset="H200"))
    assert_bitwise_equal(wide(X[:m], W.T, preset="NVIDIA H200"), matmul(X[:m], W.T, split_k=parts(m, preset="H200")))


@pytest.mark.parametrize("kind", ["dask", "jax"])
def test_arrays_without_strides_are_refused_only_where_the_layout_matters(kind):
    def held(x):
        return pytest.importorskip("dask.array").from_array(x, (4, 700)) if kind == "dask" else held_in(kind, x)

    assert_bitwise_equal(np.asarray(wide(held(X[:8]), held(W[:, :].T))), wide(X[:8], W.T))
    m = first_m(lambda m: parts(m) != parts(m, "nn"))
    with pytest.raises(NotReproducibleError, match="Pass layout='nt'"):
        wide(held(X[:m]), held(W.T))
    assert_bitwise_equal(np.asarray(wide(held(X[:m]), held(W.T), layout="nt")), wide(X[:m], W.T))


def test_dask_chunks_follow_a_kernel_that_rearranges_k():
    da, x = pytest.importorskip("dask.array"), values((1, 384), "fp16")
    bias = values((len(ODD),), "fp16")
    lazy = mm(da.from_array(x, 100), da.from_array(ODD, (30000, 100)).T, bias, layout="nt")
    assert_bitwise_equal(lazy.compute(), mm(x, ODD.T, bias))


def test_a_stack_that_shares_b_is_one_matrix_and_rows_names_the_real_m():
    whole = wide(X[:8], W.T)
    assert_bitwise_equal(wide(X[:8].reshape(2, 4, -1), W.T), whole.reshape(2, 4, -1))
    assert_bitwise_equal(wide(X, W.T, rows=8)[:8], whole)
    assert (wide(X, W.T)[:8] != whole).any()
    assert_bitwise_equal(wide(X[:8].reshape(2, 4, -1), np.stack([W.T] * 2)), matmul(X[:8], W.T).reshape(2, 4, -1))


def test_a_lone_product_keeps_the_sign_of_its_zero():
    """Attention to a single key."""
    assert np.signbit(mm(np.ones((9, 1, 1), np.float16), -np.zeros((9, 1, 64), np.float16))).all()


def test_a_vector_keeps_its_bias():
    assert_bitwise_equal(mm(X[0, :64], W.T[:64], W[:, 0].copy()), mm(X[:1, :64], W.T[:64], W[:, 0].copy())[0])


def test_any_addend_but_a_contiguous_vector_meets_the_rounded_product():
    a, b, c = X[:, :64], W.T[:64], values((80, 1024), "bf16")
    for addend in (c, c[:1], c[0, 0], np.repeat(c[0], 2)[::2]):
        assert_bitwise_equal(mm(a, b, addend), mm(a, b) + addend)


def test_the_workspace_is_that_of_calls_with_a_bias():
    x, w, bias = values((32, 14336), "bf16"), np.broadcast_to(values((1, 14336), "bf16"), (4096, 14336)), W[0]
    options = {"layout": "nt", "rows": 64}
    assert_bitwise_equal(mm(x[:1], w.T, bias, **options), mm(x[:1], w.T, bias, split_k=1))
    assert_bitwise_equal(wide(x[:1], w.T, workspace=MIB, **options), wide(x[:1], w.T, split_k=2))
    assert_bitwise_equal(mm(x[:1], w.T, bias, workspace=32 * MIB, **options), mm(x[:1], w.T, bias, split_k=2))
    assert_bitwise_equal(
        gemm(x[:1], w.T, plain_workspace=MIB, out_dtype="fp32", **options), wide(x[:1], w.T, split_k=1)
    )
    with pytest.raises(NotReproducibleError, match=r"a setting.*Pass workspace="):
        wide(x[:1], w.T, workspace=UnsureWorkspace(MIB, "a setting"), **options)


@pytest.mark.parametrize(
    ("a", "b", "options", "cause"),
    [
        (X[:3, :4088], W[:40, :4088].T, {}, "may split K.*does not hold it"),
        (X[:3, :64], W[:41, :64].T, {}, "one of many kernels.*does not hold it"),
        (X[:3, 1:65], W[:, :64].T, {}, "aligned to 2 and 16"),
        (X[:3, :60], W[:, :60].T, {}, "make the operands contiguous"),
        (X[:3, :64], W[:, :64].T, {"preset": "H100 PCIe"}, "not for preset 'H100 PCIe'"),
        (X[:6].reshape(2, 3, -1).swapaxes(0, 1), W.T, {}, "only if b requires a gradient"),
        (ODD[:1], ODD.T, {"alpha": 3}, "way with alpha, beta or an addend is not known"),
        (X[:3, :64], W[:, :64].T, {"alpha": 0}, "alpha = 0"),
    ],
)
def test_what_is_not_known_is_refused(a, b, options, cause):
    with pytest.raises(NotReproducibleError, match=cause):
        gemm(a, b, **options)


def test_the_tables_stay_small():
    assert sum(path.stat().st_size for path in SHIPPED.values()) < 3 << 20
