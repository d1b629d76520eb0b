"""Trying candidates on one observed output, and reporting those that match or the nearest."""

from collections.abc import Iterable

import numpy as np

from mmaemu.analysis.matches import Match, Matches, Nearest, is_far, simplest_first
from mmaemu.analysis.nearest import nearest
from mmaemu.analysis.search import Candidate, Search, Trial
from mmaemu.arithmetic.formats import BF16, FP16, FP32
from mmaemu.arrays.host import Array, differs
from mmaemu.runtime.floatmode import ieee_defaults


class Inquiry:
    """One observed output, and all that has been tried on it."""

    def __init__(
        self, observed: Array, trials: list[Trial], axes: tuple[bool, bool], backend: str, budget: float | None
    ) -> None:
        """`axes` says whether the output has rows and columns, which it lacks where a or b is a vector."""
        plan = trials[0].candidates[0].plan
        self.shape = (*plan.batch, *[plan.m] * axes[0], *[plan.n] * axes[1])
        if observed.shape != self.shape:
            raise ValueError(f"observed has shape {observed.shape}, but a times b has shape {self.shape}")
        self.observed, self.backend, self.budget = observed.reshape(plan.shape), backend, budget
        self.trials: list[Trial] = []
        self.outputs: list[tuple[Match, Array]] = []
        self.matches = Matches((), observed.size, 0, ())
        self.add(trials)

    def add(self, trials: Iterable[Trial]) -> None:
        for trial in trials:
            confirmed, undecided = self._search(trial, self.observed)
            self.matches += confirmed
            self.matches.undecided += undecided
            self.matches.tried += sum(len(candidate.spellings) for candidate in trial.candidates)
            self.trials.append(trial)

    def add_output(self, match: Match, output: Array) -> None:
        output = output.reshape(self.observed.shape)
        self.outputs.append((match, output))
        self.matches += [] if differs(output, self.observed).any() else [match]
        self.matches.tried += 1

    def result(self) -> Matches:
        self.matches.sort(key=simplest_first)
        if not self.matches:
            self.matches.nearest = near = self._nearest()
            self.matches.advice = _advice(self.observed, near.differing)
        return self.matches

    def _search(self, trial: Trial, output: Array) -> tuple[list[Match], list[Match]]:
        confirmed, undecided = Search(trial.operands, output, self.backend).run(trial.candidates, self.budget)
        return _spellings(confirmed), _spellings(undecided)

    def _nearest(self) -> Nearest:
        with ieee_defaults(), np.errstate(all="ignore"):
            differing, output, candidate = nearest(self.trials, self.observed, self.backend, self.budget)
            matches = _spellings([candidate])
            if not is_far(differing, output.size):  # others may give the very same bits
                twins = (match for trial in self.trials for match in self._search(trial, output)[0])
                matches = sorted(dict.fromkeys([*twins, *matches]), key=simplest_first)
            for match, other in self.outputs:
                if (count := int(differs(other, self.observed).sum())) < differing:
                    differing, output, matches = count, other, [match]
            at = int(np.argmax(differs(output, self.observed)))
            first = tuple(map(int, np.unravel_index(at, self.shape)))
            return Nearest(matches, differing, first, float(self.observed.flat[at]), float(output.flat[at]))


def _spellings(candidates: list[Candidate]) -> list[Match]:
    return sorted((match for candidate in candidates for match in candidate.spellings), key=simplest_first)


def _advice(observed: Array, differing: int) -> str:
    for narrower in (BF16, FP16):
        with np.errstate(all="ignore"):
            if observed.dtype == FP32.dtype and (observed.astype(narrower.dtype) == observed).all():
                return f"Every output fits {narrower.dtype_name}. If the GPU returned that dtype, pass it as that."
    if not is_far(differing, observed.size):
        return ""
    return "Check that b is [K, N] and that no scale, bias or c is missing. An ordinary float32 matmul matches nothing."
