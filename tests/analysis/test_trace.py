import json
import math
from dataclasses import replace
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mmaemu
from mmaemu import generators
from tests.support.instructions import COVERING_INSTRUCTIONS

A, B, C = generators.make("gauss40", 3, 70, 4)


@pytest.mark.parametrize("instruction", COVERING_INSTRUCTIONS, ids=str)
@settings(max_examples=6)
@given(st.sampled_from(generators.NAMES), st.integers(0, 150), st.sampled_from([None, 32, 96]), st.integers(1, 3))
def test_a_trace_ends_on_matmuls_bits_and_accounts_for_all_the_error(instruction, name, k, promote_every, split_k):
    arithmetic = instruction.arithmetic
    a, b, c, scales = generators.for_arithmetic(name, arithmetic, 6, k, 6)
    options = {"preset": instruction.preset, "acc_dtype": arithmetic.acc.dtype, "block_scales": scales, "c": c}
    options |= {"in_format": (arithmetic.a, arithmetic.b), "promote_every": promote_every, "split_k": split_k}
    want = mmaemu.matmul(a, b, **options, backend="reference").view(arithmetic.acc.code_dtype)
    trace = mmaemu.trace(a, b, 5, -2, **options)
    assert trace.bits == want[5, -2]
    assert not trace.stages or replace(trace, value=trace.stages[-1].result).bits == trace.bits
    assert len(str(trace).splitlines()) == len(trace.stages) + 3
    assert trace.window()
    json.dumps(trace.to_dict())
    if math.isfinite(trace.value):
        lost = sum(Fraction(s.result) - sum(Fraction(term.value) for term in s.terms) for s in trace.stages)
        assert float(Fraction(trace.value) - lost) == trace.exact


def test_the_table_and_the_picture():
    a = np.array([[16, 2**-6, -1.125]], ml_dtypes.float8_e4m3fn)
    b = np.array([[16], [2**-6], [0.125]], ml_dtypes.float8_e4m3fn)
    trace = mmaemu.trace(a, b, 0, 0)
    (stage,) = trace.stages
    assert (stage.exponent, stage.grid, stage.bits_dropped, stage.cut, stage.rounded) == (8, -5, 2, 2**-6 - 2**-12, 0)
    assert trace.window().splitlines()[1:] == [
        "k=0    + 1.............|.......  256.0",
        "k=1    + ..............|......x  0.000244140625",
        "k=2    - ...........1..|x......  -0.140625",
        "sum    + .11111111111..|.......  255.875",
        "result + .11111111111..|.......  255.875",
    ]


def test_batches_and_vectors():
    want = mmaemu.trace(A, B, 1, 2, C).value
    assert mmaemu.trace(np.stack([A[::-1], A]), B, 1, 2, C, batch=1).value == want
    assert mmaemu.trace(A[1], B, 0, 2, C[1]).value == mmaemu.trace(A, B[:, 2], 1, 0, C[:, 2]).value == want


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: mmaemu.trace(A.view("u1"), B.view("u1"), 0, 0, in_format="fp4", preset="B200"), ValueError, "unpack"),
        (lambda: mmaemu.trace(A, B, 3, 0), ValueError, "no output"),
        (lambda: mmaemu.trace(A, B, 0.0, 0), TypeError, "integers"),
        (lambda: mmaemu.trace(A[None], B, 0, 0), ValueError, "batch must hold 1"),
        (lambda: mmaemu.trace(A, B, 0, 0).window(3), ValueError, "stages 0 to 2"),
        (lambda: mmaemu.trace(A, B, 0, 0, preset=[]), TypeError, "preset must be"),
        (lambda: mmaemu.trace(*[np.broadcast_to(A[0, 0], (1 << 21, 1 << 21))[:, :]] * 2, 0, 0), ValueError, "limit"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
