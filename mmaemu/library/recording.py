"""Recording a split table on the GPU at hand."""

from collections.abc import Iterable, Sequence
from itertools import product

import numpy as np

from mmaemu.arithmetic.order import ceil_div
from mmaemu.hardware.chips import resolve_preset
from mmaemu.library.choices import LAYOUTS, Shape, Variant
from mmaemu.library.lines import Integers, Key
from mmaemu.library.rules import MIB
from mmaemu.library.split_table import MAX_BYTES, Origin, SplitTable
from mmaemu.ops.arguments import MAX_K, MAX_SIDE, positive_int

TORCH_WORKSPACE = MIB
UNSCALED_MAX_M = 4096
USUAL_VARIANTS = tuple(
    Variant(out=out, fast=fast, bias=bias)
    for out, fast, bias in product(("bf16", "fp16", "fp32"), (True, False), (False, True))
    if not (bias and out == "fp32")
)
LINEAR_VARIANTS = tuple(Variant.of_mm(fmt, bias=bias) for fmt, bias in product(("bf16", "fp16"), (False, True)))
_SCALINGS = ("none", "tensor", "row", "128x128,1x128", "1x128,128x128", "1x128,1x128", "ue4m3/16", "e8m0/32")
_FORMATS = ("fp32", "tf32", "fp16", "bf16", "e4m3", "e5m2", "e2m1")


def record_split_table(
    layers: Iterable[tuple[int, int] | Shape],
    *,
    workspace: int = TORCH_WORKSPACE,
    variants: Sequence[Variant] = (*USUAL_VARIANTS, *LINEAR_VARIANTS),
    max_m: int | None = None,
    device: int = 0,
) -> SplitTable:
    """Ask this machine's cuBLASLt how it runs each layer (N, K), at every M, and keep its answers.

    layers      Pairs (N, K). For other calls, a `Shape` with 0 for the size that runs: `Shape(1, 0, 64, batch=12)`.
    workspace   Bytes: 1 MiB for torch, 32 MiB for Transformer Engine. Unscaled calls without a bias get the
                workspace that torch gives plain cuBLAS instead.
    variants    The kinds of call to ask about; by default `F.linear` in bf16 and fp16, and tensor-wise E4M3 by E4M3.
    max_m       The largest M asked about. By default 4096 for unscaled calls; for scaled ones, the largest at which
                two float32 parts fit the workspace. The table says that larger scaled calls never split only if
                none of 17 larger M does.
    """
    return record_calls([*product(variants, checked_shapes(layers))], workspace, max_m, device)


def record_calls(calls: Sequence[tuple[Variant, Shape]], workspace: int, max_m: int | None, device: int) -> SplitTable:
    from mmaemu.cuda import device_info

    for variant, _ in calls:
        _check_variant(variant)
    calls = [(_as_torch_poses(variant, shape), shape) for variant, shape in calls]
    too_many = max(positive_int(workspace, "workspace", 1 << 40) // 8, 1)
    top = None if max_m is None else positive_int(max_m, "max_m", MAX_SIDE)
    lengths = {
        (variant, shape): top or (UNSCALED_MAX_M if variant.scaling == "none" else ceil_div(too_many, shape.n))
        for variant, shape in calls
        if variant.scaling == "none" or _is_layer(shape)
    }
    if sum(lengths.values()) > MAX_BYTES // 8:
        raise ValueError(
            f"this table would pass {MAX_BYTES // 8} entries; record fewer layers, or pass a smaller max_m"
        )
    card = device_info(device)
    from mmaemu.library import cublaslt

    library, lines = cublaslt.version(), dict[Key, Integers]()
    bounded = any(variant.scaling != "none" for variant, _ in lengths)
    for variant in dict.fromkeys(variant for variant, _ in lengths):
        plain = variant.scaling == "none" and not variant.bias
        with cublaslt.chooser(variant, _plain_workspace(card.arch) if plain else workspace, device) as choose:
            for shape in (shape for each, shape in lengths if each == variant):
                sizes = range(1, lengths[variant, shape] + 1)
                lines[str(variant), shape] = np.array([choose(shape.at(size)) for size in sizes], np.uint32)
                if variant.scaling != "none":
                    bounded &= {choose(shape.at(m)) for m in _growing_sizes(ceil_div(too_many, shape.n))} == {1}
    preset = resolve_preset(f"sm_{card.arch}").name
    origin = Origin(card.name, preset, library, workspace, unsplit_from_outputs=too_many if bounded else None)
    return SplitTable.of(origin, {key: line for key, line in lines.items() if line.any()})


def _as_torch_poses(variant: Variant, shape: Shape) -> Variant:
    """A single column counts as held by rows, and takes no fused bias."""
    one_column = variant.scaling == "none" and shape.n == 1
    return variant._replace(layout=variant.layout[0] + "n", bias=False) if one_column else variant


def _plain_workspace(arch: int) -> int:
    """What torch 2.11 gives a cuBLAS handle."""
    return 32 * MIB if arch >= 90 else 8 * MIB + 128 * 1024


def _check_variant(variant: Variant) -> None:
    if not isinstance(variant, Variant):
        raise TypeError(f"variants must be mmaemu.library.Variant records, not {type(variant).__name__}")
    if variant.scaling not in _SCALINGS or not {*variant[1:4]} <= {*_FORMATS} or variant.layout not in LAYOUTS:
        raise ValueError(
            f"cuBLASLt has no call '{variant}'; its scalings are {list(_SCALINGS)}, its formats {list(_FORMATS)} "
            f"and its layouts {list(LAYOUTS)}"
        )


def _is_layer(shape: Shape) -> bool:
    return shape.m == 0 and shape.batch == 1 and min(shape.n, shape.k) > 0


def checked_shapes(layers: Iterable[tuple[int, int] | Shape]) -> list[Shape]:
    given = list(layers)
    if not given or any(np.shape(each) != (2,) and not isinstance(each, Shape) for each in given):
        raise ValueError("layers must be a list of (N, K) pairs, such as [(4096, 14336)]; a weight's shape is one")
    return sorted({_checked_shape(each) for each in given})


def _checked_shape(layer: tuple[int, int] | Shape) -> Shape:
    if not isinstance(layer, Shape):
        return Shape(0, positive_int(layer[0], "N", MAX_SIDE), positive_int(layer[1], "K", MAX_K))
    if all(layer[:3]) or not any(layer[:3]):
        raise ValueError(f"one or two of a Shape's M, N and K must be 0, to run from 1 upward; got {layer}")
    m, n, k = (size and positive_int(size, name, MAX_SIDE) for size, name in zip(layer, "MNK", strict=False))
    return Shape(m, n, k, positive_int(layer.batch, "batch", MAX_SIDE))


def _growing_sizes(first: int) -> list[int]:
    """Sizes from `first` to 16 times that, in multiples of 4, which cuBLASLt takes with every scaling."""
    return [4 * ceil_div(round(first * 2 ** (step / 4)), 4) for step in range(17)]
