"""`split_k="auto"`: the choice that a library makes, or an error. It never guesses."""

from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NoReturn

from mmaemu.arithmetic.formats import FORMATS
from mmaemu.errors import NotReproducibleError
from mmaemu.hardware.card_names import card_of
from mmaemu.hardware.chips import PRESETS, resolve_preset
from mmaemu.hardware.preset import Preset
from mmaemu.library.choices import Choice, Shape, Variant
from mmaemu.library.lines import group_of, lines_through
from mmaemu.library.rules import MIB, as_recorded, by_rule, is_aligned
from mmaemu.library.split_table import Origin, SplitTable
from mmaemu.ops.arguments import MAX_SPLIT, positive_int, whole_number

CARDS, WORKSPACES = ("h100", "h200"), {"1mib": MIB, "32mib": 32 * MIB}
SHIPPED = {
    f"{card}-{size}": Path(__file__).parent / "tables" / f"{card}-{size}.npz" for card in CARDS for size in WORKSPACES
}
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
    """The count of parts of a scaled call."""
    if variant.scaling.startswith("1x128"):  # cuBLASLt takes only multiples of 4 here, so its callers pad
        m += -m % 4
    question = Question(preset, Shape(m, n, k), variant)
    parts = question.answer(table, workspace).parts
    if k % parts and k // parts % 128 == 0:
        question.refuse(f"with {parts} parts cuBLASLt may leave out the end of K, as its 16-bit kernels do")
    return parts


@dataclass(frozen=True)
class Question:
    """What does the library choose for this call on this hardware?"""

    preset: str | Preset
    call: Shape
    variant: Variant

    def __str__(self) -> str:
        stack = f"a stack of {self.call.batch} with " * (self.call.batch > 1)
        return stack + "M = {}, N = {}, K = {} ({})".format(*self.call[:3], self.variant)

    def answer(self, table: SplitTable | str, workspace: Workspace = None) -> Choice:
        """`table` is the user's own, or a shipped one's name; that stands for the one of the preset's card.

        `workspace` is a size other than the table's.
        """
        usual = _origin(table).workspace
        if isinstance(workspace, int):
            return self._with(table, workspace)
        choice = self._with(table, usual)
        if workspace is None or isinstance(table, SplitTable):  # whoever passes a table has said which size they mean
            return choice
        other = self._with(table, workspace.size, f"{workspace.cause}, and ")
        if other != choice:
            how = (
                f"cuts K into {other.parts} parts, not {choice.parts},"
                if other.parts != choice.parts
                else "runs another kernel"
            )
            raise UnknownSplitError(
                f"{workspace.cause}, with which it {how} for {self}. Pass workspace={workspace.size} for the bits of "
                f"this setting, or workspace={usual} for the usual ones"
            )
        return choice

    def refuse(self, cause: str) -> NoReturn:
        if self.variant.scaling == "none" and (self.variant.a == "tf32" or not is_aligned(self.call, self.variant)):
            what, count = f"the library picks one of many kernels for {self}", ""
        else:
            what, count = (
                f"the library may split K for {self}",
                ", or the count if you know it (mmaemu.identify finds it from a real result)",
            )
        raise UnknownSplitError(
            f"{what}, which changes the bits, and {cause}. Pass split_k=1 for one chain{count}; or run "
            "mmaemu.library.record_split_table, or `mmaemu record-splits`, on the GPU and pass that table as split_k"
        )

    def _with(self, table: SplitTable | str, workspace: int, prefix: str = "") -> Choice:
        call, variant, hardware = self.call, self.variant, resolve_preset(self.preset)
        card = card_of(self.preset) if isinstance(self.preset, str) else None
        if isinstance(table, str):
            size = next((name for name, size in WORKSPACES.items() if size == workspace), table[5:])
            table = f"{card if card in CARDS else table[:4]}-{size}"
        origin = _origin(table)
        recorded_on = f"{origin.library} on an {origin.device} with a {origin.workspace / MIB:g} MiB workspace"
        elsewhere = f"the table is for {recorded_on}, not for preset {getattr(self.preset, 'name', self.preset)!r}"
        other_chip = _is_real(hardware) and hardware.name != origin.preset
        if other_chip and has_own_library(hardware, variant):
            self.refuse(elsewhere)
        if origin.never_splits(*call[:3], variant, workspace):
            return Choice(1)
        # Cards of one architecture share their kernels, but a choice also depends on multiprocessors and memory.
        if other_chip or card not in (None, card_of(origin.device)):
            self.refuse(elsewhere)
        if isinstance(table, SplitTable):
            choice = table.recorded(call, variant) if workspace == origin.workspace else None
            if choice is None and card_of(origin.device) in CARDS and origin.library.startswith("cuBLASLt 13.1"):
                return self._with(f"{card_of(origin.device)}-1mib", _own_workspace(variant, workspace), prefix)
        else:
            choice = by_rule(call, variant, table[:4], workspace)
            if choice is None and workspace == origin.workspace:
                choice = _recorded(table, call, as_recorded(call, variant, workspace))
        if choice is None and workspace != origin.workspace:
            self.refuse(f"{prefix}no table is for a workspace of {workspace} bytes")
        return choice or self.refuse(f"{prefix}the table for {recorded_on} does not hold it")


def _own_workspace(variant: Variant, workspace: int) -> int:
    """A recorded table holds unscaled calls without a bias as plain cuBLAS makes them, with a workspace of its own."""
    return 32 * MIB if variant.scaling == "none" and not variant.bias else workspace


def _recorded(name: str, call: Shape, variant: Variant) -> Choice | None:
    numbers = dict.fromkeys(group_of(line) for line, _ in lines_through(call))
    return next(filter(None, (_shipped(name, number).recorded(call, variant) for number in numbers)), None)


def _origin(table: SplitTable | str) -> Origin:
    return _shipped_origin(table) if isinstance(table, str) else table.origin


@cache
def _shipped_origin(name: str) -> Origin:
    return SplitTable.load(SHIPPED[name], only=()).origin


@lru_cache(maxsize=24)
def _shipped(name: str, group: int) -> SplitTable:
    """The rules settle most calls, so a group of lines is unpacked only when one needs it."""
    return SplitTable.load(SHIPPED[name], only=(group,))
