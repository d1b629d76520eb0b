"""Argument structs, sources and launches of any operation. No GPU is needed."""

import struct

import pytest

from mmaemu.arithmetic.formats import E4M3, FP32, FP64
from mmaemu.cuda import launch
from mmaemu.cuda.kernels.quantize import QUANTIZE
from mmaemu.cuda.source import assemble
from mmaemu.cuda.structs import DOUBLE, INT, U8, Enum, PerCall, Repeated, Struct
from mmaemu.cuda.views import RESULT, STRIDED, View
from tests.support.launches import NO_GPU, fields_of, without_a_driver

EXAMPLE = Struct(
    "Example",
    flag=U8,
    x=STRIDED,
    counts=Repeated(INT, 3),
    scale=DOUBLE,
    side=Enum("Side", {"a": "kLeft", "b": "kRight"}),
)
VALUES = {"flag": 1, "x": View(0, (8, 4), 16), "counts": [5, 6], "scale": PerCall(1), "side": "b"}


def test_a_struct_is_declared_and_packed_from_one_list_of_fields():
    declaration = "struct Example { u8 flag; Strided x; int counts[3]; double scale; Side side; };"
    assert declaration in EXAMPLE.headers()["generated/Example.h"]
    packer, pieces, gaps = EXAMPLE.pack(VALUES)
    assert gaps == ((1, 0, 16), (3, 1, 0))
    assert packer.pack(*pieces) == struct.pack("B Q 5q 3i d i 0q", 1, 0, 0, 0, 0, 8, 4, 5, 6, 0, 0.0, 1)


@pytest.mark.parametrize(
    ("values", "error", "message"),
    [
        (VALUES | {"side": "c"}, ValueError, "know no side like c"),
        (VALUES | {"counts": [1] * 4}, ValueError, "at most 3 of int"),
        (VALUES | {"extra": 1}, TypeError, "has the fields"),
        ({"flag": 1}, TypeError, "has the fields"),
    ],
)
def test_values_that_a_struct_cannot_hold_are_refused(values, error, message):
    with pytest.raises(error, match=message):
        EXAMPLE.pack(values)


def test_a_missing_include_is_an_error():
    with pytest.raises(FileNotFoundError, match=r"needs generated/QuantizeArguments\.h"):
        assemble("quantize", {})


def quantize_over(shape, x, *spread):
    formats = {"x_format": FP32, "scales_format": FP64, "out_format": E4M3}
    options = {"scales": None, "scale": PerCall(1), "ties_away": False, "saturate": True}
    program = QUANTIZE.over(shape, NO_GPU, *spread, x=x, out=View.dense(RESULT, shape, 1), **formats, **options)
    return [(each.blocks, fields_of(each, QUANTIZE.arguments)) for each in program.launches]


@pytest.mark.parametrize(
    ("shape", "strides", "spread", "blocks", "lengths"),
    [
        ((), (), (), 1, [1, 1, 1, 1, 1]),
        ((2, 3, 100), (1200, 400, 4), (), 3, [1, 1, 1, 1, 600]),
        ((2, 3, 100), (4, 800, 8), (), 3, [1, 1, 1, 2, 300]),
        ((20, 3, 100), (1200, 400, 4), (1, 32), 8, [1, 1, 1, 60, 100]),
    ],
)
def test_axes_that_follow_one_another_are_merged(monkeypatch, shape, strides, spread, blocks, lengths):
    without_a_driver(monkeypatch)
    ((got_blocks, fields),) = quantize_over(shape, View(0, strides), *spread)
    assert (got_blocks, fields["extent"]["lengths"]) == (blocks, lengths)


def test_much_work_is_cut_into_launches_and_none_takes_none(monkeypatch):
    without_a_driver(monkeypatch)
    monkeypatch.setattr(launch, "MOST_ELEMENTS", 1024)
    pieces = [fields for _, fields in quantize_over((2500,), View(0, (4,)))]
    assert [(each["x"]["data"].offset, each["extent"]["lengths"][-1]) for each in pieces] == [
        (0, 1024),
        (4096, 1024),
        (8192, 452),
    ]
    assert quantize_over((0, 10**12), View(0, (4, 0))) == []
