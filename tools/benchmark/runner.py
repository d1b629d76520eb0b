"""Checking runs for bits and then measuring them. A run that fails is recorded, and the others go on."""

import os
import sys
import tempfile
import tracemalloc
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from math import prod
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from benchmark import apart, timing
from benchmark.apart import new_processes, packed
from benchmark.calls import Repeat, UnavailableError, example_array, make_repeat, put
from benchmark.gpu import Gpu
from benchmark.operands import make_operands
from benchmark.problems import Problem, Run
from benchmark.samples import Sample, reference_sample
from mmaemu.arithmetic.formats import as_format
from mmaemu.arrays import kind_of
from mmaemu.plans.matmul import Operands

Figures = dict[str, Any]  # always has "status": "ok", "mismatch", "failed" or "skipped"

QUEUED_CALLS = 100  # few enough that the driver's launch queue never fills and holds the host back


class MismatchError(Exception):
    """One of our kernels gave wrong bits."""


class Runner:
    def __init__(self, gpu: Gpu | None, peer: Path | None, short: bool, device_library: str | None) -> None:
        self.gpu, self.peer, self.short, self.device_library = gpu, peer, short, device_library
        self.figures: dict[Run, Figures] = {}
        self.held: Operands[Any] | None = None
        self.plain_results: dict[Problem, Any] = {}

    def measure(self, runs: Sequence[Run]) -> Iterator[dict[Run, Figures]]:
        """All the figures so far, after each set of runs that share their operands."""
        sets: dict[Problem, list[Run]] = {}
        for run in dict.fromkeys(runs):
            sets.setdefault(replace(run.problem, preset="hopper"), []).append(run)
        with new_processes() as self.peer_process:
            self._prepare(runs)
            for together in sets.values():
                self._measure_together(together)
                yield self.figures

    def _prepare(self, runs: Sequence[Run]) -> None:
        """Compute the reference's samples and compile the kernels side by side, and finish before any timing."""
        problems = list(dict.fromkeys(replace(run.problem, arrays="numpy") for run in runs))
        on_gpu = [run for run in runs if run.needs_gpu and not run.is_rival]
        small = dict.fromkeys((run.problem.shrunk(), name) for run in on_gpu for name in (run.kernel, "plain"))
        if any(run.problem.arrays == "device" for run in on_gpu):
            example_array("device", self.device_library)  # before any thread could meet its library half imported
        cores = os.cpu_count() or 1
        pool = new_processes(min(cores, len(problems))) if len(problems) > 1 else ThreadPoolExecutor()
        with pool, ThreadPoolExecutor(cores) as threads:
            self.samples = {problem: pool.submit(reference_sample, problem) for problem in problems}
            # A failure here recurs, and is reported, when the run itself is checked.
            for problem, kernel in small:
                threads.submit(self._call_once, problem, kernel)
            for run in {run.kernel: run for run in runs if run.is_peer}.values():
                threads.submit(self._peer, replace(run, problem=run.problem.shrunk()), (0, slice(1)))

    def _call_once(self, problem: Problem, kernel: str) -> None:
        make_repeat(problem.without_torch(), kernel, self._put(problem))(1)

    def _measure_together(self, runs: list[Run]) -> None:
        """The runs take turns, so that a drifting clock favours none of them."""
        watches: dict[Run, timing.Stopwatch] = {}
        self.held = None
        for run in runs:
            self.figures[run] = {"status": "ok"}
            with self._recording_failure(run):
                if window := self._check(run):
                    watches[run] = timing.Stopwatch(window, self.short, self.gpu if run.needs_gpu else None)
        self.plain_results.clear()
        timed = list(watches)
        steps = [(run, watches[run].warm_up) for run in timed]
        windows = max((watch.schedule.windows for watch in watches.values()), default=0)
        steps += [(timed[turn], watches[timed[turn]].take_window) for turn in timing.rotation(len(timed), windows)]
        steps += [(run, partial(self._keep_times, run, watches[run])) for run in timed]
        for run, step in steps:
            if self.figures[run]["status"] == "ok":
                with self._recording_failure(run):
                    step()

    def _keep_times(self, run: Run, watch: timing.Stopwatch) -> None:
        self.figures[run] |= watch.figures(run.problem.products)

    def _check(self, run: Run) -> timing.Window | None:
        """Check a run's bits and take its one-off measurements. Returns its window if it is to be timed."""
        sample = self.samples[replace(run.problem, arrays="numpy")].result()
        figures, gpu = self.figures[run], self.gpu if run.needs_gpu else None
        if run.is_peer:
            bits, window = self._peer(run, sample.where)
            self._judge(run, sample.complaint(bits))
            return window
        if run.measure == "first call":
            seconds, bits = self._first_call(run)
            self._judge(run, sample.complaint(bits[sample.where]))
            figures["seconds"] = seconds
            return None
        self.held = self.held or self._put(run.problem)
        repeat = make_repeat(run.problem, run.kernel, self.held)
        if run.kernel != "numpy":
            self._judge(run, self._complaint(run, repeat, sample, self.held))
        if run.measure == "time":
            clock = gpu.seconds if gpu and run.problem.arrays == "device" else timing.wall_seconds
            return lambda count: clock(partial(repeat, count))
        if run.measure == "host time":
            figures["seconds"] = median(_host_seconds(repeat, gpu) for _ in range(9))
        elif gpu:
            figures |= _gpu_memory(repeat, gpu)
        else:
            with new_processes() as process:  # since a backend may keep its scratch memory from call to call
                figures["host_bytes"] = process.submit(_host_memory, run).result()
        return None

    def _complaint(self, run: Run, repeat: Repeat, sample: Sample, operands: Operands[Any]) -> str | None:
        if not run.needs_gpu:
            return sample.complaint(_bits(repeat(1))[sample.where])
        if run.problem not in self.plain_results:
            self.plain_results[run.problem] = _bits(make_repeat(run.problem, "plain", operands)(1))
        plain = self.plain_results[run.problem]
        # Leave junk where the result will be allocated, lest an earlier kernel's result pass for it.
        if isinstance(plain, np.ndarray):
            put(np.ones(plain.shape, f"f{plain.itemsize}"), operands.a)
        else:
            plain.new_ones(plain.shape)
        result = _bits(repeat(1))
        count = int((result != plain).sum())
        from_plain = f"differs from the plain kernel in {count} outputs" if count else None
        return sample.complaint(result[sample.where]) or from_plain

    def _judge(self, run: Run, complaint: str | None) -> None:
        """A rival with other bits, such as cuBLAS on another preset's hardware, is timed all the same."""
        self.figures[run]["same_bits"] = complaint is None
        if complaint and not run.is_rival:
            raise MismatchError(complaint)

    def _put(self, problem: Problem) -> Operands[Any]:
        like = example_array(problem.arrays, self.device_library)
        return Operands._make(None if array is None else put(array, like) for array in make_operands(problem))

    def _peer(self, run: Run, where: Any) -> tuple[Any, timing.Window]:
        """The peer's bits for the outputs at `where`, and a way to time it."""
        if self.peer is None:
            raise UnavailableError("no --peer folder was given")
        (a, b, *_), ask = make_operands(run.problem), self.peer_process.submit
        device, backend = ("cuda", run.kernel.replace("peer", "cuda")) if run.needs_gpu else ("cpu", "reference")
        options = {"profile": run.problem.preset, "use_fast_accum": not run.problem.promote_every, "backend": backend}
        bits = ask(apart.peer_prepare, str(self.peer.resolve()), [packed(a), packed(b.T)], device, where, **options)
        return bits.result(), lambda count: ask(apart.peer_window, backend, device, count).result()

    def _first_call(self, run: Run) -> tuple[float, Any]:
        on_torch = kind_of(example_array(run.problem.arrays, self.device_library)).name == "torch"
        backend = "cuda" if run.needs_gpu and run.kernel == "auto" and not on_torch else run.kernel
        call = partial(apart.first_call, preset=run.problem.preset, backend=backend)
        with tempfile.TemporaryDirectory() as cache, new_processes() as process:
            return process.submit(call, [*map(packed, make_operands(run.problem)[:2])], on_torch, cache).result()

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


def _bits(array: Any) -> Any:
    """As integers. A torch tensor stays on its device, where a large one is compared much sooner."""
    if (kind := kind_of(array)).name == "torch":
        return array.view(getattr(sys.modules["torch"], f"int{8 * array.element_size()}"))
    return kind.to_codes(array)


def _host_seconds(repeat: Repeat, gpu: Gpu | None) -> float:
    if gpu:
        gpu.synchronize()
    return timing.wall_seconds(lambda: repeat(QUEUED_CALLS)) / QUEUED_CALLS


def _gpu_memory(repeat: Repeat, gpu: Gpu) -> Figures:
    """Peak bytes beyond inputs and output, for operands on the GPU."""
    gpu.synchronize()
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()
    if cupy := sys.modules.get("cupy"):
        cupy.get_default_memory_pool().free_all_blocks()
    free = gpu.free_bytes()
    result, peak = _traced(repeat)
    # Read before the work ends: until then, even memory that was freed in stream order is still held.
    taken = free - gpu.free_bytes()
    return {"host_bytes": peak, "gpu_bytes": max(0, taken - prod(result.shape) * as_format(result.dtype).size)}


def _host_memory(run: Run) -> int:
    tiny = replace(run.problem, m=1, k=32, n=1)
    make_repeat(tiny, run.kernel, make_operands(tiny))(1)  # loads the backend
    result, peak = _traced(make_repeat(run.problem, run.kernel, make_operands(run.problem)))
    return max(0, peak - result.nbytes)


def _traced(repeat: Repeat) -> tuple[Any, int]:
    tracemalloc.start()
    try:
        return repeat(1), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
