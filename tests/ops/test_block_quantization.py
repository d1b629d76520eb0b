"""`quantize_blocks` against its definition, block by block, and on every array kind."""

import math
import sys
from fractions import Fraction

import numpy as np
import pytest

from mmaemu import matmul, quantize, quantize_blocks
from mmaemu.arithmetic.formats import E2M1, E4M3, as_format
from mmaemu.ops.quantize_blocks import BLOCK_FORMATS
from mmaemu.testing import assert_bitwise_equal
from tests.support.library_arrays import ALL_KINDS, GPU_KINDS, LAYOUTS, assert_same_home, codes_of, held_in
from tests.support.memory import peak_bytes

NAMES = ["mxfp8", "mxfp8_e5m2", "mxfp6", "mxfp6_e3m2", "mxfp4", "nvfp4"]


def hard_rows(source):
    """Rows of 70 values over the whole range of `source`, with largest values on and beside the scales' steps."""
    fmt, rng = as_format(source), np.random.default_rng(0)
    exponents = [*np.linspace(max(fmt.min_exponent, -140) - 9, min(fmt.max_exponent, 140), 12).round(), *range(-8, 13)]
    peaks = np.outer(2.0 ** np.array(exponents), [1, 1.5, 1.59375, 1.75, 1.78125, 1.875]).ravel()
    peaks = peaks.clip(max=fmt.largest).astype(fmt.dtype).view(fmt.code_dtype)
    peaks = (peaks.astype(np.int64) + rng.integers(-1, 2, len(peaks))).clip(0).astype(fmt.code_dtype).view(fmt.dtype)
    x = rng.uniform(-1, 1, (len(peaks), 70))
    x[:, ::16] = -1
    x = (x * peaks.astype(np.float64)[:, None]).astype(fmt.dtype)
    x[20, :32], x[21, 3], x[22, 69] = 0, np.nan, -np.inf
    return x


def defined_scale(block, target, rounding, tensor_scale):
    if not np.isfinite(block).all():
        return math.nan
    peak = Fraction(np.abs(block).max())
    if target.scale.name == "e8m0":
        exponent = math.frexp(peak)[1] - 1 - target.element.max_exponent if peak else -127
        exponent += rounding == "ceil" and peak > target.element.largest * 2.0**exponent
        return 2.0 ** min(max(exponent, -127), 127)
    ideal = min(peak / 6 / Fraction(tensor_scale), 448)
    step = Fraction(2) ** (max(math.frexp(ideal)[1] - 1, -6) - 3)
    return float(math.ceil(ideal / step) * step)


@pytest.mark.parametrize("source", ["fp16", "bf16", "fp32", "fp64"])
@pytest.mark.parametrize(
    ("name", "rounding", "tensor_scale"),
    [
        *((name, None, 1) for name in NAMES[:-1]),
        *((name, "ceil", 1) for name in NAMES),
        ("nvfp4", "ceil", float(np.float32(0.37))),
    ],
)
def test_the_definition(name, tensor_scale, rounding, source):
    x, target = hard_rows(source), BLOCK_FORMATS[name]
    got = quantize_blocks(x, name, scale_rounding=rounding, tensor_scale=tensor_scale)
    with np.errstate(all="ignore"):
        pieces = np.split(x.astype(np.float64), range(target.block, 70, target.block), axis=1)
        want = np.array([[defined_scale(row, target, rounding, tensor_scale) for row in piece] for piece in pieces]).T
        reciprocals = np.where(want == 0, 0, 1 / (want * tensor_scale)).astype(np.float32)
    assert got.scales.dtype == target.scale.dtype
    np.testing.assert_array_equal(got.scales.astype(np.float64), want)
    assert_bitwise_equal(got.values, quantize(x, target.element, reciprocals.repeat(target.block, axis=1)[:, :70]))


def nvfp4_cases(source):
    """Tensors with their largest magnitudes. bf16 data is full of ties, and the rows reach every scale and zero."""
    for seed in range(12):
        rng = np.random.default_rng(seed)
        x = rng.standard_normal((128, 256)) * 2.0 ** rng.integers(-24 * (seed % 2), 1, (128, 1)) * 1.7 ** (seed - 6)
        x[0, :16], x[1, ::3] = 0, -0.0
        x = x.astype(as_format(source).dtype)
        yield x, np.float32(np.abs(x).max())


def transformer_engine_order(x, amax):
    """The steps of Transformer Engine's `NVFP4QuantizerRef`, value by value, with ml_dtypes' roundings."""
    one, blocks = np.float32(1), x.astype(np.float32).reshape(len(x), -1, 16)
    gain = np.float32(2688) / amax
    scales = (np.abs(blocks).max(axis=-1) * (gain * (one / 6))).clip(max=448).astype(E4M3.dtype)
    with np.errstate(all="ignore"):
        factors = (one / (scales.astype(np.float32) * (one / gain))).clip(max=np.finfo(np.float32).max)
        return (blocks * factors[..., None] + 0).clip(-6, 6).astype(E2M1.dtype).reshape(x.shape), scales


@pytest.mark.parametrize("source", ["fp16", "bf16", "fp32", "fp64"])
def test_nvfp4_follows_transformer_engine(source):
    for x, amax in nvfp4_cases(source):
        want = transformer_engine_order(x, amax)
        scales = [amax / 2688, amax * np.float32(1 / 2688), 1 / (2688 / amax)] if x.itemsize == 2 else []
        for level in {"amax": amax}, *({"tensor_scale": scale} for scale in scales):
            for got, wanted in zip(quantize_blocks(x, "nvfp4", **level), want, strict=True):
                assert_bitwise_equal(codes_of(got), codes_of(wanted))


@pytest.mark.parametrize("source", ["bf16", "fp32"])
def test_nvfp4_matches_torchao_itself(source):
    torch = pytest.importorskip("torch")
    theirs = pytest.importorskip("torchao.prototype.mx_formats.nvfp4_tensor")
    for x, amax in nvfp4_cases(source):
        held = held_in("torch", x)
        for scale in theirs.per_tensor_amax_to_scale(torch.tensor(amax)), None:
            scales, pairs = theirs.nvfp4_quantize(held, per_tensor_scale=scale)
            got = quantize_blocks(held, "nvfp4", tensor_scale=scale, recipe="torchao")
            assert_bitwise_equal(codes_of(got.scales), codes_of(scales))
            assert_bitwise_equal(codes_of(got.values[:, ::2] | got.values[:, 1::2] << 4), codes_of(pairs))


@pytest.mark.parametrize(
    ("first", "tensor_scale", "scale", "last"),
    [([2.109375, -0.62109375], 4.96875 / 2688, 192, -2), ([0.02], 1, 2**-6, 1.5)],
)
def test_blocks_seen_from_torchao(first, tensor_scale, scale, last):
    x = np.pad(np.float32(first), (0, 16 - len(first)))
    values, scales = quantize_blocks(x, "nvfp4", tensor_scale=tensor_scale, recipe="torchao")
    assert (scales.item(), values[len(first) - 1].item()) == (scale, last)


@pytest.mark.parametrize("recipe", ["te", "torchao"])
def test_nan_and_inf_give_a_nan_scale_under_any_recipe(recipe):
    scales = quantize_blocks(np.array([[np.nan], [-np.inf], [3e38]]), "nvfp4", recipe=recipe).scales
    assert codes_of(scales).ravel().tolist() == [0x7F, 0x7F, 0x7E]


def test_a_tensor_of_zeros_may_give_its_amax():
    assert not any(codes_of(array).any() for array in quantize_blocks(np.zeros(16), "nvfp4", amax=0))


@pytest.mark.parametrize("recipe", ["te", "torchao"])
@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize("kind", ["numpy", "torch", *GPU_KINDS])
def test_slabs_change_nothing(kind, axis, recipe, monkeypatch):
    x = next(nvfp4_cases("bf16"))[0].ravel()[: 35 * 2 * 17].reshape(35, 2, 17).T
    want = quantize_blocks(x, "nvfp4", axis, amax=0.3, recipe=recipe)
    module = sys.modules[quantize_blocks.__module__]
    monkeypatch.setattr(module, "HOST_SLAB", 100)
    monkeypatch.setattr(module, "DEVICE_SLAB", 400)
    if kind == "torch":  # so that the code for GPUs runs without one too
        monkeypatch.setattr(module, "_on_host", module._on_device)
    for got, wanted in zip(
        quantize_blocks(held_in(kind, x), "nvfp4", axis, amax=0.3, recipe=recipe), want, strict=True
    ):
        assert_bitwise_equal(codes_of(got), codes_of(wanted))


@pytest.mark.parametrize(("shape", "axis"), [((1 << 21, 1), 1), ((2000, 2001), 1), ((2001, 2000), 0)])
def test_memory_does_not_grow_with_the_array(shape, axis):
    (values, scales), peak = peak_bytes(quantize_blocks, np.broadcast_to(np.ones(1, ">f8"), shape), "mxfp8", axis)
    assert peak < values.nbytes + scales.nbytes + 12e6


@pytest.mark.parametrize(
    ("name", "source"), [("mxfp8", "fp32"), ("mxfp6", "fp16"), ("mxfp4", "fp32"), ("nvfp4", "bf16")]
)
@pytest.mark.parametrize("kind", ALL_KINDS)
def test_every_kind_gives_the_same_bits(kind, name, source):
    x = hard_rows(source).T
    held = held_in(kind, x)
    for got, want in zip(quantize_blocks(held, name, axis=0), quantize_blocks(x, name, axis=0), strict=True):
        assert_same_home(got, held)
        assert_bitwise_equal(codes_of(got), codes_of(want))
    assert_bitwise_equal(codes_of(held), codes_of(x))


def test_a_torch_parameter_needs_no_detaching():
    torch = pytest.importorskip("torch")
    x = hard_rows("fp32")
    assert_bitwise_equal(
        quantize_blocks(torch.nn.Parameter(held_in("torch", x)), "mxfp8").values, quantize_blocks(x, "mxfp8").values
    )


@pytest.mark.parametrize("layout", [*LAYOUTS.values(), lambda x: x.astype(">f4")])
def test_layout_in_memory_changes_nothing(layout):
    x = hard_rows("fp32")
    for got, want in zip(quantize_blocks(layout(x), "nvfp4"), quantize_blocks(x, "nvfp4"), strict=True):
        assert_bitwise_equal(got, want)


@pytest.mark.parametrize("name", NAMES)
def test_the_result_is_what_matmul_takes(name):
    rng = np.random.default_rng(0)
    x, w = (rng.choice([-6.0, -1, 0, 2, 3], shape) for shape in ((2, 3, 80), (80, 5)))
    x[..., ::16] = w[::16] = 6
    (a, scale_a), (b, scale_b) = quantize_blocks(x * 8, name), quantize_blocks(w / 4, name, axis=-2)
    got = matmul(a, b, preset="blackwell", block_scales=(scale_a, scale_b))
    assert_bitwise_equal(got, (x @ w * 2).astype(np.float32))


@pytest.mark.parametrize(
    ("shape", "scale_shape"), [((0, 40), (0, 2)), ((3, 0), (3, 0)), ((5,), (1,)), ((10**12, 0, 1), (10**12, 0, 1))]
)
def test_small_shapes(shape, scale_shape):
    assert [array.shape for array in quantize_blocks(np.ones(shape), "MXFP4")] == [shape, scale_shape]


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": [1.0]}, TypeError, "x must be"),
        ({"x": np.ones(4, int)}, TypeError, "x has dtype int64"),
        ({"x": np.ones(())}, ValueError, "no axis -1"),
        ({"axis": 0.0}, TypeError, "axis must be an integer"),
        ({"block_format": "mxint8"}, ValueError, "unknown block format"),
        ({"scale_rounding": "floor"}, ValueError, "'nearest', 'ceil'"),
        ({"tensor_scale": np.ones(2)}, TypeError, "one number"),
        ({"tensor_scale": 0}, ValueError, "must lie between"),
        ({"tensor_scale": 2, "block_format": "mxfp4"}, ValueError, "only NVFP4"),
        ({"tensor_scale": 2, "amax": 3}, ValueError, "only one"),
        ({"amax": -1.0}, ValueError, "must lie between"),
        ({"recipe": "cublas"}, ValueError, "'te', 'torchao'"),
        ({"recipe": "te", "scale_rounding": "ceil"}, ValueError, "leave it out"),
        ({"recipe": "te", "block_format": "mxfp4"}, ValueError, "is for NVFP4"),
    ],
)
def test_errors_name_the_cause(changes, error, message):
    with pytest.raises(error, match=message):
        quantize_blocks(**{"x": np.ones(4), "block_format": "nvfp4", **changes})
