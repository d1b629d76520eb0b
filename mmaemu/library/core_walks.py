"""How each of cuBLASLt's CUDA-core kernels walks along K. They take calls with few rows that are not aligned.

Each is a tree of float32 additions over chains of fused multiply-adds. Here it is an array of positions: the last axis
is a chain, and the axes before it are summed in order, from the last to the first.
"""

import numpy as np

from mmaemu.arithmetic.order import Order, ceil_div
from mmaemu.library.choices import Choice, Shape, Variant
from mmaemu.library.walks import ZERO, Positions, Walk

FEW_ROWS, ONE_PRODUCT, GEMV, DOT = 11, 12, 13, 14
ONE_CHAIN = (ONE_PRODUCT, 16, 20, 55, 56)

# GEMV's options from 34 on come in pairs, by the number of threads that share an output.
_LANES = {
    option: lanes
    for lanes, pairs in {
        2: (38, 48, 56, 62, 84, 94, 102),
        4: (40, 50, 58, 64, 68, 76, 86, 96, 110, 114),
        8: (42, 52, 60, 66, 78, 88, 98, 106, 112),
        16: (34, 44, 54, 72, 80, 90, 100),
        32: (36, 46, 74, 82, 92),
    }.items()
    for even in pairs
    for option in (even, even + 1)
}
# Its older options: how many threads share K, each with a slice or by taking its values in turn; and how many values a
# thread adds before it starts anew.
_IN_SLICES = {0: (1, 512), 1: (2, 256), 2: (4, 128), 5: (32, 16), 7: (1, 256)}
_IN_TURN = {11: (16, 32), 12: (16, 16), 13: (16, 16), 14: (16, 16)}
_RESIDENT_OUTPUTS = 132 * 2048 // 32  # option 10 takes fewer lanes once the card cannot hold 32 threads an output


def cuda_core_walk(choice: Choice, call: Shape, variant: Variant) -> Walk | None:
    k, layout = call.k, variant.layout
    if choice.algorithm in ONE_CHAIN and choice.parts == 1:
        return Walk(Order(k, k), None)
    if choice.algorithm == FEW_ROWS and layout[1] == "t":
        return Walk(Order.dealt(k, 1, 16, run=16), None)
    if choice.algorithm == FEW_ROWS and choice.option in (0, 1):
        return _walk(_slices(k, *_IN_SLICES[choice.option + 1]))
    if choice.algorithm == GEMV and (choice.option, variant.a) != (10, "tf32"):
        return _gemv(choice, call)
    if choice.algorithm == DOT:
        by_pairs = layout[0] == "n" if call.n == 1 else layout[1] == "t"
        return _walk(_dot(k, choice.parts, 2 if by_pairs else 1))
    return None


def _gemv(choice: Choice, call: Shape) -> Walk | None:
    option, k = choice.option, call.k
    length = ceil_div(k, choice.parts)
    if option in _IN_SLICES and choice.parts == 1:
        return _walk(_slices(k, *_IN_SLICES[option]))
    if option in _IN_TURN:
        lanes, run = _IN_TURN[option]
        if choice.parts == 1:
            return Walk(Order.dealt(k, 1, lanes, run), None)
        part = _range(length, -1, run, lanes).transpose(2, 0, 1)
    elif option in _LANES:
        lanes = _LANES[option]
        part = _halving(_dealt(length, lanes, 1 if option % 2 else min(ceil_div(length, lanes), 64)), 0)
    elif option == 10 and call.m * call.n <= _RESIDENT_OUTPUTS:
        part = _halving(_dealt(length, 32, 4), 0)
    else:
        return None
    return _walk(_repeated(part, length, k))


def _dot(k: int, blocks: int, width: int) -> Positions:
    """Blocks of 128 threads take tiles in turn, and a second kernel of 128 threads adds the blocks' sums."""
    by_block = _halving(_range(k, -1, blocks, 128, width).transpose(1, 2, 3, 0), 1)
    picked = _range(blocks, -1, 2, 2, 8, 4).transpose(4, 3, 2, 1, 0)
    if blocks <= 32:  # the other threads hold zero
        picked = picked[:, : ceil_div(blocks, 4), 0, 0, 0]
    return np.concatenate([by_block, np.full_like(by_block[:1], ZERO)])[picked]


def _range(length: int, *shape: int) -> Positions:
    """The positions below `length`, filled up to this shape."""
    padding = -length % abs(int(np.prod(shape)))
    return np.pad(np.arange(length), (0, padding), constant_values=ZERO).reshape(shape)


def _dealt(length: int, lanes: int, width: int) -> Positions:
    """A chain for each lane, where the lanes take `width` values in turn."""
    return _range(length, -1, lanes, width).swapaxes(0, 1).reshape(lanes, -1)


def _slices(k: int, threads: int, run: int) -> Positions:
    length = ceil_div(k, threads)
    return _repeated(_range(length, -1, min(run, length)), length, k)


def _repeated(part: Positions, length: int, k: int) -> Positions:
    """The same walk in each `length` values of K, along a new first axis."""
    positions = np.add.outer(np.arange(0, k, length), part)
    return np.where((part == ZERO) | (positions >= k), ZERO, positions)


def _halving(positions: Positions, axis: int) -> Positions:
    """Sum this axis as a warp does: add its second half to its first, until one is left."""
    steps, shape = positions.shape[axis].bit_length() - 1, positions.shape
    halves = list(range(axis, axis + steps))
    return np.moveaxis(positions.reshape(*shape[:axis], *[2] * steps, *shape[axis + 1 :]), halves, halves[::-1])


def _walk(positions: Positions) -> Walk:
    *levels, chain = positions.shape
    groups = tuple(size for size in reversed(levels) if size > 1)[:-1]
    return Walk(Order(positions.size, chain, positions.size // chain, groups=groups), None, positions.ravel())
