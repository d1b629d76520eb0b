"""The record of bare.cu, with the PTX of each instruction that it runs."""

from dataclasses import dataclass, replace
from functools import cache, cached_property

from mmaemu.arithmetic.formats import FP16, FP64
from mmaemu.cuda.instructions import Instruction, ptx_types, registers
from mmaemu.cuda.kernels.tiled import FIELDS
from mmaemu.cuda.launch import Operation
from mmaemu.cuda.source import Source
from mmaemu.cuda.structs import I64, INT, Struct
from mmaemu.cuda.views import STRIDED

THREADS_EACH, SHARED_BYTES = 128, 8 * 2048

_ARGUMENTS = Struct("BareArguments", **FIELDS, metadata=STRIDED, metadata_row=I64, steps=INT)
_ROUTES = {"mma": "kRegisters", "wgmma": "kWarpgroup", "wmma": "kFragments"}


@dataclass(frozen=True)
class _OnExactArch(Operation):
    @cached_property
    def source(self) -> Source:
        return replace(Operation(self.name, self.arguments, self.config).source, exact_arch=True)


@cache
def bare(instruction: Instruction) -> Operation:
    family, fmt = instruction.name.partition(".")[0], instruction.a
    word, constraint, word_bytes = ("u64", "l", 8) if fmt == FP64 else ("u32", "r", 4)
    sums, a_words = 2 if instruction.acc == FP16 else 4, instruction.k * fmt.size // word_bytes // 2
    b_words = a_words if instruction.sparse else a_words // 2
    counts = {
        "Sums": sums,
        "WordsA": a_words,
        "WordsB": b_words,
        "Sparse": instruction.sparse,
        "EightBit": fmt.size == 1,
    }
    counts |= {f"Shift{role}": max(6 - each.bits, 0) for role, each in (("A", fmt), ("B", instruction.b))}
    outputs = [f'"+{constraint}"(d[{index}])' for index in range(sums)]
    inputs = [f'"{constraint}"({side}[{i}])' for side, words in (("a", a_words), ("b", b_words)) for i in range(words)]
    ptx = _wmma(instruction, sums + len(inputs) + 1) if family == "wmma" else _mma(instruction, sums, a_words, b_words)
    config = f"""
using Word = {word};
constexpr Route kRoute = {_ROUTES[family]};
constexpr int {", ".join(f"k{name} = {int(count)}" for name, count in counts.items())};
#define FENCE "{"fence.proxy.async;" * (family == "wgmma")}"
INLINE void instruction(Word* d, const Word* a, const Word* b, u32 metadata, u64 shared) {{
  asm volatile("{ptx}" : {", ".join(outputs)} : {", ".join(inputs)}, "r"(metadata), "l"(shared) : "memory");
}}
"""
    exact_arch = family == "wgmma" or min(fmt.bits, instruction.b.bits) < 8
    return (_OnExactArch if exact_arch else Operation)("bare", _ARGUMENTS, config)


def _mma(instruction: Instruction, sums: int, a_words: int, b_words: int) -> str:
    """The operands are numbered in the order d, a, b, the metadata, and b's descriptor."""
    a_type, b_type, acc = ptx_types(instruction.a, instruction.b, instruction.acc)
    d, first_b, metadata = registers(*range(sums)), sums + a_words, sums + a_words + b_words
    a, b = registers(*range(sums, first_b)), registers(*range(first_b, metadata))
    k, sp, places = (2 * instruction.k, ".sp", f", %{metadata}, 0") if instruction.sparse else (instruction.k, "", "")
    if instruction.name.startswith("wgmma"):
        return (
            f"wgmma.fence.sync.aligned; wgmma.mma_async{sp}.sync.aligned.m64n8k{k}.{acc}.{a_type}.{b_type} {d}, {a}, "
            f"%{metadata + 1}{places}, 1, 1, 1{', 0' * (instruction.a.size == 2)}; "
            "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"
        )
    kind = ".kind::f8f6f4" * (min(instruction.a.bits, instruction.b.bits) < 8)
    tail = f"n8k{k}.row.col{kind}.{acc}.{a_type}.{b_type}.{acc}"
    if instruction.a == FP64 and k == 4:  # before Hopper it has only 8 rows
        halves = ((registers(2 * half, 2 * half + 1), registers(sums + half)) for half in range(2))
        return " ".join(f"mma.sync.aligned.m8{tail} {own}, {row}, {b}, {own};" for own, row in halves)
    return f"mma{sp}.sync.aligned.m16{tail} {d}, {a}, {b}, {d}{places};"


def _wmma(instruction: Instruction, address: int) -> str:
    fmt, acc = ptx_types(instruction.a, instruction.acc)
    shape, words = f"m16n16k{instruction.k}", 8 if instruction.a == FP16 else 4
    a, b, c = (
        "{" + ", ".join(f"{name}{index}" for index in range(count)) + "}"
        for name, count in (("a", words), ("b", words), ("c", 2 * instruction.acc.size))
    )
    types = f"{acc}.{acc}" if instruction.a == FP16 else f"{acc}.{fmt}.{fmt}.{acc}"
    return (
        "{ .reg .b32 a<8>, b<8>, c<8>; "
        f"wmma.load.a.sync.aligned.row.{shape}.shared.{fmt} {a}, [%{address}], {instruction.k}; "
        f"wmma.load.b.sync.aligned.col.{shape}.shared.{fmt} {b}, [%{address} + 512], {instruction.k}; "
        f"wmma.load.c.sync.aligned.row.{shape}.shared.{acc} {c}, [%{address} + 1024], 16; "
        f"wmma.mma.sync.aligned.row.col.{shape}.{types} {c}, {a}, {b}, {c}; "
        f"wmma.store.d.sync.aligned.row.{shape}.shared.{acc} [%{address} + 1024], {c}, 16; }}"
    )
