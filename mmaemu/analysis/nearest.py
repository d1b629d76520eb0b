"""The candidate with the fewest wrong outputs, where none is right in all."""

from typing import NamedTuple

import numpy as np

from mmaemu.analysis.matches import is_far
from mmaemu.analysis.search import Candidate, Search, Trial
from mmaemu.arrays.host import Array, differs
from mmaemu.dispatch import execute

SAMPLE = 16  # outputs on which every candidate is tried first, and again after each full pass
FEWEST_PASSES, MOST_PASSES = 3, 12


class Attempt(NamedTuple):
    """A whole output, and in how many places it differs from the observed one."""

    differing: int
    output: Array
    candidate: Candidate


def nearest(trials: list[Trial], observed: Array, backend: str, budget: float | None) -> Attempt:
    """Run the candidate with the fewest known mistakes, try the others where it goes wrong, and repeat.

    No single output rules a candidate out, since it may be the corrupt one. A candidate leaves once its known mistakes
    are as many as all those of the best so far.
    """
    known = {candidate: 0 for trial in trials for candidate in trial.candidates}
    seen = np.empty(0, np.intp)
    rng = np.random.default_rng(0)
    fresh = np.unique(rng.integers(observed.size, size=SAMPLE))
    best = None
    for passes in range(1, MOST_PASSES + 1):
        for operands, candidates in trials:
            if len(fresh) and (waiting := [each for each in candidates if each in known]):
                wrong = Search(operands, observed, backend).wrong_at(waiting, np.unravel_index(fresh, observed.shape))
                for candidate, count in zip(waiting, wrong.sum(axis=1).tolist(), strict=True):
                    known[candidate] += count
        seen = np.union1d(seen, fresh)
        if best:
            known = {candidate: count for candidate, count in known.items() if count < best.differing}
        if not known:
            break
        leader = min(known, key=known.__getitem__)
        del known[leader]
        operands = next(trial.operands for trial in trials if leader in trial.candidates)
        output = execute(leader.plan, operands, backend).view(observed.dtype)
        mistakes = np.flatnonzero(differs(output, observed))
        if best is None or len(mistakes) < best.differing:
            best = Attempt(len(mistakes), output, leader)
        spent = budget is not None and passes >= FEWEST_PASSES and passes * leader.plan.products > budget
        if best.differing <= 1 or is_far(best.differing, observed.size) or spent:
            break
        fresh = np.setdiff1d(rng.choice(mistakes, min(len(mistakes), SAMPLE), replace=False), seen)
        known = {candidate: count for candidate, count in known.items() if count < best.differing}
    assert best
    return best
