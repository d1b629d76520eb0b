"""Library calls: how cuBLASLt and others string instructions together, scale the sums and choose splits."""

from mmaemu.library.call import scaled_mm
from mmaemu.library.choices import Shape, Variant
from mmaemu.library.model_layers import layers_of
from mmaemu.library.recipes import RECIPES, Recipe, resolve_recipe
from mmaemu.library.recording import record_split_table
from mmaemu.library.scaling import Scaling
from mmaemu.library.split_table import SplitTable
from mmaemu.library.splits import UnknownSplitError
from mmaemu.library.unscaled import gemm, mm

__all__ = [
    "RECIPES",
    "Recipe",
    "Scaling",
    "Shape",
    "SplitTable",
    "UnknownSplitError",
    "Variant",
    "gemm",
    "layers_of",
    "mm",
    "record_split_table",
    "resolve_recipe",
    "scaled_mm",
]
