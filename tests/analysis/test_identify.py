from functools import partial

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mmaemu
from mmaemu import generators
from mmaemu.analysis import Match
from mmaemu.testing import assert_bitwise_equal
from tests.support.instructions import COVERING_INSTRUCTIONS

reference = partial(mmaemu.matmul, backend="reference")
identify = partial(mmaemu.identify, backend="reference")
A, B, C = generators.make("gauss40", 12, 1024, 10)


def test_one_chain_has_one_explanation():
    matches = identify(A[:, :1000], B[:1000], reference(A[:, :1000], B[:1000]))
    assert matches == [Match("hopper", None, 1)]
    assert "hopper  promote_every=None  split_k=1" in str(matches)


@pytest.mark.parametrize(("promote_every", "split_k"), [(32, 1), (1024, 1), (None, 32), (128, 7), (352, 3)])
def test_the_ends_of_the_search_are_reached(promote_every, split_k):
    a, b, _ = generators.make("ramps", 6, 4096, 6)
    observed = reference(a, b, preset="ada", promote_every=promote_every, split_k=split_k)
    assert Match("ada", promote_every, split_k) in identify(a, b, observed, presets=["L4", "H100"])


@settings(max_examples=40)
@given(st.sampled_from(COVERING_INSTRUCTIONS), st.sampled_from(generators.NAMES), st.integers(1, 330), st.data())
def test_the_matches_are_exactly_the_candidates_that_give_the_output(instruction, name, k, data):
    arithmetic, preset = instruction.arithmetic, instruction.preset
    a, b, c, scales = generators.for_arithmetic(name, arithmetic, 3, k, 2)
    c = data.draw(st.sampled_from([None, c]))
    shared = {"block_scales": scales, "in_format": (arithmetic.a, arithmetic.b)}
    run = partial(reference, a, b, c, preset=preset, acc_dtype=arithmetic.acc.dtype, **shared)
    intervals = [None, *(n for n in (64, 128, 192) if n <= k)]
    orders = [(n, split) for n in intervals for split in (1, 2, 3) if (split - 1) * 128 < k * a.itemsize]
    results = {order: run(promote_every=order[0], split_k=order[1]) for order in orders}
    observed = results[data.draw(st.sampled_from(orders))]
    matches = identify(a, b, observed, c, presets=preset, **shared)
    found = {(m.promote_every, m.split_k) for m in matches if m.acc_dtype == observed.dtype.name}
    assert found & {*orders} == {order for order, y in results.items() if y.tobytes() == observed.tobytes()}


def test_one_wrong_bit_anywhere_leaves_no_match(monkeypatch):
    monkeypatch.setattr("mmaemu.analysis.search.WINDOW_VALUES", 1000)
    a, b, _ = generators.make("gauss40", 70, 64, 90)
    observed = reference(a, b)
    assert identify(a, b, observed)
    observed.view(np.uint32)[-1, -1] ^= 1
    matches = identify(a, b, observed)
    assert matches == []
    assert str(matches).startswith("No match")


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16, ml_dtypes.float8_e5m2])
def test_rounded_and_scaled_outputs(dtype):
    observed = (reference(A, B, promote_every=128) * np.float32(0.013)).astype(dtype)
    assert Match("hopper", 128, 1) in identify(A, B, observed, scale=0.013, presets="hopper")


def test_a_widened_output_gets_advice():
    observed = reference(A, B).astype(ml_dtypes.bfloat16).astype(np.float32)
    assert "fits bfloat16" in str(identify(A, B, observed, presets="hopper"))


def test_batches_vectors_and_torch():
    a = np.stack([A[:, :200], A[:, 200:400]])
    assert Match("ada") in identify(a, B[:200], reference(a, B[:200], preset="ada"))
    assert Match("ada") in identify(a, B[:200, 0], reference(a, B[:200, 0], C[:, 0], preset="ada"), C[:, 0])
    torch = pytest.importorskip("torch")
    a, b = (torch.from_numpy(x.view(np.uint8)).view(torch.float8_e4m3fn) for x in (A[:, :200], B[:200]))
    assert identify(a, b, reference(a, b)) == [Match("hopper")]


def test_a_custom_preset_can_be_among_the_candidates():
    mine = mmaemu.Preset("mine", [mmaemu.Unit("e4m3", mmaemu.Aligned(24, 11))])
    observed = reference(A, B, preset=mine, promote_every=96)
    assert identify(A, B, observed, presets=["hopper", mine])[0] == Match("mine", 96)


def test_inputs_that_never_round_leave_candidates_undecided_past_the_budget():
    ones = np.ones((2, 256), ml_dtypes.float8_e4m3fn)
    observed = np.full((2, 2), 256, np.float32)
    everything, some = identify(ones, ones.T, observed), identify(ones, ones.T, observed, budget=0)
    assert (len(everything), everything.undecided) == (everything.tried, [])
    assert {*some, *some.undecided} == {*everything} != {*some}
    assert "not run on every output" in str(some)


def test_the_default_backend_and_untouched_inputs():
    a, observed = A.copy(), reference(A, B, promote_every=256)
    assert mmaemu.identify(a, B, observed)[0] == Match("hopper", 256)
    assert_bitwise_equal(a, A)


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        ((A, B, C.T), {}, ValueError, "has shape"),
        ((A, B.T, C), {}, ValueError, "w.T"),
        ((A, B, C.astype(np.float64)), {}, TypeError, "dtype that the GPU gave"),
        ((A, B, C.tolist()), {}, TypeError, "must be a NumPy"),
        ((A.astype(np.float32), B, C), {}, TypeError, "nothing is rounded"),
        ((A[:, :0], B[:0], C), {}, ValueError, "not empty"),
        ((A, B, C), {"presets": "mi100"}, ValueError, "these presets can"),
        ((A.view("u1"), B.view("u1"), C), {"in_format": "fp4"}, ValueError, "unpack"),
        ((A, B, C), {"presets": []}, ValueError, "is empty"),
        ((A, B, C), {"scale": C}, TypeError, "one number"),
        ((A, B, C), {"backend": "fast"}, ValueError, "unknown backend"),
    ],
)
def test_bad_arguments(arguments, options, error, message):
    with pytest.raises(error, match=message):
        mmaemu.identify(*arguments, **options)
