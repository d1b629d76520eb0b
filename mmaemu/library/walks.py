"""How each of cuBLASLt's tensor-core kernels walks along K."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mmaemu.arithmetic.formats import Format
from mmaemu.arithmetic.order import SPLIT_TILE_BYTES, Order, ceil_div
from mmaemu.library.choices import FLOAT32_PARTS, ONE_OF_SEVERAL, Choice

Positions = NDArray[np.intp]
ZERO = -1  # among positions: a product of zero, which fills a block or a part

NVJET = 0  # the library's own kernels, 66 to cuBLASLt, which take every aligned 16-bit call
CUTLASS = (21, 23, 24)  # by the alignment that they need: 16, 4 and 2 bytes
XMMA = (41, 42, 43, 63, ONE_OF_SEVERAL)


@dataclass(frozen=True, eq=False)
class Walk:
    """A kernel's additions as an `Order`, over K itself or over these `positions` in it.

    block   How many products an instruction takes; None where the kernel multiplies and adds on CUDA cores.
    """

    order: Order
    block: int | None
    positions: Positions | None = None


class Parts(NamedTuple):
    """Contiguous parts of `length` values, each of which starts with what does not fill a `tile`."""

    k: int
    length: int
    tile: int

    def positions(self, block: int) -> Positions:
        """A row for each part. Zeros fill the last block of its first tile, and then its end."""
        rows = []
        for start in range(0, self.k, self.length):
            part = np.arange(start, min(start + self.length, self.k))
            rest = len(part) % self.tile
            rows.append(np.concatenate([part[:rest], np.full(-rest % block, ZERO), part[rest:]]))
        return np.stack([np.pad(row, (0, len(rows[0]) - len(row)), constant_values=ZERO) for row in rows])


def library_order(k: int, tile: int, parts: int) -> Order:
    """cuBLASLt's own split. It rounds K / parts down before it rounds up to tiles, so it may drop K's last values."""
    stretch = max(ceil_div(k // parts, tile), 1) * tile
    return Order.dealt(min(k, stretch * parts), stretch, parts)


def tensor_core_walk(choice: Choice, k: int, fmt: Format, layout: str) -> Walk | None:
    block = 32 // fmt.size
    if choice.algorithm == NVJET:
        return Walk(library_order(k, SPLIT_TILE_BYTES // fmt.size, choice.parts), block)
    if choice.algorithm in CUTLASS:
        # A kernel with no named tile is Turing's, whose instruction takes eight products.
        return _cutlass(choice, k, fmt, layout, block if choice.option else 8)
    if choice.algorithm in XMMA and not choice.reduction:
        return Walk(Order(k, k), block)
    return None


def _cutlass(choice: Choice, k: int, fmt: Format, layout: str, block: int) -> Walk:
    # Parts are whole cache lines if K is, and an operand is contiguous along it; otherwise multiples of 16 bytes.
    line = SPLIT_TILE_BYTES // fmt.size
    grain = line if k % line == 0 and layout != "tn" else 16 // fmt.size
    parts = Parts(k, ceil_div(ceil_div(k, choice.parts), grain) * grain, choice.option or 32)
    length, positions = parts.length, None
    if k % block or (length < k and length % block):
        rows = parts.positions(block)
        k, length, positions = rows.size, rows.shape[1], rows.ravel()
    if choice.reduction in (0, FLOAT32_PARTS):
        return Walk(Order(k, length, ceil_div(k, length)), block, positions)
    return Walk(Order(k, k, run=min(length, k)), block, positions)  # runs, because each is rounded as it joins
