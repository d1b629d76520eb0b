"""Library calls: how cuBLASLt and others string instructions together, scale the sums and choose splits."""

from mmaemu.library.call import scaled_mm
from mmaemu.library.recipes import RECIPES, Recipe, resolve_recipe
from mmaemu.library.recording import record_split_table
from mmaemu.library.scaling import Scaling
from mmaemu.library.split_table import SplitTable, Variant
from mmaemu.library.splits import UnknownSplitError
from mmaemu.library.unscaled import mm

__all__ = [
    "RECIPES",
    "Recipe",
    "Scaling",
    "SplitTable",
    "UnknownSplitError",
    "Variant",
    "mm",
    "record_split_table",
    "resolve_recipe",
    "scaled_mm",
]
