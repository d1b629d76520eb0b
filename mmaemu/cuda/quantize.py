"""`mmaemu.quantize` for arrays on a GPU."""

from functools import lru_cache
from typing import Any

from mmaemu.arithmetic.formats import Format
from mmaemu.arrays.kind import DeviceKind
from mmaemu.cuda.kernels.quantize import QUANTIZE
from mmaemu.cuda.launch import Program, layouts_of
from mmaemu.cuda.modules import Gpu
from mmaemu.cuda.structs import PerCall
from mmaemu.cuda.views import RESULT, Layout, View

_X, _SCALE = range(2)


def quantize_on_gpu(x: Any, source: Format, scale: Any, scale_format: Format, out: Format, kind: DeviceKind, place: Any,
                    index: int, *, ties_away: bool = False, saturate: bool = True) -> Any:  # fmt: skip
    """A new array. `scale` is a float or an array."""
    program = _program(*layouts_of((x, scale), kind), source, scale_format, out, ties_away, saturate, Gpu.of(index))
    return program((x, scale), tuple(x.shape), out, kind, place, index)


@lru_cache(maxsize=1024)
def _program(x: Layout, scale: Layout | None, source: Format, scale_format: Format, out: Format, ties_away: bool,
             saturate: bool, gpu: Gpu) -> Program:  # fmt: skip
    shape = x[0]
    return QUANTIZE.over(
        shape,
        gpu,
        x=View.of(_X, x, source.size, len(shape)),
        scales=View.of(_SCALE, scale, scale_format.size, len(shape)) if scale else None,
        out=View.dense(RESULT, shape, out.size),
        scale=0 if scale else PerCall(_SCALE),
        x_format=source,
        scales_format=scale_format,
        out_format=out,
        ties_away=ties_away,
        saturate=saturate,
    )
