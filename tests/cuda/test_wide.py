"""The edges of the family `wide` that the generators do not aim at."""

import numpy as np
import pytest

import mmaemu
from mmaemu import generators
from mmaemu.arithmetic.formats import BF16
from mmaemu.cuda import backend, call, selection
from mmaemu.testing import assert_bitwise_equal
from tests.support.gpu_cases import case, check, kernels_here
from tests.support.instructions import instruction

pytestmark = pytest.mark.gpu

HOPPER_BF16 = instruction("hopper", "bf16")


def bf16_codes(rng, exponents):
    significands = rng.choice([-1, 1], exponents.shape) * rng.uniform(1, 1.99, exponents.shape)
    return np.ldexp(significands, exponents).astype(BF16.dtype).view(np.uint16)


def below_a_peak(each, peak, depth, equal):
    """Each line's largest value meets only zeros, so every product lies `depth` below what the peaks suggest.

    Where all products have one exponent, a sum of their powers is as far above the largest as it can be.
    """
    rng, m, k, n = np.random.default_rng(depth), 16, 64, 32
    plan, operands = case(each, "gauss40", m, k, n)
    in_a = rng.integers(0, depth + 1, 1 if equal else k)
    spread = np.zeros((m + n, k), int) if equal else rng.integers(0, 30, (m + n, k)) * (rng.random((m + n, k)) < 0.7)
    a, b = bf16_codes(rng, peak - in_a - spread[:m]), bf16_codes(rng, peak - (depth - in_a) - spread[m:])
    a[:, 0], a[:, 1], b[:, 0], b[:, 1] = bf16_codes(rng, np.full(m, peak)), 0, 0, bf16_codes(rng, np.full(n, peak))
    return plan, operands._replace(a=a, b=b.T, c=None)


@pytest.mark.parametrize("preset", ["hopper", "ampere"])
def test_products_at_the_edges_of_the_window(preset):
    each = instruction(preset, "bf16")
    edges = [(0, depth) for depth in (0, 1, 30, 35, 36, 37, 38, 39, 48, 49, 50, 74)]
    edges += [(peak, depth) for peak in (-63, -51, -50, -49, -33, 49, 50, 51, 63, 64) for depth in (0, 36)]
    cases = [below_a_peak(each, peak, depth, equal) for peak, depth in edges for equal in (False, True)]
    check(kernels_here("wide", each), lambda kernel: cases)


def test_a_c_that_the_products_cancel_midway_through_a_panel():
    """The quick way takes the first block, and must hand over a sum of zero to tiny products."""
    plan, operands = case(HOPPER_BF16, "gauss40", 16, 64, 32)
    rng = np.random.default_rng(0)
    a, b = bf16_codes(rng, np.full((16, 64), -40)), bf16_codes(rng, np.full((32, 64), -3))
    a[:, :16], a[:, 0], b[:, 0] = 0, 0x3F80, 0x3F80
    minus_one = np.full((16, 32), -1, np.float32).view(np.uint32)
    check(kernels_here("wide", HOPPER_BF16), lambda kernel: [(plan, operands._replace(a=a, b=b.T, c=minus_one))])


@pytest.mark.parametrize("faster", ["wide", "plain"])
def test_auto_times_it_against_plain(monkeypatch, faster):
    kernels_here("wide", HOPPER_BF16)
    used, matmul_program, measure = [], call.matmul_program, selection._measure

    def time_per_output(kernel, gpu):
        assert measure(kernel, gpu) > 0
        return 1 if kernel.method.name == faster else 99

    monkeypatch.setattr(selection, "families", lambda arithmetic, index: ("wide", "plain"))
    monkeypatch.setattr(selection, "_time_per_output", time_per_output)
    monkeypatch.setattr(backend, "_programs", {})
    monkeypatch.setattr(call, "matmul_program", lambda *given: used.append(given[1]) or matmul_program(*given))
    a, b, _, _ = generators.for_arithmetic("gauss40", HOPPER_BF16.arithmetic, 9, 96, 11)
    assert_bitwise_equal(mmaemu.matmul(a, b, backend="cuda"), mmaemu.matmul(a, b, backend="reference"))
    assert used[-1].method.name == faster
