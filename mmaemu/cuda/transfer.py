"""Copies between ordinary host memory and the GPU.

The driver passes such memory through page-locked buffers on one thread, at a fraction of the bus's speed. Large
copies do the same on several threads.
"""

import ctypes
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache

from mmaemu.cuda.driver import bindings, check, current_index, primary_context
from mmaemu.runtime.cores import get_num_threads

_PIECE_BYTES = 4 << 20
_MOST_THREADS = 8
_buffers_in_use = threading.Lock()


def to_device(device: int, host: int, size: int, stream: int) -> None:
    """Queue a copy in the current context. The host's memory may change once this returns."""
    cu = bindings()

    def through(buffer: int, offset: int, count: int) -> None:
        ctypes.memmove(buffer, host + offset, count)
        check(cu.cuMemcpyHtoDAsync(device + offset, buffer, count, stream))
        check(cu.cuStreamSynchronize(stream))

    if size > 2 * _PIECE_BYTES:
        _in_pieces(size, through)
    elif size:
        check(cu.cuMemcpyHtoDAsync(device, host, size, stream))


def to_host(host: int, device: int, size: int, stream: int) -> None:
    """Copy in the current context, after the stream's earlier work, and wait."""
    cu = bindings()

    def fetch(target: int, offset: int, count: int) -> None:
        check(cu.cuMemcpyDtoHAsync(target, device + offset, count, stream))
        check(cu.cuStreamSynchronize(stream))

    def through(buffer: int, offset: int, count: int) -> None:
        fetch(buffer, offset, count)
        ctypes.memmove(host + offset, buffer, count)

    if size > 2 * _PIECE_BYTES:
        _in_pieces(size, through)
    elif size:
        fetch(host, 0, size)


def _in_pieces(size: int, copy: Callable[[int, int, int], None]) -> None:
    cu, threads = bindings(), min(get_num_threads(), _MOST_THREADS)
    context = check(cu.cuCtxGetCurrent())

    def share(thread: int) -> None:
        check(cu.cuCtxSetCurrent(context))
        for offset in range(thread * _PIECE_BYTES, size, threads * _PIECE_BYTES):
            copy(buffers + thread * _PIECE_BYTES, offset, min(_PIECE_BYTES, size - offset))

    with _buffers_in_use, ThreadPoolExecutor(threads) as pool:
        buffers = _buffers(current_index())
        list(pool.map(share, range(threads)))


@cache
def _buffers(index: int) -> int:
    """They belong to the primary context, which outlives any of the caller's."""
    cu = bindings()
    check(cu.cuCtxPushCurrent(primary_context(index)))
    try:
        return int(check(cu.cuMemHostAlloc(_MOST_THREADS * _PIECE_BYTES, cu.CU_MEMHOSTALLOC_PORTABLE)))
    finally:
        cu.cuCtxPopCurrent()
