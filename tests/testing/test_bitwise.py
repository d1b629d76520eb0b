"""The checker that the other tests lean on."""

import numpy as np
import pytest

import mmaemu
from mmaemu.testing import assert_bitwise_equal


def floats(*codes):
    return np.array(codes, np.uint32).view(np.float32)


def message(got, want, **options):
    with pytest.raises(AssertionError) as failure:
        assert_bitwise_equal(got, want, **options)
    return str(failure.value)


def test_equal_bits_pass_in_any_layout_even_for_nan():
    x = floats(0x7FC00001, 0x80000000, 1, 0x7F800000).reshape(2, 2)
    assert assert_bitwise_equal(np.asfortranarray(x), x.astype(">f4")) is None
    assert assert_bitwise_equal(x[:0], x[:0]) is None


def test_the_message_has_the_count_and_the_first_place_in_hex():
    want = np.ones((20, 5), np.float32)
    got = want.copy()
    got.view(np.uint32)[[17, 18, 19], 4] += 0x400
    assert message(got, want, names=("h1", "the reference"), note="replay: this").splitlines() == [
        "h1 differs from the reference in 3 of 100 outputs; first at [17, 4]: got 0x3f800400, want 0x3f800000 "
        "(1.0001220703125 against 1.0)",
        "kinds: 3 in value, by at most 1024 ulp",
        "replay: this",
    ]


@pytest.mark.parametrize(
    ("got", "want", "kind"),
    [
        (0x00000000, 0x80000000, "in the sign of zero"),
        (0x3F800000, 0xBF800000, "in sign"),
        (0x7FC00000, 0x7FFFFFFF, "in NaN payload"),
        (0x7F800000, 0x7FFFFFFF, "NaN on one side only"),
        (0x7F800000, 0x7F7FFFFF, "Inf against another value"),
        (0x80000001, 0x80000003, "in value, by at most 2 ulp"),
    ],
)
def test_each_kind_of_difference_is_named(got, want, kind):
    assert message(floats(got), floats(want)).endswith(f"kinds: 1 {kind}")


def test_nothing_is_broadcast_or_cast():
    assert "shape (1,) but want has shape (2,)" in message(floats(0), floats(0, 0))
    assert "dtype float16 but want has dtype bfloat16" in message(np.zeros(1, "f2"), mmaemu.quantize(floats(0), "bf16"))


def test_raw_codes_and_scalars_compare_too():
    assert message(np.uint8([1, 0x7F]), np.uint8([1, 0xFF])).endswith("first at [1]: got 0x7f, want 0xff")
    assert "1 of 1 outputs" in message(np.float64(0), np.array(-0.0))


@pytest.mark.parametrize("library", ["torch", "jax.numpy"])
def test_other_array_kinds_compare_with_numpy(library):
    x = np.float32([1, -0.0, 448])
    theirs = mmaemu.quantize(pytest.importorskip(library).asarray(x), "e4m3")
    assert_bitwise_equal(theirs, mmaemu.quantize(x, "e4m3"))
    assert "got 0x80, want 0x00" in message(theirs, mmaemu.quantize(abs(x), "e4m3"))


def test_a_list_is_refused():
    with pytest.raises(TypeError, match="want must be a NumPy"):
        assert_bitwise_equal(floats(0), [0.0])
