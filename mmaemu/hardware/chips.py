"""The shipped presets, each unit with its evidence."""

import re
from dataclasses import replace

from mmaemu.arithmetic.steps import Aligned, Exact, Grouped, LateAdd, Pairwise, Staged
from mmaemu.hardware.card_names import architecture_of
from mmaemu.hardware.preset import Evidence, Preset, Unit

FP8 = ("e4m3", "e5m2")
FP8_FP6_FP4 = (*FP8, "e2m3", "e3m2", "e2m1")

PUBLISHED = Evidence("published", "MMA-Sim (arXiv 2511.10909)")
ON_V100 = Evidence("recorded", "public V100 recordings")
ON_A100 = Evidence("recorded", "public A100 and A2 recordings")
ON_ADA = Evidence("recorded", "public Ada recordings")
ON_H100 = Evidence("recorded", "our H100 recordings; public H100 and H200 recordings")
ON_B200 = Evidence("recorded", "public B200 recordings")
FEW_MI300X = Evidence("published", "MMA-Sim (arXiv 2511.10909); 29 results that AMD recorded on an MI300X agree")
FEW_B200 = Evidence("published", "MMA-Sim (arXiv 2511.10909); a few dozen B200 results agree")


def _both_accumulators(inputs: tuple[str, ...], step: Aligned, evidence: Evidence) -> list[Unit]:
    """fp32 sums are cut toward zero; fp16 sums round to nearest-even and have a floor of their own."""
    half = replace(step, rounding="nearest_even", floor=None if step.floor is None else 4 - step.aligned_bits)
    return [Unit(inputs, step, evidence=evidence), Unit(inputs, half, "fp16", evidence=evidence)]


def _wide_step(block: int, aligned_bits: int) -> Aligned:
    return Aligned(block, aligned_bits, floor=-108 - aligned_bits)


def _fp16(block: int, aligned_bits: int, evidence: Evidence) -> list[Unit]:
    return _both_accumulators(("fp16",), _wide_step(block, aligned_bits), evidence)


def _fp16_bf16_tf32(block: int, aligned_bits: int, evidence: Evidence) -> list[Unit]:
    return [
        *_fp16(block, aligned_bits, evidence),
        Unit(("bf16",), _wide_step(block, aligned_bits), evidence=evidence),
        Unit(("tf32",), _wide_step(block // 2, aligned_bits), evidence=evidence),
    ]


def _with_widened_fp8(name: str, units: list[Unit]) -> Preset:
    """Without an FP8 unit, software widens the operands and uses the fp16 instruction."""
    widened = [replace(unit, inputs=FP8, widen_to="fp16") for unit in units if unit.inputs == ("fp16",)]
    return Preset(name, (*units, *widened))


def _with_lowered_fp8(name: str, units: list[Unit]) -> Preset:
    """On sm_90 and sm_100, FP8 mma.sync is compiled into two fp16 instructions and an addition."""
    lowered = [
        replace(unit, inputs=FP8, widen_to="fp16", step=LateAdd(unit.step, passes=2))
        for unit in units
        if unit.inputs == ("fp16",) and isinstance(unit.step, Aligned)
    ]
    return Preset(name, (*lowered, *(unit for unit in units if unit.inputs != FP8)))


def _blackwell(wide: Evidence, narrow: Evidence) -> list[Unit]:
    fp4_scales = (("e8m0", 32), ("e8m0", 16), ("ue4m3", 16))
    return [
        *_fp16_bf16_tf32(16, 25, wide),
        *_both_accumulators(FP8_FP6_FP4, Aligned(32, 25), narrow),
        Unit(("e2m1",), Grouped(Aligned(4, 35, floor=-139), group=16), scales=fp4_scales, evidence=narrow),
        Unit(FP8_FP6_FP4, Aligned(32, 25, floor=-133), scales=(("e8m0", 32),), evidence=narrow),
    ]


_HOPPER = [*_fp16_bf16_tf32(16, 25, ON_H100), *_both_accumulators(FP8, Aligned(32, 13, result_bits=13), ON_H100)]
_ADA = [*_fp16_bf16_tf32(8, 24, ON_ADA), *_both_accumulators(FP8, Aligned(16, 13, result_bits=13), ON_ADA)]
_CDNA1 = [Unit(("fp16",), Exact(4), evidence=PUBLISHED), Unit(("bf16",), Exact(2), evidence=PUBLISHED)]
_CDNA2 = [Unit((name,), Pairwise(4), evidence=PUBLISHED) for name in ("fp16", "bf16")]
_CDNA3_STEPS = {
    ("fp16",): Staged(8),
    ("bf16",): Staged(8),
    ("tf32",): Staged(4),
    ("e4m3fnuz", "e5m2fnuz"): Staged(16, lanes=2, drop_c_below=25),
}
_CDNA3 = [Unit(inputs, step, evidence=FEW_MI300X, nan_code=0xFFC00000) for inputs, step in _CDNA3_STEPS.items()]

PRESETS = {
    preset.name: preset
    for preset in (
        _with_widened_fp8("volta", _fp16(4, 23, ON_V100)),
        _with_widened_fp8("turing", _fp16(8, 24, PUBLISHED)),
        _with_widened_fp8("ampere", _fp16_bf16_tf32(8, 24, ON_A100)),
        Preset("ada", tuple(_ADA)),
        Preset("hopper", tuple(_HOPPER)),
        _with_lowered_fp8("hopper-mma-sync", _HOPPER),
        Preset("blackwell", tuple(_blackwell(ON_B200, FEW_B200))),
        _with_lowered_fp8("blackwell-mma-sync", _blackwell(ON_B200, FEW_B200)),
        Preset("rtx-blackwell", tuple(_blackwell(PUBLISHED, PUBLISHED))),
        Preset("cdna1", tuple(_CDNA1)),
        Preset("cdna2", tuple(_CDNA2)),
        Preset("cdna3", tuple(_CDNA3)),
    )
}


def resolve_preset(preset: str | Preset) -> Preset:
    """The preset meant by a preset, card or architecture name, in any letter case."""
    if isinstance(preset, Preset):
        return preset
    if not isinstance(preset, str):
        raise TypeError(f"preset must be a name or an mmaemu.Preset, not {type(preset).__name__}")
    if preset in PRESETS:
        return PRESETS[preset]
    key = re.sub(r"[-_.\s]", "", preset.lower())
    for name, candidate in PRESETS.items():
        if key == name.replace("-", ""):
            return candidate
    if architecture := architecture_of(preset):
        return PRESETS[architecture]
    raise ValueError(
        f"unknown preset {preset!r}; use one of {', '.join(PRESETS)}, a card such as 'H100', or an mmaemu.Preset"
    )
