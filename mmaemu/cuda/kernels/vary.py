"""The record of vary.cu."""

from mmaemu.arithmetic.formats import Format
from mmaemu.cuda.kernels.tiled import counter
from mmaemu.cuda.launch import Operation, Program
from mmaemu.cuda.modules import Gpu
from mmaemu.cuda.structs import I64, INT, PerCall, Struct
from mmaemu.cuda.views import EXTENT, RESULT, STRIDED, Layout, View, row_major
from mmaemu.plans.matmul import Shape

_ARRAYS = {"extent": EXTENT, "x": STRIDED, "out": STRIDED, "line": STRIDED}
VARY = Operation(
    "vary", Struct("VaryArguments", **_ARRAYS, seed=I64, largest=I64, size=INT, bits=INT, fraction_bits=INT)
)


def vary_program(x: Layout, shape: Shape, fmt: Format, gpu: Gpu) -> Program:
    """Its inputs are x, which is broadcast to `shape`, and a seed. Lines run along the last axis."""
    arrays = {"x": View.of(0, x, fmt.size, len(shape)), "out": View.dense(RESULT, shape, fmt.size)}
    widths = {"size": fmt.size, "bits": fmt.bits, "fraction_bits": fmt.fraction_bits + fmt.ignored_bits}
    line = counter(*row_major(shape[:-1]), 0)
    return VARY.over(shape, gpu, 0, 1, **arrays, **widths, line=line, seed=PerCall(1), largest=fmt.largest_code)
