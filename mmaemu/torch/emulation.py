"""`mmaemu.emulate`: the block, and the decorator."""

import inspect
import os
import sys
import threading
import warnings
from collections.abc import AsyncGenerator, Callable, Generator
from contextlib import AbstractContextManager, ExitStack
from functools import wraps
from importlib.util import find_spec
from types import FrameType
from typing import Any, TypeVar, cast

import torch

from mmaemu.hardware.preset import Preset
from mmaemu.torch import compiling, rerouting, torchao_support
from mmaemu.torch.blocks import Entry, Run, active_run, host_of
from mmaemu.torch.operators import never_compiled
from mmaemu.torch.options import encode_options

Function = TypeVar("Function", bound=Callable[..., Any])

OPS = ("fp8", "matmul", "all")


def emulate(preset: str | Preset = "hopper", *, ops: str = "matmul", **options: Any) -> "Emulation":
    """The block of `mmaemu.emulate`."""
    if not (isinstance(ops, str) and ops in OPS):
        raise ValueError(f"ops must be one of {', '.join(map(repr, OPS))}; got {ops!r}")
    return Emulation(encode_options(preset, **options), ops)


class Emulation:
    """A context manager, and a decorator for functions, generators, coroutines and async generators."""

    def __init__(self, encoded: str, ops: str) -> None:
        self._encoded, self._ops = encoded, ops
        self._stay: Any = None

    @never_compiled
    def __enter__(self) -> Run:
        if self._stay is not None:
            raise RuntimeError("this block is already open; call mmaemu.emulate again to open another")
        if torch.compiler.is_dynamo_compiling():
            stay: Any = compiling.TracedStay(self._encoded, self._ops)
        else:
            stay = _Stay(Run(self._encoded, self._ops), host_of(sys._getframe(1)))
        stay.__enter__()
        self._stay = stay
        return stay.run

    @never_compiled
    def __exit__(self, error_type: Any, error: Any, traceback: Any) -> None:
        stay, self._stay = self._stay, None
        stay.__exit__(None, None, None)
        if error_type is None and not torch.compiler.is_dynamo_compiling():
            _warn_if_idle(stay.run)

    def __call__(self, function: Function) -> Function:
        encoded, ops = self._encoded, self._ops

        def call(*args: Any, **kwargs: Any) -> Any:
            with Emulation(encoded, ops):
                result = function(*args, **kwargs)
            return result

        async def wait(*args: Any, **kwargs: Any) -> Any:
            with Emulation(encoded, ops):
                return await function(*args, **kwargs)

        def generate(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
            run, steps = Run(encoded, ops), function(*args, **kwargs)
            resume, value = steps.send, None
            while True:
                try:
                    with _Stay(run):
                        item = resume(value)
                except StopIteration as end:
                    _warn_if_idle(run)
                    return end.value
                try:
                    resume, value = steps.send, (yield item)
                except BaseException as error:
                    resume, value = steps.throw, error

        async def stream(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
            run, steps = Run(encoded, ops), function(*args, **kwargs)
            resume, value = steps.asend, None
            while True:
                try:
                    with _Stay(run):
                        item = await resume(value)
                except StopAsyncIteration:
                    _warn_if_idle(run)
                    return
                try:
                    resume, value = steps.asend, (yield item)
                except BaseException as error:
                    resume, value = steps.athrow, error

        kinds = {
            inspect.isgeneratorfunction: generate,
            inspect.isasyncgenfunction: stream,
            inspect.iscoroutinefunction: wait,
        }
        wrapper: Any = next((wrapper for is_kind, wrapper in kinds.items() if is_kind(function)), call)
        return cast(Function, wraps(function)(wrapper))


def _warn_if_idle(run: Run) -> None:
    if not (run.calls or run.in_a_graph):
        rerouted = "FP8 and FP4" if run.ops == "fp8" else "FP8, FP4, float16, bfloat16 and tf32"
        warnings.warn(
            f"mmaemu.emulate rerouted nothing, so this block's results are the device's own. With ops={run.ops!r} it "
            f"reroutes torch's {rerouted} matmuls that run inside the block, on the block's own thread",
            stacklevel=3,
        )


class _Shared(threading.local):
    """A setting of torch's that holds on a thread while any of its stays needs it. They may end in any order."""

    def __init__(self, make: Callable[[], AbstractContextManager[Any]]) -> None:
        self.make, self.held = make, ExitStack()
        self.needed_by: list[Entry] = []

    def update(self, *added: Entry) -> None:
        was_held, needed_by = bool(self.needed_by), [entry for entry in self.needed_by if entry.thread is not None]
        if added and not was_held:
            self.held.enter_context(self.make())
        self.needed_by = [*needed_by, *added]
        if not self.needed_by:
            self.held.close()


def _reroute_triton() -> None:
    if find_spec("triton"):
        from mmaemu import triton

        triton.install(active_run)


def _exact_mode() -> AbstractContextManager[Any]:
    from mmaemu.torch import exact

    held = ExitStack()
    held.enter_context(exact.mode())
    held.enter_context(rerouting.watching_every_operator())
    return held


# Otherwise a GPU's backward pass would run on one of autograd's own threads, outside the block.
_one_thread = _Shared(lambda: torch.autograd.set_multithreading_enabled(False))
_every_operator = _Shared(_exact_mode)


class _Stay(Entry):
    """An entry, with all that torch must be told for it."""

    run: Run

    def __init__(self, run: Run, host: FrameType | None = None) -> None:
        super().__init__(run, host)

    @never_compiled
    def __enter__(self) -> None:
        rerouting.install(self.run.ops)
        torchao_support.waive_hardware_checks()
        if "TRITON_INTERPRET" in os.environ or "triton.runtime.interpreter" in sys.modules:
            _reroute_triton()
        if self.run.ops == "all":
            _every_operator.update(self)
        _one_thread.update(self)
        super().__enter__()
        compiling.follow_blocks()

    @never_compiled
    def __exit__(self, *exception: object) -> None:
        super().__exit__()
        compiling.follow_blocks()
        _one_thread.update()
        _every_operator.update()
