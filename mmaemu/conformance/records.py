"""Records: what a GPU's instructions returned, with their inputs, in a file that any machine can replay.

The file is an .npz of raw codes, `<n>_a`, `<n>_b`, `<n>_c` and `<n>_d` for sample n, beside a JSON `manifest`.
"""

import json
import os
import zipfile
from dataclasses import dataclass
from typing import Any

import numpy as np

from mmaemu.arithmetic.formats import FORMATS, Format
from mmaemu.arrays.host import Array, codes_of
from mmaemu.conformance.checks import Check
from mmaemu.cuda.instructions import is_sparse, model_of
from mmaemu.hardware.chips import PRESETS, resolve_preset
from mmaemu.ops.product import Product
from mmaemu.runtime.files import written_whole

FORMAT = "mmaemu record"
FORMAT_VERSION = 1
MAX_BYTES = 1 << 28
MAX_PRODUCTS = 1 << 31


@dataclass(frozen=True)
class Sample:
    """An instruction's results d for a stack of cases, one for each name in `generators`."""

    instruction: str
    preset: str
    formats: tuple[Format, Format, Format]
    generators: tuple[str, ...]
    a: Array
    b: Array
    c: Array
    d: Array

    def replay(self, check: Check) -> None:
        product = Product(self.a, self.b, self.c, in_format=self.formats[:2])
        preset = model_of(self.instruction, resolve_preset(check.against), self.formats[0])
        options = {"preset": preset, "acc_dtype": self.d.dtype, "sparse": is_sparse(self.instruction)}
        want = product.compute(**options, backend="reference")
        check.compare(self.d, want, self.generators)


@dataclass(frozen=True)
class Record:
    """`about` names the device and the software; `checks` is the pass table of the run that the samples came from."""

    about: dict[str, str]
    samples: list[Sample]
    checks: list[dict[str, Any]]

    def replay(self, preset: str | None = None) -> list[Check]:
        """The samples against the reference of the preset that each names, or those that `preset` can multiply."""
        checks: dict[tuple[str, str, str], Check] = {}
        for sample in self.samples:
            against = resolve_preset(preset or sample.preset).name
            if preset and not PRESETS[against].arithmetic(*sample.formats, sparse=is_sparse(sample.instruction)):
                continue
            row = (sample.instruction, "{} x {} -> {}".format(*sample.formats), against)
            sample.replay(checks.setdefault(row, Check(*row, inputs="recorded")))
        return list(checks.values())

    def save(self, path: str | os.PathLike[str]) -> None:
        arrays: dict[str, Any] = {}
        described = []
        for index, sample in enumerate(self.samples):
            arrays |= {f"{index}_{role}": codes_of(getattr(sample, role)) for role in "abcd"}
            formats = [fmt.name for fmt in sample.formats]
            names = {"instruction": sample.instruction, "preset": sample.preset, "generators": sample.generators}
            described.append({**names, "formats": formats})
        head = {"format": FORMAT, "format_version": FORMAT_VERSION, "about": self.about}
        manifest = json.dumps({**head, "samples": described, "checks": self.checks}).encode()
        with written_whole(path) as file:
            np.savez_compressed(file, manifest=np.frombuffer(manifest, np.uint8), **arrays)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Record":
        with open(path, "rb") as file:
            try:
                with zipfile.ZipFile(file) as archive:
                    _require(sum(member.file_size for member in archive.infolist()) <= MAX_BYTES, "it is too large")
                file.seek(0)
                return _parsed(np.load(file))
            except _Refusal as refusal:
                raise ValueError(f"cannot replay {path}: {refusal}") from None
            except Exception as error:  # zipfile, zlib, json and NumPy raise a dozen types between them
                raise ValueError(f"{path} is damaged, or was not written by `mmaemu record`") from error


class _Refusal(Exception):
    pass


def _require(condition: bool, why_not: str) -> None:
    if not condition:
        raise _Refusal(why_not)


def _parsed(arrays: Any) -> Record:
    manifest = json.loads(arrays["manifest"].tobytes())
    _require(manifest["format"] == FORMAT, "it is another kind of file")
    version = manifest["format_version"]
    _require(version == FORMAT_VERSION, f"it has format version {version!r}, not {FORMAT_VERSION}; upgrade mmaemu")
    samples = [_sample(arrays, index, described) for index, described in enumerate(manifest["samples"])]
    _require(bool(samples), "it holds no samples")
    _require(sum(each.d.size * each.a.shape[-1] for each in samples) <= MAX_PRODUCTS, "it is too large")
    about = {_text(name): _text(value) for name, value in manifest["about"].items()}
    return Record(about, samples, [dict(check) for check in manifest["checks"]])


def _sample(arrays: Any, index: int, described: dict[str, Any]) -> Sample:
    a_format, b_format, acc = (FORMATS[name] for name in described["formats"])
    a, b, c, d = (
        arrays[f"{index}_{role}"].astype(fmt.code_dtype, casting="equiv").view(fmt.dtype)
        for role, fmt in zip("abcd", (a_format, b_format, acc, acc), strict=True)
    )
    names = tuple(map(_text, described["generators"]))
    (cases, m, k), n = a.shape, b.shape[-1]
    fits = cases == len(names) and b.shape == (cases, k, n) and c.shape == d.shape == (cases, m, n)
    _require(fits, f"the arrays of sample {index} do not fit together")
    instruction, preset = _text(described["instruction"]), _text(described["preset"])
    return Sample(instruction, preset, (a_format, b_format, acc), names, a, b, c, d)


def _text(value: str) -> str:
    """Records come from other people, and their words reach the terminal."""
    _require(value.isprintable(), "its manifest holds control characters")
    return value
