"""The kernel families: what each can compute, and its ladder of tiles from the largest down."""

from dataclasses import replace
from functools import cache

from mmaemu.arithmetic.formats import E4M3, E5M2, FP32
from mmaemu.arithmetic.steps import Aligned, Arithmetic, Exact, Grouped, Staged
from mmaemu.cuda.instructions import INSTRUCTION_BYTES, native_form
from mmaemu.cuda.kernel import Kernel, Tile

WHAT_THEY_SERVE = {
    "native": "the instructions that this GPU itself has",
    "tensor": "E4M3 and E5M2 into float32 on presets like 'hopper' and 'ada'",
    "fma": "E4M3 and E5M2 into float32 on presets like 'hopper' and 'ada'",
}

# Depths are in values of K, but in `native` they follow from the instruction and in `plain` from the block.
_TILES = {
    "tensor_wgmma": (
        Tile(128, 128, 32, (16, 128), buffers=3, unroll=32, stagers=256, registers=(208, 48), rate=56),
        Tile(128, 96, 32, (16, 96), buffers=4, unroll=32, stagers=256, registers=(200, 56), rate=46),
        Tile(64, 96, 64, (16, 96), buffers=3, unroll=32, hold_totals=True, stagers=384, registers=(240, 88), rate=40),
    ),
    "tensor": (
        Tile(64, 64, 64, (32, 32), resident=3, rate=35, crowd=2.2),
        Tile(32, 32, 128, (16, 16), resident=4, unroll=128, hold_totals=True, few_rows=True, rate=26, crowd=3.5),
        Tile(16, 32, 128, (16, 16), resident=6, unroll=128, hold_totals=True, few_rows=True, rate=23, crowd=4.5),
    ),
    "fma": (
        Tile(128, 64, 64, (64, 32), resident=2, rate=13.9, crowd=1.8),
        Tile(64, 64, 64, (32, 32), resident=3, rate=13.1, crowd=2.2),
        Tile(16, 32, 64, (16, 16), resident=6, hold_totals=True, rate=7.8, crowd=4.2),
    ),
    "plain": (
        Tile(32, 64, 32, (4, 4), resident=4, rate=2.9, crowd=2.5),
        Tile(16, 32, 32, (2, 2), resident=4, rate=2.3, crowd=4),
        Tile(2, 32, 32, (1, 2), resident=8, rate=0.9, crowd=7.4),
    ),
    "mma_sync": (
        Tile(128, 128, 0, (64, 64), resident=2, rate=168, crowd=1.6),
        Tile(16, 32, 0, (16, 16), buffers=2, resident=6, hold_totals=True, few_rows=True, rate=63, crowd=6),
    ),
    "wgmma": (
        Tile(128, 256, 0, (16, 256), buffers=4, stagers=128, registers=(216, 72), rate=540),
        Tile(192, 128, 0, (16, 128), buffers=5, hold_totals=True, stagers=128, registers=(152, 56), rate=490),
        Tile(128, 128, 0, (16, 128), buffers=6, hold_totals=True, stagers=128, registers=(216, 72), rate=475),
        Tile(64, 64, 0, (16, 64), 4, resident=2, hold_totals=True, stagers=256, few_rows=True, rate=295, crowd=1.2),
    ),
}
_HAVE_ROOM_FOR_TWO_FMA_TILES = (80, 90, 100)
MAX_BLOCK = 128  # a longer one outgrows the smallest `plain` tile's panel
_MOST_PLAIN_PANEL = 50_000  # bytes, so that every GPU can hold one


@cache
def ladder(family: str, arithmetic: Arithmetic, arch: int) -> tuple[Kernel, ...]:
    """The family's kernels for this arithmetic and architecture: none if it cannot serve them."""
    if arithmetic.step.block > MAX_BLOCK:
        return ()
    if family == "native":
        form = native_form(arithmetic, arch)
        return native_ladder(arithmetic, *form) if form else ()
    if family == "plain":
        return _plain_ladder(arithmetic)
    if not _can_anchor(arithmetic):
        return ()
    kernels = [Kernel(family, arithmetic, tile) for tile in _TILES[family]]
    if family == "fma" and arch not in _HAVE_ROOM_FOR_TWO_FMA_TILES:
        del kernels[0]
    if family == "tensor" and arch == 90:
        kernels = [*_tensor_wgmma_ladder(arithmetic), *kernels]
        staged = replace(kernels[-1].tile, buffers=2, resident=3, stagers=64, rate=22, crowd=2)
        kernels.insert(-1, Kernel(family, arithmetic, staged))
    return tuple(kernels)


def native_ladder(arithmetic: Arithmetic, instruction: str, spread: int = 1) -> tuple[Kernel, ...]:
    method = instruction.replace(".", "_")
    depth = 4 * INSTRUCTION_BYTES // (spread * arithmetic.a.size)
    tiles = [replace(tile, depth=depth) for tile in _TILES[method]]
    if method == "wgmma" and spread == 2:  # with few rows, each span costs a wait for memory, however short it is
        tiles[-1] = replace(tiles[-1], depth=2 * depth, buffers=3)
    return tuple(Kernel(method, arithmetic, tile, spread) for tile in tiles)


def _tensor_wgmma_ladder(arithmetic: Arithmetic) -> list[Kernel]:
    widest, middle, smallest = _TILES["tensor_wgmma"]
    if E5M2 in (arithmetic.a, arithmetic.b) and arithmetic.step.block == 32:  # two sums of powers for each output
        widest, smallest = replace(widest, registers=(224, 32)), replace(smallest, hold_totals=False)
    return [Kernel("tensor_wgmma", arithmetic, tile) for tile in (widest, middle, smallest)]


def _can_anchor(arithmetic: Arithmetic) -> bool:
    """Whether the exactness arguments of anchor.cuh hold."""
    step = arithmetic.step
    return (
        isinstance(step, Aligned)
        and step.block in (16, 32)
        and 8 <= step.aligned_bits <= 14
        and step == Aligned(step.block, step.aligned_bits, result_bits=step.aligned_bits)
        and {arithmetic.a, arithmetic.b} <= {E4M3, E5M2}
        and arithmetic == Arithmetic(step, arithmetic.a, arithmetic.b, FP32)
    )


def _plain_ladder(arithmetic: Arithmetic) -> tuple[Kernel, ...]:
    step = arithmetic.step
    tiles = [replace(tile, depth=max(tile.depth // step.block, 1) * step.block) for tile in _TILES["plain"]]
    inner = getattr(step, "inner", step)
    wide_sums = isinstance(inner, Aligned) and inner.block << inner.aligned_bits >= 1 << 29
    needs_more_registers = wide_sums or arithmetic.acc != FP32 or isinstance(step, Exact | Grouped | Staged)
    if needs_more_registers:
        tiles[0] = replace(tiles[0], n=32, share=(2, 4), resident=3 if isinstance(step, Grouped) else 4)
    kernels = (Kernel("plain", arithmetic, tile) for tile in tiles)
    return tuple(kernel for kernel in kernels if kernel.panel_bytes < _MOST_PLAIN_PANEL)
