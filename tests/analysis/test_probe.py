import random
from functools import partial

import numpy as np
import pytest

import mmaemu
from mmaemu import PRESETS, Aligned, LateAdd, Preset, Unit, generators
from mmaemu.analysis import ProbeError, inference
from mmaemu.arithmetic.formats import FORMATS
from mmaemu.testing import assert_bitwise_equal

NVIDIA_UNITS = {
    (unit.inputs[0], unit.acc, unit.step): name
    for name, preset in reversed(PRESETS.items())
    for unit in preset.units
    if isinstance(unit.step, Aligned | LateAdd) and not unit.scales
}


def black_box(preset, fmt="e4m3", acc="fp32", **options):
    return partial(mmaemu.matmul, preset=preset, in_format=fmt, acc_dtype=acc, backend="reference", **options)


def assert_same_bits(found, truth, fmt, acc, with_c):
    arithmetic = truth.arithmetic(FORMATS[fmt], FORMATS[fmt], FORMATS[acc])
    for name in generators.NAMES:
        a, b, c, _ = generators.for_arithmetic(name, arithmetic, 12, 2 * arithmetic.step.block + 3, 12, seed=77)
        got, want = (black_box(preset, fmt, acc)(a, b, c if with_c else None) for preset in (found, truth))
        assert_bitwise_equal(got, want, note=f"{name}: {found} for {truth}")


def drawn_unit(seed):
    draw = random.Random(seed)
    fmt = draw.choice(["e4m3", "e4m3", "e5m2", "fp16", "bf16", "tf32"])
    acc = draw.choice(["fp32", "fp32", "fp16"])
    block = draw.choice([1, 2, 3, 4, 8, 12, 16, 32, 48, 64])
    bits = draw.randint(6, 30)
    floor = draw.choice([None, (-108 if acc == "fp32" else 4) - bits, draw.randint(-24, -8)])
    step = Aligned(
        block, bits, draw.choice([23, draw.randint(6, 23)]), draw.choice(["toward_zero", "nearest_even"]), floor
    )
    passes = draw.choice([0, 0, 1, 2 - block % 2])
    widen_to = draw.choice([None, "fp16"]) if fmt == "e4m3" else None
    return Unit(fmt, LateAdd(step, passes) if passes else step, acc, widen_to)


@pytest.mark.parametrize(("unit", "name"), NVIDIA_UNITS.items(), ids=lambda x: x if type(x) is str else "-".join(x[:2]))
def test_each_shipped_nvidia_unit_is_inferred_with_no_look_at_the_presets(unit, name, monkeypatch):
    fmt, acc, step = unit
    monkeypatch.setattr(inference, "PRESETS", {})
    found = mmaemu.probe(black_box(name, fmt, acc), in_format=fmt, acc_dtype=acc, with_c=True)
    (inferred,) = (unit.step for unit in found.units)
    assert (type(inferred), inferred.block) == (type(step), step.block)
    assert_same_bits(found, PRESETS[name], fmt, acc, with_c=True)


@pytest.mark.parametrize("seed", range(16))
def test_random_units_are_recovered(seed):
    unit, with_c = drawn_unit(seed), bool(seed % 2)
    truth, (fmt,) = Preset("drawn", [unit]), unit.inputs
    found = mmaemu.probe(black_box(truth, fmt, unit.acc), in_format=fmt, acc_dtype=unit.acc, with_c=with_c)
    assert_same_bits(found, truth, fmt, unit.acc, with_c)


@pytest.mark.parametrize(
    ("fmt", "acc", "inner"),
    [
        ("e4m3", "fp32", Aligned(1, 6)),
        ("bf16", "fp16", Aligned(1, 12, 8, "nearest_even")),
    ],
)
def test_a_late_addition_after_every_product_is_recovered(fmt, acc, inner):
    truth = Preset("one by one", [Unit(fmt, LateAdd(inner), acc)])
    found = mmaemu.probe(black_box(truth, fmt, acc), in_format=fmt, acc_dtype=acc)
    assert found.units[0].step == LateAdd(inner)


def test_the_result_is_named_after_the_presets_with_its_bits():
    assert mmaemu.probe(black_box("hopper")).name == "hopper"
    assert mmaemu.probe(black_box("A100"), multiple_of=(16, 64, 8)).name == "turing or ampere"
    assert mmaemu.probe(black_box("cdna3", "fp16"), in_format=np.float16).name == "cdna3"
    mine = Unit("e4m3", Aligned(20, 15, 12, "nearest_even"))
    assert mmaemu.probe(black_box(Preset("mine", [mine]))) == Preset("probed", [mine])


def test_promotion_after_each_block_is_a_late_addition():
    (unit,) = mmaemu.probe(black_box("hopper", promote_every=32)).units
    assert unit.step == LateAdd(Aligned(32, 13, 13))


@pytest.mark.parametrize(
    "fn",
    [
        lambda a, b: (a.astype(np.float64) @ b.astype(np.float64)).astype(np.float32),
        lambda a, b: np.zeros((len(a), b.shape[1]), np.float32),
        lambda a, b: np.full((len(a), b.shape[1]), np.nan, np.float32),
        black_box("hopper", promote_every=128),
        black_box("hopper", promote_every=512),
    ],
)
def test_what_is_no_chain_of_blocks_is_not_given_a_description(fn):
    with pytest.raises(ProbeError, match="identify"):
        mmaemu.probe(fn)


def test_bad_arguments():
    with pytest.raises(TypeError, match="function"):
        mmaemu.probe("hopper")
    with pytest.raises(ValueError, match="returned float16"):
        mmaemu.probe(black_box("hopper", acc="fp16"))


@pytest.mark.parametrize("fmt", ["e2m1", "e2m3", "e3m2"])
def test_formats_of_narrow_range_can_be_probed(fmt):
    assert "blackwell" in mmaemu.probe(black_box("B200", fmt), in_format=fmt).name.split(" or ")
