"""Every instruction of every shipped preset, and how to call one through `mmaemu.matmul`."""

import os
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import mmaemu
from mmaemu.arithmetic.formats import FORMATS
from mmaemu.arithmetic.steps import Arithmetic

# Set MMAEMU_EXHAUSTIVE=1 to try every pair of operand formats, and to compare many more outputs with mmasim.
EXHAUSTIVE = os.environ.get("MMAEMU_EXHAUSTIVE") == "1"


class Instruction(NamedTuple):
    preset: mmaemu.Preset
    arithmetic: Arithmetic

    def __str__(self):
        each = self.arithmetic
        scale = f"_{each.scale}x{each.scale_block}" if each.scale else ""
        return f"{self.preset.name}_{each.a}_{each.b}_{each.acc}{scale}"

    def multiply(self, a, b, c=None, block_scales=None, *, backend="reference", **options):
        each = self.arithmetic
        formats = {"in_format": (each.a.name, each.b.name), "acc_dtype": each.acc.dtype}
        return mmaemu.matmul(
            a, b, c, preset=self.preset, block_scales=block_scales, backend=backend, **formats, **options
        )

    def with_step(self, step):
        """Hardware that is nearly this. `arithmetic` stays, so generators still aim at the original's edges."""
        units = [replace(unit, step=step) if unit.step == self.arithmetic.step else unit for unit in self.preset.units]
        return self._replace(preset=mmaemu.Preset("altered", units))


def instruction(preset, a, b=None, acc="fp32", scale=None, scale_block=0):
    preset = mmaemu.resolve_preset(preset)
    formats = FORMATS[a], FORMATS[b or a], FORMATS[acc], FORMATS.get(scale)
    return Instruction(preset, preset.arithmetic(*formats, scale_block))


def every_pair(formats):
    return product(formats, formats)


def covering_pairs(formats):
    """Few pairs that still put each format on each side."""
    return [(formats[0], formats[0]), *zip(formats, (*formats[1:], formats[0]), strict=True)]


def instructions_of(preset, pairs=every_pair):
    found = (
        instruction(preset, a, b, unit.acc, *scale)
        for unit in preset.units
        if not unit.sparse and unit.acc != "fp64"  # those have no kernels in the usual frames, and tests of their own
        for (a, b), scale in product(pairs(unit.inputs), unit.scales or [()])
    )
    return list(dict.fromkeys(found))


def distinct_instructions(pairs):
    """Presets share most of their instructions. This lists each once, under the first preset that has it."""
    found = {}
    for preset in mmaemu.PRESETS.values():
        for each in instructions_of(preset, pairs):
            found.setdefault(each.arithmetic, each)
    return list(found.values())


DISTINCT_INSTRUCTIONS = distinct_instructions(every_pair)
COVERING_INSTRUCTIONS = DISTINCT_INSTRUCTIONS if EXHAUSTIVE else distinct_instructions(covering_pairs)
