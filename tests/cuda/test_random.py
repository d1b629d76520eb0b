"""Random plans and random custom presets on the GPU, against the reference."""

import numpy as np
import pytest
from hypothesis import given, reject, settings
from hypothesis import strategies as st

import mmaemu
from mmaemu import cuda, reference
from mmaemu.arithmetic.formats import FP32
from mmaemu.arithmetic.order import Order
from mmaemu.arithmetic.steps import Arithmetic, FmaChain
from mmaemu.plans.matmul import Operands, Plan
from mmaemu.testing import assert_bitwise_equal
from tests.support.cpu_cases import from_every_generator
from tests.support.instructions import EXHAUSTIVE, instruction, instructions_of
from tests.support.random_plans import calls
from tests.support.random_units import SEED, UNITS

pytestmark = pytest.mark.gpu


def assert_every_family_agrees(plan, operands):
    want = reference.run(plan, operands).view(plan.out.dtype)
    for family in cuda.families(plan.arithmetic) or ["cuda"]:
        try:
            got = cuda.run_from_host(plan, operands, family)
        except ValueError as error:
            if "on a GPU" in str(error):  # one of the stated limits
                reject()
            raise
        assert_bitwise_equal(got.view(plan.out.dtype), want, names=(family, "the reference"))


@settings(max_examples=2000 if EXHAUSTIVE else 200)
@given(call=calls())
def test_any_plan(call):
    assert_every_family_agrees(*call)


@pytest.mark.parametrize("kind", UNITS)
@settings(max_examples=25 if EXHAUSTIVE else 5)
@given(data=st.data(), m=st.sampled_from([2, 19]), seed=SEED)
def test_custom_presets(kind, data, m, seed):
    each = data.draw(st.sampled_from(instructions_of(mmaemu.Preset("custom", data.draw(UNITS[kind])))))
    k = 2 * each.arithmetic.step.block + 1
    assert_every_family_agrees(*from_every_generator(each.arithmetic, m, k, 9, seed))


@pytest.mark.parametrize("pair", [("e4m3", "e4m3"), ("e4m3", "e5m2")], ids="_".join)
@pytest.mark.parametrize(("block", "bits"), [(16, 8), (32, 11), (32, 14)])
def test_custom_presets_that_the_fast_families_serve(block, bits, pair):
    preset = mmaemu.Preset("custom", mmaemu.Unit(pair, mmaemu.Aligned(block, bits, result_bits=bits)))
    arithmetic = instruction(preset, *pair).arithmetic
    assert {"tensor", "fma"} <= set(cuda.families(arithmetic))
    assert_every_family_agrees(*from_every_generator(arithmetic, 19, 200, 21))


@pytest.mark.parametrize("step", [FmaChain(1), FmaChain(8), mmaemu.Exact(2)], ids=str)
def test_float32_operands_keep_all_their_bits(step):
    rng = np.random.default_rng(0)
    a, b = (np.ldexp(rng.standard_normal(shape), rng.integers(-80, 3, shape)) for shape in ((19, 45), (45, 21)))
    a[0], b[:, 0] = a[0] * 2.0**-70, b[:, 0] * 2.0**-62  # a sum that is subnormal
    plan = Plan(Arithmetic(step, FP32, FP32, FP32), (), 19, 21, Order(45, 45), FP32)
    assert_every_family_agrees(plan, Operands(*(each.astype(np.float32).view(np.uint32) for each in (a, b))))
