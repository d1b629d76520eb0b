"""`SplitTable`: how a library cuts K on one card, and the file that holds it."""

import io
import json
import os
import zipfile
from collections.abc import Container, Iterator, Mapping
from dataclasses import asdict, dataclass, field

import numpy as np

from mmaemu.library.choices import Choice, Shape, Variant
from mmaemu.library.lines import Group, Integers, Key, Lines, group_of, grouped, lines_through
from mmaemu.runtime.files import written_whole

FORMAT = "mmaemu split table"
VERSION = 2
MAX_BYTES = 1 << 30  # of a file's arrays, unpacked
_ARRAYS = ("keys", "codes", "entries")


@dataclass(frozen=True)
class Origin:
    """Where a table was recorded, and the scaled calls that were found never to split there."""

    device: str
    preset: str
    library: str
    workspace: int
    unsplit_scalings: tuple[str, ...] = ()
    unsplit_up_to_k: int = 0
    unsplit_from_outputs: int | None = None  # M * N
    unsplit_layers: tuple[tuple[int, ...], ...] = ()  # (N, K), at every M

    def __post_init__(self) -> None:
        object.__setattr__(self, "unsplit_scalings", tuple(self.unsplit_scalings))
        object.__setattr__(self, "unsplit_layers", tuple(map(tuple, self.unsplit_layers)))
        numbers = [self.workspace, self.unsplit_up_to_k, *(size for layer in self.unsplit_layers for size in layer)]
        numbers += [] if self.unsplit_from_outputs is None else [self.unsplit_from_outputs]
        if not all(isinstance(text, str) for text in (self.device, self.preset, self.library, *self.unsplit_scalings)):
            raise TypeError("a table's device, preset, library and scalings must be text")
        if not all(type(number) is int and number >= 0 for number in numbers):
            raise TypeError("a table's workspace and bounds must be whole numbers")

    def never_splits(self, m: int, n: int, k: int, variant: Variant, workspace: int | None = None) -> bool:
        """With a `workspace` other than the table's, only those bounds count that do not depend on its size."""
        if variant.scaling == "none":
            return False
        if k <= self.unsplit_up_to_k or variant.scaling in self.unsplit_scalings:
            return True
        too_many = self.unsplit_from_outputs is not None and m * n >= self.unsplit_from_outputs
        size = self.workspace if workspace is None else workspace
        return (too_many and size <= self.workspace) or ((n, k) in self.unsplit_layers and size == self.workspace)


@dataclass(frozen=True, eq=False)
class SplitTable:
    """A library's choices on one card. `mm`, `scaled_mm` and `emulate` take one as `split_k`."""

    origin: Origin
    groups: Mapping[int, Group] = field(default_factory=dict, repr=False)

    @classmethod
    def of(cls, origin: Origin, lines: Lines) -> "SplitTable":
        return cls(origin, grouped(lines))

    def lines(self) -> dict[Key, Integers]:
        return {key: line for group in self.groups.values() for key, line in group.lines().items()}

    def recorded(self, call: Shape, variant: Variant) -> Choice | None:
        for line, size in lines_through(call):
            group = self.groups.get(group_of(line))
            if code := group and group.code((str(variant), line), size):
                return Choice.of(code)
        return None

    def count(self, m: int, n: int, k: int, variant: Variant) -> int | None:
        """The number of parts, or None where neither this table's rules nor its entries give it."""
        if self.origin.never_splits(m, n, k, variant):
            return 1
        choice = self.recorded(Shape(m, n, k), variant)
        return choice and choice.parts

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the table as an .npz archive, whole or not at all."""
        groups = [[number, group.variants] for number, group in self.groups.items()]
        header = {"format": FORMAT, "version": VERSION, "origin": asdict(self.origin), "groups": groups}
        arrays: dict[str, Integers] = {"header": np.frombuffer(json.dumps(header).encode(), np.uint8)}
        for number, group in self.groups.items():
            arrays |= {f"{name}_{number}": getattr(group, name) for name in _ARRAYS}
            arrays[f"keys_{number}"] = np.diff(group.keys, prepend=np.int32(0))  # differences compress far better
        with written_whole(path) as file, zipfile.ZipFile(file, "w") as archive:
            for name, array in arrays.items():
                np.lib.format.write_array(member := io.BytesIO(), array)
                archive.writestr(zipfile.ZipInfo(f"{name}.npy"), member.getvalue(), zipfile.ZIP_LZMA)

    @classmethod
    def load(cls, path: str | os.PathLike[str], only: Container[int] | None = None) -> "SplitTable":
        """Read a saved table: all of it, or its rules and `only` the groups with these numbers."""
        with open(path, "rb") as file:
            try:
                with zipfile.ZipFile(file) as archive:
                    return cls(*_read_archive(archive, only))
            except Exception as error:  # zipfile, lzma, json and NumPy each have their own for a damaged file
                raise ValueError(f"{path} is not a usable split table ({error}); record or copy it again") from error


def _read_archive(archive: zipfile.ZipFile, only: Container[int] | None) -> tuple[Origin, dict[int, Group]]:
    def read(name: str) -> Integers:
        # Reading the whole member first checks its CRC.
        return np.lib.format.read_array(io.BytesIO(archive.read(f"{name}.npy")), allow_pickle=False)

    if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
        raise ValueError(f"it unpacks to more than the limit of {MAX_BYTES} bytes")
    header = json.loads(read("header").tobytes())
    if header["format"] != FORMAT or header["version"] not in (1, VERSION):
        raise ValueError(f"it is {header['format']!r} version {header['version']}, and mmaemu reads up to {VERSION}")
    origin, groups = Origin(**header["origin"]), {}
    if header["version"] == 1:
        lines: dict[Key, Integers] = {}
        for index, variant in enumerate(header["variants"]):
            lines.update(_lines_of_version_1(variant, *(read(f"{name}_{index}") for name in ("mn", "k", "counts"))))
        return origin, grouped(lines)
    for number, variants in header["groups"]:
        if only is None or number in only:
            steps, codes, entries = (read(f"{name}_{number}") for name in _ARRAYS)
            groups[number] = Group(tuple(variants), np.cumsum(steps, axis=-1, dtype=steps.dtype), codes, entries)
    return origin, groups


def _lines_of_version_1(variant: str, mn: Integers, k: Integers, counts: Integers) -> Iterator[tuple[Key, Integers]]:
    """`counts` has a row for each (M, N) in `mn` and a column for each K in `k`."""
    if mn.shape[1:] != (2,) or k.ndim != 1 or not {mn.dtype.kind, k.dtype.kind} <= {"i", "u"} or (mn < 1).any():
        raise ValueError("mn must be an array [rows, 2] of positive integers, and k one of [columns]")
    if counts.shape != (len(mn), len(k)) or counts.dtype != np.uint8:
        raise ValueError(f"counts must be uint8 of shape {(len(mn), len(k))}")
    ns, owners = np.unique(mn[:, 1], return_inverse=True)
    np.maximum.at(tops := np.zeros(len(ns), np.int64), owners, mn[:, 0])
    if tops.sum(dtype=float) * len(k) > MAX_BYTES:
        raise ValueError(f"it unpacks to more than the limit of {MAX_BYTES} bytes")
    for index, (n, top) in enumerate(zip(ns.tolist(), tops, strict=True)):
        lines, rows = np.zeros((len(k), top), np.uint8), owners == index
        lines[:, mn[rows, 0] - 1] = counts[rows].T
        for column in np.flatnonzero(lines.any(axis=1)):
            yield (variant, Shape(0, n, int(k[column]))), lines[column]
