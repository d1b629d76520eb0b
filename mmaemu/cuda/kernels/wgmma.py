"""The record of wgmma.cu."""

from dataclasses import replace
from functools import partial

from mmaemu.arithmetic.formats import BF16, E4M3, E5M2, FP16
from mmaemu.arithmetic.steps import Arithmetic
from mmaemu.cuda.instructions import wgmma_source
from mmaemu.cuda.kernel import SECTOR_BYTES, USUAL_FP8, Kernel, Method, Tile
from mmaemu.cuda.kernels import native

_TILES = (
    Tile(128, 256, 0, (16, 256), buffers=4, producers=128, registers=(216, 72), rate=540),
    Tile(192, 128, 0, (16, 128), buffers=5, hold_totals=True, producers=128, registers=(152, 56), rate=490),
    Tile(128, 128, 0, (16, 128), buffers=6, hold_totals=True, producers=128, registers=(216, 72), rate=475),
    Tile(
        64,
        64,
        0,
        (16, 64),
        buffers=4,
        resident=2,
        hold_totals=True,
        producers=256,
        few_rows=True,
        rate=295,
        blocks_to_fill=1.2,
    ),
)


def _tiles(arithmetic: Arithmetic, arch: int) -> list[Tile]:
    *larger, smallest = native.fitted(_TILES, "wgmma", arithmetic, arch)
    if smallest.spread == 2:  # with few rows, each span costs a wait for memory, however short it is
        smallest = replace(smallest, depth=2 * smallest.depth, buffers=3)
    return [*larger, smallest]


def _instructions(kernel: Kernel) -> str:
    arithmetic = kernel.arithmetic
    return wgmma_source("instruction", (arithmetic.a, arithmetic.b, arithmetic.acc), kernel.tile.share[1])


WGMMA = Method(
    name="wgmma",
    family="native",
    scope=native.SCOPE,
    serves=partial(native.is_fastest, "wgmma"),
    tiles=_tiles,
    panel_bytes=native.panel_bytes,
    threads_per_share=32,
    anchored=False,
    instructions=_instructions,
    exact_arch=lambda arithmetic: True,
    row_alignment=SECTOR_BYTES,  # its copies slow down on rows that start mid-sector
    prebuilt=(*USUAL_FP8, ("hopper", E5M2, E4M3), ("hopper", FP16, FP16), ("hopper", BF16, BF16)),
)
