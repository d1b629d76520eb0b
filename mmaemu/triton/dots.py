"""Which instructions Triton's compiler picks for a `tl.dot` on each card, and so in which order it adds."""

from dataclasses import dataclass
from typing import NoReturn

import numpy as np

from mmaemu.analysis import triton_fp16
from mmaemu.arithmetic.formats import FP32
from mmaemu.arithmetic.order import ceil_div
from mmaemu.arithmetic.rounding import fma
from mmaemu.arrays.host import Array
from mmaemu.errors import NotReproducibleError
from mmaemu.hardware.chips import PRESETS
from mmaemu.hardware.preset import Preset
from mmaemu.ops.matmul import matmul
from mmaemu.runtime.floatmode import ieee_defaults

_WGMMA_DEPTH = 32  # of FP8
_ONLY_MMA_SYNC = ("ampere", "ada", "rtx-blackwell")


def imprecise_by_default(preset: Preset) -> int:
    """Triton's max_num_imprecise_acc for FP8 where the kernel gives none."""
    return 1 << 30 if _is_hopper(preset) else 0


def _is_hopper(preset: Preset) -> bool:
    """A custom preset is compiled for as a Hopper is."""
    return preset.name == "hopper" or preset != PRESETS.get(preset.name)


@dataclass(frozen=True)
class Dot:
    """`loaded_bits` is the width of the narrowest tile in memory that an operand was computed from."""

    a: Array
    b: Array
    precision: str
    imprecise: int
    loaded_bits: int
    warps: int
    preset: Preset
    backend: str

    def onto(self, c: Array) -> Array:
        a, b, hopper = self.a, self.b, _is_hopper(self.preset)
        if not hopper and self.preset.name not in _ONLY_MMA_SYNC:
            self._refuse(f"on {self.preset.name!r}", f"use 'hopper' or one of {', '.join(_ONLY_MMA_SYNC)}")
        if a.itemsize == 8 or (a.itemsize == 4 and self.precision not in ("tf32", "ieee")):
            self._refuse(
                f"of {a.dtype} at precision {self.precision!r}", "pass float32 with input_precision='tf32' or 'ieee'"
            )
        if a.itemsize == 4 and self.precision == "ieee":
            return _chain_of_fmas(a, b, c)
        run = None
        if hopper and self._takes_wgmma(c):
            if a.itemsize == 1 and c.itemsize == 4 and self.imprecise <= a.shape[-1]:
                run = ceil_div(self.imprecise, _WGMMA_DEPTH) * _WGMMA_DEPTH
        elif hopper and a.itemsize == 1:
            a, b = triton_fp16(a, b)
        elif self.loaded_bits < 8 * a.itemsize:
            self._refuse("on mma.sync, of operands made from narrower data,", "widen that data before the kernel")
        in_format = "tf32" if a.itemsize == 4 else None
        return matmul(
            a, b, c, preset=self.preset, acc_dtype=c.dtype, promote_every=run, in_format=in_format, backend=self.backend
        )

    def _takes_wgmma(self, c: Array) -> bool:
        *batch, m, n = c.shape
        fills_a_group = not batch and self.warps % 4 == 0 and m % 64 == 0 and n % 16 == 0
        too_precise = self.a.itemsize == 1 and c.itemsize == 4 and self.imprecise < _WGMMA_DEPTH
        return fills_a_group and self.a.shape[-1] * self.a.itemsize >= 32 and not too_precise

    @staticmethod
    def _refuse(which: str, remedy: str) -> NoReturn:
        raise NotReproducibleError(f"the order that Triton gives tl.dot {which} is not known; {remedy}")


def _chain_of_fmas(a: Array, b: Array, c: Array) -> Array:
    with ieee_defaults(), np.errstate(all="ignore"):
        a, b, total = (array.astype(np.float64) for array in (a, b, c))
        for k in range(a.shape[-1]):
            total = fma(a[..., k, None], b[..., None, k, :], total)
        return FP32.encode(total).view(np.float32)
