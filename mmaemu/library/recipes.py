"""`Recipe`, and the shipped recipes with their evidence."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from mmaemu.arithmetic.order import Order
from mmaemu.hardware.chips import PRESETS, resolve_preset
from mmaemu.hardware.preset import Evidence, Preset
from mmaemu.library.choices import Variant
from mmaemu.library.scales import BLOCK, LAYOUTS
from mmaemu.library.scaling import Scaling
from mmaemu.library.split_table import Origin, SplitTable
from mmaemu.library.splits import (
    SHIPPED,
    Sizes,
    UnknownSplitError,
    can_split,
    checked_split_k,
    checked_workspace,
    has_own_library,
    look_up_split,
)
from mmaemu.ops.arguments import MAX_K, positive_int


@dataclass(frozen=True)
class Recipe:
    """How one library turns instructions into a scaled matrix multiply.

    scalings        For each layout of scales that the library takes, how they meet the sums: a `Scaling`, of which
                    only `order` and `addend` are read. The layouts are "tensor", "row", "1x128,128x128",
                    "1x128,1x128" and "128x128,1x128".
    promote_every   The run of slow accumulation; None where the library always keeps one chain.
    swap_up_to_m    Up to this M the library computes the transposed problem, so the two scales change places.
    split_tile      A split cuts K into tiles of this many values. Each part takes a contiguous share of them or,
                    if `dealt`, they go to the parts in turn. Parts are added in order, or in pairs if `pairwise`.
    split_tiles     The layouts that have another tile than `split_tile`.
    reduce_kernel   Whether split calls end in cuBLASLt's kernel for adding parts, which has its own rules for zeros.
    splits          What `split_k="auto"` consults: a table, a shipped table's name, or None for a library
                    that never splits.
    fast_accum      What an unset `use_fast_accum` means.
    one_chain_on    The presets on which the library has no slow accumulation, whatever `use_fast_accum` says.
    written_for     The preset whose cards run these steps. On other real hardware, `split_k="auto"` raises.
    """

    name: str
    scalings: Mapping[str, Scaling] = field(hash=False)
    promote_every: int | None = 128
    swap_up_to_m: int = 0
    split_tile: int = 128
    dealt: bool = False
    pairwise: bool = False
    split_tiles: Mapping[str, int] = field(default_factory=dict, hash=False)
    reduce_kernel: bool = False
    splits: SplitTable | str | None = None
    evidence: Evidence = field(default=Evidence(), compare=False, repr=False)
    fast_accum: bool = False
    one_chain_on: tuple[str, ...] = ()
    written_for: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.scalings, Mapping) or not self.scalings:
            raise TypeError("scalings must map layouts to rules, as in {'tensor': mmaemu.library.Scaling('together')}")
        object.__setattr__(self, "scalings", dict(self.scalings))
        object.__setattr__(self, "split_tiles", dict(self.split_tiles))
        presets = (self.one_chain_on,) if isinstance(self.one_chain_on, str) else self.one_chain_on
        object.__setattr__(self, "one_chain_on", tuple(resolve_preset(name).name for name in presets))
        for layout, scaling in self.scalings.items():
            _check_scaling(layout, scaling)
            tile = positive_int(self.split_tiles.get(layout, self.split_tile), "split_tile", MAX_K)
            if tile % (least := BLOCK if LAYOUTS[layout].per_run else 32):
                raise ValueError(f"split_tile must be a multiple of {least}, so that it cuts no block; got {tile}")
        if self.promote_every is not None:
            positive_int(self.promote_every, "promote_every", MAX_K)
        if self.swap_up_to_m != 0:
            positive_int(self.swap_up_to_m, "swap_up_to_m", MAX_K)
        if not isinstance(self.splits, SplitTable | None) and self.splits not in SHIPPED:
            raise TypeError(f"splits must be a SplitTable, None or one of {tuple(SHIPPED)}; got {self.splits!r}")

    def require_layout(self, layout: object) -> None:
        if not (isinstance(layout, str) and layout in self.scalings):
            raise ValueError(f"recipe {self.name!r} has no scaling {layout!r}; it has {list(self.scalings)}")

    def scaling(self, layout: str, m: int, split: bool) -> Scaling:
        rule, shape = self.scalings[layout], LAYOUTS[layout]
        if m <= self.swap_up_to_m and rule.order != "together":
            rule = replace(rule, order="b_first" if rule.order == "a_first" else "a_first")
        reduced = split and self.reduce_kernel and (shape.per_run or rule.order == "together")
        return replace(shape, order=rule.order, addend="reduce" if reduced else rule.addend)

    def run_on(self, preset: Preset) -> int | None:
        """The run of slow accumulation on this hardware."""
        return None if any(PRESETS[name] == preset for name in self.one_chain_on) else self.promote_every

    def parts(self, split_k: Any, preset: str | Preset, sizes: Sizes, variant: Variant, workspace: Any) -> int:
        """Into how many parts a call with these arguments cuts K."""
        split_k, workspace = checked_split_k(split_k), checked_workspace(workspace)
        if isinstance(split_k, int):
            return split_k
        if not can_split(*sizes):
            return 1
        if table := self.splits if split_k == "auto" else split_k:
            return look_up_split(table, preset, *sizes, variant, workspace)
        hardware = resolve_preset(preset)
        if has_own_library(hardware, variant) and hardware != resolve_preset(self.written_for or hardware):
            raise UnknownSplitError(
                f"recipe {self.name!r} describes kernels for {self.written_for!r}, and what that library does on "
                f"{hardware.name!r} is not known. Pass split_k=1 for the same steps around this instruction"
            )
        return 1

    def order(self, layout: str, k: int, parts: int, run: int | None) -> Order:
        tile = self.split_tiles.get(layout, self.split_tile)
        order = (Order.dealt if self.dealt else Order.contiguous)(k, tile, parts, run)
        return replace(order, pairwise=self.pairwise)


def _check_scaling(layout: str, scaling: Scaling) -> None:
    if layout not in LAYOUTS:
        raise ValueError(f"unknown layout of scales {layout!r}; choose from {', '.join(map(repr, LAYOUTS))}")
    if not isinstance(scaling, Scaling):
        raise TypeError(f"the rule for {layout!r} must be an mmaemu.library.Scaling, not {type(scaling).__name__}")
    for name, choices in (("order", ("together", "a_first", "b_first")), ("addend", ("+0", "-0", "bias"))):
        if getattr(scaling, name) not in choices:
            raise ValueError(f"a Scaling's {name} must be one of {choices}; got {getattr(scaling, name)!r}")


_CUBLAS = Recipe(
    "cublas",
    {
        "tensor": Scaling("together", addend="+0"),
        "row": Scaling("b_first", addend="-0"),
        "128x128,1x128": Scaling("together"),
        "1x128,128x128": Scaling("together"),
        "1x128,1x128": Scaling("a_first"),
    },
    split_tiles={"128x128,1x128": 512, "1x128,128x128": 512},
    reduce_kernel=True,
    splits="h100-1mib",
    one_chain_on=("blackwell", "blackwell-mma-sync", "rtx-blackwell", "cdna3"),
    evidence=Evidence("recorded", "torch._scaled_mm 2.11 with cuBLASLt 13.1 on an H100 SXM"),
)
_TE = replace(
    _CUBLAS,
    name="te",
    splits="h100-32mib",
    fast_accum=True,
    evidence=Evidence("published", "Transformer Engine's source: cuBLASLt with a 32 MiB workspace"),
)
_DEEPGEMM = Recipe(
    "deepgemm",
    dict.fromkeys(("1x128,128x128", "1x128,1x128"), Scaling("together")),
    written_for="hopper",
    evidence=Evidence("published", "DeepGEMM's sm_90 source and its disassembly"),
)
_VLLM = Recipe(
    "vllm",
    dict.fromkeys(("tensor", "row"), Scaling("b_first", addend="bias")),
    promote_every=None,
    swap_up_to_m=64,
    written_for="hopper",
    evidence=Evidence("published", "vLLM's CUTLASS kernels for sm_90, from their source"),
)
_RTX4060 = Recipe(
    "rtx4060",
    {"tensor": _CUBLAS.scalings["tensor"]},
    split_tile=64,
    dealt=True,
    splits=SplitTable(Origin("NVIDIA GeForce RTX 4060", "ada", "cuBLASLt 12.8", workspace=1 << 20)),
    evidence=Evidence("published", "cuBLASLt 12.8 on an RTX 4060, as the PyPI package mmaemu 0.1.0 describes it"),
)
_RTX4060_PAIRWISE = replace(_RTX4060, name="rtx4060-pairwise", pairwise=True)

RECIPES = {recipe.name: recipe for recipe in (_CUBLAS, _TE, _DEEPGEMM, _VLLM, _RTX4060, _RTX4060_PAIRWISE)}


def resolve_recipe(recipe: str | Recipe) -> Recipe:
    if isinstance(recipe, Recipe):
        return recipe
    if not isinstance(recipe, str):
        raise TypeError(f"recipe must be a name or an mmaemu.Recipe, not {type(recipe).__name__}")
    if recipe.lower() not in RECIPES:
        raise ValueError(f"unknown recipe {recipe!r}; use one of {', '.join(RECIPES)}, or an mmaemu.Recipe")
    return RECIPES[recipe.lower()]
