"""Each recipe against its rule, written out with `matmul` and exact fractions."""

from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest

from mmaemu import NotReproducibleError, Recipe, matmul, scaled_mm
from mmaemu.library import RECIPES, Scaling
from mmaemu.testing import assert_bitwise_equal
from tests.support.library_arrays import scales, values

BACKENDS = ["reference", "cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
N, K = 6, 384
B = values((K, N))


@np.vectorize(otypes=[np.float32])
def fma(x, y, z):
    exact = Fraction(float(x)) * Fraction(float(y)) + Fraction(float(z))
    near = np.float32(float(exact))
    candidates = (near, np.nextafter(near, np.float32(np.inf)), np.nextafter(near, np.float32(-np.inf)))
    return min(candidates, key=lambda value: (abs(Fraction(float(value)) - exact), value.view(np.uint32) % 2))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("columns", [1, N])
def test_deepgemm_multiplies_the_scales_together_for_both_layouts(columns, backend):
    a, scale_a, scale_b = values((8, K)), scales((8, 3)), scales((3, columns))
    want = np.zeros((8, N), np.float32)
    for run in range(3):
        span = slice(128 * run, 128 * run + 128)
        want = fma(matmul(a[:, span], B[span]), scale_a[:, [run]] * scale_b[[run]], want)
    assert_bitwise_equal(scaled_mm(a, B, scale_a, scale_b, out_dtype="fp32", recipe="deepgemm", backend=backend), want)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("m", [64, 65])
@pytest.mark.parametrize("per_row", [False, True])
@pytest.mark.parametrize("per_column", [False, True])
def test_vllm_keeps_one_chain_fuses_the_bias_and_swaps_for_small_m(m, per_row, per_column, backend):
    a, bias = values((m, K)), values((N,), "bf16")
    scale_a, scale_b = scales((m if per_row else 1, 1)), scales((1, N if per_column else 1), seed=1)
    first, last = (scale_a, scale_b) if m <= 64 else (scale_b, scale_a)
    options = {"out_dtype": "fp32", "recipe": "vLLM", "backend": backend}
    assert_bitwise_equal(scaled_mm(a, B, scale_a, scale_b, bias, **options), fma(last, first * matmul(a, B), bias))
    assert_bitwise_equal(scaled_mm(a, B, scale_a, scale_b, **options), last * (first * matmul(a, B)))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize(
    ("recipe", "parts", "add"),
    [
        ("rtx4060", 5, lambda p: p[0] + p[1] + p[2] + p[3] + p[4]),
        ("rtx4060-pairwise", 3, lambda p: p[2] + p[0] + p[1]),
        ("rtx4060-pairwise", 6, lambda p: p[5] + (p[0] + p[3]) + (p[1] + p[4]) + p[2]),
        ("rtx4060-pairwise", 7, lambda p: p[6] + (p[0] + p[4]) + (p[1] + p[5]) + p[2] + p[3]),
    ],
)
def test_the_rtx4060_deals_tiles_of_64(recipe, parts, add, fast, backend):
    k = 1616
    a, b = values((16, k), "e5m2"), values((k, 16))
    a = (a.astype(np.float32) * 2.0 ** (np.arange(k) // 64 % parts * 5 % 12 - 6)).astype(a.dtype)
    owned = [np.arange(k) // 64 % parts == part for part in range(parts)]
    sums = [matmul(a[:, mine], b[mine], preset="ada", promote_every=None if fast else 128) for mine in owned]
    got = scaled_mm(a, b, 1, 1, None, None, "fp32", fast, preset="ada", recipe=recipe, split_k=parts, backend=backend)
    assert_bitwise_equal(got, add(sums))


def test_a_recipe_of_ones_own():
    mine = Recipe("mine", {"row": Scaling("a_first", addend="-0")}, promote_every=64)
    a, scale_a, scale_b = values((8, K)), scales((8, 1)), scales((1, N))
    want = matmul(a, B, preset="ada", promote_every=64) * scale_a * scale_b
    assert_bitwise_equal(scaled_mm(a, B, scale_a, scale_b, out_dtype="fp32", preset="ada", recipe=mine), want)
    namesake = replace(mine, scalings={"row": Scaling("b_first", addend="-0")})
    assert (scaled_mm(a, B, scale_a, scale_b, out_dtype="fp32", preset="ada", recipe=namesake) != want).any()


@pytest.mark.parametrize("fast", [None, False, True])
@pytest.mark.parametrize(
    ("preset", "fmt"), [("B200", "e4m3"), ("blackwell-mma-sync", "e4m3"), ("RTX 5090", "e4m3"), ("cdna3", "e4m3fnuz")]
)
def test_hardware_without_slow_accumulation_keeps_one_chain(preset, fmt, fast):
    a, b = values((64, 2048), fmt), values((2048, 64), fmt)
    chain = matmul(a, b, preset=preset)
    assert (chain != matmul(a, b, preset=preset, promote_every=128)).any()
    assert_bitwise_equal(scaled_mm(a, b, 1, 1, None, None, "fp32", fast, preset=preset, split_k=1), chain)


@pytest.mark.parametrize(
    ("recipe", "fast", "run"), [("cublas", None, 128), ("te", None, None), ("te", False, 128), ("cublas", True, None)]
)
def test_an_unset_use_fast_accum_follows_the_recipe(recipe, fast, run):
    a = values((8, K))
    got = scaled_mm(a, B, 1, 1, out_dtype="fp32", use_fast_accum=fast, recipe=recipe)
    assert_bitwise_equal(got, matmul(a, B, promote_every=run))


def test_a_recipe_for_hopper_makes_no_claim_about_other_cards():
    a = values((8, K))
    with pytest.raises(NotReproducibleError, match="describes kernels for 'hopper'"):
        scaled_mm(a, B, 1, 1, out_dtype="fp32", recipe="vllm", preset="L4")
    got = scaled_mm(a, B, 1, 1, out_dtype="fp32", recipe="vllm", preset="L4", split_k=1)
    assert_bitwise_equal(got, matmul(a, B, preset="ada"))


def test_every_shipped_recipe_has_evidence():
    assert all(recipe.evidence.kind != "custom" and recipe.evidence.source for recipe in RECIPES.values())


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"scalings": {}}, TypeError, "must map layouts to rules"),
        ({"scalings": {"column": Scaling()}}, ValueError, "unknown layout"),
        ({"scalings": {"row": "together"}}, TypeError, "must be an mmaemu.library.Scaling"),
        ({"scalings": {"row": Scaling("last")}}, ValueError, "order must be one of"),
        ({"promote_every": 0}, ValueError, "promote_every"),
        ({"swap_up_to_m": -1}, ValueError, "swap_up_to_m"),
        ({"split_tile": 64}, ValueError, "multiple of 128"),
        ({"splits": "table.npz"}, TypeError, "splits must be a SplitTable"),
    ],
)
def test_bad_recipes_are_refused(changes, error, message):
    with pytest.raises(error, match=message):
        replace(RECIPES["cublas"], **changes)
