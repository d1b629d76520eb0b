"""Recording a split table on the GPU at hand."""

from collections.abc import Iterable, Sequence
from itertools import product

import numpy as np

from mmaemu.arithmetic.order import ceil_div
from mmaemu.hardware.chips import resolve_preset
from mmaemu.library.split_table import MAX_BYTES, Origin, Sheet, SplitTable, Variant
from mmaemu.ops.arguments import MAX_K, MAX_SIDE, positive_int

TORCH_WORKSPACE = 1 << 20
USUAL_VARIANTS = tuple(
    Variant(out=out, fast=fast, bias=bias)
    for out, fast, bias in product(("bf16", "fp16", "fp32"), (True, False), (False, True))
    if not (bias and out == "fp32")
)


def record_split_table(
    layers: Iterable[tuple[int, int]],
    *,
    workspace: int = TORCH_WORKSPACE,
    variants: Sequence[Variant] = USUAL_VARIANTS,
    max_m: int | None = None,
    device: int = 0,
) -> SplitTable:
    """Ask this machine's cuBLASLt how it splits each layer (N, K), at every M, and keep its answers.

    workspace   Bytes: 1 MiB for torch, 32 MiB for Transformer Engine.
    variants    The kinds of call to ask about; by default tensor-wise E4M3 by E4M3 into each wide dtype.
    max_m       The largest M asked about. By default, the largest at which two float32 parts fit the workspace.
                The table says that larger outputs never split only if a ladder of larger M shows no split.
    """
    from mmaemu.cuda import device_info
    from mmaemu.library import cublaslt

    shapes = _checked_layers(layers)
    for variant in variants:
        if not isinstance(variant, Variant):
            raise TypeError(f"variants must be mmaemu.library.Variant records, not {type(variant).__name__}")
        if variant.scaling not in cublaslt.SCALE_MODES or not {*variant[1:4]} <= {*cublaslt.DATA_TYPES}:
            raise ValueError(
                f"cuBLASLt has no call '{variant}'; its scalings are {list(cublaslt.SCALE_MODES)} "
                f"and its formats {list(cublaslt.DATA_TYPES)}"
            )
    too_many = max(positive_int(workspace, "workspace", 1 << 40) // 8, 1)
    tops = {n: ceil_div(too_many, n) if max_m is None else positive_int(max_m, "max_m", MAX_SIDE) for n, _ in shapes}
    ks = sorted({k for _, k in shapes})
    if sum(tops.values()) * (len(ks) + 8) * len(variants) > MAX_BYTES // 2:
        raise ValueError(f"this table would pass {MAX_BYTES // 2} bytes; record fewer layers, or pass a smaller max_m")
    card = device_info(device)
    preset = resolve_preset(f"sm_{card.arch}").name

    mn = np.array([(m, n) for n, top in tops.items() for m in range(1, top + 1)], np.int32)
    counts = {str(variant): np.zeros((len(mn), len(ks)), np.uint8) for variant in variants}
    bounded = True
    for variant in variants:
        with cublaslt.split_counter(variant, workspace, device) as count:
            for n, k in shapes:
                counts[str(variant)][mn[:, 1] == n, ks.index(k)] = [count(m, n, k) for m in range(1, tops[n] + 1)]
                bounded &= all(count(m, n, k) == 1 for m in _ladder(ceil_div(too_many, n)))
    origin = Origin(
        card.name, preset, cublaslt.version(), workspace, unsplit_from_outputs=too_many if bounded else None
    )
    return SplitTable(origin, {name: Sheet(mn, np.array(ks), sheet) for name, sheet in counts.items()})


def _checked_layers(layers: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    pairs = list(layers)
    if not pairs or any(np.shape(pair) != (2,) for pair in pairs):
        raise ValueError("layers must be a list of (N, K) pairs, such as [(4096, 14336)]; a weight's shape is one")
    return sorted({(positive_int(n, "N", MAX_SIDE), positive_int(k, "K", MAX_K)) for n, k in pairs})


def _ladder(first: int) -> list[int]:
    """Sizes from `first` to 16 times that, in multiples of 4, which cuBLASLt takes with every scaling."""
    return [4 * ceil_div(round(first * 2 ** (step / 4)), 4) for step in range(17)]
