"""Launches of any kernel, worked out once and then replayed with each call's addresses on the caller's stream."""

import ctypes
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from math import prod
from typing import Any, NamedTuple

from mmaemu.arithmetic.formats import E4M3, Format
from mmaemu.arithmetic.order import ceil_div
from mmaemu.arrays.kind import DeviceKind
from mmaemu.cuda.driver import bindings, check, current_index, make_wait, on_device
from mmaemu.cuda.modules import Gpu, function
from mmaemu.cuda.source import Source, assemble
from mmaemu.cuda.structs import MOST_BYTES, Argument, Struct
from mmaemu.cuda.views import MOST_ELEMENTS, Layout, View, Work
from mmaemu.plans.matmul import Shape

THREADS = 256  # in a thread block of `Operation.over`; kBlockThreads in elements.cuh


class Launch(NamedTuple):
    function: Any
    blocks: int
    threads: int
    shared_bytes: int
    argument: Argument


class _Buffer(threading.local):
    """The driver reads the argument while other threads run Python, so each thread has its own."""

    def __init__(self) -> None:
        self.bytes = ctypes.create_string_buffer(MOST_BYTES)
        self.pointers = (ctypes.c_void_p * 1)(ctypes.addressof(self.bytes))
        self.address = ctypes.addressof(self.pointers)


_buffer = _Buffer()


@dataclass(frozen=True)
class Program:
    """Launches that run one after another, and the scratch memory that they share."""

    launches: tuple[Launch, ...]
    scratch_bytes: int = 0

    def __call__(
        self, inputs: Sequence[Any], shape: Shape, out: Format, kind: DeviceKind, place: Any, index: int
    ) -> Any:
        """A new array. Each input is an array of this kind, a Python number or None."""
        stream = kind.stream(place)
        numbers = [kind.pointer(each, stream) if _is_array(each) else each for each in inputs]
        return self.run(numbers, shape, out, kind, place, index, stream, inputs)

    def run(self, numbers: Sequence[Any], shape: Shape, out: Format, kind: DeviceKind, place: Any, index: int,
            stream: int, inputs: Sequence[Any]) -> Any:  # fmt: skip
        """The same for a caller that has the addresses. The result and scratch memory come from the arrays' library."""
        result = kind.empty(shape, out, place)
        if not self.launches:
            return result
        scratch = kind.empty((self.scratch_bytes,), E4M3, place) if self.scratch_bytes else None
        numbers = [*numbers, kind.pointer(result, stream), 0 if scratch is None else kind.pointer(scratch, stream)]
        if current_index() == index:  # the usual case, spared the context manager's cost
            self.enqueue(numbers, stream)
        else:
            with on_device(index):
                self.enqueue(numbers, stream)
        return kind.hand_over(result, (inputs, scratch), partial(make_wait, index, stream))

    def enqueue(self, numbers: Sequence[Any], stream: int) -> None:
        """Launch in the current context. `numbers` holds each input's address, or its value if it is no array."""
        launch_kernel = bindings().cuLaunchKernel
        for handle, blocks, threads, shared_bytes, (packer, pieces, gaps) in self.launches:
            filled = pieces.copy()
            for gap, index, offset in gaps:
                filled[gap] = numbers[index] + offset if offset else numbers[index]  # adding 0 would lose a -0.0
            packer.pack_into(_buffer.bytes, 0, *filled)
            check(launch_kernel(handle, blocks, 1, 1, threads, 1, 1, shared_bytes, stream, _buffer.address, 0))


def layouts_of(inputs: Sequence[Any], kind: DeviceKind) -> tuple[Layout | None, ...]:
    """What a program depends on in its inputs, as a key to cache it by."""
    return tuple((tuple(each.shape), kind.strides(each)) if _is_array(each) else None for each in inputs)


def _is_array(value: Any) -> bool:
    return not (value is None or isinstance(value, int | float))


@dataclass(frozen=True)
class Operation:
    """The kernel `name` in kernels/NAME.cu, whose one parameter is the struct `arguments`.

    config     C++ that the file includes as "generated/config.h", to specialise the kernel.
    prebuilt   Whether tools/build_fatbins.py ships it. NVRTC compiles the others at their first use.
    """

    name: str
    arguments: Struct
    config: str = ""
    prebuilt: bool = False

    @cached_property
    def source(self) -> Source:
        return assemble(self.name, self.arguments.headers() | {"generated/config.h": self.config})

    def launch(self, gpu: Gpu, blocks: int, threads: int, shared_bytes: int, /, **fields: Any) -> Launch:
        with on_device(gpu.index):
            handle = function(self.source, self.name, gpu)
        return Launch(handle, blocks, threads, shared_bytes, self.arguments.pack(fields))

    def over(self, shape: Shape, gpu: Gpu, whole: int = 0, threads_each: int = 1, /, **fields: Any) -> Program:
        """`threads_each` threads for each element of `shape` without its last `whole` axes, which they walk themselves.

        Each `View` among the fields has a stride for every axis of `shape`. The field `extent` is filled in.
        """

        def threads(piece: Work) -> int:
            return prod(piece.shape[: len(piece.shape) - whole]) * threads_each

        views = {key: view for key, view in fields.items() if isinstance(view, View)}
        padded = {key: View(view.base, (0, *view.strides), view.offset) for key, view in views.items()}
        work = Work((1, *shape), padded, whole=whole)
        pieces = work.pieces(lambda piece: threads(piece) <= MOST_ELEMENTS) if threads(work) else ()
        launches = (
            self.launch(gpu, ceil_div(threads(piece), THREADS), THREADS, 0, **fields | piece.views, extent=piece.shape)
            for piece in pieces
        )
        return Program(tuple(launches))
