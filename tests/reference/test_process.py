"""What the reference asks of its process: little memory, no particular floating-point mode, and no heavy imports."""

import subprocess
import sys
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

import mmaemu
from mmaemu import generators, reference
from mmaemu.arithmetic.formats import BF16, E8M0, FORMATS
from mmaemu.runtime import floatmode
from mmaemu.testing import assert_bitwise_equal
from tests.support.float_modes import flush_to_zero, rounding_upward
from tests.support.instructions import instruction


def one_unit(fmt, step):
    return instruction(mmaemu.Preset("custom", mmaemu.Unit(fmt, step)), fmt)


@pytest.mark.parametrize(
    ("batch", "m", "k", "n"),
    [
        ((), 2048, 1 << 20, 24576),
        ((), 1, 1 << 28, 1),
        ((), 1, 4096, 1 << 24),
        ((), 1 << 24, 4096, 1),
        ((4096, 4096), 1, 4096, 1),
    ],
)
@pytest.mark.parametrize(
    "each",
    [instruction("hopper", "e4m3"), one_unit("tf32", mmaemu.Exact(1)), one_unit("bf16", mmaemu.Staged(64))],
    ids=str,
)
def test_scratch_memory_stays_small_at_any_size(monkeypatch, each, batch, m, k, n):
    """Sizes far beyond what could finish, stopped after a few blocks: every later patch is like the first."""

    class EnoughError(Exception):
        pass

    def a_few_steps(*arguments):
        if next(steps, None) is None:
            raise EnoughError
        return block_step(*arguments)

    steps, block_step = iter(range(3)), reference.matmul.block_step
    monkeypatch.setattr(reference.matmul, "block_step", a_few_steps)
    one = np.ones((), each.arithmetic.a.dtype)
    a, b = np.broadcast_to(one, (*batch, m, k)), np.broadcast_to(one, (k, n))
    tracemalloc.start()
    try:
        with pytest.raises(EnoughError):
            each.multiply(a, b, promote_every=k // 2, split_k=2)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak - 4 * np.prod([*batch, m, n]) < 128 << 20


@pytest.mark.parametrize("mode", [flush_to_zero, rounding_upward])
def test_the_callers_float_mode_is_neither_felt_nor_changed(mode):
    def everything():
        for each in (
            instruction("hopper", "bf16"),
            instruction("cdna1", "bf16"),
            instruction("ada", "e5m2", acc="fp16"),
        ):
            for name in ("gauss40", "underflow"):
                case = generators.for_arithmetic(name, each.arithmetic, 8, 100, 8)
                yield each.multiply(*case, promote_every=32)
                yield mmaemu.quantize(case.c, "bf16", 0.3)

    want = list(everything())
    with mode():
        got = list(everything())
        assert not floatmode.is_default()
    for pair in zip(got, want, strict=True):
        assert_bitwise_equal(*pair)


@pytest.mark.parametrize("mode", [flush_to_zero, rounding_upward])
def test_tables_do_not_remember_the_mode_that_they_were_made_in(mode):
    every_byte = np.arange(256, dtype=np.uint8)
    for fmt in (fmt for fmt in FORMATS.values() if fmt.size == 1):
        unused = replace(fmt)
        with mode():
            unused.decode(every_byte)
        assert_bitwise_equal(unused.decode(every_byte), fmt.decode(every_byte))
    assert E8M0.decode(every_byte)[0] == 2.0**-127


@pytest.mark.parametrize("mode", [flush_to_zero, rounding_upward])
def test_trace_and_identify_do_not_feel_the_mode(mode):
    a, b = np.array([[2.0**-70, 2.0**-75]], BF16.dtype), np.array([[2.0**-70], [2.0**-70]], BF16.dtype)
    large = np.array([[2.0**50]], BF16.dtype)
    scaled = np.float32([[2.0**100]]) * np.float32(1e-39)
    with mode():
        trace = mmaemu.trace(a, b, 0, 0)
        bits, matches = trace.bits, mmaemu.identify(large, large, scaled, scale=1e-39, presets="hopper")
    assert (bits, trace.value, len(matches)) == (0x210, 2.0**-140 + 2.0**-145, 1)


@pytest.mark.filterwarnings("error")
def test_numpys_error_settings_are_not_felt():
    each = instruction("hopper", "bf16")
    with np.errstate(all="raise"):
        for name in generators.NAMES:
            result = each.multiply(*generators.for_arithmetic(name, each.arithmetic, 8, 40, 8))
            assert_bitwise_equal(mmaemu.quantize(result, "fp16"), mmaemu.quantize(result.copy(), "fp16"))


def test_the_reference_and_its_test_tools_import_nothing_heavy():
    script = """
import sys, mmaemu, mmaemu.testing
from mmaemu import generators
a, b, c = generators.make("gauss40", 4, 64, 4)
d = mmaemu.matmul(mmaemu.quantize(a, "e5m2"), b, c, backend="reference")
mmaemu.testing.assert_bitwise_equal(d, d)
print(*{"torch", "numba", "llvmlite", "cuda", "cupy", "jax", "dask", "hypothesis", "rich"} & set(sys.modules))
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout == "\n"
