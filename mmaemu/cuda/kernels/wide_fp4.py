"""The record of wide_fp4.cu."""

from dataclasses import replace

from mmaemu.arithmetic.order import ceil_div
from mmaemu.arithmetic.steps import Arithmetic, Grouped
from mmaemu.cuda.kernel import CHUNK_BYTES, Kernel, Method, Tile
from mmaemu.cuda.kernels.wide import SCOPE

_LARGE = Tile(128, 64, 64, (32, 32), buffers=2, rate=23)
_HOPPER_LARGE = replace(_LARGE, buffers=3, producers=128, registers=(216, 72), rate=27.5)
_SMALLER = (
    Tile(32, 32, 128, (16, 16), resident=3, rate=20, blocks_to_fill=3),
    Tile(16, 32, 256, (16, 8), resident=3, hold_totals=True, few_rows=True, rate=12, blocks_to_fill=1.8),
)


def _serves(arithmetic: Arithmetic, arch: int) -> bool:
    step = arithmetic.step
    return arch >= 80 and isinstance(step, Grouped) and (step.group, step.inner.block) == (16, 4)


def _panel_bytes(kernel: Kernel) -> int:
    pairs = kernel.lines // 2
    fragments, groups = 16 * (4 * pairs + 1), 8 * (pairs + 1)
    return kernel.chunks * (fragments + groups) + 16 * ceil_div(pairs * kernel.chunks, 8)


WIDE_FP4 = Method(
    name="wide_fp4",
    family="wide",
    scope=SCOPE,
    serves=_serves,
    tiles=lambda arithmetic, arch: (_HOPPER_LARGE if arch == 90 else _LARGE, *_SMALLER),
    panel_bytes=_panel_bytes,
    threads_per_share=32,
    anchored=False,
    instructions=lambda kernel: "",
    exact_arch=lambda arithmetic: False,
    row_alignment=CHUNK_BYTES,
    prebuilt=(),
)
