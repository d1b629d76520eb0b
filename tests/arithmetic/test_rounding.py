"""Formats and single roundings against the Fraction oracle."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mmaemu.arithmetic.formats import FP32, INPUT_FORMATS, SCALE_FORMATS, as_format
from mmaemu.arithmetic.rounding import fma, round_to, sticky_sum
from mmaemu.testing import assert_bitwise_equal
from tests.support import oracle


def some_codes(fmt):
    if fmt.size == 1:
        return np.arange(256 if fmt in SCALE_FORMATS else 1 << fmt.bits, dtype=np.uint8)
    tops = np.arange(1 << 12, dtype=fmt.code_dtype) << fmt.bits - 12
    return np.concatenate([tops, tops + 1, tops - 1])


@pytest.mark.parametrize("fmt", [*INPUT_FORMATS, FP32, *SCALE_FORMATS], ids=str)
def test_codes_decode_to_their_values(fmt):
    codes = some_codes(fmt)
    assert [value.hex() for value in fmt.decode(codes).tolist()] == [oracle.decode(c, fmt.name).hex() for c in codes]


@pytest.mark.parametrize("fmt", [*INPUT_FORMATS, FP32], ids=str)
def test_values_encode_to_their_codes(fmt):
    values = fmt.decode(some_codes(fmt))
    assert fmt.encode(values).tolist() == [oracle.encode(value, fmt.name) for value in values.tolist()]
    assert (fmt.largest, fmt.min_exponent) == (oracle.LAYOUTS[fmt.name].largest, oracle.min_exponent(fmt.name))


def test_formats_go_by_their_names_and_dtypes():
    for fmt in INPUT_FORMATS[:-1]:
        assert as_format(fmt.name.upper()) is as_format(fmt.dtype) is as_format(fmt.dtype.type) is fmt
    with pytest.raises(ValueError, match="not a floating-point format"):
        as_format("int8")


# Few bits, at exponents that make terms cancel, tie and fall beyond float64's reach of one another.
SPARSE_TERM = st.builds(
    math.ldexp,
    st.sampled_from([1, -1, 3, -3, 2**24 - 1, 1 - 2**24]),
    st.sampled_from([0, -1, -24, -25, -53, -77, -170]),
)


@given(st.lists(st.lists(SPARSE_TERM, min_size=6, max_size=6), min_size=1, max_size=20))
def test_sticky_sums_round_like_exact_sums(sums):
    with np.errstate(all="ignore"):
        got = round_to(sticky_sum(np.array(sums).T), FP32)
    assert_bitwise_equal(got, np.array([oracle.ieee_sum(terms) for terms in sums]))


@pytest.mark.parametrize("sign", [1, -1])
def test_fma_is_not_rounded_twice(sign):
    """The product is a float32 tie, and the addend is too small for float64 to add to it."""
    x = np.array([1 + 2.0**-12])
    with np.errstate(all="ignore"):
        assert fma(x, x, np.array([sign * 2.0**-80])) == 1 + 2.0**-11 + (sign > 0) * 2.0**-23
