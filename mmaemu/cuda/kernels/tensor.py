"""The record of tensor.cu."""

from dataclasses import replace

from mmaemu.cuda.kernel import CHUNK_BYTES, USUAL_FP8, Method, Tile
from mmaemu.cuda.kernels import anchor

_LARGE = Tile(64, 64, 64, (32, 32), resident=3, rate=35, blocks_to_fill=2.2)
_MIDDLE = Tile(
    32, 32, 128, (16, 16), resident=4, unroll=128, hold_totals=True, few_rows=True, rate=26, blocks_to_fill=3.5
)
_SMALL = replace(_MIDDLE, m=16, resident=6, rate=23, blocks_to_fill=4.5)  # where tensor_decode.cu cannot run

TENSOR = Method(
    name="tensor",
    family="tensor",
    scope=anchor.SCOPE,
    serves=lambda arithmetic, arch: anchor.can_anchor(arithmetic),
    tiles=lambda arithmetic, arch: (_LARGE, _MIDDLE, *[_SMALL] * (arch < 80)),
    panel_bytes=lambda kernel: kernel.chunks * (64 * kernel.lines + 640),
    threads_per_share=32,
    anchored=True,
    instructions=lambda kernel: "",
    exact_arch=lambda arithmetic: False,
    row_alignment=CHUNK_BYTES,
    prebuilt=USUAL_FP8,
)
