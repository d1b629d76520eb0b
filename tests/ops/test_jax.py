"""The products and `quantize` under `jit`, `vmap` and `grad`."""

from functools import partial

import numpy as np
import pytest

from mmaemu import matmul, mm, quantize, scaled_mm
from mmaemu.testing import assert_bitwise_equal
from tests.support.library_arrays import block_scales, held_in, scales, values

jax = pytest.importorskip("jax")
jnp = jax.numpy

pytestmark = pytest.mark.parametrize("kind", ["jax", pytest.param("jax-cuda", marks=pytest.mark.gpu)])

A, B = values((5, 300)), values((300, 136), "e5m2")
X, W, BIAS = values((5, 304), "bf16"), values((304, 24), "bf16"), values((24,), "bf16")
CALLS = {
    "matmul": (partial(matmul, promote_every=128), A, B, values((136,), "fp32")),
    "vector": (matmul, A[0], B),
    "nothing along K": (matmul, A[:, :0], B[:0]),
    "codes": (partial(matmul, in_format=("e4m3", "e5m2")), A.view(np.uint8), B.view(np.uint8)),
    "mxfp8": (
        lambda a, b, *s: matmul(a, b, preset="B200", block_scales=s),
        A,
        B,
        *map(block_scales, [(5, 10), (10, 136)]),
    ),
    "mm": (partial(mm, split_k=2), X, W, BIAS),
    "tf32": (partial(mm, in_format="tf32", split_k=1), values((5, 64), "fp32"), values((64, 8), "fp32")),
    "numbers": (lambda a, b: scaled_mm(a, b, 0.1, 3, scale_result=0.01), A, B),
    "blocks": (partial(scaled_mm, out_dtype="bf16"), A, B, scales((5, 3)), scales((3, 2))),
    "flat rows": (partial(scaled_mm, out_dtype="fp32"), A, B, scales((5,)), scales((136,))),
    "quantize": (lambda x: quantize(x, "e4m3", 0.1), values((5, 7), "fp32")),
    "quantize by rows": (lambda x, s: quantize(x, "e5m2", s, rounding="nearest_away"), X, scales((5, 1))),
}


@pytest.mark.parametrize("name", CALLS)
def test_jit_changes_no_bit(kind, name):
    call, *arrays = CALLS[name]
    got, want = jax.jit(call)(*(held_in(kind, array) for array in arrays)), call(*arrays)
    assert got.dtype == want.dtype
    assert_bitwise_equal(got, want)


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("mapped", [0, -1])
def test_each_member_of_a_vmap_is_its_own_call(kind, name, mapped):
    call, *arrays = CALLS[name]
    members = [arrays[mapped], np.flip(arrays[mapped]), np.roll(arrays[mapped], 1)]

    def with_member(member, others):
        return call(*(member if at == mapped % len(arrays) else array for at, array in enumerate(others)))

    held = [held_in(kind, array) for array in arrays]
    got = jax.jit(jax.vmap(partial(with_member, others=held)))(held_in(kind, np.stack(members)))
    assert_bitwise_equal(got, np.stack([with_member(member, arrays) for member in members]))


def test_constants_inside_jit_leave_no_tracer_behind(kind):
    a, b, want = held_in(kind, A), held_in(kind, B), scaled_mm(A, B, 0.37, 1, out_dtype="fp32")
    assert_bitwise_equal(jax.jit(lambda: scaled_mm(a, b, 0.37, 1, out_dtype="fp32"))(), want)
    assert_bitwise_equal(scaled_mm(a, b, 0.37, 1, out_dtype="fp32"), want)


def test_fp4_passes_from_quantize_to_matmul(kind):
    def product(x):
        return matmul(quantize(x, "e2m1"), quantize(x, "e2m1").T, in_format="e2m1", preset="B200")

    assert_bitwise_equal(jax.jit(product)(held_in(kind, X)), product(X))


def test_errors_come_while_tracing(kind):
    with pytest.raises(ValueError, match="unknown backend"):
        jax.eval_shape(partial(matmul, backend="fast"), held_in(kind, A), held_in(kind, B))


def test_the_gradients_of_mm_use_its_instruction(kind):
    gradient = values((5, 24), "bf16")
    _, pull_back = jax.vjp(partial(mm, preset="A100", split_k=1), *(held_in(kind, x) for x in (X, W, BIAS)))
    to_x, to_w, _ = jax.jit(pull_back)(held_in(kind, gradient))
    assert_bitwise_equal(to_x, mm(gradient, W.T, preset="A100", split_k=1))
    assert_bitwise_equal(to_w, mm(X.T, gradient, preset="A100", split_k=1))


@pytest.mark.parametrize("shapes", [((), ()), ((3, 1), (1, 130)), ((3, 2), (2, 2)), ((1, 2), (2, 130))])
def test_gradients_are_those_of_the_exact_product(kind, shapes):
    """Small whole numbers and powers of two, so that every order of additions gives the same bits."""
    rng = np.random.default_rng(0)
    x, w, bias = (rng.integers(-1, 2, shape).astype(np.float32) for shape in ((2, 3, 200), (200, 130), (130,)))
    pair = [np.float32(2.0 ** rng.integers(-1, 2, shape)) for shape in shapes]
    weights = rng.integers(-1, 2, (2, 3, 130)).astype(np.float32)

    def spread(scale, like):
        scale = jnp.atleast_2d(scale)
        for axis, size in enumerate(like.shape[-2:]):
            scale = (
                scale if scale.shape[axis] in (1, size) else jnp.repeat(scale, 128, axis).take(np.arange(size), axis)
            )
        return scale

    def ours(x, w, scale_a, scale_b, bias):
        return (
            scaled_mm(quantize(x, "e4m3"), quantize(w, "e4m3"), scale_a, scale_b, bias, None, "fp32") * weights
        ).sum()

    def plain(x, w, scale_a, scale_b, bias):
        x, w = (each.astype(jnp.float8_e4m3fn).astype(jnp.float32) for each in (x, w))
        return (
            (jnp.matmul(x * spread(scale_a, x), w * spread(scale_b, w), precision="highest") + bias) * weights
        ).sum()

    arrays = [held_in(kind, np.asarray(array)) for array in (x, w, *pair, bias)]
    for got, want in zip(*(jax.jit(jax.grad(loss, range(5)))(*arrays) for loss in (ours, plain)), strict=True):
        assert np.asarray(want).any()
        assert_bitwise_equal(np.asarray(got) + 0, np.asarray(want) + 0)
