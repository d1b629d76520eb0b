"""Every kernel against the reference of its own preset, bit for bit, through `mmaemu.matmul`."""

from functools import lru_cache
from itertools import cycle, product

import numpy as np
import pytest

import mmaemu
from mmaemu import generators
from mmaemu.dispatch import SHORT_NAMES
from mmaemu.testing import assert_bitwise_equal
from tests.support.instructions import COVERING_INSTRUCTIONS, Instruction, instruction, instructions_of

FP8_PAIRS = list(product(("e4m3", "e5m2"), repeat=2))

# M x N. These shapes choose small tiles on a GPU; cuda/test_tiles.py runs every tile.
ACROSS_TILES = [(13, 137), (131, 133)]
WITHIN_A_TILE = [(7, 24), (19, 24)]


def on_gpu(*names):
    return [pytest.param(name, marks=pytest.mark.gpu) for name in names]


CUDA_KERNELS = on_gpu(*SHORT_NAMES)
KERNELS = ["cpu", *CUDA_KERNELS, *on_gpu("native")]

CUSTOM = mmaemu.Preset(
    "custom",
    [
        mmaemu.Unit("e4m3", mmaemu.Aligned(24, 17, result_bits=15, rounding="nearest_even", floor=-5)),
        mmaemu.Unit("e5m2", mmaemu.Aligned(7, 9, result_bits=6), "fp16"),
        mmaemu.Unit("e3m2", mmaemu.Aligned(5, 30, result_bits=1)),
        mmaemu.Unit("bf16", mmaemu.Aligned(64, 40)),
        mmaemu.Unit("fp16", mmaemu.LateAdd(mmaemu.Aligned(4, 20), passes=3)),
        mmaemu.Unit("tf32", mmaemu.Staged(9, 19, 28, lanes=3, drop_c_below=10)),
        mmaemu.Unit("e2m1", mmaemu.Grouped(mmaemu.Aligned(3, 12), group=8), scales=[("ue4m3", 32)]),
        mmaemu.Unit("e5m2fnuz", mmaemu.Exact(7)),
        mmaemu.Unit("e4m3fnuz", mmaemu.Pairwise(16)),
    ],
)


def fp8_instruction(kernel, pair=("e4m3", "e4m3")):
    each = instruction(SHORT_NAMES[kernel][0] if kernel in SHORT_NAMES else "hopper", *pair)
    if kernel == "native" and kernel not in mmaemu.cuda.families(each.arithmetic):
        pytest.skip("this GPU does not have Hopper's FP8 instruction")
    return each


def backends_for(each, device):
    if device == "cpu":
        return ["cpu"]
    families = mmaemu.cuda.families(each.arithmetic)
    assert "plain" in families
    return families


@lru_cache(maxsize=256)
def generated(each: Instruction, generator, m, k, n, seed=0):
    return generators.for_arithmetic(generator, each.arithmetic, m, k, n, seed)


def stacked(each, m, k, n):
    """One batch with a member from each generator, as (a, b, c, block_scales)."""
    a, b, c, scales = zip(*(generated(each, name, m, k, n) for name in generators.NAMES), strict=True)
    return np.stack(a), np.stack(b), np.stack(c), scales[0] and tuple(map(np.stack, zip(*scales, strict=True)))


@pytest.fixture
def check(request):
    def check(backends, each, a, b, c=None, block_scales=None, **options):
        __tracebackhide__ = True
        want = each.multiply(a, b, c, block_scales, **options)
        call = f"{each}: {a.shape} x {b.shape} {'without' if c is None else 'with'} c, {options}"
        for backend in [backends] if isinstance(backends, str) else backends:
            got = each.multiply(a, b, c, block_scales, backend=backend, **options)
            note = f'{call}\nreplay: pytest "{request.node.nodeid}"'
            assert_bitwise_equal(got, want, names=(backend, "the reference"), note=note)

    return check


@pytest.mark.parametrize("k", [16, 48, 77, 1920])
@pytest.mark.parametrize("generator", generators.NAMES)
@pytest.mark.parametrize("kernel", KERNELS)
def test_bits(check, kernel, generator, k):
    shapes = ACROSS_TILES if k == 48 else WITHIN_A_TILE
    for pair, (m, n) in product(FP8_PAIRS, shapes):
        each = fp8_instruction(kernel, pair)
        a, b, c, _ = generated(each, generator, m, k, n)
        check(kernel, each, a, b, c)
        check(kernel, each, a, b)


@pytest.mark.parametrize("each", [*COVERING_INSTRUCTIONS, *instructions_of(CUSTOM)], ids=str)
@pytest.mark.parametrize("device", ["cpu", *on_gpu("cuda")])
def test_every_instruction(check, device, each):
    """Every preset, format, accumulator and block scale, on each family that serves it. Batch index = generator."""
    backends, block = backends_for(each, device), each.arithmetic.step.block
    check(backends, each, *stacked(each, 19, block, 21))
    a, b, c, scales = stacked(each, 7, 2 * block + 13, 18)
    check(backends, each, a, b, c, scales)
    check(backends, each, a, b, None, scales)
    check(backends, each, *stacked(each, 17, 140, 6), promote_every=32 if scales else 20, split_k=2)
    check(backends, each, *generated(each, "exponent_windows", 130, 35, 131))
    check(backends, each, *generated(each, "ramps", 3, 480 if device == "cpu" else 1920, 9))


@pytest.mark.parametrize("build", ["fatbin", "nvrtc"])
@pytest.mark.parametrize("kernel", CUDA_KERNELS)
def test_builds(check, monkeypatch, kernel, build):
    monkeypatch.setenv("MMAEMU_CUDA_BUILD", build)
    monkeypatch.setattr("mmaemu.cuda.backend._programs", {})
    each = fp8_instruction(kernel)
    for m, n in WITHIN_A_TILE:
        check(kernel, each, *stacked(each, m, 77, n))
        check(kernel, each, *stacked(each, m, 400, n), promote_every=128, split_k=2)


@pytest.mark.parametrize("pair", FP8_PAIRS, ids="_".join)
@pytest.mark.parametrize("kernel", KERNELS)
def test_every_pair_of_raw_codes(check, kernel, pair):
    """All 65,536 products, NaN and Inf among them, in the first block, and in a short last one after a finite sum."""
    each = fp8_instruction(kernel, pair)
    codes = np.arange(256, dtype=np.uint8)
    check(kernel, each, codes[:, None], codes[None, :])
    a, b, c, _ = generated(each, "finite_codes", 256, 35, 256)
    a, b = a.view(np.uint8).copy(), b.view(np.uint8).copy()
    a[:, 33], b[33] = codes, codes
    check(kernel, each, a, b, c)
    check(kernel, each, a[120:132], b, c[120:132])


@pytest.mark.parametrize("code", [0x7F, 0xFF])
@pytest.mark.parametrize("kernel", KERNELS)
def test_a_nan_code_ruins_only_its_own_row(kernel, code):
    each = fp8_instruction(kernel)
    for m, n in WITHIN_A_TILE:
        a, b, _, _ = generated(each, "sparse", m, 200, n)
        want = each.multiply(a, b)
        want.view(np.uint32)[3] = 0x7FFFFFFF
        a = a.view(np.uint8).copy()
        a[3, 150] = code
        assert_bitwise_equal(each.multiply(a, b, backend=kernel), want)


@pytest.mark.parametrize("promote_every", [1, 7, 16, 32, 48, 100, 128, 129, 4096])
@pytest.mark.parametrize("kernel", KERNELS)
def test_slow_accumulation(check, kernel, promote_every):
    k = min(3 * promote_every + 5, 400)
    for (m, n), pair in zip(WITHIN_A_TILE, [("e5m2", "e4m3"), ("e4m3", "e4m3")], strict=True):
        each = fp8_instruction(kernel, pair)
        a, b, c, _ = stacked(each, m, k, n)
        check(kernel, each, a, b, c, promote_every=promote_every)
        check(kernel, each, a, b, promote_every=promote_every)


@pytest.mark.parametrize("split_k", range(2, 9))
@pytest.mark.parametrize("kernel", KERNELS)
def test_split_k(check, kernel, split_k):
    """K = 1100 is nine tiles, the last one short, so some counts leave parts without a tile."""
    names = cycle(["gauss40", "ramps", "nan_inf", "signed_zeros", "mirrored"])
    for (m, n), k, promote_every in product(WITHIN_A_TILE, [1100, 1920], [None, 128, 96]):
        each = fp8_instruction(kernel, FP8_PAIRS[3 * (k == 1100)])
        a, b, c, _ = generated(each, next(names), m, k, n)
        check(kernel, each, a, b, c if k == 1100 else None, split_k=split_k, promote_every=promote_every)


@pytest.mark.parametrize(
    ("m", "k", "n"), [(1, 1, 1), (1, 1000, 300), (16, 130, 257), (17, 31, 1), (128, 64, 128), (257, 161, 260)]
)
@pytest.mark.parametrize("kernel", KERNELS)
def test_ragged_shapes(check, kernel, m, k, n):
    each = fp8_instruction(kernel)
    a, b, c, _ = generated(each, "any_byte", m, k, n)
    check(kernel, each, a, b, c)
    check(kernel, each, np.asfortranarray(a), np.asfortranarray(b), promote_every=64, split_k=2)


@pytest.mark.parametrize(("m", "k", "n"), [(0, 5, 3), (3, 5, 0), (3, 0, 5), (20, 0, 5)])
@pytest.mark.parametrize("kernel", KERNELS)
def test_empty_dimensions(check, kernel, m, k, n):
    each = fp8_instruction(kernel)
    a, b, c, _ = stacked(each, m, k, n)
    check(kernel, each, a, b, c)
    check(kernel, each, a, b)
    assert not each.multiply(a, b, backend=kernel).view(np.uint32).any()


@pytest.mark.parametrize(("m", "n"), [(2, 3), *WITHIN_A_TILE])
@pytest.mark.parametrize("kernel", KERNELS)
def test_batches(check, kernel, m, n):
    each = fp8_instruction(kernel, ("e4m3", "e5m2"))
    a, b, c, _ = stacked(each, m, 150, n)
    check(kernel, each, a, b[0], c[1, 0])
    check(kernel, each, a[0], b, c, split_k=2)
    check(kernel, each, a[:3, None], b[None, 3:7], c[:3, None, :, :1], promote_every=64)
    check(kernel, each, a[::-2, :, ::2], b[::2, ::-2], c[::2])
