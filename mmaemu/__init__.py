"""The exact bits that a GPU's tensor cores return for a matrix multiply, on any CPU or GPU."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from mmaemu.arithmetic.steps import Aligned, Exact, FmaChain, Grouped, LateAdd, Pairwise, Staged
from mmaemu.errors import NotReproducibleError
from mmaemu.hardware.chips import PRESETS, resolve_preset
from mmaemu.hardware.preset import Preset, Unit
from mmaemu.ops.matmul import matmul
from mmaemu.ops.quantize import quantize

if TYPE_CHECKING:
    from mmaemu import cpu as cpu
    from mmaemu import cuda as cuda
    from mmaemu import generators as generators
    from mmaemu import library as library
    from mmaemu import testing as testing
    from mmaemu import torch as torch
    from mmaemu import transformer_engine as transformer_engine
    from mmaemu.analysis import identify, probe, trace
    from mmaemu.library import Recipe, UnknownSplitError, mm, scaled_mm
    from mmaemu.library.attention import attention
    from mmaemu.ops.quantize_blocks import quantize_blocks
    from mmaemu.torch.emulation import Emulation

__version__ = "0.1.0"

__all__ = [
    "PRESETS",
    "Aligned",
    "Exact",
    "FmaChain",
    "Grouped",
    "LateAdd",
    "NotReproducibleError",
    "Pairwise",
    "Preset",
    "Recipe",
    "Staged",
    "Unit",
    "UnknownSplitError",
    "attention",
    "emulate",
    "identify",
    "matmul",
    "mm",
    "probe",
    "quantize",
    "quantize_blocks",
    "resolve_preset",
    "scaled_mm",
    "trace",
]

# Loaded at first use, so that `import mmaemu` stays quick and brings in no framework.
_HOMES = {
    "Recipe": "mmaemu.library",
    "UnknownSplitError": "mmaemu.library",
    "attention": "mmaemu.library.attention",
    "mm": "mmaemu.library",
    "scaled_mm": "mmaemu.library",
    "quantize_blocks": "mmaemu.ops.quantize_blocks",
    "identify": "mmaemu.analysis",
    "probe": "mmaemu.analysis",
    "trace": "mmaemu.analysis",
}
_SUBPACKAGES = ("cpu", "cuda", "generators", "library", "testing", "torch", "transformer_engine")


def emulate(preset: str | Preset = "hopper", *, ops: str = "matmul", **options: Any) -> "Emulation":
    """Inside this block, on this thread, torch's matmuls return the bits of `preset`, or raise `NotReproducibleError`.

    `ops` is "matmul" for every FP8, FP4, 16-bit and tf32 matmul, "fp8" for the scaled ones alone, or "all". The other
    options are `recipe`, `split_k`, `workspace` and `backend`, as in `mmaemu.scaled_mm`. `with ... as run` gives
    `run.calls`, a count for each operator. Blocks nest, and the innermost decides.
    """
    from mmaemu.torch import emulation

    return emulation.emulate(preset, ops=ops, **options)


if not TYPE_CHECKING:  # a type checker that saw this would accept any misspelt name

    def __getattr__(name: str) -> Any:
        if name in _SUBPACKAGES:
            return import_module(f"mmaemu.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'mmaemu' has no attribute {name!r}")
        globals()[name] = getattr(import_module(_HOMES[name]), name)
        return globals()[name]


def __dir__() -> list[str]:
    """`help` and `inspect` fetch every name listed, so the subpackage that imports torch is left out."""
    return sorted({*globals(), *_HOMES, *_SUBPACKAGES} - {"torch"})
