"""`mm` and `gemm` against real torch calls."""

import numpy as np
import pytest

import mmaemu
from mmaemu.library import Shape, SplitTable, Variant, gemm
from mmaemu.library.choices import Choice
from mmaemu.library.split_table import Origin
from tests.support.library_arrays import GPU_KINDS, codes_of, held_in
from tests.support.library_calls import digest
from tests.support.mm_calls import kernel_corner, linear_operands, recorded, repeated


def name_of(call):
    return "-".join(str(call[key]) for key in ("card", "fmt", "m", "n", "k", "choice") if key in call).replace(" ", "")


@pytest.mark.parametrize("call", recorded("linear"), ids=name_of)
def test_linear_layers_replay_from_the_shipped_tables(call):
    x, w, bias = linear_operands(call)
    assert digest(mmaemu.mm(x, w.T, bias, preset=call["card"])) == call["sha256"]


def replayed(call, kind="numpy"):
    """With a table that holds the kernel which the library's log named for this call."""
    (m, n, k), (x, w, addend), layout = (call[size] for size in "mnk"), kernel_corner(call), call["layout"]
    variant = Variant.of_mm(call["fmt"], bias=call["op"] == "bias", layout=layout, out="fp32" if call["f32"] else None)
    lines = {(str(variant), Shape(0, n, k)): np.full(m, Choice(*call["choice"]).code)}
    table = SplitTable.of(Origin("NVIDIA H20", "hopper", "cuBLASLt 13.1", 1 << 20), lines)
    c = {"mm": None, "bias": repeated(addend, (1, n))[0], "addmm": repeated(addend, (m, n))}[call["op"]]
    arrays = (held_in(kind, each) for each in (repeated(x, (m, k), layout[0]), repeated(w, (k, n), layout[1]), c))
    formats = {"in_format": call["fmt"], "out_dtype": variant.out}
    y = gemm(*arrays, call["alpha"], call["beta"], fused_bias=variant.bias, split_k=table, layout=layout, **formats)
    return digest(codes_of(y)[: len(x), : w.shape[1]])[:16]


@pytest.mark.parametrize("call", recorded("kernels"), ids=name_of)
def test_each_kernel_of_the_library(call):
    assert replayed(call) == call["sha256"]


@pytest.mark.parametrize("kind", ["torch", "jax", *GPU_KINDS])
def test_each_kind_of_array_is_rearranged_alike(kind):
    calls = {tuple(call["choice"][1::2]): call for call in recorded("kernels") if call["fmt"] == "fp16"}
    for call in (calls[key] for key in [(13, 0), (24, 1)]):
        assert replayed(call, kind) == call["sha256"]
