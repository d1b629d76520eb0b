"""The interface of `mm`: shapes, array kinds, bias, output formats and errors."""

import numpy as np
import pytest

from mmaemu import NotReproducibleError, matmul, mm
from mmaemu.testing import assert_bitwise_equal
from tests.support.library_arrays import ALL_KINDS, assert_same_home, held_in, values

A, W, BIAS = values((5, 320), "fp16"), values((24, 320), "fp16"), values((24,), "fp16")


@pytest.mark.parametrize("kind", ALL_KINDS)
def test_the_bias_is_added_in_float32_before_one_rounding(kind):
    a, w, bias = (held_in(kind, x) for x in (A, W, BIAS))
    got = mm(a, w.T, bias)
    assert_same_home(got, a)
    assert_bitwise_equal(got, (matmul(A, W.T) + BIAS.astype(np.float32)).astype(np.float16))


def test_out_dtype_and_a_count_of_parts():
    assert_bitwise_equal(mm(A, W.T, out_dtype="fp32", split_k=3), matmul(A, W.T, split_k=3))


@pytest.mark.parametrize(("a", "b"), [(A[0], W.T), (A, W[0]), (A[0], W[0]), (np.stack([A, -A]), W.T), (A[:0], W.T)])
def test_shapes_follow_numpy(a, b):
    assert_bitwise_equal(mm(a, b, preset="A100", split_k=1), matmul(a, b, preset="A100").astype(np.float16))


@pytest.mark.parametrize("kind", ALL_KINDS)
def test_float32_is_rounded_where_the_instruction_would_cut_it(kind):
    x, identity = held_in(kind, np.float32([[0, 3.14]])), held_in(kind, np.eye(2, dtype=np.float32))
    assert_bitwise_equal(mm(x, identity, in_format="tf32", split_k=1), np.float32([[0, 3.140625]]))
    assert_bitwise_equal(matmul(x, identity, in_format="tf32"), np.float32([[0, 3.138671875]]))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"a": values((5, 320))}, TypeError, "use mmaemu.scaled_mm for FP8"),
        ({"a": values((5, 320), "bf16")}, TypeError, "not bf16 by fp16"),
        ({"a": A.astype(np.float32)}, TypeError, "in_format='tf32'"),
        ({"bias": BIAS[:-1]}, ValueError, "bias has shape"),
        ({"out_dtype": "e4m3"}, ValueError, "the result cannot be e4m3"),
        ({"recipe": "vllm"}, ValueError, "only the recipe 'cublas'"),
        ({"preset": "A100"}, NotReproducibleError, "split_k=1"),
    ],
)
def test_errors_name_the_cause(changes, error, message):
    with pytest.raises(error, match=message):
        mm(**{"a": A, "b": W.T, **changes})
