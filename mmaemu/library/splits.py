"""`split_k="auto"`: the count that a library picks, or an error. It never guesses."""

from functools import cache
from pathlib import Path
from typing import Any

from mmaemu.errors import NotReproducibleError
from mmaemu.hardware.card_names import card_of
from mmaemu.hardware.chips import PRESETS, resolve_preset
from mmaemu.hardware.preset import Preset
from mmaemu.library.split_table import SplitTable, Variant
from mmaemu.ops.arguments import MAX_SPLIT, positive_int

SHIPPED = {name: Path(__file__).parent / "tables" / f"{name}.npz" for name in ("h100-1mib", "h100-32mib")}


class UnknownSplitError(NotReproducibleError):
    """Nothing recorded says into how many parts the library would cut K for this call."""


def checked_split_k(split_k: Any) -> int | str | SplitTable:
    if not isinstance(split_k, str | SplitTable):
        return positive_int(split_k, "split_k", MAX_SPLIT)
    if isinstance(split_k, str) and split_k != "auto":
        raise ValueError(f"split_k must be 'auto', a number of parts or a SplitTable; got {split_k!r}")
    return split_k


def look_up_split(table: SplitTable | str, preset: str | Preset, m: int, n: int, k: int, variant: Variant) -> int:
    origin = (_shipped(table) if isinstance(table, str) else table).origin
    recorded_on = f"{origin.library} on an {origin.device} with a {origin.workspace / 2**20:g} MiB workspace"
    if variant.scaling.startswith("1x128"):  # cuBLASLt takes only multiples of 4 here, so its callers pad
        m += -m % 4
    same_architecture, card = resolve_preset(preset) == PRESETS.get(origin.preset), _card_with_library(preset)
    # The rules are among the recipe's steps, like the order of its scales, and go with it to any instruction. Only the
    # name of a card asks for what the library does on that card.
    if (same_architecture or card is None) and origin.never_splits(m, n, k, variant):
        return 1
    if not same_architecture or card not in (None, card_of(origin.device)):
        # Cards of one architecture share their kernels, but a count also depends on the number of multiprocessors.
        cause = f"the table is for {recorded_on}, not for preset {getattr(preset, 'name', preset)!r}"
    elif count := (_shipped(table, str(variant)) if isinstance(table, str) else table).count(m, n, k, variant):
        return count
    else:
        cause = f"the table for {recorded_on} does not hold it"
    raise UnknownSplitError(
        f"the library may split K for M = {m}, N = {n}, K = {k} ({variant}), which changes the bits, and {cause}. "
        "Pass split_k=1 for an unsplit call, or the count if you know it (mmaemu.identify finds it from a real "
        "result); or run mmaemu.library.record_split_table([(N, K), ...]) on the GPU and pass that table as split_k"
    )


@cache
def _shipped(name: str, *variants: str) -> SplitTable:
    """The rules settle most calls, so a sheet is unpacked only when one needs it."""
    return SplitTable.load(SHIPPED[name], only=variants)


def _card_with_library(preset: str | Preset) -> str | None:
    """The card that `preset` names, unless it has no FP8 unit, and so no library call of its own to ask about."""
    widens_fp8 = any(unit.widen_to for unit in resolve_preset(preset).units)
    return card_of(preset) if isinstance(preset, str) and not widens_fp8 else None
