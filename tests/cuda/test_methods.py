"""The arguments behind the `tensor` kernel, replayed on each host GPU's own preset. No GPU is needed."""

import ml_dtypes
import numpy as np
import pytest

import mmaemu
from mmaemu import generators
from mmaemu.testing import assert_bitwise_equal
from tests.support.instructions import instruction

# Of each product, as the hosts' kernels feed it.
COPIES = {"turing": 2, "ampere": 2, "ada": 2, "hopper": 4, "blackwell": 4, "rtx-blackwell": 4}
PAIRS = [("e4m3", "e4m3"), ("e4m3", "e5m2"), ("e5m2", "e5m2")]


def is_wide(arithmetic):
    return "e5m2" in (arithmetic.a.name, arithmetic.b.name)


def powers(halves, fmt, wide):
    """`powers_of` in anchor.cuh."""
    fields = np.maximum(halves.view(np.uint16) & 0x7C00, (fmt.min_exponent + 15) << 10).astype(np.uint16)
    return np.where(halves == 0, 0, (fields >> 5) * 17 + 7648 if wide else fields).astype(np.uint16)


def largest_exponent(a, b, arithmetic, host):
    """`top_of` in anchor.cuh, with the powers summed by the host's bf16 instruction; Turing has FMAs instead."""
    wide = is_wide(arithmetic)
    a, b = (powers(x, fmt, wide).view(ml_dtypes.bfloat16) for x, fmt in ((a, arithmetic.a), (b, arithmetic.b)))
    spans = [slice(k, k + 16) for k in range(0, a.shape[1], 16)] if wide else [slice(None)]
    if host == "turing":
        sums = [a[:, span].astype(np.float32) @ b[span].astype(np.float32) for span in spans]
    else:
        sums = [mmaemu.matmul(a[:, span], b[span], preset=host, backend="reference") for span in spans]
    bits = np.max(sums, axis=0).view(np.uint32).astype(np.int64)
    if wide:
        return ((bits >> 16) * 15420 - int(0.23 * 2**23) >> 23) - 28
    upper_halves = (bits >> 16).astype(np.uint16).view(np.float16)
    return np.where(upper_halves == 0, -126, np.frexp(upper_halves)[1])


def slots(block, copies):
    """Which value of K each slot of the instructions holds: lanes 0 to 3 fill slots 2t, 2t + 1, 2t + 8 and 2t + 9."""
    slot = np.arange(block * copies)
    entry = slot // 16 * (4 // copies) + slot % 8 // 2 // copies
    return 4 * entry + slot % 16 // 8 * 2 + slot % 2


def tensor_method(a, b, c, arithmetic, host, copies):
    """The kernel's loop, with its MMAs given to the host's preset."""
    block, lift = arithmetic.step.block, 2.0 ** (23 - arithmetic.step.aligned_bits)
    scale = copies if is_wide(arithmetic) else 0.5  # `Copies` in anchor.cuh
    a, b, acc = a.astype(np.float16), b.astype(np.float16), c.astype(np.float64) * scale
    for k in range(0, a.shape[1], block):
        x, y = a[:, k : k + block], b[k : k + block]
        top = np.maximum(np.abs(acc), scale * 2.0 ** largest_exponent(x, y, arithmetic, host))
        anchor = np.copysign(0.75 * lift * 2.0 ** np.frexp(top)[1], acc)
        unit = np.spacing(np.abs(anchor).astype(np.float32))
        start = (anchor + np.trunc(acc / unit) * unit).astype(np.float32)
        order = slots(block, copies)
        scaled = x * np.float16(scale / copies)
        acc = mmaemu.matmul(scaled[:, order], y[order], start, preset=host, backend="reference") - anchor
    return ((acc / scale).astype(np.float32).view(np.uint32) & ~np.uint32(0x3FF)).view(np.float32)


def finite_case(name, arithmetic):
    """The kernel swaps a c beyond this range for a stand-in, which the GPU tests cover."""
    a, b, c, _ = generators.for_arithmetic(name, arithmetic, 12, 64, 12)
    a, b = (np.where(np.isfinite(x), x, np.zeros_like(x)) for x in (a, b))
    return a, b, np.where((np.abs(c) >= 2.0**-14) & (np.abs(c) <= 2.0**64), c, np.float32(0))


@pytest.mark.parametrize("pair", PAIRS, ids="_".join)
@pytest.mark.parametrize("target", ["hopper", "ada"])
@pytest.mark.parametrize("host", COPIES)
def test_a_hosts_fp16_instruction_gives_the_targets_fp8_bits(host, target, pair):
    each = instruction(target, *pair)
    for name in generators.NAMES:
        a, b, c = finite_case(name, each.arithmetic)
        got = tensor_method(a, b, c, each.arithmetic, host, COPIES[host])
        assert_bitwise_equal(got, each.multiply(a, b, c), note=name)


@pytest.mark.parametrize(("host", "copies"), [("hopper", 2), ("ampere", 4)])
def test_another_hosts_form_gives_wrong_bits(host, copies):
    each = instruction("hopper", "e4m3")
    a, b, c = finite_case("finite_codes", each.arithmetic)
    assert tensor_method(a, b, c, each.arithmetic, host, copies).tobytes() != each.multiply(a, b, c).tobytes()


@pytest.mark.parametrize("count", [1, 16, 32])
@pytest.mark.parametrize("pair", PAIRS, ids="_".join)
@pytest.mark.parametrize("host", ["turing", "ampere", "hopper"])
def test_powers_give_the_exponent_of_every_pair_of_codes_however_often_it_is_repeated(host, pair, count):
    arithmetic = instruction("hopper", *pair).arithmetic
    values, exponents = [], []
    for fmt in (arithmetic.a, arithmetic.b):
        every = fmt.decode(np.arange(1, 128, dtype=np.uint8))
        values.append(every[np.isfinite(every)].astype(np.float16))
        exponents.append(np.maximum(np.frexp(values[-1])[1] - 1, fmt.min_exponent))
    a, b = np.repeat(values[0][:, None], count, axis=1), np.repeat(values[1][None], count, axis=0)
    np.testing.assert_array_equal(largest_exponent(a, b, arithmetic, host), np.add.outer(*exponents))
