"""What `matmul` and `scaled_mm` never ask for, against the Fraction oracle: other stages, steps and outputs."""

import numpy as np
import pytest

from mmaemu import generators, reference
from mmaemu.arithmetic.epilogue import ADD_BIAS, ADD_TOTAL, AddScaledBias, Epilogue, MultiplyAdd, RoundTo
from mmaemu.arithmetic.formats import BF16, FP16, FP32
from mmaemu.arithmetic.order import Order
from mmaemu.arithmetic.steps import Aligned, Arithmetic, FmaChain
from mmaemu.cpu import backend as cpu
from mmaemu.plans.matmul import Operands, Plan
from tests.support import oracle
from tests.support.cpu_cases import codes
from tests.support.instructions import instruction

FP8, HALF = (instruction("hopper", name).arithmetic for name in ("e4m3", "fp16"))
on_the_host = pytest.mark.parametrize("backend", [reference, cpu], ids=["reference", "cpu"])


def awkward_floats():
    """float32 codes on and beside the ties of both 16-bit formats, at both ends of their ranges, and special values."""
    ties = [1 + 2.0**-8, 1 + 3 * 2.0**-8, 1 + 2.0**-11, 1 + 3 * 2.0**-11, 2.0**-25, 3 * 2.0**-25, 2.0**-134, 65520]
    exact = codes(np.array([*ties, (2 - 2.0**-8) * 2.0**127, np.inf], np.float32))
    magnitudes = np.concatenate([exact - 1, exact, exact + 1, np.zeros(1, np.uint32)])
    return np.concatenate([magnitudes, magnitudes | 1 << 31])


@on_the_host
@pytest.mark.parametrize("out", [BF16, FP16, FP32], ids=str)
def test_without_products_c_is_converted_unless_it_has_the_outputs_format(backend, out):
    c = awkward_floats()
    empty = np.zeros((len(c), 0), np.uint8)
    got = backend.run(Plan(FP8, (), 1, len(c), Order(0, 1), out), Operands(empty[:1], empty.T, c))
    converted = [oracle.encode(oracle.ieee_sum([oracle.decode(code, "fp32")], out.name), out.name) for code in c]
    assert got[0].tolist() == (c.tolist() if out == FP32 else converted)


@on_the_host
@pytest.mark.parametrize("fmt", [BF16, FP16], ids=str)
def test_round_to_rounds_before_the_next_stage(backend, fmt):
    values, zeros = awkward_floats(), np.zeros((1, 1), np.uint16)
    ending = (ADD_BIAS, RoundTo(fmt), MultiplyAdd("result"))
    plan = Plan(HALF, (), 1, len(values), Order(1, 1), FP32, Epilogue(ending=ending), FP32)
    operands = Operands(zeros, zeros.repeat(len(values), 1), bias=values, scale_result=codes(np.float32([0.75])))
    rounded = (oracle.ieee_sum([0.0, oracle.decode(code, "fp32")], fmt.name) for code in values)
    want = [oracle.encode(oracle.ieee_sum([value * 0.75]), "fp32") for value in rounded]
    assert backend.run(plan, operands)[0].tolist() == want


def check_against(value_of, backend, plan, operands):
    """`value_of(products, column)` is the oracle's output."""
    want = [
        oracle.encode(value_of(oracle.products_of(plan.arithmetic, operands.a[i], operands.b[:, j]), j), "fp32")
        for i, j in np.ndindex(plan.shape)
    ]
    assert backend.run(plan, operands).ravel().tolist() == want


@on_the_host
@pytest.mark.parametrize("before", [False, True])
def test_round_to_within_a_promotion(backend, before):
    arithmetic = Arithmetic(Aligned(8, 25, floor=-133), FP16, FP16, FP32)
    stages = (RoundTo(BF16), ADD_TOTAL)[:: 1 if before else -1]
    plan = Plan(arithmetic, (), 3, 4, Order(70, 70, run=24), FP32, Epilogue(stages))

    def promote(chain, _, total):
        if before:
            return oracle.add(oracle.ieee_sum([chain], "bf16"), total)
        return oracle.ieee_sum([oracle.add(chain, total)], "bf16")

    a, b, _ = map(codes, generators.make("gauss40", 3, 70, 4, "fp16"))
    check_against(
        lambda terms, _: oracle.part_sum(arithmetic, terms, range(70), 0.0, 24, promote), backend, plan, Operands(a, b)
    )


@on_the_host
@pytest.mark.parametrize("fused", [False, True])
def test_a_scaled_bias(backend, fused):
    a, b, c = map(codes, generators.make("gauss40", 3, 5, 20, "fp16"))
    scale = np.float32(1.7)
    stage = AddScaledBias() if fused else MultiplyAdd(addend="scaled bias")
    plan = Plan(HALF, (), 3, 20, Order(5, 5), FP32, Epilogue(ending=(stage,)), FP32)

    def value_of(products, column):
        bias = oracle.decode(c[0, column], "fp32") * float(scale)
        return oracle.add(oracle.chain(HALF, products, 0.0), bias if fused else oracle.ieee_sum([bias]))

    check_against(value_of, backend, plan, Operands(a, b, bias=c[0], scale_result=codes(scale[None])))


@on_the_host
@pytest.mark.parametrize("block", [1, 8])
@pytest.mark.parametrize("exponent", [0, -70, -80, 63], ids=["ordinary", "subnormal", "underflow", "overflow"])
def test_a_chain_of_fmas_on_float32(backend, block, exponent):
    arithmetic, rng = Arithmetic(FmaChain(block), FP32, FP32, FP32), np.random.default_rng(0)
    a, b = (codes(np.ldexp(rng.standard_normal(shape, np.float32), exponent)) for shape in ((3, 11), (11, 5)))
    plan = Plan(arithmetic, (), 3, 5, Order(11, 11), FP32)
    check_against(lambda products, _: oracle.chain(arithmetic, products, 0.0), backend, plan, Operands(a, b))
