"""Running a kernel on the calling thread and on helpers. It shares out its tasks itself, without the GIL."""

import ctypes
import os
import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

import numpy as np

from mmaemu.arithmetic.order import ceil_div
from mmaemu.cpu.jit import openmp
from mmaemu.cpu.jit.records import Table
from mmaemu.cpu.jit.tasks import Progress

Arrays = Sequence[Any]  # NumPy arrays, or None

LINE = 64  # bytes in a cache line, and in the widest register
SCRATCH_LIMIT = 192 << 20  # over all threads

# Python hears signals only in its main thread, between compiled calls. Past this much work for each thread,
# some tens of milliseconds, it leaves the tasks to the helpers and waits where Ctrl-C can reach it.
LONG_WORK = 1 << 30
# How many times the caller looks for the helpers' last tasks before it sleeps: about as long as waking takes.
PATIENCE = 1 << 17

_WORKER = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)
_CANCELLED = Progress._fields.index("cancelled")


class TaskSet:
    """All of a call that does not depend on its data, so that calls may share it.

    worker         The address of a compiled `Worker`.
    threads        The most threads to use. Each gets `scratch_size` bytes of its own.
    work           Roughly the time that all tasks take together, in units of 50 picoseconds.
    """

    def __init__(self, worker: int, settings: Table, tasks: int, threads: int, scratch_size: int, work: int) -> None:
        self.address, self.worker, self.settings, self.work = worker, _WORKER(worker), settings, work
        self.scratch_size = max(ceil_div(scratch_size, LINE), 1) * LINE
        self.threads = max(min(threads, tasks, SCRATCH_LIMIT // self.scratch_size), 1)
        self._progress = Progress(tasks, claimed=0, finished=0, cancelled=0)

    def run(self, arrays: Arrays) -> None:
        self.run_at([0 if array is None else array.ctypes.data for array in arrays], arrays)

    def run_at(self, words: Sequence[int], alive: Arrays) -> None:
        """`Worker.array(i)` is `words[i]`: an address within one of `alive`, or any other number."""
        progress = (ctypes.c_int64 * (len(self._progress) + len(words)))(*self._progress, *words)
        borrowed = min(openmp.team_size(alive), self.threads) if self.threads > 1 else 1
        only_waits = self.work > LONG_WORK * borrowed and threading.current_thread() is threading.main_thread()
        if self.threads == 1 and not only_waits:
            self.take_part(progress, 0)
            return
        call = Call(self, progress, alive)
        try:
            helpers = _pool.offer(call, self.threads if only_waits else self.threads - borrowed)
            if borrowed > 1 and not only_waits:
                scratch = _scratch.of_size(borrowed * self.scratch_size)
                openmp.run(self.address, progress, self.settings.address, scratch, self.scratch_size, borrowed)
            if helpers == self.threads or not call.take_part(PATIENCE):
                call.wait()
        except BaseException:
            progress[_CANCELLED] = 1
            raise
        call.arrays = ()  # a helper that comes late finds no task, and touches none of them

    def take_part(self, progress: "ctypes.Array[ctypes.c_int64]", patience: int) -> bool:
        """Compute tasks until none is left to claim, and say whether all are finished."""
        return bool(self.worker(progress, self.settings.words, _scratch.of_size(self.scratch_size), patience))


class Call:
    """Tasks under way. It keeps its arrays alive for helpers that are still at work when the caller is interrupted."""

    def __init__(self, tasks: TaskSet, progress: "ctypes.Array[ctypes.c_int64]", arrays: Arrays) -> None:
        self.take_part, self.arrays = partial(tasks.take_part, progress), arrays
        self._outcomes: SimpleQueue[MemoryError | None] = SimpleQueue()

    def help(self) -> None:
        try:
            if self.take_part(0):
                self._outcomes.put(None)
        except MemoryError as error:
            self._outcomes.put(error)

    def wait(self) -> None:
        while True:
            with suppress(Empty):  # a signal that another thread receives does not end a wait
                if error := self._outcomes.get(timeout=0.1):
                    raise error
                return


class Pool:
    """Helper threads, started when first needed. They sleep between calls and never hold up the process's exit."""

    def __init__(self) -> None:
        self.forget_threads()

    def forget_threads(self) -> None:
        self._calls: SimpleQueue[Call] = SimpleQueue()
        self._lock = threading.Lock()
        self._size = 0

    def offer(self, call: Call, wanted: int) -> int:
        """Ask for `wanted` helpers, and say how many will come."""
        if self._size < wanted:
            self._grow(wanted)
        coming = min(wanted, self._size)
        for _ in range(coming):
            self._calls.put(call)
        return coming

    def _grow(self, size: int) -> None:
        # Where the system has no more threads, or Python is exiting, the caller computes with those that there are.
        with self._lock, suppress(RuntimeError):
            while self._size < size:
                threading.Thread(target=self._serve, name=f"mmaemu-cpu-{self._size}", daemon=True).start()
                self._size += 1

    def _serve(self) -> None:
        while True:
            self._calls.get().help()


class ScratchMemory(threading.local):
    """Each thread's working memory, kept between calls.

    Kernels are handed the buffer, not its address: a running call then keeps it alive while Python exits.
    """

    _buffer: Any = ()

    def of_size(self, size: int) -> Any:
        if size > len(self._buffer):
            memory = np.zeros(size + LINE, np.uint8)
            self._buffer = (ctypes.c_uint8 * size).from_buffer(memory.data, -memory.ctypes.data % LINE)
        return self._buffer


_pool, _scratch = Pool(), ScratchMemory()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.forget_threads)
