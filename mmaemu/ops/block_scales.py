"""The rules that choose a block's scale, each written out as a table.

A scale is a step function of its block's largest magnitude, so a rule is the magnitudes at which it steps, and the
float32 factor that each scale's values are multiplied by.
"""

from collections.abc import Callable
from math import inf
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mmaemu.arithmetic.formats import E2M1, E8M0, FP32, TF32, UE4M3, Format, Values
from mmaemu.arithmetic.rounding import round_to, saturate_to

Singles = NDArray[np.float32]

NVFP4_RANGE = UE4M3.largest * E2M1.largest
_SIX = np.float32(E2M1.largest)
_SLACK = 16  # float32 steps; a quantiser's few roundings move a tie by fewer


class BlockFormat(NamedTuple):
    element: Format
    scale: Format = E8M0
    block: int = 32


class ScaleRule(NamedTuple):
    name: str  # "floor" or "ceil", which are exact, or one of RECIPES
    tensor_scale: float = 1.0
    amax: float = NVFP4_RANGE


class Steps(NamedTuple):
    least: Values  # for each scale code from 1 up, the least magnitude that takes it; the last code is NaN
    factors: Values  # by code


def steps_of(rule: ScaleRule, target: BlockFormat) -> Steps:
    """Call this with IEEE defaults, and with NumPy's warnings off."""
    scales = target.scale.decode(np.arange(1 << target.scale.bits, dtype=np.uint8))
    if rule.name in RECIPES:
        unrounded, factors = RECIPES[rule.name](rule, scales.astype(np.float32))
        return Steps(np.append(_located(unrounded, scales[:-1], rule.tensor_scale), inf), factors.astype(np.float64))
    scales = scales * rule.tensor_scale  # this and the products below are exact
    if rule.name == "floor":
        least = scales[1:-1] * 2.0**target.element.max_exponent
    else:
        least = np.nextafter(scales[:-2] * target.element.largest, inf)
    return Steps(np.append(least, inf), round_to(np.where(scales == 0, 0, 1 / scales), FP32))


def amax_behind(tensor_scale: float) -> float:
    """The `amax` that gave this `amax / 2688`. It is exact for 16-bit data, whose values are far enough apart."""
    product = np.array(tensor_scale * NVFP4_RANGE)
    short = round_to(product, TF32)
    return float(short if abs(short - product) <= product * 2.0**-22 else round_to(product, FP32))


def _transformer_engine(rule: ScaleRule, scales: Singles) -> tuple[Callable[[Singles], Any], Singles]:
    gain = np.float32(NVFP4_RANGE) / np.float32(rule.amax)
    return lambda peaks: peaks * (gain * (1 / _SIX)), np.minimum(1 / (scales * (1 / gain)), FP32.largest)


def _torchao(rule: ScaleRule, scales: Singles) -> tuple[Callable[[Singles], Any], Singles]:
    second = np.float32(rule.tensor_scale)
    return lambda peaks: np.maximum(peaks / _SIX / second, 2.0**UE4M3.min_exponent), 1 / second / scales


# In float32 and in the library's own order: a block's scale before it is rounded to E4M3, and each scale's factor.
RECIPES = {"te": _transformer_engine, "torchao": _torchao}


def _located(unrounded: Callable[[Singles], Any], scales: Values, tensor_scale: float) -> Values:
    """Find each step by trying the float32 magnitudes around the exact tie between two scales."""
    ties = ((scales[:-1] + scales[1:]) / 2 * E2M1.largest * tensor_scale).astype(np.float32)
    peaks = (ties.view(np.int32)[:, None] + np.arange(-_SLACK, _SLACK, dtype=np.int32)).view(np.float32)
    peaks[:, 0] = 0  # which takes the least scale that the recipe allows
    reached = saturate_to(unrounded(peaks).astype(np.float64), UE4M3) >= scales[1:, None]
    return np.where(reached, peaks, inf).min(axis=1).astype(np.float64)
