"""Work for a new process, which has not imported mmaemu: the peer, which has the same name, and a first call.

So nothing is imported here before it is needed, and arrays arrive as `Packed`.
"""

import multiprocessing
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib import import_module
from typing import Any

Packed = tuple[bytes, tuple[int, ...], str]  # an FP8 matrix: its bytes by rows, its shape and its dtype

_peer_calls: dict[str, Any] = {}


def new_processes(count: int = 1) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(count, multiprocessing.get_context("spawn"))


def packed(array: Any) -> Packed:
    return array.tobytes(), array.shape, array.dtype.name


def peer_prepare(folder: str, operands: list[Packed], device: str, where: Any, **options: Any) -> Any:
    """Remember a call of the peer, make it once, and return the bits of its outputs at `where`."""
    sys.path.insert(0, folder)
    torch, peer = import_module("torch"), import_module("mmaemu")
    a, weight = (torch.from_numpy(_codes(each)).to(device).view(getattr(torch, each[2])) for each in operands)
    call = _peer_calls[options["backend"]] = partial(peer.accumulate, a, weight, splitk=1, **options)
    return call().view(torch.int32).cpu().numpy()[where].view("u4")


def peer_window(backend: str, device: str, count: int) -> float:
    call, synchronize = _peer_calls[backend], getattr(import_module("torch"), device).synchronize
    synchronize()
    start = time.perf_counter()
    for _ in range(count):
        call()
    synchronize()
    return time.perf_counter() - start


def first_call(operands: list[Packed], on_torch: bool, cache: str, **options: Any) -> tuple[float, Any]:
    """The seconds from `import mmaemu` to a result on the host, and its bits."""
    os.environ["MMAEMU_CACHE_DIR"] = cache
    start = time.perf_counter()
    a, b = map(_codes, operands)
    if on_torch:
        torch = import_module("torch")
        a, b = torch.from_numpy(a).cuda(), torch.from_numpy(b).cuda()
        torch.cuda.synchronize()
        start = time.perf_counter()
    result = import_module("mmaemu").matmul(a, b, in_format="e4m3", **options)
    result = result.cpu().numpy() if on_torch else result
    return time.perf_counter() - start, result.view("u4")


def _codes(array: Packed) -> Any:
    return import_module("numpy").ndarray(array[1], "u1", bytearray(array[0]))
