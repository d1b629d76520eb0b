"""How the host hands epilogues, turns and steps to the kernels, and refuses those they lack. No GPU is needed."""

from collections import namedtuple
from dataclasses import replace
from itertools import accumulate

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mmaemu.arithmetic.epilogue import ADD_BIAS, ADD_TOTAL, Epilogue, MultiplyAdd, RoundTo
from mmaemu.arithmetic.formats import BF16, E4M3, FP32
from mmaemu.arithmetic.order import Order, Turn
from mmaemu.cuda.call import plan_program
from mmaemu.cuda.kernels.add_parts import DEEPEST, MOST_TURNS, in_launches
from mmaemu.cuda.kernels.epilogue import in_rounds
from mmaemu.cuda.methods import METHODS, kernels_of
from mmaemu.cuda.source import kernel_source
from mmaemu.cuda.views import row_major
from mmaemu.library.scaling import Scaling, epilogue_of
from mmaemu.plans.matmul import FAMILIES, Operands, Plan
from tests.support import ROOT
from tests.support.instructions import instruction
from tests.support.launches import NO_GPU, without_a_driver

HOPPER_FP8 = instruction("hopper", "e4m3").arithmetic


def sums_by(turns, parts):
    stack = []
    for part, additions in turns:
        stack.append(parts[part])
        for _ in range(additions):
            stack[-2:] = [tuple(stack[-2:])]
    return stack


@st.composite
def any_turns(draw):
    parts, eagerness = draw(st.integers(1, 400)), draw(st.sampled_from([0.02, 0.5, 0.98]))
    rng, depth, turns = np.random.default_rng(draw(st.integers(0, 99))), 0, []
    for left, part in zip(reversed(range(parts)), rng.permutation(parts), strict=True):
        additions = min(rng.geometric(1 - eagerness) - 1, depth) if left else depth
        depth += 1 - additions
        turns.append(Turn(int(part), int(additions)))
    return turns


@given(any_turns())
def test_any_turns_are_fitted_into_launches_that_add_the_same_pairs(turns):
    parts = list(range(len(turns)))
    want = sums_by(turns, parts)
    for launch in in_launches(turns):
        assert len(launch) <= MOST_TURNS
        assert max(accumulate((1 - additions for _, additions in launch))) <= DEEPEST
        (parts[launch[0].part],) = got = sums_by(launch, parts)
    assert got == want


@pytest.mark.parametrize("order", ["together", "a_first", "b_first"])
@pytest.mark.parametrize("addend", ["+0", "-0", "bias", "reduce"])
def test_a_librarys_ending_takes_one_round(order, addend):
    ending = epilogue_of(Scaling(order, addend=addend), has_bias=True, scales_result=True).ending
    assert [tuple(slots.values()) for slots in in_rounds(ending)] == [ending]


def planned(epilogue, run=None, k=64, out=FP32, **arrays):
    plan = Plan(HOPPER_FP8, (), 2, 3, Order(k, 64, run=run), out, epilogue, bias=FP32)
    shapes = Operands((2, k), (k, 3), **arrays)
    layouts = [shape and (shape, row_major(shape)) for shape in shapes]
    return plan_program(plan, layouts, (True, True), lambda job: kernels_of("plain", HOPPER_FP8, 90)[0], NO_GPU)


@pytest.mark.parametrize(
    ("epilogue", "message"),
    [
        (Epilogue(ending=(ADD_TOTAL,)), "know no addend like total"),
        (Epilogue(ending=(RoundTo(E4M3),)), "know no rounding like round to e4m3"),
        (Epilogue(ending=("a new stage",)), "know no stage like a new stage"),
        (Epilogue(ending=(ADD_BIAS,) * 17), "at most 16"),
        (Epilogue(ending=(MultiplyAdd("ab"),)), "which the call lacks"),
        (Epilogue(promotion=(ADD_BIAS, ADD_TOTAL)), "cannot promote with"),
    ],
)
def test_an_epilogue_that_the_kernels_cannot_execute_is_refused(monkeypatch, epilogue, message):
    without_a_driver(monkeypatch)
    with pytest.raises(ValueError, match=message):
        planned(epilogue, run=32, bias=(3,))


@pytest.mark.parametrize(("out", "kernel"), [(FP32, "copy_codes"), (BF16, "add_parts")])
def test_with_no_products_c_is_copied_only_into_its_own_format(monkeypatch, out, kernel):
    without_a_driver(monkeypatch)
    assert [launch.function for launch in planned(Epilogue(), k=0, out=out, c=(2, 3)).launches] == [kernel]


def test_every_matmul_file_has_its_record_and_every_family_a_method():
    files = (ROOT / "mmaemu/cuda/kernels").glob("*.cu")
    assert {path.stem for path in files if "MATMUL_KERNEL" in path.read_text()} == set(METHODS)
    assert {method.family for method in METHODS.values()} == set(FAMILIES)
    with pytest.raises(ValueError, match="needs its rank"):
        replace(METHODS["plain"], family="new")


def test_a_step_that_the_kernels_lack_is_refused():
    new = replace(HOPPER_FP8, step=namedtuple("NewStep", "block")(32))
    with pytest.raises(AssertionError, match="NewStep"):
        kernel_source(kernels_of("plain", new, 90)[0])
