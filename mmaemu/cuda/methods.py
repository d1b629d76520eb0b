"""Every matmul method, and what follows from their records: which kernels each family has for a call."""

from functools import cache

from mmaemu.arithmetic.steps import Arithmetic
from mmaemu.cuda.kernel import Kernel
from mmaemu.cuda.kernels.fma import FMA
from mmaemu.cuda.kernels.mma_sync import MMA_SYNC
from mmaemu.cuda.kernels.plain import PLAIN
from mmaemu.cuda.kernels.tensor import TENSOR
from mmaemu.cuda.kernels.tensor_decode import TENSOR_DECODE
from mmaemu.cuda.kernels.tensor_wgmma import TENSOR_WGMMA
from mmaemu.cuda.kernels.wgmma import WGMMA
from mmaemu.cuda.kernels.wide import WIDE
from mmaemu.cuda.kernels.wide_fp4 import WIDE_FP4

METHODS = {
    method.name: method for method in (WGMMA, MMA_SYNC, TENSOR_WGMMA, TENSOR, TENSOR_DECODE, FMA, WIDE, WIDE_FP4, PLAIN)
}
MAX_BLOCK = 128  # a longer one outgrows the smallest `plain` tile's panel


@cache
def kernels_of(family: str, arithmetic: Arithmetic, arch: int) -> tuple[Kernel, ...]:
    """The family's kernels for this arithmetic and architecture, largest tile first: none if it cannot serve them."""
    methods = [method for method in METHODS.values() if method.family == family]
    if not methods:
        raise LookupError(f"no method in METHODS belongs to the family {family!r}")
    if arithmetic.step.block > MAX_BLOCK:
        return ()
    able = (method for method in methods if method.serves(arithmetic, arch))
    return tuple(Kernel(method, arithmetic, tile) for method in able for tile in method.tiles(arithmetic, arch))


def scope_of(family: str) -> str:
    return " or ".join(dict.fromkeys(method.scope for method in METHODS.values() if method.family == family))
