"""The record of tensor_wgmma.cu."""

from dataclasses import replace

from mmaemu.arithmetic.formats import BF16, E5M2, FP16, FP32
from mmaemu.arithmetic.steps import Arithmetic
from mmaemu.cuda.instructions import wgmma_source
from mmaemu.cuda.kernel import CHUNK_BYTES, USUAL_FP8, Kernel, Method, Tile
from mmaemu.cuda.kernels import anchor

_TILES = (
    Tile(128, 128, 32, (16, 128), buffers=3, unroll=32, producers=256, registers=(208, 48), rate=56),
    Tile(128, 96, 32, (16, 96), buffers=4, unroll=32, producers=256, registers=(200, 56), rate=46),
    Tile(64, 96, 64, (16, 96), buffers=3, unroll=32, hold_totals=True, producers=384, registers=(240, 88), rate=40),
)


def _tiles(arithmetic: Arithmetic, arch: int) -> tuple[Tile, ...]:
    widest, middle, smallest = _TILES
    if E5M2 in (arithmetic.a, arithmetic.b) and arithmetic.step.block == 32:  # two sums of powers for each output
        return replace(widest, registers=(224, 32)), middle, replace(smallest, hold_totals=False)
    return _TILES


def _instructions(kernel: Kernel) -> str:
    wrappers = {"add_fp16": FP16, "add_bf16": BF16}
    return "".join(wgmma_source(name, (fmt, fmt, FP32), kernel.tile.share[1]) for name, fmt in wrappers.items())


TENSOR_WGMMA = Method(
    name="tensor_wgmma",
    family="tensor",
    scope=anchor.SCOPE,
    serves=lambda arithmetic, arch: arch == 90 and anchor.can_anchor(arithmetic),
    tiles=_tiles,
    panel_bytes=lambda kernel: kernel.chunks * (96 * kernel.lines + 128),
    threads_per_share=32,
    anchored=True,
    instructions=_instructions,
    exact_arch=lambda arithmetic: True,
    row_alignment=CHUNK_BYTES,
    prebuilt=USUAL_FP8,
)
