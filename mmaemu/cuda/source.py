"""The CUDA C++ of a kernel: the files in kernels/, and constants written from the preset's records."""

import hashlib
import re
from dataclasses import dataclass
from functools import cache, cached_property
from importlib.resources import files

from mmaemu.arithmetic.blocks import NO_FLOOR
from mmaemu.arithmetic.formats import BF16, E8M0, FP16, FP32, Format
from mmaemu.arithmetic.steps import Aligned, Arithmetic, Exact, Grouped, LateAdd, Pairwise, Staged
from mmaemu.cuda.instructions import mma_sync_source, wgmma_source
from mmaemu.cuda.job import ARGUMENT, format_fields
from mmaemu.cuda.kernel import Kernel
from mmaemu.cuda.views import EXTENT, STRIDED

_STEPS = (Aligned, LateAdd, Grouped, Exact, Pairwise, Staged)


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
def support_source() -> Source:
    return assemble("support", {})


@cache
def kernel_source(kernel: Kernel) -> Source:
    arithmetic = kernel.arithmetic
    generated = {"config.cuh": _config(kernel), "instruction.cuh": '#include "ptx.cuh"' + _instructions(kernel)}
    narrow = min(arithmetic.a.bits, arithmetic.b.bits) < 8
    exact_arch = kernel.method.endswith("wgmma") or (kernel.method == "mma_sync" and narrow)
    return assemble(kernel.method, generated, exact_arch)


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
    texts, included = _files() | STRIDED.headers() | EXTENT.headers() | generated, set()
    texts["generated/Format.h"] = '#include "formats.cuh"'

    def include(file: str) -> str:
        if file not in texts:
            raise FileNotFoundError(f"the {name} kernel needs {file}, which is neither in kernels/ nor generated")
        if file in included or file == "generated/Specials.h":
            return ""
        included.add(file)
        return re.sub(r'#include "(.+)"', lambda found: include(found[1]), texts[file].replace("#pragma once", ""))

    return Source(name, include(f"{name}.cu"), exact_arch)


def _instructions(kernel: Kernel) -> str:
    """Wrappers for the instructions whose spelling depends on the formats or the tile."""
    arithmetic, columns = kernel.arithmetic, kernel.tile.share[1]
    match kernel.method:
        case "mma_sync":
            return mma_sync_source(arithmetic)
        case "wgmma":
            return wgmma_source("instruction", (arithmetic.a, arithmetic.b, arithmetic.acc), columns)
        case "tensor_wgmma":
            wrappers = {"add_fp16": (FP16, True), "add_bf16": (BF16, True), "start_bf16": (BF16, False)}
            return "".join(
                wgmma_source(name, (fmt, fmt, FP32), columns, reads) for name, (fmt, reads) in wrappers.items()
            )
    return ""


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
        "Stagers": tile.stagers,
        "WorkerRegisters": tile.registers[0],
        "StagerRegisters": tile.registers[1],
        "Buffers": tile.buffers,
        "HeaderBytes": kernel.header_bytes,
        "HoldsAnyC": kernel.holds_any_c,
        "HoldTotals": tile.hold_totals,
        "RestoresTotals": kernel.restores_totals,
        "FewRows": tile.few_rows,
        "ReadsAcross": kernel.reads_across,
        "PanelBytes": kernel.panel_bytes,
        "ResidentBlocks": tile.resident,
        "Unroll": max(tile.unroll // arithmetic.step.block, 1),
        "Spread": kernel.spread,
    }
    return "\n".join(
        [
            '#include "job.cuh"',
            f"enum Step {{ {', '.join(f'k{step.__name__}' for step in _STEPS)} }};",
            f"constexpr Step kStep = k{type(arithmetic.step).__name__};",
            *(f"constexpr Format kFormat{role} = {_literal(fmt)};" for role, fmt in (formats | {"Bf16": BF16}).items()),
            *(f"constexpr int k{name} = {int(value)};" for name, value in numbers.items()),
            f'static_assert(sizeof(Job) == {ARGUMENT.size}, "job.py and job.cuh must agree");',
        ]
    )


def _literal(fmt: Format) -> str:
    *integers, largest = format_fields(fmt)
    return f"{{{', '.join(map(str, integers))}, {float(largest).hex()}f}}"


def _step_constants(arithmetic: Arithmetic) -> dict[str, int]:
    """Every step's parameters. Those that a step lacks get values that do nothing."""
    step = arithmetic.step
    match step:
        case Aligned():
            inner = step
        case LateAdd() | Grouped():
            inner = step.inner
        case Staged():
            inner = Aligned(step.block // step.lanes, step.aligned_bits)
        case _:
            inner = Aligned(step.block, 23)
    drop_c_below = getattr(step, "drop_c_below", None)
    return {
        "Block": step.block,
        "InnerBlock": inner.block,
        "AlignedBits": inner.aligned_bits,
        "ResultBits": inner.kept_bits(arithmetic.acc),
        "ToNearest": inner.rounding == "nearest_even",
        "NoFloor": NO_FLOOR,
        "Floor": NO_FLOOR if inner.floor is None else inner.floor,
        "Passes": getattr(step, "passes", 1),
        "Group": getattr(step, "group", 1),
        "Lanes": getattr(step, "lanes", 1),
        "SumBits": getattr(step, "sum_bits", 0),
        "DropCBelow": -2 * NO_FLOOR if drop_c_below is None else drop_c_below,
        "MinExponentA": arithmetic.min_exponent(arithmetic.a),
        "MinExponentB": arithmetic.min_exponent(arithmetic.b),
        "ScaleBlock": arithmetic.scale_block,
    }
