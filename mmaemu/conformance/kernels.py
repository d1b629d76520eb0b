"""mmaemu's own kernels against its reference."""

from collections.abc import Callable, Iterable
from functools import cache, partial
from itertools import product
from typing import Any

from mmaemu import cuda, generators
from mmaemu.arithmetic.formats import FORMATS, FP64
from mmaemu.arithmetic.steps import Arithmetic
from mmaemu.arrays.host import Array
from mmaemu.conformance.checks import Check, Pending, formats_of, stacked
from mmaemu.hardware.preset import Preset
from mmaemu.ops.product import Product

Case = tuple[tuple[str, ...], Product, dict[str, Any], Array]  # generators, their inputs, options, the right result

# Generators, (M, K, N) and options: every generator with ragged edges, then a product of several tiles and parts.
CASES: tuple[tuple[tuple[str, ...], tuple[int, int, int], dict[str, Any]], ...] = (
    (generators.NAMES, (19, 141, 37), {}),
    (("gauss40",), (70, 448, 135), {"promote_every": 128, "split_k": 2}),
)


def kernel_jobs(presets: Iterable[Preset], device: int | None, seed: int = 0) -> list[Pending]:
    """A job for the cpu kernel of each distinct unit, or with `device` for each CUDA kernel family that serves it."""
    jobs: list[Pending] = []
    for (arithmetic, sparse), preset in _representatives(presets).items():
        cases = cache(partial(_cases, preset, arithmetic, sparse, seed))
        for backend in ("cpu",) if device is None else ("cuda",) if sparse else cuda.families(arithmetic, device):
            check = Check(f"{backend} kernel", "sparse " * sparse + formats_of(arithmetic), f"{preset.name} reference")
            jobs.append((check, partial(_fill, cases, backend)))
    return jobs


def _representatives(presets: Iterable[Preset]) -> dict[tuple[Arithmetic, bool], Preset]:
    """Each unit with its first format on both sides, and again with its first and last if it mixes formats."""
    found: dict[tuple[Arithmetic, bool], Preset] = {}
    for preset in presets:
        for unit in preset.units:
            first, last, acc = (FORMATS[name] for name in (unit.inputs[0], unit.inputs[-1], unit.acc))
            for (scale, block), b in product(unit.scales or [("", 0)], (first, last)):
                if arithmetic := preset.arithmetic(first, b, acc, FORMATS.get(scale), block, sparse=unit.sparse):
                    found.setdefault((arithmetic, unit.sparse), preset)
    return found


def _cases(preset: Preset, arithmetic: Arithmetic, sparse: bool, seed: int) -> list[Case]:
    cases = []
    for names, sizes, order in CASES:
        inputs = stacked(arithmetic, *sizes, [(name, seed) for name in names], sparse)
        options = {"preset": preset, "acc_dtype": arithmetic.acc.dtype, "sparse": sparse}
        options |= {} if arithmetic.acc == FP64 else order
        cases.append((names, inputs, options, inputs.compute(**options, backend="reference")))
    return cases


def _fill(cases: Callable[[], list[Case]], backend: str, check: Check) -> None:
    for names, inputs, options, want in cases():
        check.compare(inputs.compute(**options, backend=backend), want, names)
