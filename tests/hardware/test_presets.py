import pickle
from dataclasses import FrozenInstanceError, replace

import numpy as np
import pytest

import mmaemu
from mmaemu import Aligned, Exact, Grouped, LateAdd, Pairwise, Preset, Staged, Unit, generators
from mmaemu.arithmetic.formats import FP16
from mmaemu.testing import assert_bitwise_equal
from tests.support.instructions import instruction

STEP = Aligned(32, 13, result_bits=13)
FP4_STEP = Grouped(Aligned(4, 35, floor=-139))

CARDS = {
    "volta": "Volta, V100, Tesla V100-SXM2-16GB, sm_70",
    "turing": "T4, NVIDIA GeForce RTX 2080 Ti, Quadro RTX 8000, sm_75",
    "ampere": "a100, NVIDIA A100-SXM4-80GB, A100_PCIE_40GB, A10G, A2, RTX 3090, NVIDIA RTX A6000, sm_80, SM_86",
    "ada": "L4, L40S, rtx4090, RTX 4070 Ti SUPER, NVIDIA RTX 6000 Ada Generation, Ada Lovelace, sm_89",
    "hopper": "HOPPER, H100, NVIDIA H100 80GB HBM3, H100 NVL, H200, GH200, sm_90, sm_90a",
    "hopper-mma-sync": "Hopper-MMA-Sync, hopper_mma_sync, hopper mma.sync",
    "hopper-wmma": "Hopper WMMA",
    "blackwell": "B200, GB200, NVIDIA B300, sm_100, sm_100a",
    "blackwell-mma-sync": "blackwell_mma_sync",
    "rtx-blackwell": "RTX 5090, NVIDIA RTX PRO 6000 Blackwell Server Edition, GB10, sm_120, RTX_Blackwell",
    "cdna1": "MI100, gfx908",
    "cdna2": "AMD Instinct MI250X, mi210, gfx90a",
    "cdna2-legacy": "CDNA2_legacy",
    "cdna3": "mi300x, AMD Instinct MI325X, CDNA 3, gfx942",
}


def test_the_shipped_names():
    assert list(mmaemu.PRESETS) == list(CARDS)


@pytest.mark.parametrize(
    ("name", "card"), [(name, card) for name in CARDS for card in [name, *CARDS[name].split(", ")]]
)
def test_card_names_resolve(name, card):
    assert mmaemu.resolve_preset(card) is mmaemu.PRESETS[name]


@pytest.mark.parametrize(
    ("reported", "name"),
    [
        ("NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition", "rtx-blackwell"),
        ("NVIDIA GeForce RTX 2080 with Max-Q Design", "turing"),
        ("NVIDIA GH200 144G HBM3e", "hopper"),
        ("NVIDIA H100 80GB HBM3 MIG 1g.10gb", "hopper"),
        ("NVIDIA A10G", "ampere"),
        ("H100SXM", "hopper"),
        ("compute_90", "hopper"),
        ("AMD Instinct MI250X/MI250", "cdna2"),
        ("gfx942:sramecc+:xnack-", "cdna3"),
    ],
)
def test_names_as_drivers_report_them(reported, name):
    assert mmaemu.resolve_preset(reported).name == name


@pytest.mark.parametrize("name", ["", "nvidia", "h1000", "gtx1660", "p100", "mi355x", "sm_61", "rtx6000"])
def test_unknown_and_ambiguous_names_are_never_guessed(name):
    with pytest.raises(ValueError, match="use one of volta"):
        mmaemu.resolve_preset(name)


@pytest.mark.parametrize(
    ("presets", "inputs", "block", "aligned_bits"),
    [
        ("volta", "fp16", 4, 23),
        ("turing", "fp16", 8, 24),
        ("ampere ada", "fp16 bf16", 8, 24),
        ("ampere ada", "tf32", 4, 24),
        ("hopper hopper-mma-sync blackwell blackwell-mma-sync rtx-blackwell", "fp16 bf16", 16, 25),
        ("hopper hopper-mma-sync blackwell blackwell-mma-sync rtx-blackwell", "tf32", 8, 25),
    ],
)
def test_wide_units_have_the_published_parameters(presets, inputs, block, aligned_bits):
    for preset in presets.split():
        for fmt in inputs.split():
            assert instruction(preset, fmt).arithmetic.step == Aligned(block, aligned_bits, floor=-108 - aligned_bits)
        if "fp16" in inputs:
            half = Aligned(block, aligned_bits, rounding="nearest_even", floor=4 - aligned_bits)
            assert instruction(preset, "fp16", acc="fp16").arithmetic.step == half


@pytest.mark.parametrize(
    ("call", "step"),
    [
        (("ada", "e4m3"), Aligned(16, 13, result_bits=13)),
        (("hopper", "e5m2"), STEP),
        (("blackwell", "e4m3", "e2m1"), Aligned(32, 25)),
        (("rtx-blackwell", "e3m2"), Aligned(32, 25)),
        (("blackwell-mma-sync", "e4m3"), LateAdd(Aligned(16, 25, floor=-133), passes=2)),
        (("blackwell", "e4m3", "e2m1", "fp32", "e8m0", 32), Aligned(32, 25, floor=-133)),
        (("blackwell", "e2m1", "e2m1", "fp32", "e8m0", 32), FP4_STEP),
        (("rtx-blackwell", "e2m1", "e2m1", "fp32", "ue4m3", 16), FP4_STEP),
        (("cdna1", "fp16"), Exact(4)),
        (("cdna1", "bf16"), Exact(2)),
        (("cdna2", "bf16"), Pairwise(4)),
        (("cdna3", "bf16"), Staged(8, 24, 32)),
        (("cdna3", "tf32"), Staged(4, 24, 32)),
        (("cdna3", "e4m3fnuz", "e5m2fnuz"), Staged(16, 24, 32, lanes=2, drop_c_below=25)),
    ],
    ids=str,
)
def test_other_units_have_the_published_parameters(call, step):
    assert instruction(*call).arithmetic.step == step


@pytest.mark.parametrize("preset", ["volta", "turing", "ampere"])
def test_fp8_without_a_unit_is_fp16_after_widening(preset):
    a, b, c = generators.make("subnormals", 16, 40, 16, "e4m3", "e5m2")
    widened = mmaemu.matmul(a.astype(np.float16), b.astype(np.float16), c, preset=preset, backend="reference")
    assert_bitwise_equal(mmaemu.matmul(a, b, c, preset=preset, backend="reference"), widened)


def test_only_recorded_units_claim_recordings():
    kinds = {name: {unit.evidence.kind for unit in preset.units} for name, preset in mmaemu.PRESETS.items()}
    assert all(kinds[name] == {"published"} for name in ("turing", "cdna1", "cdna2", "cdna2-legacy", "cdna3"))
    assert all(kinds[name] == {"recorded"} for name in ("volta", "hopper", "hopper-mma-sync", "hopper-wmma"))
    assert all(kinds[name] == {"recorded", "published"} for name in ("ampere", "ada", "blackwell", "rtx-blackwell"))


def test_a_missing_format_lists_the_presets_that_have_it():
    a, b, _ = generators.make("gauss40", 2, 2, 2, "e2m1")
    with pytest.raises(ValueError, match="these presets can: blackwell, blackwell-mma-sync, rtx-blackwell"):
        mmaemu.matmul(a, b, preset="hopper")


def test_a_custom_preset_is_a_frozen_value():
    mine = Preset("mine", [Unit(["E4M3", np.float16], replace(STEP, block=np.int64(32)))])
    same = Preset("mine", Unit(("e4m3", FP16), STEP))
    assert mine == same == pickle.loads(pickle.dumps(mine))
    assert (hash(mine), repr(mine)) == (hash(same), repr(same))
    with pytest.raises(FrozenInstanceError):
        mine.name = "yours"


def test_presets_of_one_name_are_told_apart_by_their_units():
    a, b, c = generators.make("alignment_edge", 8, 64, 8)
    first, second = (
        mmaemu.matmul(a, b, c, preset=Preset("hopper", Unit("e4m3", step)), backend="reference")
        for step in (STEP, replace(STEP, aligned_bits=14))
    )
    assert_bitwise_equal(first, mmaemu.matmul(a, b, c, backend="reference"))
    assert first.tobytes() != second.tobytes()


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: Aligned(0, 13), ValueError, "block must lie between 1 and 256"),
        (lambda: Aligned(10**9, 13), ValueError, "block must lie between 1 and 256"),
        (lambda: Aligned(32, 41), ValueError, "aligned_bits must lie between 1 and 40"),
        (lambda: Aligned(32, 13, 24), ValueError, "result_bits"),
        (lambda: Aligned(32, 13, floor=-301), ValueError, "floor"),
        (lambda: Aligned(32, 13, rounding="up"), ValueError, "toward_zero"),
        (lambda: Aligned(32.0, 13), TypeError, "block must be an int"),
        (lambda: Aligned(True, 13), TypeError, "block must be an int"),
        (lambda: LateAdd(Exact(4)), TypeError, "Aligned"),
        (lambda: LateAdd(Aligned(3, 13), 2), ValueError, "multiple of 2"),
        (lambda: LateAdd(STEP, 9), ValueError, "passes"),
        (lambda: Grouped(Aligned(4, 35), 3), ValueError, "divide 16"),
        (lambda: Grouped(Aligned(5, 35)), ValueError, "at most 64"),
        (lambda: Grouped(Aligned(4, 37)), ValueError, "36 aligned_bits"),
        (lambda: Exact(17), ValueError, "between 1 and 16"),
        (lambda: Pairwise(6), ValueError, "power of two"),
        (lambda: Staged(8, lanes=3), ValueError, "multiple of 3"),
        (lambda: Staged(8, 30, 29), ValueError, "sum_bits"),
        (lambda: Unit((), STEP), ValueError, "at least one input"),
        (lambda: Unit("e8m0", STEP), ValueError, "inputs cannot be e8m0"),
        (lambda: Unit("e4m3", STEP, "bf16"), ValueError, "acc cannot be bf16"),
        (lambda: Unit("e4m3", 32), TypeError, "block step"),
        (lambda: Unit("fp16", Exact(4), "fp16"), ValueError, "fp32 only"),
        (lambda: Unit("bf16", STEP, widen_to="fp16"), ValueError, "cannot hold"),
        (lambda: Unit("e4m3", Pairwise(4), widen_to="fp16"), ValueError, "leave widen_to out"),
        (lambda: Unit("e4m3", STEP, scales=("e8m0", 32)), TypeError, "pairs"),
        (lambda: Unit("e4m3", STEP, scales=[("e8m0", 8)]), ValueError, "16 or 32"),
        (lambda: Unit("e4m3", STEP, scales=[("e4m3", 16)]), ValueError, "need a Grouped step"),
        (lambda: Unit("e2m1", FP4_STEP), ValueError, "with block scales"),
        (lambda: Preset("mine", []), TypeError, "at least one"),
        (lambda: Preset("mine", STEP), TypeError, "mmaemu.Unit"),
        (lambda: mmaemu.resolve_preset(90), TypeError, "a name or an mmaemu.Preset"),
    ],
)
def test_descriptions_that_cannot_work_are_refused(build, error, message):
    with pytest.raises(error, match=message):
        build()


def test_a_variant_changes_only_the_units_of_one_format():
    hopper = mmaemu.PRESETS["hopper"]
    wider = hopper.vary("e4m3", aligned_bits=20, result_bits=23)
    x = mmaemu.quantize(np.array([16, 2**-6]), "e4m3")
    assert [mmaemu.matmul(x, x, preset=preset).item() for preset in (hopper, wider)] == [256, 256 + 2**-12]
    assert wider.name == "hopper(e4m3, aligned_bits=20, result_bits=23)"
    for before, after in zip(hopper.units, wider.units, strict=True):
        changed = "e4m3" in before.inputs
        assert (before != after, after.evidence.kind) == (changed, "custom" if changed else "recorded")


def test_a_variant_reaches_an_inner_step():
    varied = mmaemu.PRESETS["hopper-mma-sync"].vary("e5m2", name="mine", passes=1, aligned_bits=20)
    assert (varied.name, varied.units[0].step) == ("mine", LateAdd(Aligned(16, 20, floor=-133)))


@pytest.mark.parametrize(
    ("in_format", "changes", "error", "message"),
    [
        ("e2m1", {"block": 8}, ValueError, "no unit for e2m1"),
        ("e4m3", {"bits": 8}, TypeError, "no bits; its fields are block, aligned_bits"),
        ("e4m3", {"block": 0}, ValueError, "between 1 and 256"),
    ],
)
def test_a_bad_variant(in_format, changes, error, message):
    with pytest.raises(error, match=message):
        mmaemu.PRESETS["hopper"].vary(in_format, **changes)


def test_a_preset_prints_one_unit_a_line():
    units = [Unit({"e5m2", "e4m3"}, Exact(4), widen_to="fp16", scales=None), Unit("e2m1", STEP, scales=[("e8m0", 32)])]
    assert str(Preset("mine", units)).splitlines() == [
        "mine",
        "  e4m3, e5m2 as fp16 into fp32: Exact(block=4)",
        f"  e2m1 with e8m0 scales per 32 into fp32: {STEP}",
    ]


@pytest.mark.parametrize("backend", ["reference", "cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("options", [{}, {"promote_every": 32}, {"split_k": 2}], ids=str)
@pytest.mark.parametrize(
    ("preset", "acc", "nan"),
    [
        ("cdna3", np.float32, 0xFFC00000),
        ("hopper", np.float32, 0x7FFFFFFF),
        (
            mmaemu.Preset("mine", mmaemu.Unit("fp16", mmaemu.Aligned(8, 24), "fp16", nan_code=0xFE00)),
            np.float16,
            0xFE00,
        ),
    ],
    ids=["cdna3", "hopper", "custom"],
)
def test_a_unit_returns_its_own_nan(preset, acc, nan, options, backend):
    a, b = np.full((2, 200), np.inf, np.float16), np.zeros((200, 3), np.float16)
    result = mmaemu.matmul(a, b, preset=preset, acc_dtype=acc, backend=backend, **options)
    assert (result.view(f"u{result.itemsize}") == nan).all()
    assert mmaemu.trace(a, b, 0, 0, preset=preset, acc_dtype=acc, **options).bits == nan


@pytest.mark.parametrize("code", [0x7F800000, 0xFF800000, 0x7FFF, -1, 1 << 32 | 0x7FC00000, "nan"])
def test_a_nan_code_must_be_a_nan(code):
    with pytest.raises(ValueError, match="bits of a NaN in fp32"):
        mmaemu.Unit("fp16", mmaemu.Exact(4), nan_code=code)
