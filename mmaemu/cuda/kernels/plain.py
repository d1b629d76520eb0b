"""The record of plain.cu."""

from dataclasses import replace

from mmaemu.arithmetic.formats import BF16
from mmaemu.arithmetic.order import ceil_div
from mmaemu.arithmetic.steps import Aligned, Arithmetic, FmaChain, Grouped, LateAdd, Pairwise
from mmaemu.cuda.kernel import CHUNK_BYTES, USUAL_FP8, Kernel, Method, Tile

_TILES = (
    Tile(32, 64, 32, (4, 4), resident=4, rate=2.9, blocks_to_fill=2.5),
    Tile(16, 32, 32, (2, 2), resident=4, rate=2.3, blocks_to_fill=4),
    Tile(2, 32, 32, (1, 2), resident=8, rate=0.9, blocks_to_fill=7.4),
)
_LARGEST_PANEL = 50_000  # bytes, so that every GPU can hold one


def _tiles(arithmetic: Arithmetic, arch: int) -> list[Tile]:
    step = arithmetic.step
    tiles = [replace(tile, depth=max(tile.depth // step.block, 1) * step.block) for tile in _TILES]
    if not _needs_few_registers(arithmetic):
        tiles[0] = replace(tiles[0], n=32, share=(2, 4), resident=3 if isinstance(step, Grouped) else 4)
    return [tile for tile in tiles if _panel_bytes(Kernel(PLAIN, arithmetic, tile)) < _LARGEST_PANEL]


def _needs_few_registers(arithmetic: Arithmetic) -> bool:
    step = arithmetic.step.inner if isinstance(arithmetic.step, LateAdd) else arithmetic.step
    sums_fit_an_int = isinstance(step, Aligned) and step.block << step.aligned_bits < 1 << 29
    return arithmetic.acc.size == 4 and (sums_fit_an_int or isinstance(step, Pairwise | FmaChain))


def _panel_bytes(kernel: Kernel) -> int:
    return 8 * kernel.chunks * (CHUNK_BYTES // kernel.arithmetic.a.size * ceil_div(kernel.lines, 4) * 4 + 16)


PLAIN = Method(
    name="plain",
    family="plain",
    scope="every preset and format",
    serves=lambda arithmetic, arch: True,
    tiles=_tiles,
    panel_bytes=_panel_bytes,
    threads_per_share=1,
    anchored=False,
    instructions=lambda kernel: "",
    exact_arch=lambda arithmetic: False,
    row_alignment=CHUNK_BYTES,
    prebuilt=(*USUAL_FP8, ("hopper", BF16, BF16)),
)
