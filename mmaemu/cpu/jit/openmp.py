"""Borrowing torch's OpenMP threads.

After each of torch's operators they spin for some milliseconds. Helpers of our own would have to fight them for the
cores, while they themselves start on a task within a microsecond.
"""

import ctypes
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mmaemu.cpu.jit.compiler import kernel
from mmaemu.cpu.jit.function import Function
from mmaemu.cpu.jit.records import Stored
from mmaemu.cpu.jit.target import Target, host_target
from mmaemu.cpu.jit.values import I64, U32, Value
from mmaemu.runtime.cores import usable_cores

_FORKED = 0x40  # Linux's PF_FORKNOEXEC, among the flags in /proc/self/stat
_PAUSE_SOFT = 1


class _Region(NamedTuple):
    """What each thread of the team is handed."""

    thread_number: Value  # the address of omp_get_thread_num
    worker: Value
    progress: Value
    settings: Value
    scratch: Value
    scratch_pitch: Value
    threads: Value


def team_size(arrays: Sequence[Any]) -> int:
    """How many threads torch has for this caller; 1 unless the arrays are torch's, and the threads safe to borrow."""
    torch = sys.modules.get("torch")
    if torch is None or not any(isinstance(_owner(array), getattr(torch, "Tensor", ())) for array in arrays):
        return 1
    size: int = torch.get_num_threads()
    # Each member must turn up before a call can end, which takes long if they outnumber the cores.
    return size if 1 < size <= usable_cores() and _runtime() else 1


def run(worker: int, progress: Any, settings: int, scratch: Any, scratch_pitch: int, threads: int) -> None:
    """Run a `Worker` on the first `threads` of the caller's team, each with its own piece of `scratch`."""
    runtime = _runtime()
    words = (worker, ctypes.addressof(progress), settings, ctypes.addressof(scratch), scratch_pitch, threads)
    region = (ctypes.c_int64 * len(_Region._fields))(runtime.thread_number, *words)
    runtime.parallel(runtime.member, region, 0, 0)  # the whole team, since a smaller one would end the other threads


class _Runtime:
    def __init__(self) -> None:
        names = ctypes.CDLL(None)  # torch makes its runtime's names global, and every runtime has GCC's
        self.parallel, pause = names.GOMP_parallel, names.omp_pause_resource_all
        self.parallel.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
        self.thread_number = ctypes.cast(names.omp_get_thread_num, ctypes.c_void_p).value
        self.member = kernel(_write_member, host_target())
        # A child would wait for threads that it did not inherit. torch starts new ones when it next needs them.
        os.register_at_fork(before=lambda: pause(_PAUSE_SOFT), after_in_child=_runtime.cache_clear)


@cache
def _runtime() -> Any:
    """None in a forked process, whose runtime may count on its parent's threads; and wherever that cannot be told."""
    with suppress(OSError, AttributeError):
        flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
        if flags and not flags & _FORKED and sys.modules["torch"].backends.openmp.is_available():
            return _Runtime()
    return None


def _owner(array: Any) -> Any:
    while isinstance(array, np.ndarray):
        array = array.base
    return array


def _write_member(target: Target) -> Function:
    f = Function(target, 1)
    region = Stored(f.parameters[0], _Region)[0]
    number = f.call(region.thread_number).to(U32).to(I64)
    with f.when(number < region.threads):
        f.call(region.worker, region.progress, region.settings, region.scratch + number * region.scratch_pitch, 0)
    return f
