"""The record of tensor_decode.cu."""

from dataclasses import replace

from mmaemu.cuda.kernel import CHUNK_BYTES, Kernel, Tile
from mmaemu.cuda.kernels import anchor
from mmaemu.cuda.kernels.tensor import TENSOR

_ANYWHERE = Tile(
    16, 32, 128, (16, 8), buffers=2, resident=5, hold_totals=True, few_rows=True, rate=20, blocks_to_fill=2.1
)
_ON_HOPPER = (
    replace(_ANYWHERE, buffers=3, producers=64, resident=3, rate=22, blocks_to_fill=1.4),
    replace(_ANYWHERE, m=8, share=(8, 8), buffers=3, producers=96, resident=4, rate=13.5, blocks_to_fill=1.5),
)


def _panel_bytes(kernel: Kernel) -> int:
    return CHUNK_BYTES * (kernel.chunks * (4 * kernel.tile.m + 2) + kernel.tile.n * (kernel.chunks + 1))


TENSOR_DECODE = replace(
    TENSOR,
    name="tensor_decode",
    serves=lambda arithmetic, arch: arch >= 80 and anchor.can_anchor(arithmetic),  # Turing has no bf16 MMA
    tiles=lambda arithmetic, arch: _ON_HOPPER if arch == 90 else (_ANYWHERE,),
    panel_bytes=_panel_bytes,
)
