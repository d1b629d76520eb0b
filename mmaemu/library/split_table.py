"""`SplitTable`: into how many parts a library cuts K on one card, and the file that holds it."""

import io
import json
import os
import zipfile
from collections.abc import Container, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mmaemu.runtime.files import written_whole

FORMAT = "mmaemu split table"
VERSION = 1
MAX_BYTES = 1 << 30  # of a file's arrays, unpacked

Integers = NDArray[np.integer[Any]]


class Variant(NamedTuple):
    """All but the sizes that a library's choice of split depends on."""

    scaling: str = "tensor"
    a: str = "e4m3"
    b: str = "e4m3"
    out: str = "bf16"
    fast: bool = False
    bias: bool = False

    def __str__(self) -> str:
        return " ".join([*self[:4], "fast" if self.fast else "slow", *["bias"] * self.bias])


@dataclass(frozen=True)
class Origin:
    """Where a table was recorded, and the calls that were found never to split there."""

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

    def never_splits(self, m: int, n: int, k: int, variant: Variant) -> bool:
        too_many = self.unsplit_from_outputs is not None and m * n >= self.unsplit_from_outputs
        by_layer = k <= self.unsplit_up_to_k or (n, k) in self.unsplit_layers
        return too_many or by_layer or variant.scaling in self.unsplit_scalings


@dataclass(frozen=True, eq=False)
class Sheet:
    """One variant's counts, with a row for each (M, N) in `mn` and a column for each K in `k`; 0 is not recorded."""

    mn: Integers
    k: Integers
    counts: Integers

    def __post_init__(self) -> None:
        if self.mn.shape[1:] != (2,) or self.k.ndim != 1 or not {self.mn.dtype.kind, self.k.dtype.kind} <= {"i", "u"}:
            raise ValueError("mn must be an integer array [rows, 2], and k one of [columns]")
        if self.counts.shape != (len(self.mn), len(self.k)) or self.counts.dtype != np.uint8:
            raise ValueError(f"counts must be uint8 of shape {(len(self.mn), len(self.k))}")

    def count(self, m: int, n: int, k: int) -> int | None:
        rows, columns = np.flatnonzero((self.mn[:, 0] == m) & (self.mn[:, 1] == n)), np.flatnonzero(self.k == k)
        return int(self.counts[rows[0], columns[0]]) or None if len(rows) and len(columns) else None


@dataclass(frozen=True, eq=False)
class SplitTable:
    """A library's split counts on one card, a sheet for each `str(variant)`. `scaled_mm` takes one as `split_k`."""

    origin: Origin
    sheets: Mapping[str, Sheet] = field(default_factory=dict, repr=False)

    def count(self, m: int, n: int, k: int, variant: Variant) -> int | None:
        """The number of parts, or None where neither a rule nor a recording gives it."""
        if self.origin.never_splits(m, n, k, variant):
            return 1
        sheet = self.sheets.get(str(variant))
        return sheet.count(m, n, k) if sheet else None

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the table as an .npz archive, whole or not at all."""
        header = {"format": FORMAT, "version": VERSION, "origin": asdict(self.origin), "variants": list(self.sheets)}
        arrays: dict[str, Any] = {"header": np.frombuffer(json.dumps(header).encode(), np.uint8)}
        for index, sheet in enumerate(self.sheets.values()):
            arrays |= {f"{name}_{index}": array for name, array in vars(sheet).items()}
        with written_whole(path) as file:
            np.savez_compressed(file, **arrays)

    @classmethod
    def load(cls, path: str | os.PathLike[str], only: Container[str] | None = None) -> "SplitTable":
        """Read a saved table: all of it, or its rules and `only` the sheets named."""
        with open(path, "rb") as file:
            try:
                with zipfile.ZipFile(file) as archive:
                    return cls(*_read_archive(archive, only))
            except Exception as error:  # zipfile, zlib, json and NumPy each have their own for a damaged file
                raise ValueError(f"{path} is not a usable split table ({error}); record or copy it again") from error


def _read_archive(archive: zipfile.ZipFile, only: Container[str] | None) -> tuple[Origin, dict[str, Sheet]]:
    def read(name: str) -> Integers:
        # Reading the whole member first checks its CRC.
        return np.lib.format.read_array(io.BytesIO(archive.read(f"{name}.npy")), allow_pickle=False)

    if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
        raise ValueError(f"it unpacks to more than the limit of {MAX_BYTES} bytes")
    header = json.loads(read("header").tobytes())
    if (header["format"], header["version"]) != (FORMAT, VERSION):
        raise ValueError(f"it is {header['format']!r} version {header['version']}, and mmaemu reads version {VERSION}")
    sheets = {
        variant: Sheet(*(read(f"{name}_{index}") for name in ("mn", "k", "counts")))
        for index, variant in enumerate(header["variants"])
        if only is None or variant in only
    }
    return Origin(**header["origin"]), sheets
