"""The interface of `scaled_mm`: forms of scales, bias and output, array kinds, and errors."""

import ml_dtypes
import numpy as np
import pytest

import mmaemu
from mmaemu import matmul, scaled_mm
from mmaemu.ops import conversions
from mmaemu.testing import assert_bitwise_equal
from tests.support.float_modes import flush_to_zero, rounding_upward
from tests.support.library_arrays import ALL_KINDS, LAYOUTS, assert_same_home, codes_of, held_in, scales, values

M, N, K = 5, 131, 300
A, B, BIAS = values((M, K)), values((K, N)), values((N,), "bf16")
SHAPES = {
    "tensor": ((), ()),
    "row": ((M, 1), (1, N)),
    "128x128,1x128": ((1, 3), (3, N)),
    "1x128,128x128": ((M, 3), (3, 2)),
    "1x128,1x128": ((M, 3), (3, N)),
}
FP32 = {"out_dtype": np.float32}


def scale_pair(layout):
    return tuple(scales(shape, seed) for seed, shape in enumerate(SHAPES[layout]))


@pytest.mark.parametrize("layout", SHAPES)
@pytest.mark.parametrize("kind", ALL_KINDS)
def test_every_kind_gives_the_same_bits_and_keeps_its_inputs(kind, layout):
    arrays = A, B, *scale_pair(layout), BIAS
    held = [held_in(kind, array) for array in arrays]
    result = scaled_mm(*held, out_dtype="fp16", in_format="e4m3")
    assert_same_home(result, held[0])
    assert_bitwise_equal(result, scaled_mm(*arrays, out_dtype=np.float16, backend="reference"))
    for after, before in zip(held, arrays, strict=True):
        assert_bitwise_equal(codes_of(after), codes_of(before))


@pytest.mark.parametrize("kind", ALL_KINDS)
def test_numbers_serve_as_scales(kind):
    a, b = held_in(kind, A), held_in(kind, B)
    for number in (0.1, 3, np.float32(0.1), np.float64(0.1), 0.0, -0.0):
        row = scales((1, N))
        got = scaled_mm(a, b, number, held_in(kind, row), in_format="e4m3", **FP32)
        assert_bitwise_equal(got, scaled_mm(A, B, np.full((M, 1), number, np.float32), row, **FP32))
    got = scaled_mm(a, b, 0.1, 0.3, scale_result=0.7, in_format="e4m3")
    want = scaled_mm(A, B, *(np.array(x, np.float32) for x in (0.1, 0.3)), None, np.array(0.7, np.float32))
    assert_bitwise_equal(codes_of(got), codes_of(want))


@pytest.mark.parametrize("shape", [(1,), (1, 1), (1, 1, 1)])
def test_any_single_element_is_a_tensor_scale(shape):
    scale_a, scale_b = scale_pair("tensor")
    got = scaled_mm(A, B, scale_a.reshape(shape), [scale_b.reshape(shape)], **FP32)
    assert_bitwise_equal(got, matmul(A, B, promote_every=128) * (scale_a * scale_b))


@pytest.mark.parametrize("shapes", [((M, 1), (1, N)), ((M,), (N,)), ((1, M), (N, 1))])
def test_row_scales_lie_along_either_axis(shapes):
    scale_a, scale_b = scale_pair("row")
    got = scaled_mm(A, B, scale_a.reshape(shapes[0]), scale_b.reshape(shapes[1]), None, None, np.float32, True)
    assert_bitwise_equal(got, matmul(A, B) * scale_b * scale_a)


def test_shapes_that_fit_two_layouts_are_read_as_torch_reads_them():
    a, b, pair = A[:, :128], B[:128], scale_pair("row")
    assert_bitwise_equal(scaled_mm(a, b, *pair, **FP32), matmul(a, b) * pair[1] * pair[0])
    assert_bitwise_equal(scaled_mm(a, b, *pair, **FP32, scaling="1x128,1x128"), matmul(a, b) * pair[0] * pair[1])
    one, b = scales((1, 1)), b[:, :128]
    assert_bitwise_equal(scaled_mm(a, b, pair[0], one, **FP32), matmul(a, b) * (pair[0] * one))
    assert_bitwise_equal(scaled_mm(a, b, pair[0], one.reshape(()), **FP32), matmul(a, b) * one * pair[0])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout_in_memory_changes_nothing(layout):
    arrays = A, B, *scale_pair("1x128,128x128"), BIAS
    assert_bitwise_equal(scaled_mm(*map(LAYOUTS[layout], arrays), **FP32), scaled_mm(*arrays, **FP32))


@pytest.mark.parametrize("layout", SHAPES)
def test_a_batch_is_one_call_for_each_member(layout):
    a, (scale_a, scale_b) = values((3, M, K)), scale_pair(layout)
    stacked = scales((3, *(scale_a.shape or (1, 1))))
    want = np.stack([scaled_mm(a[i], B, stacked[i], scale_b, BIAS, **FP32) for i in range(3)])
    assert_bitwise_equal(scaled_mm(a, B, stacked, scale_b, BIAS, **FP32), want)


@pytest.mark.parametrize("shape", [(N,), (1, N), (N, 1)])
def test_bias_is_added_after_scaling(shape):
    want = scaled_mm(A, B, 0.1, 0.3, **FP32) + BIAS.astype(np.float32)
    assert_bitwise_equal(scaled_mm(A, B, 0.1, 0.3, BIAS.reshape(shape), **FP32), want)


@pytest.mark.parametrize(("batch", "shape"), [((), (2, 1)), ((2,), (2, 1, 1)), ((3,), (1, 2, 1))])
def test_a_bias_with_two_readings_is_refused(batch, shape):
    a, b, bias = values((*batch, 2, 16)), values((16, 2)), scales(shape)
    with pytest.raises(ValueError, match="one value for each of the 2 columns, or broadcast"):
        scaled_mm(a, b, 1, 1, bias, **FP32)
    assert_bitwise_equal(scaled_mm(a, b, 1, 1, np.broadcast_to(bias, (*batch, 2, 2)), **FP32), matmul(a, b) + bias)
    assert_bitwise_equal(scaled_mm(a, b, 1, 1, bias.ravel(), **FP32), matmul(a, b) + bias.ravel())


@pytest.mark.parametrize(
    ("batch", "m", "n", "shapes", "other"),
    [
        ((3,), 3, 4, ((3,), ()), "member"),
        ((4,), 3, 4, ((), (4,)), "member"),
        ((2, 3), 6, 4, ((6,), ()), "member"),
        ((1, 3), 3, 4, ((1, 3), ()), "member"),
        ((4, 1), 3, 4, ((), (4, 1)), "member"),
        ((), 3, 3, ((1, 3), (3, 1)), "128 values of K"),
    ],
)
def test_scales_with_two_readings_are_refused(batch, m, n, shapes, other):
    with pytest.raises(ValueError, match=f"could hold a scale for each .* or one for each {other}"):
        scaled_mm(values((*batch, m, K)), values((K, n)), *map(scales, shapes), **FP32)


@pytest.mark.parametrize("shape", [(3, 1), (3, 1, 1)])
def test_scales_that_say_which_axis_they_mean_broadcast(shape):
    a, scale = values((3, 3, K)), scales(shape)
    assert_bitwise_equal(scaled_mm(a, B, scale, 1, **FP32), matmul(a, B, promote_every=128) * scale)


@pytest.mark.parametrize("number", [1.0e-39, np.float32(1.5e-39), np.float64(2.5e-39)])
@pytest.mark.parametrize("mode", [flush_to_zero, rounding_upward])
def test_number_scales_do_not_feel_the_callers_float_mode(mode, number):
    want = scaled_mm(A, B, np.array(number, np.float32), np.array(1e30, np.float32), **FP32)
    conversions._constant.cache_clear()
    with mode():
        inside = scaled_mm(A, B, number, 1e30, **FP32)
    assert want.any()
    assert_bitwise_equal(inside, want)
    assert_bitwise_equal(scaled_mm(A, B, number, 1e30, **FP32), want)


def test_the_output_defaults_to_the_dtype_of_a():
    assert scaled_mm(values((M, K), "e5m2"), B, 1, 1).dtype == ml_dtypes.float8_e5m2


def test_scale_result_multiplies_fp8_outputs_alone():
    wide = scaled_mm(A, B, 0.1, 0.3, BIAS, **FP32)
    assert_bitwise_equal(scaled_mm(A, B, 0.1, 0.3, BIAS, 7.3), mmaemu.quantize(wide * np.float32(7.3), "e4m3"))
    assert_bitwise_equal(scaled_mm(A, B, 0.1, 0.3, BIAS, 7.3, **FP32), wide)


@pytest.mark.parametrize("scale_shapes", [((), ()), ((M, 0), (0, N))])
def test_without_k_the_result_is_the_bias(scale_shapes):
    got = scaled_mm(A[:, :0], B[:0], *map(scales, scale_shapes), BIAS, out_dtype=BIAS.dtype)
    assert_bitwise_equal(got, np.tile(BIAS, (M, 1)))


def test_an_empty_output_needs_no_split():
    assert scaled_mm(values((0, 9999)), values((9999, 3)), scales((0, 1)), scales((1, 3)), preset="ada").shape == (0, 3)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"a": A[0]}, ValueError, "must be matrices"),
        ({"b": B.T}, ValueError, "K = 300 but b has K = 131"),
        ({"a": values((M, K), "bf16"), "b": values((K, N), "bf16")}, TypeError, "use mmaemu.matmul"),
        ({"scale_a": None}, TypeError, "scale_a must be .* not NoneType"),
        ({"scale_a": True}, TypeError, "scale_a must be .* not bool"),
        ({"scale_b": np.ones(())}, TypeError, "scale_b has dtype float64; cast it to float32"),
        ({"scale_a": scales((M, 2))}, ValueError, r"takes .*\(5, 3\) and \(3, 2\) \(1x128,128x128\)"),
        ({"scale_a": scales((2, M, 1))}, ValueError, "scale_a has shape .* does not broadcast"),
        ({"scale_a": [1.0] * 3}, ValueError, "a list of 3"),
        ({"scale_a": 10**400}, ValueError, "scale_a is too large"),
        ({"scale_result": scales((2,))}, ValueError, "scale_result must be one number"),
        ({"bias": BIAS[:-1]}, ValueError, "bias has shape"),
        ({"bias": np.ones(N)}, TypeError, "bias has dtype float64"),
        ({"out_dtype": np.float64}, ValueError, "the result cannot be fp64"),
        ({"out_dtype": np.int8}, ValueError, "not a floating-point format"),
        ({"use_fast_accum": "no"}, TypeError, "must be True or False"),
        ({"recipe": "mkl"}, ValueError, "unknown recipe 'mkl'.*deepgemm"),
        ({"recipe": ["te"]}, TypeError, "recipe must be a name"),
        ({"recipe": "deepgemm"}, ValueError, r"recipe 'deepgemm' takes \(5, 3\)"),
        ({"scaling": "column"}, ValueError, "has no scaling 'column'"),
        ({"split_k": "best"}, ValueError, "'auto', a number of parts or a SplitTable"),
        ({"split_k": None}, TypeError, "split_k must be an integer"),
        ({"split_k": 0}, ValueError, "split_k must lie between"),
        ({"workspace": "32 MiB"}, TypeError, "workspace must be an integer"),
        ({"workspace": -1}, ValueError, "size in bytes"),
        ({"backend": "v1"}, ValueError, "serves only preset 'ada'"),
    ],
)
def test_errors_name_the_cause(changes, error, message):
    with pytest.raises(error, match=message):
        scaled_mm(**{"a": A, "b": B, "scale_a": 1.0, "scale_b": 1.0, **changes})
