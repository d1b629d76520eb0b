"""`split_k="auto"`, split tables, their files and their recording."""

import io
import json
import zipfile
from contextlib import suppress
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mmaemu
from mmaemu import UnknownSplitError, matmul, scaled_mm
from mmaemu.library import RECIPES, Shape, SplitTable, Variant
from mmaemu.library.lines import group_of
from mmaemu.library.recording import USUAL_VARIANTS
from mmaemu.library.split_table import Origin
from mmaemu.library.splits import SHIPPED, look_up_split
from mmaemu.testing import assert_bitwise_equal
from tests.support.library_arrays import values
from tests.support.library_calls import LIBRARY_DATA, recorded_calls

SAMPLE = LIBRARY_DATA / "split_table_v1.npz"
FP32 = Variant(out="fp32")
TABLE = SplitTable.of(
    Origin("NVIDIA L4", "ada", "cuBLASLt 12.8.3", 1 << 20),
    {(str(FP32), Shape(0, 16, 512)): np.array([0, 0, 1]), (str(FP32), Shape(0, 16, 1024)): np.array([0, 0, 3, 2])},
)


def call(m, n, k, **options):
    return scaled_mm(values((m, k)), values((k, n)), 1, 1, out_dtype="fp32", **options)


def test_the_shipped_table_agrees_with_every_recorded_call_that_it_knows():
    known = 0
    for line in recorded_calls():
        variant = Variant(*(line[key] for key in ("scaling", "a", "b", "out", "fast")), bool(line["bias"]))
        with suppress(UnknownSplitError):
            assert look_up_split("h100-1mib", "hopper", line["m"], line["n"], line["k"], variant) == line["split_k"]
            known += line["split_k"] > 1
    assert known >= 25


@pytest.mark.parametrize("k", [5248, 14336, 32768])
def test_the_h100_knows_every_ordinary_fp8_layer_at_every_m(k):
    (group,) = SplitTable.load(SHIPPED["h100-1mib"], only=[group_of(Shape(0, 1, k))]).groups.values()
    lines = group.lines()
    for variant, m_step, n_step in [
        *((variant, 1, 64) for variant in USUAL_VARIANTS),
        (Variant("1x128,128x128"), 4, 128),
    ]:
        for n in range(n_step, (1 << 17) // m_step, n_step):
            assert (
                np.count_nonzero(lines[str(variant), Shape(0, n, k)][m_step - 1 :: m_step])
                >= ((1 << 17) - 1) // n // m_step
            )


def test_block_scales_take_the_count_of_m_padded_to_four():
    counts = [look_up_split("h100-1mib", "hopper", m, 2048, 11008, Variant("1x128,128x128")) for m in (1, 4, 61)]
    assert counts[0] == counts[1] > counts[2] == 1


@pytest.mark.parametrize(
    "preset", ["hopper", "H100", "NVIDIA H100 80GB HBM3", "h100-sxm5", "sm_90a", mmaemu.PRESETS["hopper"]]
)
def test_auto_takes_the_recorded_count(preset):
    assert_bitwise_equal(call(16, 320, 16128, preset=preset), call(16, 320, 16128, split_k=6))


@pytest.mark.parametrize("preset", ["turing", "hopper-mma-sync", "sm_80"])
def test_the_recipes_rules_go_with_it_to_another_instruction(preset):
    assert_bitwise_equal(call(3, 64, 512, preset=preset), call(3, 64, 512, preset=preset, split_k=1))


@pytest.mark.parametrize(
    ("sizes", "options", "cause"),
    [
        ((3, 20, 8192), {}, "does not hold it"),
        ((3, 64, 8200), {}, "does not hold it"),
        ((3, 64, 40960), {}, "does not hold it"),
        ((3, 80, 8200), {"recipe": "te"}, "32 MiB workspace does not hold it"),
        ((3, 64, 8192), {"preset": "H100 PCIe"}, "not for preset 'H100 PCIe'"),
        ((3, 64, 8192), {"preset": "H100 80GB HBM3 MIG 1g.10gb"}, "not for preset 'H100 80GB"),
        ((3, 64, 8192), {"preset": "H20"}, "not for preset 'H20'"),
        ((3, 64, 8192), {"preset": "ada"}, "not for preset 'ada'"),
        ((3, 64, 128), {"preset": "RTX 4090"}, "not for preset 'RTX 4090'"),
        ((3, 64, 128), {"preset": "B200"}, "not for preset 'B200'"),
        ((3, 64, 128), {"preset": "ada", "recipe": "rtx4060"}, "RTX 4060 .* does not hold it"),
        ((4, 16, 512), {"preset": "ada", "split_k": TABLE}, "does not hold it"),
        ((3, 16, 512), {"preset": "L40S", "split_k": TABLE}, "not for preset 'L40S'"),
        ((3, 16, 512), {"split_k": TABLE}, "not for preset 'hopper'"),
    ],
)
def test_auto_never_guesses(sizes, options, cause):
    with pytest.raises(UnknownSplitError, match=f"{cause}.*split_k=1.*record_split_table"):
        call(*sizes, **options)


@pytest.mark.parametrize(
    ("table", "sizes", "variant"),
    [
        ("h100-1mib", (3, 20, 5120), Variant(a="e5m2")),
        ("h100-1mib", (3, 20, 99999), Variant("row")),
        ("h100-1mib", (4, 32768, 99999), Variant(out="e4m3")),
        ("h100-32mib", (16, 24576, 8192), Variant(fast=True)),
        ("h100-32mib", (2048, 2048, 99999), Variant()),
    ],
)
def test_calls_that_never_split(table, sizes, variant):
    assert look_up_split(table, "hopper", *sizes, variant) == 1


@pytest.mark.parametrize(
    ("card", "architecture", "k"), [("A100", "ampere", 256), ("Tesla T4", "turing", 256), ("H100_SXM5", "hopper", 8192)]
)
def test_cards_with_no_fp8_library_and_the_recorded_card_act_as_their_architecture(card, architecture, k):
    assert_bitwise_equal(call(3, 64, k, preset=card), call(3, 64, k, preset=architecture))


def test_one_tile_cannot_split_on_any_card():
    assert_bitwise_equal(call(3, 5, 64, preset="ada"), matmul(values((3, 64)), values((64, 5)), preset="ada"))


def test_a_saved_table_serves_as_split_k_or_in_a_recipe(tmp_path):
    TABLE.save(tmp_path / "l4.table")
    table, want = SplitTable.load(tmp_path / "l4.table"), call(3, 16, 1024, preset="ada", split_k=3)
    assert table.origin == TABLE.origin
    assert_bitwise_equal(call(3, 16, 1024, preset="L4", split_k=table), want)
    assert_bitwise_equal(call(3, 16, 1024, preset="ada", recipe=replace(RECIPES["cublas"], splits=table)), want)


def test_version_1_still_opens():
    table = SplitTable.load(SAMPLE)
    assert table.origin.preset == "hopper"
    assert table.count(51, 2048, 14336, Variant()) == look_up_split("h100-1mib", "H100", 51, 2048, 14336, Variant()) > 1


def test_version_1_keeps_every_count():
    table, arrays = SplitTable.load(SAMPLE), np.load(SAMPLE)
    lines = table.lines()
    for index, variant in enumerate(json.loads(arrays["header"].tobytes())["variants"]):
        mn, ks, counts = (arrays[f"{name}_{index}"] for name in ("mn", "k", "counts"))
        for row, column in np.argwhere(counts):
            assert lines[variant, Shape(0, mn[row, 1], ks[column])][mn[row, 0] - 1] == counts[row, column]


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    path = tmp_path / "table.npz"
    TABLE.save(path)
    monkeypatch.setattr(zipfile.ZipFile, "writestr", lambda archive, *member: archive.fp.write(b"PK") / 0)
    with pytest.raises(ZeroDivisionError):
        TABLE.save(path)
    assert SplitTable.load(path).origin == TABLE.origin
    assert list(tmp_path.iterdir()) == [path]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("tables") / "table.npz"
    TABLE.save(path)
    return SimpleNamespace(path=path, content=path.read_bytes(), arrays=dict(np.load(path)))


@settings(max_examples=400)
@given(at=st.floats(0, 1, exclude_max=True), dropped=st.sampled_from([0, 1, 1, 4, 10**6]), put=st.binary(max_size=4))
def test_a_damaged_file_is_refused_or_still_right(saved, at, dropped, put):
    start = int(at * len(saved.content))
    saved.path.write_bytes(saved.content[:start] + put + saved.content[start + dropped :])
    with suppress(ValueError):
        table = SplitTable.load(saved.path)
        assert table.origin == TABLE.origin
        assert table.count(3, 16, 1024, FP32) == 3


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3), st.lists, max_leaves=4
)


@settings(max_examples=200)
@given(key=st.sampled_from([*Origin.__dataclass_fields__, "unknown"]), value=JSON)
def test_any_header_is_refused_or_usable(saved, key, value):
    header = json.loads(saved.arrays["header"].tobytes())
    header["origin"][key] = value
    np.savez(saved.path, **{**saved.arrays, "header": np.frombuffer(json.dumps(header).encode(), np.uint8)})
    with suppress(ValueError):
        assert look_up_split(SplitTable.load(saved.path), "L4", 3, 16, 1024, FP32) in (1, 3)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"header": np.frombuffer(b'{"format": "mmaemu split table", "version": 3}', np.uint8)}, "version 3"),
        ({"keys_0": np.array([{}], object)}, "allow_pickle=False"),
        ({"keys_0": np.ones(4, int)}, "keys must be"),
        ({"codes_0": np.array([0.0, 1.0])}, "integer arrays"),
        ({"entries_0": np.ones(9, np.uint8)}, "lengths of the lines"),
        ({"entries_0": np.full(3, 9)}, "points past"),
        ({"entries_0": np.full(3, -1)}, "negative"),
    ],
)
def test_a_wrong_file_is_refused_with_its_cause(saved, changes, cause):
    np.savez(saved.path, **{**saved.arrays, **changes})
    with pytest.raises(ValueError, match=f"not a usable split table.*{cause}"):
        SplitTable.load(saved.path)


def test_a_file_that_claims_a_huge_array_is_refused(saved):
    claim = io.BytesIO()
    np.lib.format.write_array_header_1_0(claim, {"descr": "|u1", "fortran_order": False, "shape": (1 << 50,)})
    with zipfile.ZipFile(saved.path, "w") as archive:
        archive.writestr("header.npy", claim.getvalue())
    with pytest.raises(ValueError, match="not a usable split table"):
        SplitTable.load(saved.path)
