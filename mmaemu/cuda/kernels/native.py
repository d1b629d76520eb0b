"""What the records of the two `native` methods share."""

from collections.abc import Sequence
from dataclasses import replace

from mmaemu.arithmetic.steps import Arithmetic
from mmaemu.cuda.instructions import INSTRUCTION_BYTES, native_form
from mmaemu.cuda.kernel import CHUNK_BYTES, Kernel, Tile

SCOPE = "the instructions that this GPU itself has"


def is_fastest(instruction: str, arithmetic: Arithmetic, arch: int) -> bool:
    form = native_form(arithmetic, arch)
    return form is not None and form[0] == instruction


def fitted(tiles: Sequence[Tile], instruction: str, arithmetic: Arithmetic, arch: int) -> list[Tile]:
    """The tiles, four instructions deep."""
    form = native_form(arithmetic, arch, instruction)
    assert form is not None
    depth = 4 * INSTRUCTION_BYTES // (form[1] * arithmetic.a.size)
    return [replace(tile, depth=depth, spread=form[1]) for tile in tiles]


def panel_bytes(kernel: Kernel) -> int:
    return kernel.chunks * kernel.tile.spread * CHUNK_BYTES * kernel.lines
