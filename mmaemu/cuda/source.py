"""The CUDA C++ of a kernel: the files in kernels/, and constants written from the preset's records."""

import hashlib
import re
from dataclasses import dataclass
from functools import cache, cached_property
from importlib.resources import files
from typing import assert_never

from mmaemu.arithmetic.blocks import NO_FLOOR
from mmaemu.arithmetic.formats import E8M0
from mmaemu.arithmetic.steps import Aligned, Arithmetic, Exact, FmaChain, Grouped, LateAdd, Pairwise, Staged
from mmaemu.cuda.job import JOB
from mmaemu.cuda.kernel import Kernel
from mmaemu.cuda.kernels.epilogue import own_promotion_source
from mmaemu.cuda.structs import FORMAT
from mmaemu.cuda.views import EXTENT, STRIDED


@dataclass(frozen=True)
class Source:
    """A whole translation unit. `exact_arch` marks instructions that only one architecture has."""

    name: str
    text: str
    exact_arch: bool = False

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.text.encode()).hexdigest()


@cache
def kernel_source(kernel: Kernel) -> Source:
    method = kernel.method
    generated = {
        "generated/config.h": _config(kernel),
        "generated/instructions.h": f'#include "ptx.cuh"{method.instructions(kernel)}',
    }
    exact_arch = method.exact_arch(kernel.arithmetic) or any(kernel.tile.registers)
    return assemble(method.name, JOB.headers() | generated, exact_arch)


@cache
def kernel_hash() -> str:
    """A short hash of all the kernels' code, for reports."""
    texts = _files()
    return hashlib.sha256("".join(texts[name] for name in sorted(texts)).encode()).hexdigest()[:16]


@cache
def _files() -> dict[str, str]:
    """The kernel files without their comments, so that only a change of code makes a built kernel stale."""
    paths = (path for path in files("mmaemu.cuda.kernels").iterdir() if path.name.endswith((".cu", ".cuh")))
    return {path.name: re.sub(r"\s*//.*", "", path.read_text(encoding="utf-8")) for path in paths}


def assemble(name: str, generated: dict[str, str], exact_arch: bool = False) -> Source:
    """kernels/NAME.cu with every #include filled in, once: that one text is both compiled and hashed."""
    texts, included = _files() | FORMAT.headers() | STRIDED.headers() | EXTENT.headers() | generated, set()

    def include(file: str) -> str:
        if file not in texts:
            raise FileNotFoundError(f"the {name} kernel needs {file}, which is neither in kernels/ nor generated")
        if file in included:
            return ""
        included.add(file)
        return re.sub(r'#include "(.+)"', lambda found: include(found[1]), texts[file].replace("#pragma once", ""))

    return Source(name, include(f"{name}.cu"), exact_arch)


def _config(kernel: Kernel) -> str:
    arithmetic, tile = kernel.arithmetic, kernel.tile
    formats = {"A": arithmetic.a, "B": arithmetic.b, "Acc": arithmetic.acc, "Scale": arithmetic.scale or E8M0}
    numbers = {
        **_step_constants(arithmetic),
        "TileM": tile.m,
        "TileN": tile.n,
        "Depth": tile.depth,
        "ShareM": tile.share[0],
        "ShareN": tile.share[1],
        "Threads": kernel.workers,
        "Producers": tile.producers,
        "WorkerRegisters": tile.registers[0],
        "ProducerRegisters": tile.registers[1],
        "Buffers": tile.buffers,
        "HeaderBytes": kernel.header_bytes,
        "Anchored": kernel.method.anchored,
        "HoldTotals": tile.hold_totals,
        "HasOwnPromotion": kernel.own_promotion is not None,
        "FewRows": tile.few_rows,
        "ReadsAcross": kernel.reads_across,
        "PanelBytes": kernel.method.panel_bytes(kernel),
        "ResidentBlocks": tile.resident,
        "Unroll": max(tile.unroll // arithmetic.step.block, 1),
        "Spread": tile.spread,
    }
    return "\n".join(
        [
            f"constexpr Step kStep = k{type(arithmetic.step).__name__};",
            *(f"constexpr Format kFormat{role} = {FORMAT.literal(fmt)};" for role, fmt in formats.items()),
            *(f"constexpr int k{name} = {int(value)};" for name, value in numbers.items()),
            own_promotion_source(kernel.own_promotion or ()),
        ]
    )


# All steps' code is compiled together, so a step that lacks one of these gets a value that does nothing.
_IDLE = {"Passes": 1, "Group": 1, "Lanes": 1, "SumBits": 0, "DropCBelow": -2 * NO_FLOOR}


def _step_constants(arithmetic: Arithmetic) -> dict[str, int]:
    step = arithmetic.step
    own: dict[str, int] = {}
    match step:
        case Aligned():
            inner = step
        case LateAdd():
            inner, own = step.inner, {"Passes": step.passes}
        case Grouped():
            inner, own = step.inner, {"Group": step.group}
        case Staged():
            inner = Aligned(step.block // step.lanes, step.aligned_bits)
            own = {"Lanes": step.lanes, "SumBits": step.sum_bits}
            if step.drop_c_below is not None:
                own["DropCBelow"] = step.drop_c_below
        case Exact() | Pairwise() | FmaChain():
            inner = Aligned(step.block, 23)  # unread: they align nothing
        case _:
            assert_never(step)
    return {
        "Block": step.block,
        "InnerBlock": inner.block,
        "AlignedBits": inner.aligned_bits,
        "ResultBits": inner.kept_bits(arithmetic.acc),
        "ToNearest": inner.rounding == "nearest_even",
        "NoFloor": NO_FLOOR,
        "Floor": NO_FLOOR if inner.floor is None else inner.floor,
        **(_IDLE | own),
        "MinExponentA": arithmetic.min_exponent(arithmetic.a),
        "MinExponentB": arithmetic.min_exponent(arithmetic.b),
        "ScaleBlock": arithmetic.scale_block,
    }
