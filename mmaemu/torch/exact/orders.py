"""The order in which each of torch's CUDA kernels adds up a row."""

from collections.abc import Callable
from functools import lru_cache, wraps
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mmaemu.arithmetic.order import ceil_div
from mmaemu.plans.formulas import RowOrder, joined

Picks = NDArray[Any]
Axes = tuple[tuple[int, int], ...]  # the length and the stride of each

WARP = 32
VECTOR_BYTES = 16
_CARD_THREADS = 132 * 2048  # that an H100 SXM or an H200 runs at once


def _kept(build: Callable[..., RowOrder]) -> Callable[..., RowOrder]:
    """Keep the latest orders, so that their kernels are prepared once."""
    cached = lru_cache(maxsize=16)(build)

    @wraps(build)
    def order(*args: Any, **kwargs: Any) -> RowOrder:
        result = cached(*args, **kwargs)
        if result.is_large:
            cached.cache_clear()
        return result

    return order


@_kept
def dealt(length: int, threads: int, run: int = 1, stride: int = 1, by_warps: bool = False) -> RowOrder:
    """Threads take `run` elements each in turn. Then halves are added: of all threads, or of each warp first."""
    picks = _in_turn(0, length, threads, run)
    return _halved(np.where(picks < 0, -1, picks * stride)[None], by_warps)


@_kept
def long_softmax(length: int, threads: int, run: int, first: int) -> RowOrder:
    """Single elements up to an aligned address, whole rounds of vectors, and single elements again."""
    phases = []
    for shift in _shifts(first, run, length % run == 0):
        head = threads - shift if shift else 0
        tail = length - (length - head) % (run * threads)
        pieces = [np.maximum(np.arange(threads) - shift, -1)[None]] if shift else []
        phases.append(np.concatenate([*pieces, _in_turn(head, tail, threads, run), _in_turn(tail, length, threads)]))
    return _halved(_stacked(phases), by_warps=True)


class _Block(NamedTuple):
    """How many threads share one result along x and y of a thread block, and how many thread blocks do."""

    width: int
    height: int
    blocks: int
    vectorized: bool


@_kept
def reduction(reduced: Axes, kept: Axes, size: int, first: int, results: int) -> RowOrder:
    """Reduce.cuh, for `sum` and `mean`. Axes are in the tensor's order, and `first` is its offset in elements."""
    reduced, kept = _joined(_by_stride(reduced)), _joined(kept[::-1])
    length, vector = prod(length for length, _ in reduced), VECTOR_BYTES // size
    block, spare_height = _block(reduced, kept, vector, first, results)
    threads = block.width * block.height * block.blocks
    if block.vectorized:
        shifts = _shifts(first, vector, all(stride % vector == 0 for _, stride in kept))
        picks = _stacked([_in_vectors(length, threads, vector, shift) for shift in shifts])
    else:
        offsets = np.zeros(1, np.int32)
        for count, stride in reduced:
            offsets = (np.arange(count, dtype=np.int32)[:, None] * stride + offsets).ravel()
        picks = _in_turn(0, length, 4 * threads).reshape(1, -1, 4, threads)
        picks = np.where(picks < 0, -1, offsets[picks])
    # A thread adds up its own accumulators in turn; then come x, y, and the thread blocks.
    merges = [(index * threads, threads) for index in range(1, picks.shape[2])]
    merges += _halves(threads, block.blocks)
    merges += [
        (start, min(spare_height, block.blocks - start)) for start in range(spare_height, block.blocks, spare_height)
    ]
    left = min(spare_height, block.blocks)
    merges += [(half, min(half, left - half)) for half, _ in _halves(spare_height) if half < left]
    picks = picks.reshape(*picks.shape[:3], block.blocks, block.height, block.width).swapaxes(3, 5)
    return RowOrder(picks.reshape(*picks.shape[:2], -1).astype(np.int32), tuple(merges))


def _block(reduced: Axes, kept: Axes, vector: int, first: int, results: int) -> tuple[_Block, int]:
    """Also gives the number of threads that gather the thread blocks' sums."""
    length = prod(length for length, _ in reduced)
    if length == 1:
        return _Block(1, 1, 1, False), 1
    along_rows = not kept or reduced[0][1] < kept[0][1]
    vectorized = along_rows and len(reduced) == 1 and reduced[0][1] == 1 and length >= 128
    together = 1  # neighbouring results that one thread computes
    if not along_rows and kept[0][1] == 1:
        counts = (first, kept[0][0], *(stride for _, stride in (*reduced, *kept[1:])))
        together = next(n for n in (4, 2, 1) if all(count % n == 0 for count in counts))
    most = 512 // together
    across, down = (length // (vector if vectorized else 1), results) if along_rows else (results // together, length)
    across, down = (min(1 << count.bit_length() - 1, most) for count in (across, down))
    height = min(down, most // min(across, WARP))
    width = min(across, most // height)

    sharing_x = width if along_rows else 1
    sharing_y = height if ceil_div(length, sharing_x) >= min(16 * height, 256) else 1
    each, blocks = ceil_div(length, sharing_x * sharing_y), 1
    grid, wanted = ceil_div(results // together, width // sharing_x), _CARD_THREADS // (width * height)
    if sharing_y == height and each >= 256 and grid <= wanted:
        blocks = max(min(ceil_div(wanted, grid), ceil_div(each, 16)), ceil_div(each, 256))
    return _Block(sharing_x, sharing_y, blocks, vectorized), sharing_x * height


def _in_vectors(length: int, threads: int, vector: int, shift: int) -> Picks:
    """[step, accumulator, thread]. What lies before and after the whole vectors goes to first accumulators."""
    head = -shift % vector
    tail = length - (length - head) % vector
    body = _in_turn(head, tail, threads * vector).reshape(-1, threads, vector).swapaxes(1, 2)
    before, after = np.full((2, 1, vector, threads), -1, np.int32)
    before[0, 0, shift : shift + head] = np.arange(head)
    after[0, 0, : length - tail] = np.arange(tail, length)
    return np.concatenate([*[before] * (head > 0), body, *[after] * (tail < length)])


def _by_stride(axes: Axes) -> Axes:
    """Fastest first, by TensorIterator's insertion sort, in which a stride of 0 decides nothing."""
    order = list(axes[::-1])
    for start in range(1, len(order)):
        moving = start
        for other in reversed(range(start)):
            if order[other][1] and order[moving][1]:
                if order[other][::-1] > order[moving][::-1]:
                    order[other], order[moving], moving = order[moving], order[other], other
                elif order[other][1] < order[moving][1]:
                    break
    return tuple(order)


def _joined(axes: Axes) -> Axes:
    return tuple((length, stride) for length, (stride,) in joined([(length, [stride]) for length, stride in axes]))


def _shifts(first: int, vector: int, alike: bool) -> list[int]:
    """For each phase, how far past an aligned address its rows start."""
    return [(first + phase) % vector for phase in range(1 if alike else vector)]


def _in_turn(start: int, stop: int, threads: int, run: int = 1) -> Picks:
    """[step, thread]"""
    picks = np.arange(start, stop + (start - stop) % (threads * run), dtype=np.int32)
    picks[stop - start :] = -1
    return picks.reshape(-1, threads, run).swapaxes(1, 2).reshape(-1, threads)


def _stacked(phases: list[Picks]) -> Picks:
    stack = np.full((len(phases), max(map(len, phases)), *phases[0].shape[1:]), -1, np.int32)
    for padded, picks in zip(stack, phases, strict=True):
        padded[: len(picks)] = picks
    return stack


def _halved(picks: Picks, by_warps: bool) -> RowOrder:
    if by_warps:
        picks = picks.reshape(*picks.shape[:2], -1, WARP).swapaxes(2, 3).reshape(picks.shape)
    return RowOrder(picks.astype(np.int32), tuple(_halves(picks.shape[2])))


def _halves(count: int, left: int = 1) -> list[tuple[int, int]]:
    """Merges of the upper half into the lower, until `left` accumulators remain."""
    return [(count >> level, count >> level) for level in range(1, (count // left).bit_length())]
