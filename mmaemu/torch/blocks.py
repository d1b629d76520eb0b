"""Which `emulate` block governs the code that is running now.

A block belongs to the code that is written inside it. Context variables give each thread and each asyncio task its own
blocks. A generator shares its caller's context, so a block that it opens is tied to its frame, and counts only while
that frame is on the stack. In a backward pass, the running autograd node names the block of its forward pass.
"""

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from inspect import CO_ASYNC_GENERATOR, CO_GENERATOR
from threading import get_ident
from types import FrameType
from typing import Any

import torch

from mmaemu.torch.options import decode_options
from mmaemu.torch.settings import read_environment

TAG = "_mmaemu_run"  # on an autograd node: the run of its forward pass
_RECOMPUTING = ("CheckpointFunctionBackward", "CompiledFunctionBackward")
_ENTERING = ("__enter__", "__aenter__", "enter_context", "enter_async_context")
_FIXTURE_RUNNERS = ("_pytest.", "pluggy.", "pytest_asyncio.", "anyio.pytest_plugin")
_YIELDS = CO_GENERATOR | CO_ASYNC_GENERATOR
_current_node: Callable[[], Any] = torch._C._current_autograd_node


class Run:
    """What `with emulate(...) as run` gives. `calls` counts the rerouted calls of each operator, by aten's name."""

    def __init__(self, encoded: str, ops: str, tf32: bool | None = None) -> None:
        self.calls: Counter[str] = Counter()
        self.ops = ops
        self.encoded = encoded
        self.options = decode_options(encoded)
        self.tf32 = tf32  # None follows torch's setting
        self.environment = read_environment()
        self.in_a_graph = False  # whether it rerouted calls that Python may never see run

    def __repr__(self) -> str:
        return f"Run(ops={self.ops!r}, calls={dict(self.calls)})"


class Entry:
    """One stay inside a block. A `run` of None restores native arithmetic. A `host` is a generator's frame."""

    def __init__(self, run: Run | None, host: FrameType | None = None) -> None:
        self.run, self.host = run, host
        self.thread: int | None = None  # set while it is open

    def __enter__(self) -> None:
        self.outer, self.node, self.thread, self.task = _innermost(), _current_node(), get_ident(), None
        if self.host is not None:
            _hosted.setdefault(self.host, []).append(self)
            if not self.host.f_code.co_flags & CO_ASYNC_GENERATOR:
                return
            self.task = _current_task()  # the tasks that it starts inherit it through their context
        _entries.set((self, *(entry for entry in _entries.get() if entry.thread is not None)))

    def __exit__(self, *exception: object) -> None:
        if self.host is not None:
            _hosted[self.host].remove(self)
            if not _hosted[self.host]:
                del _hosted[self.host]
        self.thread = self.host = self.node = self.task = self.outer = None
        _entries.set(tuple(entry for entry in _entries.get() if entry.thread is not None))

    def is_inside(self, other: "Entry") -> bool:
        return self.outer is not None and (self.outer is other or self.outer.is_inside(other))


_entries: ContextVar[tuple[Entry, ...]] = ContextVar("mmaemu_entries", default=())  # the latest first
_hosted: dict[FrameType, list[Entry]] = {}
_rows: ContextVar[int | None] = ContextVar("mmaemu_rows", default=None)
rows_override = _rows.get


def active_run() -> Run | None:
    entry, node = _innermost(), _current_node()
    if node is not None and (entry is None or entry.node is not node):
        run = getattr(node, TAG, None) or node.metadata.get(TAG)
        if run is not None or type(node).__name__ in _RECOMPUTING:
            return run
    return None if entry is None else entry.run


@contextmanager
def as_rows(m: int | None) -> Iterator[None]:
    """Give each matmul inside the arithmetic of a call with `m` rows, however many it has."""
    token = _rows.set(m)
    try:
        yield
    finally:
        _rows.reset(token)


def host_of(frame: FrameType | None) -> FrameType | None:
    """The generator that holds a block entered from `frame`, if one does.

    A generator that serves as a context manager or a test fixture yields in order to lend its block to other code.
    """
    while frame is not None:
        driver: FrameType | None = frame
        while driver is not None and driver.f_code.co_flags & _YIELDS:
            driver = driver.f_back
        if driver is not None and driver.f_code.co_name in _ENTERING:
            frame = driver.f_back
            continue
        is_fixture = frame.f_back is not None and frame.f_back.f_globals.get("__name__", "").startswith(
            _FIXTURE_RUNNERS
        )
        return None if driver is frame or is_fixture else frame
    return None


def hosted_by(frame: FrameType) -> Entry:
    return _hosted[frame][-1]


def _innermost() -> Entry | None:
    found = None
    for entry in _entries.get():
        if entry.thread == get_ident() and (entry.host is None or entry.task is not _current_task()):
            found = entry
            break
    frame = sys._getframe() if _hosted else None
    while frame is not None:
        if hosted := _hosted.get(frame):
            return found if found is not None and found.is_inside(hosted[-1]) else hosted[-1]
        frame = frame.f_back
    return found


def _current_task() -> Any:
    import asyncio

    return asyncio.current_task() if asyncio._get_running_loop() else None
