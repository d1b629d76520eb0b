"""Tracing and searching follow every plan, not only `matmul`'s."""

import math
from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings

import mmaemu
from mmaemu import generators, reference
from mmaemu.analysis import sieve
from mmaemu.analysis.search import Candidate, Search
from mmaemu.analysis.tracing import trace_plan
from mmaemu.analysis.windows import operands_at, plan_at
from mmaemu.arithmetic.order import Order
from tests.support.cpu_cases import codes
from tests.support.random_plans import calls

M, K, N = 5, 640, 6
A, B, C = generators.make("gauss40", M, K, N)
RNG = np.random.default_rng(0)
SCALES = {
    "tensor": (RNG.random(1, np.float32), RNG.random(1, np.float32)),
    "rows": (RNG.random((M, 1), np.float32), RNG.random((1, N), np.float32)),
    "blocks": (RNG.random((M, K // 128), np.float32), RNG.random((K // 128, 1), np.float32)),
}


def planned(monkeypatch, scales, **options):
    """The plan and the codes that `scaled_mm` hands to a backend."""
    received, run = [], reference.run
    with monkeypatch.context() as patch:
        patch.setattr(reference, "run", lambda *call: received.append(call) or run(*call))
        defaults = {"out_dtype": np.float32, "split_k": 1, "backend": "reference"}
        mmaemu.scaled_mm(A, B, *SCALES[scales], **defaults | options)
    return received[0]


def candidate(plan, family=None):
    return Candidate(plan, sieve.Chains.of(plan.order, plan.arithmetic.step.block), family)


LIBRARY_CALLS = [
    ("tensor", {"split_k": 3, "bias": C[0].astype(np.float16), "out_dtype": np.float16}),
    ("rows", {"use_fast_accum": True}),
    ("blocks", {}),
    ("blocks", {"recipe": "deepgemm"}),
    ("tensor", {"recipe": "rtx4060", "preset": "ada", "split_k": 3}),
    ("tensor", {"recipe": "rtx4060-pairwise", "preset": "ada", "split_k": 5}),
]


@pytest.mark.parametrize(("scales", "options"), LIBRARY_CALLS)
def test_a_trace_of_scaled_mm(monkeypatch, scales, options):
    plan, operands = planned(monkeypatch, scales, **options)
    trace = trace_plan(plan, operands, (3, 4))
    assert trace.bits == reference.run(plan, operands)[3, 4]
    assert trace.stages[-1].result == trace.value

    def along_k(scales):
        return np.repeat(scales.astype(float), K // len(scales))

    scale_a, scale_b = map(np.atleast_2d, SCALES[scales])
    factors = A[3].astype(float), B[:, 4].astype(float), along_k(scale_a[3 % len(scale_a)])
    terms = zip(*factors, along_k(scale_b[:, 4 % scale_b.shape[1]]), strict=True)
    bias = Fraction(float(options["bias"][4])) if "bias" in options else 0
    assert trace.exact == float(sum(math.prod(map(Fraction, term)) for term in terms) + bias)
    products = {term.name: term.value for stage in trace.stages if stage.action == "block" for term in stage.terms}
    assert [products[f"k={k}"] for k in range(K)] == list(factors[0] * factors[1])


@pytest.mark.parametrize(("scales", "options"), LIBRARY_CALLS)
def test_a_search_among_scaled_mms_plans(monkeypatch, scales, options):
    plan, operands = planned(monkeypatch, scales, **options)
    orders = [plan.order, Order.contiguous(K, 128, 2, 128), Order.dealt(K, 128, 2, 128), Order(K, K, run=128)]
    endings = [
        plan.epilogue,
        replace(plan.epilogue, ending=()),
        replace(plan.epilogue.mirrored(), columns=plan.epilogue.columns, rows=plan.epilogue.rows),
    ]
    plans = [replace(plan, order=order, epilogue=epilogue) for order in orders for epilogue in endings]
    observed = reference.run(plan, operands)
    confirmed, undecided = Search(operands, observed.view(plan.out.dtype), "reference").run(
        [*map(candidate, plans)], None
    )
    right = [each for each in plans if np.array_equal(reference.run(each, operands), observed)]
    assert ([each.plan for each in confirmed], undecided) == (right, [])
    assert 0 < len(right) < len(plans)


def test_a_family_with_an_ending_is_told_apart_by_its_inexact_sums(monkeypatch):
    """All add the same five chains, whose sizes differ so much that the tree shows."""
    plan, operands = planned(monkeypatch, "rows", bias=C[0])
    operands = operands._replace(a=codes(generators.make("finite_codes", M, K, N)[0]))
    arithmetic = replace(plan.arithmetic, step=mmaemu.Aligned(32, 25))
    trees = [Order(K, 128, 5), Order(K, 128, 5, pairwise=True), Order(K, 128, 5, groups=(2, 2))]
    family = [candidate(replace(plan, arithmetic=arithmetic, order=order), "same") for order in trees]
    for member in family:
        monkeypatch.setattr(Search, "_sieve", lambda self, candidates, picks: candidates)
        search = Search(operands, reference.run(member.plan, operands).view(np.float32), "reference")
        assert search.run(family, None) == ([member], [])


@settings(max_examples=40)
@given(call=calls())
def test_any_plan_in_a_window_in_the_sieve_and_in_a_trace(call):
    plan, operands = call
    want = reference.run(plan, operands)
    window = tuple(slice(size // 2, size + 3) for size in plan.shape)
    got = reference.run(plan_at(plan, want[window].shape), operands_at(plan, operands, window))
    assert np.array_equal(got, want[window])
    picks = np.unravel_index([0, want.size // 2, want.size - 1], plan.shape)
    for each in (plan, replace(plan, order=Order.contiguous(plan.k, 128, 2, plan.order.run))):
        with np.errstate(all="ignore"):
            (got,) = sieve.outputs([(each, candidate(each).chains)], operands_at(each, operands, picks))
        assert np.array_equal(got, reference.run(each, operands)[picks])
    assert trace_plan(plan, operands, (-1,) * want.ndim).bits == want.flat[-1]
