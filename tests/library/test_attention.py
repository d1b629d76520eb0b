"""`mmaemu.attention`'s interface, and its compiled kernels against the reference."""

import tracemalloc
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import mmaemu
from mmaemu.testing import assert_bitwise_equal
from tests.support.attention_calls import emulated, operands, random_call
from tests.support.float_modes import flush_to_zero

CALL = {"seed": 0, "dtype": "float16", "spread": 1.5, "batch": 2, "heads": 4, "kv_heads": 2, "queries": 30, "keys": 150}
Q, K, V, MASK = operands(CALL | {"dim": 64, "mask": "window/bool", "mask_axes": "qk"})


def small_call(seed, setting):
    call = random_call(seed, setting, [20, 33, 136] if setting == "flash" else [8, 24, 136], 300)
    queries = min(call["queries"], 70 if call["dim"] < 100 else 3)
    keys = queries if call["causal"] and setting == "flash" else call["keys"]
    return call | {"batch": 1, "queries": queries, "keys": keys}


@pytest.mark.parametrize("setting", ["default", "flash", "efficient"])
@pytest.mark.parametrize("seed", range(8))
def test_the_cpu_equals_the_reference(seed, setting):
    call = small_call(seed, setting)
    assert_bitwise_equal(emulated(call, "cpu"), emulated(call, "reference"))


@pytest.mark.parametrize("name", ["ampere", "cdna2", "cdna3", "odd"])
def test_other_instructions_agree_too(name):
    odd = mmaemu.PRESETS["hopper"].vary("fp16", block=24, aligned_bits=17)
    preset = name if name == "ampere" else replace(mmaemu.PRESETS.get(name, odd), name="mine")
    call = CALL | {"attention": "default", "causal": False, "batch": 1, "queries": 5, "dim": 40}
    result = emulated(call, "cpu", preset)
    assert_bitwise_equal(result, emulated(call, "reference", preset))
    assert name != "odd" or result.tobytes() != emulated(call, "cpu").tobytes()


@pytest.mark.parametrize("combiners", [8, 32])
def test_many_parts_agree(combiners):
    call = CALL | {"attention": "flash", "causal": False, "batch": 1, "queries": 1, "keys": 64 * 37, "dim": 8}
    walk = {"tile": 64, "share": 64, "combiners": combiners}
    assert_bitwise_equal(emulated(call, "cpu", **walk), emulated(call, "reference", **walk))


@pytest.mark.parametrize("recipe", ["cudnn", "flash", "efficient"])
def test_it_is_attention(recipe):
    q, k, v = (x.astype(np.float64) for x in (Q, K.repeat(2, 1), V.repeat(2, 1)))
    weights = np.exp(q @ k.swapaxes(2, 3) * 0.1) * (True if recipe == "flash" else MASK)
    got = mmaemu.attention(
        Q, k.astype(Q.dtype), v.astype(Q.dtype), None if recipe == "flash" else MASK, scale=0.1, recipe=recipe
    )
    np.testing.assert_allclose(got, weights @ v / weights.sum(-1, keepdims=True), atol=5e-3)


def test_storage_threads_and_the_float_mode_change_no_bit():
    want = mmaemu.attention(Q, K, V, MASK)
    reversed_twice = V[:, :, ::-1].copy()[:, :, ::-1]
    stored = np.asfortranarray(Q), K.astype(">f2"), reversed_twice, np.broadcast_to(MASK, (2, 4, 30, 150))
    assert_bitwise_equal(mmaemu.attention(*stored), want)
    threads = mmaemu.cpu.get_num_threads()
    tiny = operands(CALL | {"dtype": "bfloat16", "special": "tiny", "dim": 64, "queries": 200})
    want = mmaemu.attention(*tiny, recipe="flash")
    try:
        for count in (1, 7):
            mmaemu.cpu.set_num_threads(count)
            with flush_to_zero():
                got = mmaemu.attention(*tiny, recipe="flash")
            assert_bitwise_equal(got, want)
    finally:
        mmaemu.cpu.set_num_threads(threads)


@pytest.mark.parametrize("library", ["torch", "jax.numpy"])
def test_the_result_is_of_the_inputs_kind(library):
    arrays = [pytest.importorskip(library).asarray(x) for x in (Q, K, V, MASK)]
    result = mmaemu.attention(*arrays)
    assert type(result) is type(arrays[0])
    assert_bitwise_equal(result, mmaemu.attention(Q, K, V, MASK))


def test_no_queries_give_an_empty_result():
    assert mmaemu.attention(Q[:, :, :0], K, V).shape == (2, 4, 0, 64)
    assert mmaemu.attention(Q[:0], K[:0], V[:0], recipe="flash").shape == (0, 4, 30, 64)


@pytest.mark.parametrize("recipe", ["cudnn", "flash", "efficient"])
def test_the_scores_are_never_all_held(recipe):
    q = np.broadcast_to(ml_dtypes.bfloat16(1), (1, 1, 32768, 8))
    mmaemu.attention(q[:, :, :2], q, q, recipe=recipe)
    tracemalloc.start()
    result = mmaemu.attention(q[:, :, :256], q, q, recipe=recipe)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (result == 1).all()
    assert peak < 256 * 32768 * 2


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        ((Q.astype("f4"), K.astype("f4"), V.astype("f4")), {}, TypeError, "float16 or bfloat16"),
        ((Q, K.astype(ml_dtypes.bfloat16), V), {}, TypeError, "one dtype"),
        ((Q, K, V.tolist()), {}, TypeError, "v must be a NumPy"),
        ((Q[0], K[0], V[0]), {}, ValueError, "batch, heads, tokens, dim"),
        ((Q, K, V[:, :, 1:]), {}, ValueError, "tokens of v"),
        ((Q[:, :3], K, V), {}, ValueError, "divides"),
        ((Q, K[:, :, :0], V[:, :, :0]), {}, ValueError, "need keys"),
        ((np.broadcast_to(Q[:, :, :1], (2, 4, 1 << 25, 64)), K, V), {}, ValueError, "at most 16777216 tokens"),
        ((Q, K, V, MASK.astype(int)), {}, TypeError, "cast it to bool"),
        ((Q, K, V, MASK[..., 1:]), {}, ValueError, "does not broadcast"),
        ((Q, K, V, MASK[..., :1]), {}, ValueError, "all 150 keys"),
        ((Q, K, V), {"is_causal": "no"}, TypeError, "True or False"),
        ((Q, K, V), {"scale": [1]}, TypeError, "scale must be a number"),
        ((Q, K, V), {"recipe": "cublas"}, ValueError, "auto, cudnn, flash, efficient"),
        ((Q, K, V), {"backend": "gpu"}, ValueError, "unknown backend"),
        ((Q, K, V), {"scale": -1.0}, mmaemu.NotReproducibleError, "negate q"),
        ((Q, K, V), {"scale": np.nan}, mmaemu.NotReproducibleError, "scale"),
        ((Q, K, V, MASK), {"recipe": "flash"}, mmaemu.NotReproducibleError, "flash does not take a mask"),
        ((Q, K, V), {"recipe": "flash", "is_causal": True}, mmaemu.NotReproducibleError, "unequal numbers"),
        ((Q, K, V, MASK[0]), {}, mmaemu.NotReproducibleError, "2 or 4 axes"),
        ((Q, K, V), {"preset": "A100", "recipe": "cudnn"}, mmaemu.NotReproducibleError, "not known on an A100"),
        *(
            ((Q, K, V), {"preset": name}, mmaemu.NotReproducibleError, "not known for")
            for name in ("H100 PCIe", "H20", "RTX 3090", "ada", "blackwell", "cdna3")
        ),
    ],
)
def test_bad_calls_name_their_cause(arguments, options, error, message):
    with pytest.raises(error, match=message):
        mmaemu.attention(*arguments, **options)
