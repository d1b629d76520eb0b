"""The record of mma_sync.cu."""

from functools import partial

from mmaemu.cuda.instructions import mma_sync_source
from mmaemu.cuda.kernel import CHUNK_BYTES, USUAL_FP8, Method, Tile
from mmaemu.cuda.kernels import native

_TILES = (
    Tile(128, 128, 0, (64, 64), resident=2, rate=168, blocks_to_fill=1.6),
    Tile(16, 32, 0, (16, 16), buffers=2, resident=6, hold_totals=True, few_rows=True, rate=63, blocks_to_fill=6),
)

MMA_SYNC = Method(
    name="mma_sync",
    family="native",
    scope=native.SCOPE,
    serves=partial(native.is_fastest, "mma.sync"),
    tiles=partial(native.fitted, _TILES, "mma.sync"),
    panel_bytes=native.panel_bytes,
    threads_per_share=32,
    anchored=False,
    instructions=lambda kernel: mma_sync_source(kernel.arithmetic),
    exact_arch=lambda arithmetic: min(arithmetic.a.bits, arithmetic.b.bits) < 8,
    row_alignment=CHUNK_BYTES,
    prebuilt=USUAL_FP8,
)
