"""The record of wide.cu."""

from dataclasses import replace

from mmaemu.arithmetic.formats import BF16
from mmaemu.arithmetic.order import ceil_div
from mmaemu.arithmetic.steps import Aligned, Arithmetic
from mmaemu.cuda.kernel import CHUNK_BYTES, Kernel, Method, Tile
from mmaemu.cuda.kernels.anchor import can_anchor

SCOPE = "Aligned steps that 'tensor' does not serve, and Blackwell's FP4, on cards from Ampere on"

_LARGE = Tile(64, 64, 32, (32, 32), resident=2, rate=9.7, blocks_to_fill=2)
_MIDDLE = Tile(32, 32, 32, (16, 16), resident=4, rate=8.2, blocks_to_fill=3.5)
_FEW_ROWS = Tile(16, 32, 64, (16, 8), resident=4, hold_totals=True, few_rows=True, rate=4.8, blocks_to_fill=1.6)
_ON_HOPPER = (
    Tile(128, 64, 32, (32, 32), buffers=2, producers=128, registers=(216, 72), rate=11),
    _MIDDLE,
    replace(_FEW_ROWS, buffers=2, resident=2, producers=192, blocks_to_fill=1.25),
)
_EIGHT_ROWS = replace(_ON_HOPPER[-1], m=8, share=(8, 8), resident=3, producers=160, rate=3.25, blocks_to_fill=1.5)
_EIGHT_ROWS_DEEP = replace(_EIGHT_ROWS, depth=128, resident=1, producers=320, rate=2.6, blocks_to_fill=1)
_LARGEST_PANEL = 92_000  # bytes, so that every card can hold one


def _tiles(arithmetic: Arithmetic, arch: int) -> list[Tile]:
    """Each block in a panel has code of its own, so short blocks get shallow panels."""
    block, size = arithmetic.step.block, arithmetic.a.size
    if block not in (4, 8, 16, 32):
        tile = replace(_MIDDLE, depth=block * min(max(32 // block, 1), 4), resident=3)
        return [tile] if _panel_bytes(Kernel(WIDE, arithmetic, tile)) <= _LARGEST_PANEL else []
    tiles = _ON_HOPPER if arch == 90 else (_LARGE, _MIDDLE, _FEW_ROWS)
    if size < 4 and block > 4:
        return [*tiles, _EIGHT_ROWS, _EIGHT_ROWS_DEEP] if (arch, size) == (90, 2) else [*tiles]
    # Reading a row-major b of one-byte codes in place takes four chunks of each line.
    return [tile if tile.few_rows and size == 1 else replace(tile, depth=max(tile.depth // 2, block)) for tile in tiles]


def _serves(arithmetic: Arithmetic, arch: int) -> bool:
    step = arithmetic.step
    chunks_share_scales = not arithmetic.scale or step.block in (4, 8) or step.block % 16 == 0
    return arch >= 80 and isinstance(step, Aligned) and chunks_share_scales and not can_anchor(arithmetic)


def _panel_bytes(kernel: Kernel) -> int:
    per_chunk, pairs = CHUNK_BYTES // kernel.arithmetic.a.size, kernel.lines // 2
    octets = ceil_div(kernel.chunks * per_chunk, 8)
    values = ceil_div(8 * octets, per_chunk) * (ceil_div(pairs * (per_chunk + 1), 8) * 8 + 4)
    exponents, signs = octets * (2 * pairs + 2), ceil_div(ceil_div(octets, 2) * (pairs + 1), 2)
    return 16 * (values + exponents + signs + ceil_div(pairs * kernel.chunks, 8))


WIDE = Method(
    name="wide",
    family="wide",
    scope=SCOPE,
    serves=_serves,
    tiles=_tiles,
    panel_bytes=_panel_bytes,
    threads_per_share=32,
    anchored=False,
    instructions=lambda kernel: "",
    exact_arch=lambda arithmetic: False,
    row_alignment=CHUNK_BYTES,
    prebuilt=(("hopper", BF16, BF16),),
)
