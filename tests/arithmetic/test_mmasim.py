"""Every preset against mmasim, an independent model, run as a black box. Optional: pip install mmasim==2.1.1.

With MMAEMU_EXHAUSTIVE=1 every pair of formats is compared, on over 100,000 outputs each.
"""

import numpy as np
import pytest

import mmaemu
from mmaemu import generators
from mmaemu.arithmetic.formats import E2M1, E4M3FNUZ, E5M2FNUZ, FP16, FP64
from mmaemu.testing import assert_bitwise_equal
from tests.support.instructions import EXHAUSTIVE, covering_pairs, every_pair, instruction, instructions_of

amd = pytest.importorskip("mmasim.amd")
ptx = pytest.importorskip("mmasim.nv_ptx")
torch = pytest.importorskip("torch")

SIDE = 72 if EXHAUSTIVE else 16
NVIDIA = {"volta": "Volta", "turing": "Turing", "ampere": "Ampere", "ada": "Ada Lovelace"}
NVIDIA |= {"rtx-blackwell": "RTX Blackwell", "hopper-mma-sync": "Hopper", "blackwell-mma-sync": "Blackwell"}
SPELLING = {"fp32": "f32", "fp16": "f16", "e8m0": "ue8m0"}


def tensor(array):
    codes = torch.from_numpy(np.ascontiguousarray(array).view(f"u{array.itemsize}"))
    return codes.view(getattr(torch, array.dtype.name, codes.dtype))


def packed(x):
    return x.view(np.uint8)[:, 0::2] | x.view(np.uint8)[:, 1::2] << 4


def amd_operation(name, each):
    if each.a in (E4M3FNUZ, E5M2FNUZ):
        a, b = ("fp8" if fmt == E4M3FNUZ else "bf8" for fmt in (each.a, each.b))
        return amd.MFMA("CDNA3", f"f32_32x32x16_{a}_{b}"), 16
    chip = name.partition("-")[0].upper()
    if each.a.name in ("fp32", "fp64"):
        kind = each.a.name.replace("p", "")
        return amd.MFMA(chip, f"{kind}_16x16x4{'_' * (name == 'cdna3')}{kind}"), 4
    suffixes = {
        "cdna1": {"fp16": "8f16", "bf16": "4bf16"},
        "cdna2": {"fp16": "8f16", "bf16": "8bf16_1k"},
        "cdna2-legacy": {"fp16": "8f16", "bf16": "4bf16"},
        "cdna3": {"fp16": "8_f16", "bf16": "8_bf16", "tf32": "4_xf32"},
    }
    suffix = suffixes[name][each.a.name]
    return amd.MFMA(chip, f"f32_32x32x{suffix}"), int(suffix[0])


def nvidia_operation(name, each):
    """mmasim's name for the instruction, as PTX spells it."""
    a, b, acc = (SPELLING.get(fmt.name, fmt.name) for fmt in (each.a, each.b, each.acc))
    k = {"volta": 4, "turing": 8}.get(name, 32 // each.a.size)
    if each.a == FP64:
        return ptx.MMA(NVIDIA.get(name) or name.title(), "m8n8k4.f64.f64.f64.f64"), k
    if each.scale:
        k, kind = (64, "mxf4nvf4") if each.a == each.b == E2M1 else (32, "mxf8f6f4")
        types, scale = f"k{k}.kind::{kind}.block{each.scale_block}.f32.{a}.{b}", SPELLING.get(each.scale.name, "ue4m3")
        if name == "rtx-blackwell":
            return ptx.MMABlockScale(NVIDIA[name], f"m16n8{types}.f32.{scale}"), k
        return ptx.TCGen05MMABlockScale("Blackwell", f"m128n8{types}.{scale}"), k
    if name == "hopper":
        return ptx.WGMMA("Hopper", f"m64n8k{k}.{acc}.{a}.{b}"), k
    kind = {1: "f8f6f4", 2: "f16", 4: "tf32"}[each.a.size]
    if name == "blackwell" or (name == "blackwell-mma-sync" and each.a.size == 1):
        return ptx.TCGen05MMA("Blackwell", f"m64n8k{k}.kind::{kind}.{acc}.{a}.{b}"), k
    rows, kind = 8 if name == "volta" else 16, f".kind::{kind}" if name == "rtx-blackwell" and each.a.size == 1 else ""
    return ptx.MMA(NVIDIA[name], f"m{rows}n8k{k}{kind}.{acc}.{a}.{b}.{acc}"), k


def theirs(each):
    """mmasim's version of an instruction, as a function of a case, and its K."""
    name, arithmetic = each.preset.name, each.arithmetic
    if arithmetic.widen_to:
        return widened(each)
    operation, k = (amd_operation if name.startswith("cdna") else nvidia_operation)(name, arithmetic)

    def operand(x):
        return x.view(np.uint8) << 2 if x.dtype == E2M1.dtype else x  # the place of FP4 in a byte of its own

    def multiply(a, b, c, scales=None):
        a, b = (packed(a), packed(b.T).T) if k == 64 else (operand(a), operand(b))
        return operation(*map(tensor, (a, b, c, *(scales or ())))).numpy()

    return multiply, k


def widened(each):
    """mmasim has no FP8 through fp16, so this strings its fp16 instruction together as the compiler does."""
    half, k = theirs(instruction(each.preset, "fp16", acc=each.arithmetic.acc.name))

    def plain(a, b, c, scales):
        return half(a.astype(FP16.dtype), b.astype(FP16.dtype), c)

    def lowered(a, b, c, scales):
        first = np.arange(32) % 4 < 2
        chain = plain(a[:, first], b[first], np.zeros_like(c), None)
        with np.errstate(all="ignore"):
            return plain(a[:, ~first], b[~first], chain, None) + c

    return (lowered, 32) if each.preset.name.endswith("mma-sync") else (plain, k)


PAIRS = every_pair if EXHAUSTIVE else covering_pairs
MODELLED = [preset for preset in mmaemu.PRESETS.values() if preset.name != "hopper-wmma"]
FLOAT64 = [instruction(preset, "fp64", acc="fp64") for preset in MODELLED if preset.arithmetic(FP64, FP64, FP64)]


@pytest.mark.parametrize("each", [*(each for p in MODELLED for each in instructions_of(p, PAIRS)), *FLOAT64], ids=str)
def test_agreement(each):
    multiply, k = theirs(each)
    for name in generators.NAMES:
        case = generators.for_arithmetic(name, each.arithmetic, SIDE, k, SIDE)
        ours, want = each.multiply(*case), multiply(*case)
        if each.preset.name.startswith("cdna") or each.arithmetic.widen_to or each in FLOAT64:  # it has no payloads
            want = np.where(np.isnan(want) & np.isnan(ours), ours, want)
        if getattr(each.arithmetic.step, "drop_c_below", None):  # see the test below
            want = np.where(np.isfinite(case.c), want, ours)
        assert_bitwise_equal(ours, want, names=("mmaemu", "mmasim"), note=f"generator {name}")


def test_voltas_float16_c_into_float32():
    operation = ptx.MMA("Volta", "m8n8k4.f32.f16.f16.f16")
    for name in generators.NAMES:
        case = generators.make(name, SIDE, 4, SIDE, "fp16", acc="fp16", block=4, aligned_bits=23)
        assert_bitwise_equal(mmaemu.matmul(*case, preset="volta"), operation(*map(tensor, case)).numpy(), note=name)


def test_the_known_disagreement_mmasim_loses_an_infinite_c_beside_large_fp8_products_on_cdna3():
    each = instruction("cdna3", "e5m2fnuz")
    a, c = np.full((1, 16), 2.0**15, E5M2FNUZ.dtype), np.float32([[np.inf]])
    assert theirs(each)[0](a, a.T, c) == 2.0**34
    assert each.multiply(a, a.T, c) == np.inf
