"""Hardware decides: every recorded output of a single instruction, on every backend."""

import json
from dataclasses import replace

import numpy as np
import pytest

from mmaemu.testing import assert_bitwise_equal
from tests.support import DATA, SHARED
from tests.support.instructions import instruction

SHIPPED = DATA / "instructions"
B200_LINES = SHARED / "public" / "b200_tcgen05.jsonl"
MI300X_LINES = SHARED / "public" / "mi300x_mfma.jsonl"

on_every_backend = pytest.mark.parametrize("backend", ["reference", "cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def absent(path):
    return [pytest.param(None, marks=pytest.mark.skip(reason=f"{path} is not part of the project, and is absent"))]


def files_in(folder, label):
    return [pytest.param(path, id=f"{label}-{path.stem}") for path in sorted(folder.glob("*.npz"))] or absent(folder)


FLOORS = files_in(SHIPPED / "floors", "floors")
OURS = [*files_in(SHIPPED, "shipped"), *FLOORS, *files_in(SHARED / "h100", "full")]


def instruction_in(path):
    preset, _gpu, *formats = path.stem.split("_")
    return instruction(preset, *formats)


def replay(path, each, backend="reference"):
    """What `each` computes from a recording's inputs, and what the hardware did."""
    with np.load(path) as recorded:
        c, d = (recorded[name].view(each.arithmetic.acc.dtype) for name in "cd")
        return each.multiply(recorded["a"], recorded["b"], c, backend=backend), d


@pytest.mark.parametrize("path", [*OURS, *files_in(SHARED / "public", "public")])
@on_every_backend
def test_recorded_tiles(backend, path):
    got, recorded = replay(path, instruction_in(path), backend)
    assert recorded.size > 0
    assert_bitwise_equal(got, recorded, names=(backend, "the hardware"))


@pytest.mark.parametrize("by", [-1, 1])
@pytest.mark.parametrize("path", FLOORS)
def test_no_other_exponent_floor_fits_the_hardware(path, by):
    each = instruction_in(path)
    step = each.arithmetic.step
    got, recorded = replay(path, each.with_step(replace(step, floor=step.floor + by)))
    assert got.tobytes() != recorded.tobytes()


@pytest.mark.parametrize("path", [B200_LINES] if B200_LINES.exists() else absent(B200_LINES), ids=["tcgen05"])
@on_every_backend
def test_b200_dot_products(backend, path):
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    assert any("scale_format" in line for line in lines)
    for number, line in enumerate(lines, start=1):
        scale = {"ue8m0": "e8m0", "ue4m3": "ue4m3", None: None}[line.get("scale_format")]
        formats = line["a_format"], line["b_format"], line["acc"], scale, line.get("scale_block", 0)
        each = instruction(line["preset"], *formats)
        fields = zip(
            ("a", "b", "c", "d", "scale_a", "scale_b"), ("a", "b", "acc", "acc", "scale", "scale"), strict=True
        )
        a, b, c, d, *scales = (
            np.array(line[field], fmt.code_dtype).view(fmt.dtype)
            for field, role in fields
            if (fmt := getattr(each.arithmetic, role))
        )
        got = each.multiply(a, b, c, tuple(scales) or None, backend=backend)
        assert_bitwise_equal(got, d, names=(backend, "the hardware"), note=f"line {number} of {path.name}")


@pytest.mark.parametrize("path", [MI300X_LINES] if MI300X_LINES.exists() else absent(MI300X_LINES), ids=["mfma"])
@on_every_backend
def test_mi300x_dot_products(backend, path):
    """Every value is given as the bits of a float32, and the instruction's name ends in the formats of a and b."""
    formats = {"f16": "fp16", "bf16": "bf16", "xf32": "tf32", "fp8": "e4m3fnuz", "bf8": "e5m2fnuz"}
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    assert any(line["d"] == "ffc00000" for line in lines)
    for number, line in enumerate(lines, start=1):
        each = instruction("cdna3", *(formats[name] for name in line["form"].split("_")[2:]))
        a, b, (c, d) = (
            np.array([int(word, 16) for word in words], np.uint32).view(np.float32)
            for words in (line["a"], line["b"], (line["c"], line["d"]))
        )
        got = each.multiply(a.astype(each.arithmetic.a.dtype), b.astype(each.arithmetic.b.dtype), c, backend=backend)
        assert_bitwise_equal(got, d, names=(backend, "the hardware"), note=f"line {number} of {path.name}")


def test_the_shipped_part_has_every_instruction_and_kind_of_input():
    paths = list(SHIPPED.glob("*.npz"))
    assert len(paths) == 24
    for path in paths:
        with np.load(path) as recorded:
            assert len(set(recorded["kind"])) == 11
