"""The record of fma.cu."""

from mmaemu.cuda.kernel import CHUNK_BYTES, USUAL_FP8, Method, Tile
from mmaemu.cuda.kernels import anchor

_TILES = (
    Tile(128, 64, 64, (64, 32), resident=2, rate=13.9, blocks_to_fill=1.8),
    Tile(64, 64, 64, (32, 32), resident=3, rate=13.1, blocks_to_fill=2.2),
    Tile(16, 32, 64, (16, 16), resident=6, hold_totals=True, rate=7.8, blocks_to_fill=4.2),
)
_HAVE_ROOM_FOR_TWO_OF_THE_LARGEST = (80, 90, 100)

FMA = Method(
    name="fma",
    family="fma",
    scope=anchor.SCOPE,
    serves=lambda arithmetic, arch: anchor.can_anchor(arithmetic),
    tiles=lambda arithmetic, arch: _TILES if arch in _HAVE_ROOM_FOR_TWO_OF_THE_LARGEST else _TILES[1:],
    panel_bytes=lambda kernel: kernel.chunks * (100 * kernel.lines + 384),
    threads_per_share=32,
    anchored=True,
    instructions=lambda kernel: "",
    exact_arch=lambda arithmetic: False,
    row_alignment=CHUNK_BYTES,
    prebuilt=USUAL_FP8,
)
