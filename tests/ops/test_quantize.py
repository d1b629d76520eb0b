import math
from fractions import Fraction
from itertools import pairwise

import numpy as np
import pytest

import mmaemu
from mmaemu.arithmetic.formats import BF16, E4M3, E5M2, FP16, FP32, INPUT_FORMATS, TF32
from mmaemu.ops.quantize import cast
from mmaemu.testing import assert_bitwise_equal
from tests.support import oracle
from tests.support.library_arrays import ALL_KINDS, LAYOUTS, codes_of, held_in
from tests.support.memory import peak_bytes

OUTPUTS = [*INPUT_FORMATS, FP32]


def expected(values, fmt):
    codes = [oracle.encode(oracle.saturated(value, fmt.name), fmt.name) for value in np.ravel(values).tolist()]
    return np.array(codes, fmt.code_dtype).reshape(np.shape(values)).view(fmt.dtype)


def nearest(values, fmt, rounding, saturate=True):
    """The codes, from Fractions."""

    def away(ratio):
        return math.floor(abs(ratio) + Fraction(1, 2)) * (1 if ratio > 0 else -1)

    def one(value):
        value = max(min(value, fmt.largest), -fmt.largest) if saturate else value
        if value and math.isfinite(value):
            value = oracle.rounded(Fraction(value), fmt.name, away if rounding == "nearest_away" else round)
        return oracle.encode(value, fmt.name)

    return np.array([one(value) for value in values.tolist()], fmt.code_dtype)


def singles_around_tf32_ties():
    high = (
        np.array([0, 1, 2, 1023, 1024, 0x1FC00, 0x1FC01, 0x3FBFE, 0x3FBFF, 0x3FC00, 0x3FE00, 0x3FFFF], np.uint32) << 13
    )
    codes = (high[:, None] + np.array([0, 1, 0xFFF, 0x1000, 0x1001, 0x1FFF], np.uint32)).ravel()
    return np.concatenate([codes, codes | 1 << 31]).view(np.float32)


def around_ties(fmt):
    """Values of the format, the ties between neighbours, and the float64 numbers next to each tie."""
    top = oracle.encode(fmt.largest, fmt.name) >> fmt.ignored_bits
    starts = {*range(min(top, 128)), *range(max(top - 20, 0), top), *range(0, top, top // 50 + 1)}
    values = [[oracle.decode(code + up << fmt.ignored_bits, fmt.name) for up in (0, 1)] for code in starts]
    ties = np.mean(values, axis=1)
    beyond = [fmt.largest * 1.01, fmt.largest * 2, 1e300, 5e-324, math.inf, math.nan]
    positive = np.concatenate([np.ravel(values), ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), beyond])
    return np.concatenate([positive, -positive])


@pytest.mark.parametrize("fmt", OUTPUTS, ids=str)
def test_float64_is_rounded_once_and_saturates(fmt):
    x = around_ties(fmt)
    assert_bitwise_equal(mmaemu.quantize(x, fmt.name), expected(x, fmt))


@pytest.mark.parametrize("fmt", OUTPUTS, ids=str)
def test_every_nan_stays_nan_or_becomes_zero_where_there_is_none(fmt):
    x = np.array([0x7FF0 << 48 | 1, 0x7FF8 << 48, (1 << 63) - 1, 0xFFF0 << 48 | 1, (1 << 64) - 1], np.uint64).view("f8")
    assert mmaemu.quantize(x, fmt.name).view(fmt.code_dtype).tolist() == [oracle.encode(math.nan, fmt.name)] * 5


@pytest.mark.parametrize("fmt", OUTPUTS, ids=str)
def test_ties_go_away_from_zero_on_request(fmt):
    x = around_ties(fmt)
    assert_bitwise_equal(codes_of(mmaemu.quantize(x, fmt, rounding="nearest_away")), nearest(x, fmt, "nearest_away"))


@pytest.mark.parametrize("fmt", [E4M3, BF16, TF32], ids=str)
@pytest.mark.parametrize("kind", ALL_KINDS)
def test_every_kind_sends_ties_away_alike(kind, fmt):
    with np.errstate(over="ignore"):
        x = around_ties(fmt).astype(np.float32)
    got = mmaemu.quantize(held_in(kind, x), fmt, rounding="nearest_away")
    assert_bitwise_equal(codes_of(got), nearest(x, fmt, "nearest_away"))


@pytest.mark.parametrize("rounding", ["nearest_even", "nearest_away"])
@pytest.mark.parametrize("kind", ALL_KINDS)
def test_float32_into_tf32_saturates_or_overflows(kind, rounding):
    x = singles_around_tf32_ties()
    held = held_in(kind, x)
    assert_bitwise_equal(codes_of(mmaemu.quantize(held, "tf32", rounding=rounding)), nearest(x, TF32, rounding))
    assert_bitwise_equal(codes_of(cast(held, TF32, rounding)), nearest(x, TF32, rounding, saturate=False))


def test_a_dask_array_keeps_the_rounding():
    x = pytest.importorskip("dask.array").from_array(np.float32([1024.5, -1024.5]), 1)
    assert mmaemu.quantize(x, "tf32", rounding="nearest_away").compute().tolist() == [1025, -1025]


@pytest.mark.parametrize("out", [E4M3, TF32], ids=str)
@pytest.mark.parametrize("source", [BF16, FP32], ids=str)
@pytest.mark.parametrize("layout", [*LAYOUTS.values(), lambda x: x.byteswap().view(x.dtype.newbyteorder())])
def test_no_layout_is_misread_or_copied_whole(layout, source, out):
    x = np.linspace(-9, 9, 1 << 20, dtype=np.float32).astype(source.dtype).reshape(1024, -1)
    held, want = layout(x), mmaemu.quantize(x, out)
    assert_bitwise_equal(mmaemu.quantize(held[:2], out, held[2]), mmaemu.quantize(x[:2], out, x[2]))
    got, peak = peak_bytes(mmaemu.quantize, held, out)
    assert_bitwise_equal(got, want)
    assert peak < want.nbytes + x.nbytes


@pytest.mark.parametrize("shape", [(0, 10**9, 10**9), (10**12, 0, 1)])
def test_an_empty_array_may_have_huge_axes(shape):
    assert mmaemu.quantize(np.empty(shape, np.float32), "tf32").shape == shape


def test_an_unknown_rounding_is_refused():
    with pytest.raises(ValueError, match="nearest_away"):
        mmaemu.quantize(np.ones(1), "tf32", rounding="rna")


def test_the_product_is_not_rounded_to_float32_first():
    x, scale = np.float32([1.0625 - 2.0**-23]), np.float32(1 + 2.0**-23)
    assert (x * scale).item() == 1.0625  # a tie, which would go down to 1
    assert mmaemu.quantize(x, "e4m3", scale).item() == 1.125


@pytest.mark.parametrize("out", [E4M3, BF16], ids=str)
@pytest.mark.parametrize("source", [E5M2, FP16, BF16], ids=str)
def test_large_narrow_arrays_round_like_their_float64_values(source, out):
    x = np.random.default_rng(0).integers(0, 1 << source.bits, (600, 500), source.code_dtype).view(source.dtype).T
    wide = source.decode(x.view(source.code_dtype))
    for scale in (3.3, np.float32([[0.7]])):
        assert_bitwise_equal(mmaemu.quantize(x, out.dtype, scale), mmaemu.quantize(wide, out.dtype, scale))


@pytest.mark.parametrize("scale_shape", [(), (5,), (4, 1), (3, 4, 5)])
def test_scales_broadcast_over_any_layout(scale_shape):
    rng = np.random.default_rng(1)
    x = rng.standard_normal((10, 4, 3)).astype(">f4")[::-2].T
    scale = np.asarray(rng.random(scale_shape) * 500, np.float32)
    before = x.copy()
    assert_bitwise_equal(mmaemu.quantize(x, "e4m3", scale), expected(x.astype(np.float64) * scale, E4M3))
    assert_bitwise_equal(x, before)


def test_an_array_of_many_chunks_is_monotonic_and_complete():
    rounded = mmaemu.quantize(np.geomspace(2.0**-11, 500, 100_000), "e4m3").view(np.uint8)
    assert all(0 <= after - before <= 1 for before, after in pairwise(rounded.tolist()))
    assert (rounded[0], rounded[-1]) == (0, 0x7E)


@pytest.mark.parametrize("x", [np.float32(3.3), np.array(3.3), np.empty((0, 3), np.float16)], ids=repr)
@pytest.mark.parametrize("fmt", [E4M3, BF16], ids=str)
def test_scalars_and_empty_arrays(x, fmt):
    assert_bitwise_equal(mmaemu.quantize(x, fmt.dtype), expected(x, fmt))


@pytest.mark.parametrize("fmt", [E4M3, E5M2, FP16, BF16], ids=str)
@pytest.mark.parametrize(("library", "convert"), [("torch", "from_numpy"), ("jax.numpy", "asarray")])
def test_every_array_kind_gets_the_same_bits(library, convert, fmt):
    module = pytest.importorskip(library)
    with np.errstate(over="ignore"):
        x = around_ties(fmt).astype(np.float32)
    theirs = getattr(module, convert)(x)
    got = mmaemu.quantize(theirs, getattr(module, fmt.dtype_name), 0.5)
    assert type(got) is type(theirs)
    assert_bitwise_equal(got, expected(x.astype(np.float64) * 0.5, fmt))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (([1.0], "e4m3"), TypeError, "must be a NumPy"),
        ((np.arange(3), "e4m3"), TypeError, "floating-point dtype"),
        ((np.ones(3), "int8"), ValueError, "use one of"),
        ((np.ones(3), "e8m0"), ValueError, "cannot quantize"),
        ((np.ones(3), "e4m3", np.ones(2)), ValueError, "does not broadcast"),
        ((np.ones(3), "e4m3", 10**400), ValueError, "too large"),
        ((np.ones(3), "e4m3", "2"), TypeError, "scale"),
        ((np.ones(3), "e4m3", None), TypeError, "scale"),
        ((np.ones(3), "e4m3", np.complex64(1)), TypeError, "scale"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        mmaemu.quantize(*arguments)
