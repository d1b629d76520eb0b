"""The shipped presets, each unit with its evidence."""

import re
from dataclasses import replace

from mmaemu.arithmetic.steps import Aligned, Exact, FmaChain, Grouped, LateAdd, Pairwise, Staged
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
PINNED_ON_B200 = Evidence("published", "MMA-Sim (arXiv 2511.10909); B200 results pin the aligned bits and the floor")
FEW_RTX_PRO = Evidence("published", "MMA-Sim (arXiv 2511.10909); RTX PRO 6000 results fit 33 to 36 aligned bits")
FEW_T4 = Evidence("published", "MMA-Sim (arXiv 2511.10909); 24 T4 results pin the aligned bits, but not the block")
ON_RTX_PRO = Evidence("recorded", "public hashes of results from an RTX PRO 6000")
OURS = Evidence("recorded", "our H100 and H200 recordings")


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


def _fp64(evidence: Evidence) -> Unit:
    return Unit(("fp64",), FmaChain(4), "fp64", evidence=evidence)


def _with_sparse(units: list[Unit]) -> list[Unit]:
    """Hopper's sparse instructions run the dense step on the kept products."""
    return [*units, *(replace(unit, sparse=True, evidence=OURS) for unit in units)]


def _with_widened_fp8(name: str, units: list[Unit]) -> Preset:
    """Without an FP8 unit, software widens the operands and uses the fp16 instruction."""
    widened = [replace(unit, inputs=FP8, widen_to="fp16", half_c=False) for unit in units if unit.inputs == ("fp16",)]
    return Preset(name, (*units, *widened))


def _with_lowered_fp8(name: str, units: list[Unit]) -> Preset:
    """On sm_90 and sm_100, FP8 mma.sync is compiled into two fp16 instructions and an addition.

    Its sparse form has no float16 accumulator there.
    """
    lowered = [
        replace(unit, inputs=FP8, widen_to="fp16", step=LateAdd(unit.step, passes=2))
        for unit in units
        if unit.inputs == ("fp16",) and isinstance(unit.step, Aligned) and not (unit.sparse and unit.acc == "fp16")
    ]
    return Preset(name, (*lowered, *(unit for unit in units if unit.inputs != FP8)))


def _cdna2(name: str, bf16_block: int) -> Preset:
    steps = {"fp16": Pairwise(4), "bf16": Pairwise(bf16_block)}
    units = (Unit((fmt,), step, evidence=PUBLISHED) for fmt, step in steps.items())
    return Preset(name, (*units, _FP32, _fp64(PUBLISHED)))


def _blackwell(wide: Evidence, narrow: Evidence, fp4: Evidence) -> list[Unit]:
    fp4_scales = (("e8m0", 32), ("e8m0", 16), ("ue4m3", 16))
    return [
        *_fp16_bf16_tf32(16, 25, wide),
        *_both_accumulators(FP8_FP6_FP4, Aligned(32, 25), narrow),
        Unit(("e2m1",), Grouped(Aligned(4, 35, floor=-139), group=16), scales=fp4_scales, evidence=fp4),
        Unit(FP8_FP6_FP4, Aligned(32, 25, floor=-133), scales=(("e8m0", 32),), evidence=narrow),
        _fp64(PUBLISHED),
    ]


_VOLTA = [replace(unit, half_c=unit.acc == "fp32") for unit in _fp16(4, 23, ON_V100)]
_DENSE = [*_fp16_bf16_tf32(16, 25, ON_H100), *_both_accumulators(FP8, Aligned(32, 13, result_bits=13), ON_H100)]
_HOPPER = [*_with_sparse(_DENSE), _fp64(OURS)]
# wmma is compiled into the same instructions as mma.sync, but for tf32 into the one that takes half as much of K.
_WMMA = [*_fp16_bf16_tf32(16, 25, OURS)[:-1], Unit(("tf32",), _wide_step(4, 25), evidence=OURS), _fp64(OURS)]
_BLACKWELL = _blackwell(ON_B200, PINNED_ON_B200, FEW_B200)
_ADA = [*_fp16_bf16_tf32(8, 24, ON_ADA), *_both_accumulators(FP8, Aligned(16, 13, result_bits=13), ON_ADA)]
_FP32 = Unit(("fp32",), FmaChain(4), evidence=PUBLISHED)
_CDNA1 = [Unit(("fp16",), Exact(4), evidence=PUBLISHED), Unit(("bf16",), Exact(2), evidence=PUBLISHED), _FP32]
_MI300X_NAN = 0xFFC00000
_CDNA3_STEPS = {
    ("fp16",): Staged(8),
    ("bf16",): Staged(8),
    ("tf32",): Staged(4),
    ("e4m3fnuz", "e5m2fnuz"): Staged(16, lanes=2, drop_c_below=25),
}
_CDNA3 = [Unit(inputs, step, evidence=FEW_MI300X, nan_code=_MI300X_NAN) for inputs, step in _CDNA3_STEPS.items()]

PRESETS = {
    preset.name: preset
    for preset in (
        _with_widened_fp8("volta", _VOLTA),
        _with_widened_fp8("turing", _fp16(8, 24, FEW_T4)),
        _with_widened_fp8("ampere", [*_fp16_bf16_tf32(8, 24, ON_A100), _fp64(PUBLISHED)]),
        Preset("ada", (*_ADA, _fp64(PUBLISHED))),
        Preset("hopper", tuple(_HOPPER)),
        _with_lowered_fp8("hopper-mma-sync", _HOPPER),
        Preset("hopper-wmma", tuple(_WMMA)),
        Preset("blackwell", tuple(_BLACKWELL)),
        _with_lowered_fp8("blackwell-mma-sync", _BLACKWELL),
        Preset("rtx-blackwell", tuple(_blackwell(PUBLISHED, ON_RTX_PRO, FEW_RTX_PRO))),
        Preset("cdna1", tuple(_CDNA1)),
        _cdna2("cdna2", bf16_block=4),
        _cdna2("cdna2-legacy", bf16_block=2),
        Preset("cdna3", (*_CDNA3, replace(_FP32, nan_code=_MI300X_NAN), _fp64(PUBLISHED))),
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
