"""`split_k="auto"`: the count that a library picks, or an error. It never guesses."""

from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, NoReturn

from mmaemu.arithmetic.formats import FORMATS
from mmaemu.errors import NotReproducibleError
from mmaemu.hardware.card_names import card_of
from mmaemu.hardware.chips import PRESETS, resolve_preset
from mmaemu.hardware.preset import Preset
from mmaemu.library.split_table import Origin, SplitTable, Variant
from mmaemu.ops.arguments import MAX_SPLIT, positive_int, whole_number

SHIPPED = {name: Path(__file__).parent / "tables" / f"{name}.npz" for name in ("h100-1mib", "h100-32mib")}
SMALLEST_TILE = 64  # of K, in any library: no more than this cannot be split. An RTX 4060 does split K = 128.


class UnknownSplitError(NotReproducibleError):
    """Nothing recorded says into how many parts the library would cut K for this call."""


@dataclass(frozen=True)
class UnsureWorkspace:
    """The recipe's own workspace, or one of `size` bytes: `cause` says why the caller may mean that."""

    size: int
    cause: str


Sizes = tuple[int, int, int]  # M, N and K
Workspace = int | UnsureWorkspace | None


def checked_split_k(split_k: Any) -> int | str | SplitTable:
    if not isinstance(split_k, str | SplitTable):
        return positive_int(split_k, "split_k", MAX_SPLIT)
    if isinstance(split_k, str) and split_k != "auto":
        raise ValueError(f"split_k must be 'auto', a number of parts or a SplitTable; got {split_k!r}")
    return split_k


def checked_workspace(workspace: Any) -> Workspace:
    if workspace is None or isinstance(workspace, UnsureWorkspace):
        return workspace
    size = whole_number(workspace, "workspace")
    if size < 0:
        raise ValueError(f"workspace is cuBLASLt's size in bytes, such as 32 << 20; got {size}")
    return size


def can_split(m: int, n: int, k: int) -> bool:
    return k > SMALLEST_TILE and m * n > 0


def has_own_library(hardware: Preset, variant: Variant) -> bool:
    """Whether this is real hardware with a unit for these formats, so that a library call of its own exists."""
    arithmetic = hardware.arithmetic(FORMATS[variant.a], FORMATS[variant.b])
    return _is_real(hardware) and not (arithmetic and arithmetic.widen_to)


def _is_real(hardware: Preset) -> bool:
    return hardware == PRESETS.get(hardware.name)


def look_up_split(
    table: SplitTable | str, preset: str | Preset, m: int, n: int, k: int, variant: Variant, workspace: Workspace = None
) -> int:
    """`table` is the user's own or a shipped one's name, and `workspace` a size other than the table's."""
    if variant.scaling.startswith("1x128"):  # cuBLASLt takes only multiples of 4 here, so its callers pad
        m += -m % 4
    call = _Call(preset, (m, n, k), variant)
    if workspace is None:
        return call.count(table)
    if isinstance(workspace, int):
        return call.count_with(table, workspace)
    if isinstance(table, SplitTable):  # whoever passes a table has said which size they mean
        return call.count(table)
    usual, other = call.count(table), call.count_with(table, workspace.size, f"{workspace.cause}, and ")
    if usual != other:
        raise UnknownSplitError(
            f"{workspace.cause}, with which it cuts K into {other} parts, not {usual}, for {call}. Pass "
            f"workspace={workspace.size} for the bits of this setting, or workspace={_origin(table).workspace} "
            "for the usual ones"
        )
    return usual


@dataclass(frozen=True)
class _Call:
    preset: str | Preset
    sizes: Sizes
    variant: Variant

    def __str__(self) -> str:
        return "M = {}, N = {}, K = {} ({})".format(*self.sizes, self.variant)

    def count(self, table: SplitTable | str) -> int:
        origin, preset = _origin(table), self.preset
        recorded_on = f"{origin.library} on an {origin.device} with a {origin.workspace / 2**20:g} MiB workspace"
        elsewhere = f"the table is for {recorded_on}, not for preset {getattr(preset, 'name', preset)!r}"
        hardware = resolve_preset(preset)
        other_chip = _is_real(hardware) and hardware.name != origin.preset
        if other_chip and has_own_library(hardware, self.variant):
            self.refuse(elsewhere)
        if origin.never_splits(*self.sizes, self.variant):
            return 1
        # Cards of one architecture share their kernels, but a count also depends on the number of multiprocessors.
        if other_chip or (isinstance(preset, str) and card_of(preset) not in (None, card_of(origin.device))):
            self.refuse(elsewhere)
        whole = _shipped(table, str(self.variant)) if isinstance(table, str) else table
        return whole.count(*self.sizes, self.variant) or self.refuse(f"the table for {recorded_on} does not hold it")

    def count_with(self, table: SplitTable | str, workspace: int, prefix: str = "") -> int:
        """A larger workspace only adds choices. So a choice holds in each smaller one that still offers it."""
        tables = {_origin(each).workspace: each for each in (SHIPPED if isinstance(table, str) else [table])}
        if workspace in tables:
            return self.count(tables[workspace])
        larger, smaller = [size for size in tables if size > workspace], [size for size in tables if size < workspace]
        if larger:
            count = self.count(tables[min(larger)])
            if count == 1 or (smaller and self.count(tables[max(smaller)]) == count):
                return count
        else:
            unbounded = replace(_origin(tables[max(smaller)]), unsplit_from_outputs=None, unsplit_layers=())
            if unbounded.never_splits(*self.sizes, self.variant):
                return self.count(SplitTable(unbounded))
        self.refuse(f"{prefix}no table is for a workspace of {workspace} bytes")

    def refuse(self, cause: str) -> NoReturn:
        raise UnknownSplitError(
            f"the library may split K for {self}, which changes the bits, and {cause}. "
            "Pass split_k=1 for an unsplit call, or the count if you know it (mmaemu.identify finds it from a real "
            "result); or run mmaemu.library.record_split_table([(N, K), ...]) on the GPU and pass that table as split_k"
        )


def _origin(table: SplitTable | str) -> Origin:
    return (_shipped(table) if isinstance(table, str) else table).origin


@cache
def _shipped(name: str, *variants: str) -> SplitTable:
    """The rules settle most calls, so a variant's counts are unpacked only when one needs them."""
    return SplitTable.load(SHIPPED[name], only=variants)
