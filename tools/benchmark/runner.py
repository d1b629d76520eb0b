"""Checking runs for bits and then measuring them. A run that fails is recorded, and the others go on."""

import multiprocessing
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from benchmark import probes, timing
from benchmark.calls import Repeat, make_repeat
from benchmark.gpu import Gpu
from benchmark.libraries import Library, UnavailableError, library_for
from benchmark.operands import make_operands
from benchmark.peer import Peer
from benchmark.problems import Problem, Run
from benchmark.samples import Sample, reference_sample
from mmaemu.plans.matmul import Operands

Figures = dict[str, Any]  # always has "status": "ok", "mismatch", "failed" or "skipped"


class MismatchError(Exception):
    """One of our kernels gave wrong bits."""


@dataclass
class Runner:
    gpu: Gpu | None = None
    peer: Peer | None = None
    short: bool = False
    device_library: str | None = None
    samples: dict[Problem, Future[Sample]] = field(default_factory=dict)

    def measure(self, runs: Sequence[Run]) -> Iterator[dict[Run, Figures]]:
        """The figures of each heat: the runs that share their operands."""
        self._prepare(runs)
        heats: dict[Problem, list[Run]] = {}
        for run in dict.fromkeys(runs):
            heats.setdefault(run.problem.on_any_preset(), []).append(run)
        for heat in heats.values():
            yield Heat(self, heat).measure()

    def library(self, problem: Problem) -> Library:
        return library_for(problem.arrays, self.device_library)

    def put(self, problem: Problem) -> Operands[Any]:
        library = self.library(problem)
        return Operands._make(None if array is None else library.put(array) for array in make_operands(problem))

    def _prepare(self, runs: Sequence[Run]) -> None:
        """Compute the reference's samples and compile the kernels side by side, and finish before any timing."""
        problems = list(dict.fromkeys(replace(run.problem, arrays="numpy") for run in runs))
        on_gpu = [run for run in runs if run.needs_gpu and not run.is_rival]
        small = dict.fromkeys((run.problem.shrunk(), name) for run in on_gpu for name in (run.kernel, "plain"))
        cores = os.cpu_count() or 1
        processes = ProcessPoolExecutor(min(cores, len(problems)), multiprocessing.get_context("spawn"))
        with processes if len(problems) > 1 else ThreadPoolExecutor() as pool, ThreadPoolExecutor(cores) as threads:
            self.samples = {problem: pool.submit(reference_sample, problem) for problem in problems}
            if any(run.problem.arrays == "device" for run in on_gpu):
                library_for("device", self.device_library)  # imported once, before the threads need it
            # A failure here recurs, and is reported, when the run itself is checked.
            for problem, kernel in small:
                threads.submit(self._call_once, problem, kernel)
            if self.peer:
                for run in {run.kernel: run for run in runs if run.is_peer}.values():
                    with suppress(RuntimeError, OSError):
                        self.peer.prepare(replace(run, problem=run.problem.shrunk()), np.ix_([0], [0]))

    def _call_once(self, problem: Problem, kernel: str) -> None:
        make_repeat(problem.without_torch(), kernel, self.put(problem))(1)


class Heat:
    def __init__(self, runner: Runner, runs: list[Run]) -> None:
        self.runner, self.runs = runner, runs
        self.figures: dict[Run, Figures] = {run: {"status": "ok"} for run in runs}
        self.operands: Operands[Any] | None = None
        self.plain_results: dict[Problem, Any] = {}

    def measure(self) -> dict[Run, Figures]:
        watches: dict[Run, timing.Stopwatch] = {}
        for run in self.runs:
            with self._recording_failure(run):
                if window := self._check(run):
                    watches[run] = timing.Stopwatch(window, self._schedule(run), self._gpu(run))
        self.plain_results.clear()
        timed = list(watches)
        steps = [(run, watches[run].warm_up) for run in timed]
        windows = max((watch.schedule.windows for watch in watches.values()), default=0)
        steps += [(timed[turn], watches[timed[turn]].take_window) for turn in timing.rotation(len(timed), windows)]
        for run, step in steps:
            if self.figures[run]["status"] == "ok":
                with self._recording_failure(run):
                    step()
        for run, watch in watches.items():
            if self.figures[run]["status"] == "ok":
                self.figures[run] |= watch.figures(run.problem.products)
        return self.figures

    def _check(self, run: Run) -> timing.Window | None:
        """Check a run's bits and take its one-off measurements. Returns its window if it is to be timed."""
        sample = self.runner.samples[replace(run.problem, arrays="numpy")].result()
        if run.is_peer:
            if self.runner.peer is None:
                raise UnavailableError("no --peer folder was given")
            bits, window = self.runner.peer.prepare(run, sample.where)
            self._judge(run, sample.complaint(bits))
            return window
        library, gpu = self.runner.library(run.problem), self._gpu(run)
        if run.measure == "first call":
            bits, figures = probes.first_call(run, library)
            self._judge(run, sample.complaint(bits[sample.where]))
            self.figures[run] |= figures
            return None
        self.operands = self.operands or self.runner.put(run.problem)
        repeat = make_repeat(run.problem, run.kernel, self.operands)
        if run.kernel != "numpy":
            self._judge(run, self._complaint(run, repeat, sample, library))
        if run.measure == "host time":
            self.figures[run] |= probes.host_time(repeat, gpu)
        elif run.measure == "memory":
            self.figures[run] |= probes.gpu_memory(repeat, library, gpu) if gpu else probes.host_memory(run)
        else:
            seconds = gpu.seconds if gpu and run.problem.arrays == "device" else timing.wall_seconds
            return lambda count: seconds(partial(repeat, count))
        return None

    def _complaint(self, run: Run, repeat: Repeat, sample: Sample, library: Library) -> str | None:
        if not run.needs_gpu:
            return sample.complaint(library.codes(repeat(1), sample.where))
        if run.problem not in self.plain_results:
            assert self.operands
            self.plain_results[run.problem] = make_repeat(run.problem, "plain", self.operands)(1)
        plain = self.plain_results[run.problem]
        library.spoil_next(plain)
        result = repeat(1)
        if complaint := sample.complaint(library.codes(result, sample.where)):
            return complaint
        count = library.count_differences(result, plain)
        return f"differs from the plain kernel in {count} outputs" if count else None

    def _judge(self, run: Run, complaint: str | None) -> None:
        """A rival with other bits, such as cuBLAS on another preset's hardware, is timed all the same."""
        self.figures[run]["same_bits"] = complaint is None
        if complaint and not run.is_rival:
            raise MismatchError(complaint)

    def _gpu(self, run: Run) -> Gpu | None:
        return self.runner.gpu if run.needs_gpu else None

    def _schedule(self, run: Run) -> timing.Schedule:
        if not self.runner.short:
            return timing.FULL
        return timing.SHORT if run.needs_gpu else timing.SHORT_ON_CPU

    @contextmanager
    def _recording_failure(self, run: Run) -> Iterator[None]:
        try:
            yield
        except MismatchError as error:
            self.figures[run] |= {"status": "mismatch", "reason": str(error)}
        except UnavailableError as error:
            self.figures[run] |= {"status": "skipped", "reason": str(error)}
        except Exception as error:
            self.figures[run] |= {"status": "failed", "reason": f"{type(error).__name__}: {error}"}
