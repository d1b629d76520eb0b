"""Any shapes, strides, dtypes and options give the reference's bits or a clear TypeError or ValueError.

Each test draws a valid call, which must succeed, and then spoils one argument, which may be refused.
"""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, mutually_broadcastable_shapes

import mmaemu
from mmaemu.library.scales import LAYOUTS as SCALE_LAYOUTS
from mmaemu.library.scales import scale_shapes
from mmaemu.ops.quantize_blocks import BLOCK_FORMATS
from mmaemu.testing import assert_bitwise_equal
from tests.support.library_arrays import LAYOUTS, block_scales, codes_of, held_in, scales, values

SIDES = st.sampled_from([1, 2, 3, 17, 0])
DEPTHS = st.sampled_from([33, 1, 16, 127, 129, 300, 0])
BATCHES = mutually_broadcastable_shapes(num_shapes=2, max_dims=2, min_side=0, max_side=2)
DTYPES = ["f2", "f4", "f8", "u1", "i4", "?", "c8", "O", "U2", "V1", "M8[s]", ml_dtypes.float8_e8m0fnu, ml_dtypes.int4]
ODD_ARRAYS = st.builds(np.zeros, array_shapes(min_dims=0, min_side=0, max_side=3), st.sampled_from(DTYPES))
ODD_VALUES = st.sampled_from(
    [None, True, 0, -1, 2, 10**30, 1.5, np.nan, 1j, "", "auto", "e4m3", "row", b"ada", (), [1, 2], [[]], {}, {1}, ...]
)
ODD = ODD_ARRAYS | ODD_VALUES | st.sampled_from([float, object, np.floating, np.float16, np.dtype("O"), len])
HOLDERS = st.sampled_from([*LAYOUTS.values(), np.asarray])
examples = settings(max_examples=150)


def check(data, function, given, extra_names=(), **oracle):
    """`oracle` holds the options under which plain copies of the arguments give the expected result."""

    def results(result):
        return [
            codes_of(np.asarray(x) if np.isscalar(x) else x)
            for x in (result if isinstance(result, tuple) else [result])
        ]

    def assert_same(got, want):
        for pair in zip(results(got), results(want), strict=True):
            assert_bitwise_equal(*pair)

    def held(value):
        if isinstance(value, tuple):
            return tuple(map(held, value))
        return data.draw(HOLDERS)(value) if isinstance(value, np.ndarray) and value.size else value

    assert_same(function(**{name: held(value) for name, value in given.items()}), function(**given, **oracle))
    spoiled = {**given, data.draw(st.sampled_from([*given, *extra_names])): data.draw(ODD)}
    try:
        got = function(**spoiled)
    except (TypeError, ValueError) as error:
        message = str(error)
    else:
        return assert_same(got, function(**{**spoiled, **oracle}))
    assert len(message) > 25, message
    assert not any(stock in message for stock in ("unhashable", "ambiguous", "not supported between", "Converting"))


@examples
@given(st.data(), BATCHES, SIDES, SIDES, DEPTHS)
def test_matmul(data, batches, m, n, k):
    preset, fmt, acc = data.draw(
        st.sampled_from(
            [("hopper", "e4m3", "fp32"), ("ada", "fp16", "fp16"), ("cdna3", "bf16", "fp32"), ("b200", "e2m1", "fp32")]
        )
    )
    first, second = batches.input_shapes
    given = {
        "a": values((*first, m, k), fmt),
        "b": values((*second, k, n), fmt),
        "c": data.draw(st.sampled_from([None, values((n,), acc), values((*batches.result_shape, m, 1), acc)])),
        "preset": preset,
        "acc_dtype": acc,
        "promote_every": data.draw(st.sampled_from([None, 32, 128] if preset == "b200" else [None, 7, 128, 1000])),
        "split_k": data.draw(st.integers(1, 4)),
    }
    if preset == "b200":
        given["block_scales"] = block_scales((*second, m, -(-k // 32))), block_scales((-(-k // 32), n))
    check(data, mmaemu.matmul, given, ["in_format", "scale_format", "block_scales"], backend="reference")


@examples
@given(st.data(), BATCHES, SIDES, SIDES | st.just(130), DEPTHS, st.sampled_from(list(SCALE_LAYOUTS)))
def test_scaled_mm(data, batches, m, n, k, layout):
    first, second = batches.input_shapes
    shape_a, shape_b = scale_shapes(layout, m, n, k)
    given = {
        "a": values((*first, m, k)),
        "b": values((*second, k, n)),
        "scale_a": scales((*second, *shape_a)),
        "scale_b": scales(shape_b),
        "bias": data.draw(st.sampled_from([None, values((n,), "fp16"), values((m, n), "fp32")])),
        "scale_result": data.draw(st.sampled_from([None, 0.3, scales(())])),
        "out_dtype": data.draw(st.sampled_from([None, "fp32", "bf16", "fp16", "e5m2"])),
        "use_fast_accum": data.draw(st.booleans()),
        "split_k": data.draw(st.sampled_from(["auto", 1, 2, 3])),
    }
    others = ["preset", "recipe", "in_format", "scale_format", "scaling", "swizzled"]
    check(data, mmaemu.scaled_mm, given, others, backend="reference")


FLOATS = st.builds(values, array_shapes(min_side=0, max_side=40, max_dims=2), st.sampled_from(["fp16", "bf16", "fp32"]))


@examples
@given(st.data(), FLOATS, st.sampled_from(["e4m3", "e5m2fnuz", "e3m2", "e2m1", "bf16"]))
def test_quantize(data, x, dtype):
    scale = data.draw(st.sampled_from([1, 0.37, scales(x.shape[-1:])]))
    check(data, mmaemu.quantize, {"x": x, "dtype": dtype, "scale": scale})


@examples
@given(st.data(), FLOATS, st.sampled_from(list(BLOCK_FORMATS)), st.sampled_from([0, -1]))
def test_quantize_blocks(data, x, block_format, axis):
    given = {"x": x, "block_format": block_format, "axis": axis}
    check(data, mmaemu.quantize_blocks, given, ["scale_rounding", "tensor_scale"])


@settings(max_examples=40)
@given(st.data(), SIDES, SIDES, DEPTHS)
def test_torch_views(data, m, n, k):
    pytest.importorskip("torch")

    def view(array):
        step, offset = data.draw(st.integers(1, 3)), data.draw(st.integers(0, 3))
        parent = np.pad(array.view(f"u{array.itemsize}").repeat(step, -1), offset).view(array.dtype)
        parent = held_in("torch", np.array(parent, order=data.draw(st.sampled_from("CF"))))
        return parent[offset : offset + len(array), offset : offset + array.shape[1] * step : step]

    arrays = values((m, k)), values((k, n)), scales((m, 1)), scales((1, n))
    want = mmaemu.scaled_mm(*arrays, out_dtype="bf16", backend="reference")
    assert_bitwise_equal(mmaemu.scaled_mm(*map(view, arrays), out_dtype="bf16"), want)
