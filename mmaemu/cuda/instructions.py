"""The tensor-core instructions of each GPU generation, and the PTX that spells them."""

from dataclasses import dataclass, replace
from functools import cache
from itertools import product

from mmaemu.arithmetic.formats import FORMATS, FP16, FP32, FP64, Format
from mmaemu.arithmetic.steps import Aligned, Arithmetic
from mmaemu.hardware.chips import PRESETS
from mmaemu.hardware.preset import Preset

INSTRUCTION_BYTES = 32  # along K

# By compute capability: each instruction, fastest first, with the preset that models it.
_GENERATIONS = {
    range(75, 80): {"mma.sync": "turing"},
    range(80, 89): {"mma.sync": "ampere"},
    range(89, 90): {"mma.sync": "ada"},
    range(90, 91): {"wgmma": "hopper", "mma.sync": "hopper-mma-sync"},
    range(100, 110): {"mma.sync": "blackwell-mma-sync"},
    range(120, 130): {"mma.sync": "rtx-blackwell"},
}
# Those that no kernel of ours multiplies with, but that `mmaemu conform` checks.
_OTHERS = {90: {"wmma": "hopper-wmma", "wgmma.sp": "hopper", "mma.sp": "hopper-mma-sync"}}
_SHORT = ".short"
_PTX_TYPES = {"fp16": "f16", "fp32": "f32", "fp64": "f64"}


@dataclass(frozen=True)
class Instruction:
    """An instruction of device `index`, with the name of the preset that is expected to model it.

    It multiplies `k` values of a row, which for a sparse one are those that it keeps.
    """

    name: str
    preset: str
    a: Format
    b: Format
    acc: Format
    k: int
    index: int = 0

    @property
    def sparse(self) -> bool:
        return is_sparse(self.name)

    @property
    def arithmetic(self) -> Arithmetic:
        arithmetic = model_of(self.name, PRESETS[self.preset], self.a).arithmetic(
            self.a, self.b, self.acc, sparse=self.sparse
        )
        assert arithmetic is not None
        return arithmetic


@cache
def instructions_of(arch: int) -> tuple[Instruction, ...]:
    """The unscaled instructions of this architecture that the `native` kernels can use."""
    return tuple(each for each in every_instruction(arch) if each.name in _generation(arch) and each.acc != FP64)


@cache
def every_instruction(arch: int) -> tuple[Instruction, ...]:
    found = []
    for name, preset in (_generation(arch) | _OTHERS.get(arch, {})).items():
        for unit in (unit for unit in PRESETS[preset].units if unit.sparse == is_sparse(name) and not unit.scales):
            for a, b in product([FORMATS[each] for each in unit.inputs], repeat=2):
                k = INSTRUCTION_BYTES // a.size // (2 if arch < 80 else 1)
                if arch >= max(map(_first_arch, (a, b))) and (a != FP64 or name == "mma.sync"):
                    found.append(Instruction(name, preset, a, b, FORMATS[unit.acc], k))
    if arch == 90:
        wide = [each for each in found if each.name.startswith("mma") and each.a.size in (2, 4)]
        found += [replace(each, name=each.name + _SHORT, k=each.k // 2) for each in wide]
        found += [Instruction(f"mma.sync.k{k}", "hopper", FP64, FP64, FP64, k) for k in (8, 16)]
    return tuple(dict.fromkeys(found))


def is_sparse(name: str) -> bool:
    return "sp" in name.split(".")


def model_of(name: str, preset: Preset, fmt: Format) -> Preset:
    """A short instruction takes half as much of K as the one that presets describe, and its block ends with it."""
    if not name.endswith(_SHORT):
        return preset
    unit = next(unit for unit in preset.units if fmt.name in unit.inputs)
    return preset.vary(fmt, block=min(unit.step.block, INSTRUCTION_BYTES // 2 // fmt.size))


def _generation(arch: int) -> dict[str, str]:
    return next((row for span, row in _GENERATIONS.items() if arch in span), {})


def _first_arch(fmt: Format) -> int:
    return 120 if fmt.bits < 8 else 89 if fmt.bits == 8 else 75


@cache
def native_form(arithmetic: Arithmetic, arch: int, name: str | None = None) -> tuple[str, int] | None:
    """The fastest instruction that computes `arithmetic` here, or the one named, and the slots that a product takes."""
    for instruction in (each for each in instructions_of(arch) if name in (None, each.name)):
        own = instruction.arithmetic
        if own == arithmetic:
            return instruction.name, 1
        # Zero products change nothing, so a block that fills an instruction can also be run half empty.
        if isinstance(own.step, Aligned) and own.step.block * own.a.size == INSTRUCTION_BYTES:
            half_empty = replace(own.step, block=own.step.block // 2)
            if replace(own, step=half_empty) == arithmetic:
                return instruction.name, 2
    return None


def mma_sync_source(arithmetic: Arithmetic) -> str:
    """`instruction(d, a, b0, b1)` for a 16 x 8 tile. Turing's instruction takes half as much K, and is run twice."""
    words, constraint = (4, "f") if arithmetic.acc == FP32 else (2, "r")
    a, b, acc = ptx_types(arithmetic.a, arithmetic.b, arithmetic.acc)
    kind = ".kind::f8f6f4" if min(arithmetic.a.bits, arithmetic.b.bits) < 8 else ""
    d = registers(*range(words))

    def mma(k: int, a_words: tuple[int, ...], b_words: tuple[int, ...]) -> str:
        factors = (registers(*(words + word for word in side)) for side in (a_words, b_words))
        return f'"mma.sync.aligned.m16n8k{k}.row.col{kind}.{acc}.{a}.{b}.{acc} {d}, {", ".join(factors)}, {d};"'

    k = INSTRUCTION_BYTES // arithmetic.a.size
    return f"""
template <class Word> INLINE void instruction(Word* d, uint4 a, u32 b0, u32 b1) {{
  asm(
#if __CUDA_ARCH__ >= 800
      {mma(k, (0, 1, 2, 3), (4, 5))}
#else
      {mma(k // 2, (0, 1), (4,))} {mma(k // 2, (2, 3), (5,))}
#endif
      : {_accumulators(words, "+" + constraint)} : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}}
"""


def wgmma_source(name: str, formats: tuple[Format, Format, Format], columns: int) -> str:
    """`name(d, a, b, adds)` for a 64 x `columns` tile, with both operands given by shared-memory descriptors.

    The sum starts from d if it `adds`, and otherwise from +0.
    """
    words, constraint = (columns // 4, "r") if formats[2] == FP16 else (columns // 2, "f")
    a, b, acc = ptx_types(*formats)
    shape = f"m64n{columns}k{INSTRUCTION_BYTES // formats[0].size}"
    not_transposed = ", 0, 0" if formats[0].size == 2 else ""
    return f"""
template <class Word> INLINE void {name}(Word* d, u64 a, u64 b, bool adds = true) {{
  asm volatile("{{ .reg .pred adds; setp.ne.u32 adds, %{words + 2}, 0; "
               "wgmma.mma_async.sync.aligned.{shape}.{acc}.{a}.{b} {registers(*range(words))}, "
               "%{words}, %{words + 1}, adds, 1, 1{not_transposed}; }}"
               : {_accumulators(words, "+" + constraint)} : "l"(a), "l"(b), "r"((u32)adds));
}}
"""


def ptx_types(*formats: Format) -> list[str]:
    return [_PTX_TYPES.get(fmt.name, fmt.name) for fmt in formats]


def registers(*numbers: int) -> str:
    return "{" + ", ".join(f"%{number}" for number in numbers) + "}"


def _accumulators(words: int, constraint: str) -> str:
    return ", ".join(f'"{constraint}"(d[{word}])' for word in range(words))
