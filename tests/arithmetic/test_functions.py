"""The special-function unit against an H100, and each engine of formulas against NumPy's."""

import ctypes
from pathlib import Path

import numpy as np
import pytest

from mmaemu.arithmetic import functions, sfu
from mmaemu.arithmetic.codes import OnCodes, converted
from mmaemu.arithmetic.formats import BF16, E4M3, E5M2, FP16, FP32
from mmaemu.conformance import function_jobs, run_jobs
from mmaemu.conformance.functions import FUNCTIONS, sweep
from mmaemu.cpu.jit.compiler import address_of
from mmaemu.cpu.jit.expressions import inline
from mmaemu.cpu.jit.function import Function
from mmaemu.cpu.jit.target import X86_LEVELS, native_target, x86_level
from mmaemu.cpu.jit.values import U32
from mmaemu.cuda import nvrtc
from mmaemu.cuda.driver import device_info
from mmaemu.reference.expressions import evaluate

H100 = np.load(Path(__file__).parents[1] / "data" / "h100_sfu.npz")
INPUTS = H100["x"][: len(H100["x"]) // 32 * 32]
LEVELS = [level for level, (_, features) in X86_LEVELS.items() if all(map(native_target().has, features))]


def on_bits(formula):
    return OnCodes(formula, (FP32,), FP32)


@pytest.mark.parametrize("name", ["ex2", "rcp", "rsqrt", "lg2"])
def test_the_unit_returns_an_h100s_bits(name):
    np.testing.assert_array_equal(evaluate(on_bits(getattr(sfu, name)), H100["x"]), H100[name])


def test_lg2_just_below_one_is_negated_by_ones_complement():
    x = np.array([0x3F7FFFFF, 0x3F7FFFFE, 0x3F7FFD5C, 0x3F02D7B3], np.uint32)
    assert evaluate(on_bits(sfu.lg2), x).tolist() == [0xB24B4000, 0xB3D38800, 0xB87388D0, 0xBF77E346]


@pytest.mark.parametrize(("formula", "exact"), [(functions.sinf, np.sin), (functions.cosf, np.cos)])
def test_huge_angles_are_reduced_exactly(formula, exact):
    x = np.geomspace(1e5, 3e38, 2000, dtype=np.float32) * np.float32([1, -1] * 1000)
    want = exact(x.astype(np.float64)).astype(np.float32)
    assert np.abs(evaluate(formula, x).view(np.int32) - want.view(np.int32)).max() <= 2


@pytest.mark.parametrize("level", [None, *LEVELS[:2]])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_compiled_formulas_equal_the_reference(name, level):
    target, formula = x86_level(level) if level else native_target(), on_bits(FUNCTIONS[name][0])
    f, vector = Function(target, 3), U32.times(target.vector_bytes // 4 * (2 if name == "expf" else 1))
    source, out, size = f.parameters
    for at in f.range(0, size, vector.size):
        f.store(inline(formula, f.load(vector, source + at)), out + at)
    got = np.empty_like(INPUTS)
    ctypes.CFUNCTYPE(*[ctypes.c_int64] * 4)(address_of(f))(INPUTS.ctypes.data, got.ctypes.data, got.nbytes)
    np.testing.assert_array_equal(got, evaluate(formula, INPUTS))


@pytest.mark.parametrize("fmt", [BF16, FP16, E4M3, E5M2])
def test_conversions_round_as_ml_dtypes_does(fmt):
    x = (np.arange(1 << 20, dtype=np.uint32)[:, None] << 12 | np.uint32([0, 1])).ravel().view(np.float32)
    with np.errstate(all="ignore"):
        x = x[~np.isnan(x)]
        want = x.astype(fmt.dtype)
    got = evaluate(OnCodes(converted, (FP32,), fmt), x.view(np.uint32))
    np.testing.assert_array_equal(got, want.view(fmt.code_dtype))
    if fmt != E4M3:
        widened = evaluate(OnCodes(converted, (fmt,), FP32), got)
        np.testing.assert_array_equal(widened, want.astype(np.float32).view(np.uint32))


@pytest.mark.parametrize("name", ["lg2.approx", "sinf"])
def test_formulas_compile_as_cuda(name):
    pytest.importorskip("cuda.bindings.nvrtc")
    assert nvrtc.compile_cubin(sweep(name).source, 75)[0]


@pytest.mark.gpu
def test_each_function_equals_the_cards_on_every_input():
    if device_info().arch != 90:
        pytest.skip("the formulas are Hopper's")
    assert [check.problem for check in run_jobs(function_jobs(0)) if not check.passed] == []
