"""torch's forms of MXFP8, MXFP4 and NVFP4: packed FP4, swizzled scales and NVFP4's tensor scale."""

import numpy as np
import pytest

from mmaemu import matmul, scaled_mm
from mmaemu.testing import assert_bitwise_equal
from tests.support.library_arrays import ALL_KINDS, assert_same_home, block_scales, held_in, values

FORMS = {"mxfp8": ("e4m3", "e8m0", 32), "mxfp4": ("e2m1", "e8m0", 32), "nvfp4": ("e2m1", "ue4m3", 16)}
OPTIONS = {"preset": "blackwell", "split_k": 1, "out_dtype": "fp32"}
TORCH_KINDS = ["torch", pytest.param("torch-cuda", marks=pytest.mark.gpu)]


def case(form, m=130, n=40, k=160):
    element, scale, block = FORMS[form]
    blocks = -(-k // block)
    a, b = values((m, k), element), values((k, n), element)
    pair = block_scales((m, blocks), scale), block_scales((blocks, n), scale)
    return a, b, pair, matmul(a, b, preset="blackwell", block_scales=pair)


def swizzle(scales):
    """By the offset formula of cuBLAS's manual. The padding holds NaN, which must never be read."""
    line, block = np.indices(scales.shape)
    down, across = -(-scales.shape[0] // 128), -(-scales.shape[1] // 4)
    flat = np.full(down * across * 512, 0xFF, np.uint8).view(scales.dtype)
    flat[(line // 128 * across + block // 4) * 512 + line % 32 * 16 + line % 128 // 32 * 4 + block % 4] = scales
    return flat


def pack(kind, x):
    """K runs along the last axis."""
    if x.dtype.name != "float4_e2m1fn":
        return held_in(kind, x)
    codes = x.view(np.uint8)
    return held_in(kind, codes[..., 0::2] | codes[..., 1::2] << 4).view(pytest.importorskip("torch").float4_e2m1fn_x2)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("kind", TORCH_KINDS)
def test_torch_forms(form, kind):
    a, b, (scale_a, scale_b), want = case(form)
    given = pack(kind, a), pack(kind, b.T).T, held_in(kind, swizzle(scale_a)), held_in(kind, swizzle(scale_b.T))
    got = scaled_mm(*given, swizzled=True, **OPTIONS)
    assert_same_home(got, given[0])
    assert_bitwise_equal(got, want)


@pytest.mark.parametrize("swizzled", [True, False])
@pytest.mark.parametrize("kind", ALL_KINDS)
def test_the_second_level_of_nvfp4(kind, swizzled):
    a, b, pair, unscaled = case("nvfp4")
    pair = (swizzle(pair[0]), swizzle(pair[1].T)) if swizzled else pair
    bias = values((40,), "fp16")
    a, b, scale_a, scale_b, second = (held_in(kind, x) for x in (a, b, *pair, np.array(0.3, np.float32)))
    raw = {"in_format": "e2m1", "scale_format": "e4m3", "swizzled": swizzled}
    got = scaled_mm(a, b, [scale_a, 0.1], (scale_b, second), held_in(kind, bias), **raw, **OPTIONS)
    assert_bitwise_equal(got, unscaled * (np.float32(0.1) * np.float32(0.3)) + bias)


def test_our_swizzle_is_torchs():
    helpers = pytest.importorskip("torch.testing._internal.common_quantized")
    codes = block_scales((130, 5)).view(np.uint8)
    theirs = helpers.to_blocked(held_in("torch", codes)).numpy()
    assert_bitwise_equal(np.where(theirs == 0, np.uint8(0xFF), theirs), swizzle(codes))


@pytest.mark.parametrize("kind", TORCH_KINDS)
def test_matmul_takes_packed_fp4(kind):
    a, b, pair, want = case("nvfp4")
    options = {"preset": "blackwell", "block_scales": [held_in(kind, scales) for scales in pair]}
    assert_bitwise_equal(matmul(pack(kind, a), pack(kind, b.T).T, **options), want)
    stack, fp8 = values((2, 3, 160), "e2m1"), values((160, 4))
    assert_bitwise_equal(
        matmul(pack(kind, stack), held_in(kind, fp8), preset="b200"), matmul(stack, fp8, preset="b200")
    )
    assert_bitwise_equal(matmul(pack(kind, a[0]), pack(kind, a[1]), preset="b200"), matmul(a[0], a[1], preset="b200"))


@pytest.mark.gpu
def test_conversions_wait_for_nothing():
    torch = pytest.importorskip("torch")
    a, b, (scale_a, scale_b), want = case("nvfp4")
    kind = "torch-cuda"
    levels = [held_in(kind, swizzle(scale_a)), 1.0], [held_in(kind, swizzle(scale_b.T)), 1.0]
    given = pack(kind, a), pack(kind, b.T).T, *levels
    scaled_mm(*given, swizzled=True, **OPTIONS)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # a capture fails at any synchronisation
        got = scaled_mm(*given, swizzled=True, **OPTIONS)
    graph.replay()
    assert_bitwise_equal(got, want)


def test_swizzling_is_stated_and_never_inferred():
    a, b, (scale_a, scale_b), want = case("mxfp8", 128, 128, 128)
    for forgotten in ((scale_a, scale_b.T), (swizzle(scale_a), swizzle(scale_b.T))):
        with pytest.raises(ValueError, match=r"Pass swizzled=True for .* may need \.T"):
            scaled_mm(a, b, *forgotten, **OPTIONS)
    assert_bitwise_equal(scaled_mm(a, b, scale_a, scale_b, **OPTIONS), want)
    assert_bitwise_equal(scaled_mm(a, b, scale_a, scale_b, swizzled=False, **OPTIONS), want)
    tiles = swizzle(scale_a).reshape(128, 4), swizzle(scale_b.T).reshape(4, 128)
    assert_bitwise_equal(scaled_mm(a, b, *tiles, swizzled=True, **OPTIONS), want)


def test_errors_name_the_cause():
    a, b, (scale_a, scale_b), _ = case("nvfp4")
    with pytest.raises(ValueError, match=r"swizzled they hold 3072 and 1536 elements.*\(130, 10\) and \(10, 40\)"):
        scaled_mm(a, b, scale_a, scale_b.T, **OPTIONS)
    with pytest.raises(ValueError, match="give the other 1"):
        scaled_mm(a, b, [scale_a, 2.0], scale_b, **OPTIONS)
    with pytest.raises(ValueError, match="pass an out_dtype"):
        scaled_mm(a, b, scale_a, scale_b, preset="blackwell", split_k=1)
    with pytest.raises(ValueError, match="these presets can: blackwell"):
        scaled_mm(a, b, scale_a, scale_b, out_dtype="bf16")
    with pytest.raises(TypeError, match="scale_format="):
        scaled_mm(a, b, scale_a.view(np.uint8), scale_b.view(np.uint8), **OPTIONS)
