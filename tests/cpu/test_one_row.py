"""The kernels for a single row, and the edges of what their shortcut may compute.

One unusual output sends its whole task the general way, so most cases here make each output a task of its own.
"""

from dataclasses import replace

import numpy as np
import pytest

from mmaemu import Aligned
from mmaemu.arithmetic.formats import BF16
from mmaemu.cpu import advance, backend, preparation
from mmaemu.cpu.jit import compiler
from mmaemu.cpu.jit.target import Target, host_target
from mmaemu.plans.matmul import Operands
from tests.cpu.test_kernels import SAMPLE, TARGETS, custom, every_binade
from tests.support.cpu_cases import assert_agrees, codes, from_every_generator, generated, plan_of
from tests.support.instructions import EXHAUSTIVE, instruction

HOPPER_BF16 = instruction("hopper", "bf16").arithmetic
WITH_SHORTCUT = {
    **{name: instruction("hopper", name).arithmetic for name in ("e4m3", "e5m2", "fp16", "bf16")},
    "ada e4m3": instruction("ada", "e4m3").arithmetic,
    "ampere bf16": instruction("ampere", "bf16").arithmetic,
    "volta fp16": instruction("volta", "fp16").arithmetic,
    "e4m3 in integers": custom(("e4m3", "e4m3"), Aligned(16, 24, result_bits=9)),
    "bf16 with few bits": custom(("bf16", "bf16"), Aligned(32, 11)),
}


def one_row(arithmetic, target=None, vectors=4):
    return replace(backend.candidates(arithmetic, target or host_target(), vectors)[0], one_row=True)


def assert_each_agrees(spec, a, b, c):
    """a, b and c are codes for [..., m, k] @ [..., k, n] + [..., m, n]."""
    a, b, c = a[..., :, None, None, :], np.swapaxes(b, -1, -2)[..., None, :, :, None], c[..., None, None]
    batch = np.broadcast_shapes(*(x.shape[:-2] for x in (a, b, c)))
    assert_agrees(plan_of(spec.arithmetic, 1, a.shape[-1], 1, batch), Operands(a, b, c), spec)


@pytest.mark.parametrize("name", WITH_SHORTCUT)
@pytest.mark.parametrize("target", [name for name in TARGETS if EXHAUSTIVE or name in ("native", "avx2")])
def test_every_generator(name, target):
    spec = one_row(WITH_SHORTCUT[name], TARGETS[target])
    plan, operands = from_every_generator(spec.arithmetic, 8, 2 * spec.members + 3, 40)
    assert spec.has_shortcut
    assert_agrees(plan, operands, spec)
    assert_each_agrees(spec, *operands[:3])


@pytest.mark.parametrize("each", SAMPLE[:9], ids=str)
def test_other_instructions_and_narrow_panels(each):
    case = from_every_generator(each.arithmetic, 3, 2 * each.arithmetic.step.block + 3, 10)
    assert_agrees(*case, one_row(each.arithmetic, vectors=1))


@pytest.mark.parametrize("name", ["e4m3", "fp16", "bf16"])
def test_ordinary_numbers_take_the_shortcut(monkeypatch, name):
    """The general way is left out, and the last panel is not full."""
    monkeypatch.setattr(advance, "_sweep_rows", lambda *_: None)
    monkeypatch.setattr(preparation, "write_advance", lambda spec: advance.write_advance(spec))
    spec = one_row(WITH_SHORTCUT[name])
    assert_agrees(plan_of(spec.arithmetic, 1, 600, 150), generated(spec.arithmetic, "gauss40", 1, 600, 150), spec)


@pytest.mark.parametrize("name", ["e4m3", "bf16"])
@pytest.mark.parametrize("column", [0, 70, 149])
def test_the_general_way_takes_over_at_any_panel(name, column):
    spec = one_row(WITH_SHORTCUT[name])
    operands = generated(spec.arithmetic, "gauss40", 1, 600, 150)
    operands.b[300, column] = spec.arithmetic.b.nan_code
    assert_agrees(plan_of(spec.arithmetic, 1, 600, 150), operands, spec)


@pytest.mark.parametrize("name", WITH_SHORTCUT)
def test_special_factors_beside_any_c(name):
    spec = one_row(WITH_SHORTCUT[name])
    fmt, sign = spec.arithmetic.a, 1 << spec.arithmetic.a.bits - 1
    magnitudes = [0, 1, 1 << fmt.fraction_bits, fmt.bias << fmt.fraction_bits, fmt.largest_code, fmt.largest_code + 1]
    factors = np.array([*magnitudes, sign, sign | 3], fmt.code_dtype)
    c = every_binade()[np.r_[0:2606:13, 1303], None, None]
    assert_each_agrees(spec, factors[:, None], factors[None], c)


def test_c_takes_the_largest_sum_past_32_bits():
    a, b = np.full((1, 16), 1.99, BF16.dtype), (np.full((16, 2), 1.99) * [1, -1]).astype(BF16.dtype)
    c = np.linspace(-1.999, 1.999, 41, dtype=np.float32)[:, None, None]
    assert_each_agrees(one_row(HOPPER_BF16), *map(codes, (a, b, c)))


@pytest.mark.parametrize("large", range(21, 29))
def test_a_tiny_bf16_factor_beside_a_large_one(large):
    """The shortcut misjudges the exponent of a zero or subnormal, which must then never be the largest."""
    rng, exponents = np.random.default_rng(large), np.arange(-108, -94)[:, None, None]
    a, b = (
        rng.uniform(1, 1.99, (len(exponents), 6, 16)) * 2.0**-50,
        rng.uniform(-2, 2, (16, 6)) * 2.0 ** (exponents + 50),
    )
    a[..., 1:] *= 2.0 ** -rng.integers(0, 16, 15)
    a[:, :3, 5], b[:, 5, :3] = 0, 0
    a[:, 1, 5], b[:, 5, 1] = 3 * 2.0**-132, 3 * 2.0**-132
    a[:, 3:, 5], b[:, 5, 3:] = 2.0**large, 2.0**large
    assert_each_agrees(
        one_row(HOPPER_BF16), *(codes(x.astype(BF16.dtype)) for x in (a, b)), np.zeros((1, 1), np.uint32)
    )


@pytest.mark.parametrize("name", ["e4m3", "bf16"])
def test_it_compiles_for_arm64(name):
    spec = one_row(WITH_SHORTCUT[name], Target("aarch64-unknown-linux-gnu", "generic"))
    assert spec.has_shortcut
    assert compiler.object_code(advance.write_advance(spec), "kernel")[18:20] == b"\xb7\x00"
