"""How many threads a call may use."""

import os
from contextlib import suppress
from functools import cache
from operator import index
from pathlib import Path

from mmaemu.arithmetic.order import ceil_div

CGROUP_QUOTA = Path("/sys/fs/cgroup/cpu.max")

_limit: int | None = None


def get_num_threads() -> int:
    """The most threads that one call uses.

    Unless `set_num_threads` was called, that is MMAEMU_NUM_THREADS, or else the number of cores that this process may
    use, lowered to OMP_NUM_THREADS.
    """
    return _limit or _default()


def set_num_threads(count: int | None) -> None:
    """Limit every later call to `count` threads. None returns to the default, which is then looked up again."""
    global _limit
    if count is not None and index(count) < 1:
        raise ValueError(f"the number of threads must be at least 1, or None for the default; got {count}")
    _limit = None if count is None else index(count)
    _forget()


@cache
def _default() -> int:
    if asked := os.environ.get("MMAEMU_NUM_THREADS"):
        if not asked.strip().isdecimal() or int(asked) == 0:
            raise ValueError(f"MMAEMU_NUM_THREADS must be a positive integer; got {asked!r}")
        return int(asked)
    with suppress(KeyError, ValueError):
        if (openmp := int(os.environ["OMP_NUM_THREADS"].split(",")[0])) > 0:
            return min(openmp, usable_cores())
    return usable_cores()


@cache
def usable_cores() -> int:
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    with suppress(OSError, ValueError):  # a container's share of time, as "QUOTA PERIOD" or "max PERIOD"
        limits.append(ceil_div(*map(int, CGROUP_QUOTA.read_text().split())))
    return min(limit for limit in limits if limit > 0)


def _forget() -> None:
    _default.cache_clear()
    usable_cores.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)
