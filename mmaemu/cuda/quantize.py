"""`mmaemu.quantize` for arrays on a GPU."""

from functools import lru_cache
from typing import Any

from mmaemu.arithmetic.formats import Format
from mmaemu.arrays.kind import DeviceKind
from mmaemu.cuda import call
from mmaemu.cuda.driver import on_device
from mmaemu.cuda.job import Job, Slot, View, row_major
from mmaemu.cuda.modules import Gpu
from mmaemu.cuda.program import Program, elementwise


def quantize_in_place(
    x: Any, source: Format, scale: Any, scale_format: Format, out: Format, kind: DeviceKind, place: Any, index: int
) -> Any:
    """`scale` is a float or an array. The kernel finds x in the slot of c, and a scale array in that of the bias."""
    stream, shape = kind.stream(place), tuple(x.shape)
    arrays = {Slot.C: x} if isinstance(scale, float) else {Slot.C: x, Slot.BIAS: scale}
    layouts = tuple((tuple(array.shape), kind.strides(array)) for array in arrays.values())
    program = _program(layouts, source, scale_format, out, Gpu.of(index))
    bases = [kind.pointer(arrays[slot], stream) if slot in arrays else 0 for slot in range(Slot.OUT)]  # type: ignore[index]
    constant = scale if isinstance(scale, float) else 0.0
    return call.run(program, bases, shape, out, kind, place, index, stream, (x, scale), constant)


@lru_cache(maxsize=1024)
def _program(layouts: tuple[Any, ...], source: Format, scale: Format, out: Format, gpu: Gpu) -> Program:
    shape = (1, 1, *layouts[0][0])
    views = {Slot.OUT: View.of(Slot.OUT, shape, row_major(shape), out.size, len(shape) - 2)}
    for slot, fmt, (lengths, strides) in zip((Slot.C, Slot.BIAS), (source, scale), layouts, strict=False):
        views[slot] = View.of(slot, lengths, strides, fmt.size, len(shape) - 2)
    with on_device(gpu.index):
        return elementwise("quantize", Job(shape, views, source=source, bias=scale, out=out), gpu)
