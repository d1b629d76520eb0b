"""Which hardware and which workspace a table of splits speaks for."""

import pytest

import mmaemu
from mmaemu import NotReproducibleError, scaled_mm
from mmaemu.library.splits import UnsureWorkspace
from mmaemu.testing import assert_bitwise_equal
from tests.support.library_arrays import values

MIB = 1 << 20
A, B = values((32, 14336)), values((14336, 4096))  # split with 32 MiB, and not with 1
UNSURE = UnsureWorkspace(32 * MIB, "this torch gives cuBLASLt 32 MiB")


def call(a=A, b=B, **options):
    return scaled_mm(a, b, 1, 1, out_dtype="bf16", use_fast_accum=True, **options)


@pytest.mark.parametrize("preset", ["ada", "sm_89", mmaemu.PRESETS["ada"], "blackwell", "sm_100", "rtx-blackwell"])
def test_an_architecture_is_refused_as_its_cards_are(preset):
    with pytest.raises(NotReproducibleError, match="not for preset"):
        call(A[:, :128], B[:128], preset=preset)


def test_a_custom_preset_gets_the_h100s_library():
    mine, a, b = mmaemu.PRESETS["hopper"].vary("e4m3", aligned_bits=12), values((16, 16128)), values((16128, 320))
    assert_bitwise_equal(call(a, b, preset=mine), call(a, b, preset=mine, split_k=6))


def test_the_workspace_chooses_the_table():
    usual, large = call(), call(workspace=32 * MIB)
    assert (usual != large).mean() > 0.2
    assert_bitwise_equal(large, call(recipe="te"))
    assert_bitwise_equal(usual, call(recipe="te", workspace=MIB))


@pytest.mark.parametrize("workspace", [0, 4 * MIB, 128 * MIB, UNSURE])
def test_a_short_k_needs_no_table_for_the_workspace(workspace):
    assert_bitwise_equal(call(A[:, :512], B[:512], workspace=workspace), call(A[:, :512], B[:512]))


@pytest.mark.parametrize(
    ("workspace", "cause"),
    [(4 * MIB, "no table is for a workspace"), (128 * MIB, "no table is for"), (UNSURE, "this torch.*Pass workspace=")],
)
def test_a_workspace_that_matters_and_is_not_known_is_refused(workspace, cause):
    with pytest.raises(NotReproducibleError, match=cause):
        call(workspace=workspace)
