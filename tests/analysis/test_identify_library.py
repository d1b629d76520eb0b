"""`identify` with scales, a bias and tf32; its nearest candidate; and the calls that it gives back."""

from functools import partial

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mmaemu
from mmaemu import generators
from mmaemu.analysis import Match, search
from mmaemu.library import RECIPES
from mmaemu.library.scales import scale_shapes
from mmaemu.testing import assert_bitwise_equal
from tests.support import library_calls
from tests.support.memory import peak_bytes

identify = partial(mmaemu.identify, backend="reference")
scaled_mm = partial(mmaemu.scaled_mm, backend="reference", out_dtype=np.float32, split_k=1)
reference = partial(mmaemu.matmul, backend="reference")
A, B, C = generators.make("gauss40", 32, 256, 64)


def scales_for(layout, m, n, k):
    rng = np.random.default_rng(0)
    scale_a, scale_b = (rng.uniform(0.001, 0.02, shape).astype(np.float32) for shape in scale_shapes(layout, m, n, k))
    return {"scale_a": scale_a, "scale_b": scale_b, "bias": rng.standard_normal(n).astype(ml_dtypes.bfloat16)}


ROWS = scales_for("row", 32, 64, 256)


def reproduced(match, **arrays):
    return eval(match.call, {"mmaemu": mmaemu}, arrays)


def choices(matches):
    return {(match.recipe, match.use_fast_accum, match.split_k) for match in matches}


@pytest.mark.parametrize(
    ("options", "found"),
    [
        ({"recipe": "vllm"}, {("vllm", None, 1)}),
        ({"use_fast_accum": True}, {("cublas", True, 1), ("te", True, 1)}),
    ],
)
def test_cublas_and_vllm_are_told_apart(options, found):
    observed = scaled_mm(A, B, **ROWS, **options)
    matches = identify(A, B, observed, **ROWS)
    assert (choices(matches), {match.preset for match in matches}) == (found, {"hopper"})
    assert_bitwise_equal(reproduced(matches[0], a=A, b=B, **ROWS), observed)
    assert_bitwise_equal(mmaemu.scaled_mm(A, B, **ROWS, **matches[0].options), observed)


@settings(max_examples=25)
@given(st.sampled_from(list(RECIPES)), st.sampled_from(generators.NAMES), st.integers(129, 420), st.data())
def test_the_matches_are_exactly_the_library_calls_that_give_the_output(recipe, name, k, data):
    layout = data.draw(st.sampled_from(list(RECIPES[recipe].scalings)))
    preset, out = data.draw(st.sampled_from(["ada", "blackwell"])), data.draw(st.sampled_from(["fp32", "bf16", "e4m3"]))
    a, b, _ = generators.make(name, 3, k, 2)
    arrays = scales_for(layout, 3, 2, k) | data.draw(st.sampled_from([{}, {"bias": None}, {"scale_result": 0.3}]))
    calls = {
        (each, fast, split): partial(scaled_mm, a, b, recipe=each, use_fast_accum=fast, split_k=split)
        for each in RECIPES
        for fast in (False, True)
        for split in range(1, -(-k // RECIPES[each].split_tile) + 1)
        if layout in RECIPES[each].scalings
    }
    results = {key: call(**arrays, preset=preset, out_dtype=out, scaling=layout) for key, call in calls.items()}
    observed = results[data.draw(st.sampled_from([key for key in calls if key[0] == recipe]))]
    matches = identify(a, b, observed, **arrays, presets=preset, scaling=layout, budget=None)
    found = {key for key in calls if key in choices(matches) or (key[0], None, key[2]) in choices(matches)}
    assert found == {key for key, y in results.items() if y.tobytes() == observed.tobytes()}
    assert_bitwise_equal(reproduced(matches[-1], a=a, b=b, **arrays), observed)


def smallest_recordings():
    """One of each layout, accumulation, bias and split or none."""
    calls = sorted(library_calls.recorded_calls(), key=lambda call: -call["m"] * call["n"] * call["k"])
    return {(call["scaling"], call["fast"], bool(call["bias"]), call["split_k"] > 1): call for call in calls}.values()


@pytest.mark.parametrize("call", smallest_recordings(), ids=lambda call: str(call["seed"]))
def test_an_h100s_own_calls_are_found(call):
    arrays = library_calls.arguments(call)
    observed = mmaemu.scaled_mm(**arrays, split_k=call["split_k"])
    assert library_calls.digest(observed) == call["sha256"]
    del arrays["out_dtype"], arrays["use_fast_accum"]
    matches = mmaemu.identify(observed=observed, **arrays, presets="H100", recipes="cublas", budget=0)
    found = choices([*matches, *matches.undecided])
    assert found & {("cublas", fast, call["split_k"]) for fast in (call["fast"], None)}


def test_block_scales_with_a_tensor_scale_and_packed_fp4():
    torch = pytest.importorskip("torch")
    generator = torch.Generator().manual_seed(0)
    a, w = (torch.randint(256, (lines, 96), generator=generator, dtype=torch.uint8) for lines in (5, 7))
    a, b = a.view(torch.float4_e2m1fn_x2), w.view(torch.float4_e2m1fn_x2).T
    of_a, of_b = (torch.rand(shape, generator=generator).to(torch.float8_e4m3fn) for shape in ((5, 12), (12, 7)))
    scales = {"scale_a": [of_a, 0.3], "scale_b": [of_b, torch.tensor(0.7)]}
    observed = scaled_mm(a, b, **scales, preset="B200")
    assert_bitwise_equal(reproduced(identify(a, b, observed, **scales)[0], a=a, b=b, **scales), observed)


def test_a_bias_alone_and_a_recipe_of_ones_own():
    recipe = mmaemu.Recipe("mine", {"tensor": mmaemu.library.Scaling()}, promote_every=64)
    observed = scaled_mm(A, B, 1, 1, C[0], recipe=recipe)
    match = identify(A, B, observed, bias=C[0], recipes=["vllm", recipe])[0]
    assert (match.recipe, match.options["recipe"]) == ("mine", recipe)
    assert_bitwise_equal(reproduced(match, a=A, b=B, bias=C[0], recipe=recipe), observed)


@pytest.mark.parametrize(("fmt", "out"), [("bf16", "bf16"), ("fp16", "fp32")])
@pytest.mark.parametrize("rows", [slice(None), 0])
def test_mm_with_a_bias(fmt, out, rows):
    a, b, c = generators.make("gauss40", 8, 512, 8, fmt)
    a, bias = a[rows], c[0].astype(a.dtype)
    observed = mmaemu.mm(a, b, bias, out_dtype=out, preset="ampere", split_k=3, backend="reference")
    matches = identify(a, b, observed, bias=bias)
    assert Match("ampere", split_k=3, recipe="cublas") in matches
    assert_bitwise_equal(reproduced(matches[0], a=a, b=b, bias=bias), observed)


def test_a_kernel_that_only_mm_knows():
    """For one float32 row, cuBLAS uses no tensor core."""
    a, b, _ = generators.make("gauss40", 1, 576, 192, "tf32")
    b = np.asfortranarray(b)
    observed = mmaemu.mm(a, b, in_format="tf32", backend="reference")
    matches = identify(a, b, observed, in_format="tf32")
    assert matches == [Match("hopper", split_k="auto", recipe="cublas")]
    assert_bitwise_equal(reproduced(matches[0], a=a, b=b), observed)
    observed[0, 9] = 0
    near = identify(a, b, observed, in_format="tf32", presets="hopper").nearest
    assert (near.matches, near.differing, near.first) == (matches, 1, (0, 9))


@pytest.mark.parametrize("rounding", [None, "nearest_even", "nearest_away"])
@pytest.mark.parametrize("with_bias", [False, True])
def test_each_conversion_to_tf32_is_told_apart(rounding, with_bias):
    a, b = (np.random.default_rng(0).standard_normal(shape, np.float32) for shape in ((6, 40), (40, 8)))
    a[0, 0] = 1 + 2**-11  # a tie
    seen = [x if rounding is None else mmaemu.quantize(x, "tf32", rounding=rounding) for x in (a, b)]
    bias = {"bias": b[0]} if with_bias else {}
    observed = reference(*seen, in_format="tf32", preset="ampere") + bias.get("bias", np.float32(-0.0))
    matches = identify(a.astype(">f4"), b, observed, **bias, in_format="tf32")
    assert {match.rounding for match in matches} == {rounding}
    assert f"tf32={rounding or 'truncated'}" in str(matches)
    assert_bitwise_equal(reproduced(matches[0], a=a, b=b, **bias), observed)


def test_an_a40_rounds_to_tf32():
    a, eye = np.float32([[0, 3.14]]), np.eye(2, dtype=np.float32)
    matches = identify(a, eye, np.float32([[0, 3.140625]]), in_format="tf32", presets="A40")
    assert {match.rounding for match in matches} == {"nearest_even", "nearest_away"}


@pytest.mark.parametrize(
    ("observed", "options"),
    [
        (reference(A, B, C, promote_every=64), {"c": C}),
        (reference(A, B, acc_dtype="fp16"), {}),
        (reference(*mmaemu.analysis.triton_fp16(A, B)), {}),
        ((reference(A, B) * np.float32(0.013)).astype(ml_dtypes.bfloat16), {"scale": np.float32(0.013)}),
        (mmaemu.quantize(reference(A, B) * np.float32(0.1), "e4m3"), {"scale": 0.1}),
    ],
)
def test_matmuls_matches_give_their_calls_too(observed, options):
    match = identify(A, B, observed, **options, presets="hopper")[0]
    assert match.recipe is None
    assert_bitwise_equal(reproduced(match, a=A, b=B, c=C), observed)


def sampled_places(observed):
    """Of the first sieve, and of the search for the nearest."""
    telling = search.Search(None, observed, "reference")._telling_picks()
    return [(int(telling[0][-1]), int(telling[1][-1])), divmod(int(np.random.default_rng(0).integers(2048)), 64)]


@pytest.mark.parametrize("corrupt", [lambda x: np.nextafter(x, np.inf), lambda x: np.nan, lambda x: 1e-30])
@pytest.mark.parametrize("where", range(3))
def test_one_corrupt_value_in_2048_is_named(corrupt, where):
    observed = scaled_mm(A, B, **ROWS, recipe="vllm")
    place = [*sampled_places(observed), (31, 63)][where]
    right, observed[place] = observed[place], corrupt(observed[place])
    matches = identify(A, B, observed, **ROWS, presets=["ada", "hopper"])
    near = matches.nearest
    assert (matches, near.differing, near.first, near.computed) == ([], 1, place, right)
    assert near.matches == [Match("hopper", recipe="vllm")]
    assert f"differs in 1, first at {list(place)}" in str(matches)


@pytest.mark.parametrize("corrupted", [1, 5, 60])
def test_the_nearest_is_found_among_rivals_that_rounding_nearly_hides(corrupted):
    run = partial(reference, A, B)
    orders = [(None, 1), (None, 2), (32, 1), (64, 1), (96, 1), (96, 2), (160, 1), (192, 1), (224, 1)]
    results = {order: run(promote_every=order[0], split_k=order[1]).astype(ml_dtypes.bfloat16) for order in orders}
    observed = results[96, 2].copy()
    observed.flat[np.random.default_rng(1).choice(observed.size, corrupted, replace=False)] = 7
    near = identify(A, B, observed, presets="hopper").nearest
    assert near.differing == min((y != observed).sum() for y in results.values()) == corrupted
    assert Match("hopper", 96, 2) in near.matches


def test_a_place_has_the_axes_of_the_output_and_nothing_near_gets_advice():
    observed = reference(A, B[:, 0])
    assert "Even the nearest differs in all" in str(identify(A, B[:, 0], -observed, presets="hopper"))
    observed[5] = 0
    matches = identify(A, B[:, 0], observed, presets="hopper")
    assert (matches.nearest.first, matches.advice) == ((5,), "")


def test_big_endian_operands_are_read_in_place():
    a, b = np.ones((4096, 256), ">f2"), np.ones((256, 1), ">f2")
    mmaemu.trace(a[:1], b, 0, 0)
    assert peak_bytes(lambda: mmaemu.trace(a, b, 0, 0))[1] < a.nbytes // 4
    a, b, c = generators.make("gauss40", 6, 300, 5, "fp16")
    assert Match("ada", 64) in identify(a.astype(">f2"), b, reference(a, b, c, preset="ada", promote_every=64), c)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"scale_a": 1.0}, ValueError, "both scale_a and scale_b"),
        ({**ROWS, "c": C}, ValueError, "no call takes both"),
        ({"scale": 2, "bias": C[0]}, ValueError, "no call takes both"),
        ({**ROWS, "scale_a": C}, ValueError, "have shapes"),
        ({**ROWS, "bias": C[0, :5]}, ValueError, "does not broadcast"),
        ({**ROWS, "scale_a": ROWS["scale_a"].astype(float)}, TypeError, "cast it to float32"),
        ({**ROWS, "recipes": "deepgemm"}, ValueError, "recipe 'deepgemm' takes"),
        ({**ROWS, "recipes": "mkl"}, ValueError, "unknown recipe"),
        ({**ROWS, "recipes": []}, ValueError, "is empty"),
        ({"scale_a": [], "scale_b": []}, ValueError, "block scales, tensor scale"),
        ({"scale_format": "e8m0"}, ValueError, "no block scales"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        identify(A, B, C, **options)
