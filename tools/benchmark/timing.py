"""Timing a call in windows, with the GPU's clock read meanwhile."""

import math
import threading
import time
from collections.abc import Callable
from statistics import median
from typing import Any, NamedTuple

from benchmark.gpu import Gpu

Window = Callable[[int], float]  # makes a call so many times and returns the seconds that it took

BLAS_SPIN_SECONDS = 0.15  # OpenBLAS's threads keep their cores busy for a while after a call


class Schedule(NamedTuple):
    warm_up: float
    windows: int
    window: float


FULL = Schedule(warm_up=1.5, windows=5, window=1.0)
SHORT = Schedule(warm_up=0.02, windows=3, window=0.025)
SHORT_ON_CPU = Schedule(warm_up=0.1, windows=3, window=0.15)


class Stopwatch:
    """One contestant's windows. `gpu` is given if the work runs there."""

    def __init__(self, window: Window, short: bool, gpu: Gpu | None) -> None:
        self.window, self.gpu, self.estimate = window, gpu, math.inf
        self.schedule = (SHORT if gpu else SHORT_ON_CPU) if short else FULL
        self.times: list[float] = []
        self.clocks: list[tuple[int, list[str]] | None] = []

    def warm_up(self) -> None:
        spent, calls = 0.0, 1
        while spent < self.schedule.warm_up:
            seconds = self.window(calls)
            spent, self.estimate = spent + seconds, seconds / calls
            calls = min(8 * calls, math.ceil((self.schedule.warm_up - spent) / self.estimate))
        if self.estimate > 2:  # so slow that one call, made after the check of its bits, says enough
            self.times.append(self.estimate)

    def take_window(self) -> None:
        if self.estimate > 2:
            return
        calls = max(1, round(self.schedule.window / self.estimate))
        if (gpu := self.gpu) is None:
            time.sleep(BLAS_SPIN_SECONDS)
            self.times.append(self.window(calls) / calls)
            return
        midway = threading.Timer(calls * self.estimate / 2, lambda: self.clocks.append(gpu.clock()))
        midway.start()
        self.times.append(self.window(calls) / calls)
        midway.join()

    def figures(self, products: int) -> dict[str, Any]:
        seconds = median(self.times)
        figures: dict[str, Any] = {"seconds": seconds, "rate": products / seconds, "windows": self.times}
        if len(self.times) > 1:
            figures["spread"] = (max(self.times) - min(self.times)) / seconds
        clocks = [clock for clock in self.clocks if clock and clock[0]]
        if self.gpu and clocks:
            megahertz = median(clock for clock, _ in clocks)
            figures["clock_mhz"] = megahertz
            figures["throttle"] = sorted({reason for _, reasons in clocks for reason in reasons})
            figures["mac_per_clock_per_sm"] = products / seconds / (megahertz * 1e6) / self.gpu.info.multiprocessors
        return figures


def rotation(count: int, windows: int) -> list[int]:
    """Whose window comes when: each round starts one contestant later."""
    return [(turn + start) % count for start in range(windows) for turn in range(count)]


def wall_seconds(work: Callable[[], Any]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start
