"""The records of attention's three kernels, and the constants and formulas that each is compiled with."""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, Literal, NamedTuple

from mmaemu.arithmetic import softmax as parts
from mmaemu.arithmetic.expressions import BOOL, F32
from mmaemu.arithmetic.formats import FP16, FP32, Format
from mmaemu.arithmetic.order import ceil_div
from mmaemu.arithmetic.softmax import MOST_PARTS, Softmax
from mmaemu.cuda.expressions import device_function
from mmaemu.cuda.instructions import wgmma_source
from mmaemu.cuda.launch import Operation
from mmaemu.cuda.source import Source, assemble
from mmaemu.cuda.structs import FLOAT, FORMAT, I64, INT, PerCall, Struct
from mmaemu.cuda.views import EXTENT, STRIDED
from mmaemu.plans.attention import AttentionPlan, MaskKind

STATE_BYTES = 64  # a Row of softmax.cuh for each lane
PART_BYTES = 12  # a Part of attention_finish.cu
NATIVE_ROWS = 64

_WALK = Struct(
    "KeyWalk",
    **dict.fromkeys(("seen", "keys", "value_dim", "reach", "share", "backward", "guarded"), INT),
    **dict.fromkeys(("scale", "factor", "excluded"), FLOAT),
)
# The axes of these two are member, kv head, part, head and query, and their arrays point to each row's start.
_WEIGH = Struct(
    "WeighArguments",
    walk=_WALK,
    extent=EXTENT,
    key=INT,  # the tile's first, in the first part
    count=INT,
    mask_stride=I64,
    **dict.fromkeys(("mask", "products", "weights", "states", "chains", "starts"), STRIDED),
)
_FINISH = Struct(
    "FinishArguments",
    walk=_WALK,
    extent=EXTENT,
    **dict.fromkeys(("combiners", "rows_a_part", "pitch"), INT),
    **dict.fromkeys(("states", "chains", "starts", "out"), STRIDED),
)
# Here the axes are member, kv head, head, token and column.
_NATIVE = Struct(
    "NativeArguments",
    walk=_WALK,
    **dict.fromkeys(("kv_heads", "parts", "group", "queries", "dim", "in_chunks", "rows_a_part", "pitch"), INT),
    **dict.fromkeys(("q", "k", "v", "mask", "states", "chains", "out"), STRIDED),
)


class NativeShape(NamedTuple):
    """Dims are padded with zeros, so that few kernels serve them all."""

    dim: int
    value_dim: int
    tile: int
    instruction: Literal["wgmma", "mma.sync", "half"]  # the last is mma.sync on 8 values of K

    @classmethod
    def of(cls, plan: AttentionPlan, instruction: Any) -> "NativeShape":
        dim, value_dim = (ceil_div(width, 64) * 64 for width in (plan.sizes.dim, plan.sizes.value_dim))
        return cls(dim, value_dim, plan.walk.tile, instruction)

    @property
    def shared_bytes(self) -> int:
        return 2 * ((NATIVE_ROWS + self.tile) * self.dim + self.tile * self.value_dim)


@dataclass(frozen=True)
class _NativeOperation(Operation):
    instructions: str = ""
    exact_arch: bool = False

    @cached_property
    def source(self) -> Source:
        generated = {"generated/config.h": self.config, "generated/instructions.h": self.instructions}
        return assemble(self.name, self.arguments.headers() | generated, self.exact_arch)


def weigh_kernel(plan: AttentionPlan) -> Operation:
    return _operation("attention_weigh", _WEIGH, plan.walk.softmax, plan.out, plan.mask, plan.walk.tile)


def finish_kernel(plan: AttentionPlan) -> Operation:
    return _operation("attention_finish", _FINISH, plan.walk.softmax, plan.out, None, 64)


def native_kernel(plan: AttentionPlan, shape: NativeShape) -> Operation:
    return _operation("attention_native", _NATIVE, plan.walk.softmax, plan.out, plan.mask, shape.tile, shape)


def walk_fields(plan: AttentionPlan, seen: int | PerCall) -> dict[str, Any]:
    """`seen` counts the keys that the launch's first query sees, if there are so many."""
    own = {name: getattr(plan.walk, name) for name in ("reach", "share", "backward", "guarded", "excluded")}
    sizes = {"keys": plan.sizes.keys, "value_dim": plan.sizes.value_dim}
    return own | sizes | {"seen": seen, "scale": plan.scale, "factor": plan.factor}


@cache
def _operation(
    name: str,
    arguments: Struct,
    softmax: Softmax,
    fmt: Format,
    mask: MaskKind,
    tile: int,
    native: NativeShape | None = None,
) -> Operation:
    numbers = {
        "Tile": tile,
        "Stretch": softmax.stretch(tile),
        "Mask": [None, "boolean", "additive"].index(mask),
        "FastMath": softmax.fast_math,
        "Restarts": softmax.restarts,
        "SumsByWarps": softmax.summing == "warps",
        "PartBytes": PART_BYTES,
        "MostParts": MOST_PARTS,
        "Native": native is not None,
    }
    if native:
        numbers |= {"Rows": NATIVE_ROWS, "Dim": native.dim, "ValueDim": native.value_dim}
        numbers |= {"Wgmma": native.instruction == "wgmma", "HalvesInstruction": native.instruction == "half"}
        numbers |= {"SharedBytes": native.shared_bytes}
    constants = "".join(f"constexpr int k{key} = {int(number)};\n" for key, number in numbers.items())
    config = f"constexpr Format kFormat = {FORMAT.literal(fmt)};\n{constants}{_formulas(softmax)}"
    if native is None:
        return Operation(name, arguments, config)
    instructions = wgmma_source("add_scores", (fmt, fmt, FP32), tile) + _add_outputs(fmt, native.value_dim)
    return _NativeOperation(name, arguments, config, instructions=instructions, exact_arch=bool(numbers["Wgmma"]))


def _add_outputs(fmt: Format, columns: int) -> str:
    """wgmma with a in registers, and b stored with K across its lines."""
    words, type_ = columns // 2, "f16" if fmt is FP16 else "bf16"
    d, a = (", ".join(f"%{word}" for word in span) for span in (range(words), range(words, words + 4)))
    sums = ", ".join(f'"+f"(d[{word}])' for word in range(words))
    return f"""
INLINE void add_outputs(float* d, uint4 a, u64 b) {{
  asm volatile("wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.{type_}.{type_} "
               "{{{d}}}, {{{a}}}, %{words + 4}, 1, 1, 1, 1;"
               : {sums} : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b));
}}
"""


@cache
def _formulas(softmax: Softmax) -> str:
    floats_taken: dict[Any, int] = {
        softmax.score: 3,
        softmax.exponent: 3,
        softmax.power: 1,
        softmax.open_sum: 3,
        softmax.close_sum: 3,
        softmax.across_lanes: 4,
        softmax.shrunk: 2,
        softmax.joined: 3,
        softmax.reciprocal: 1,
        softmax.result: 4,
        parts.part_logarithm: 3,
        parts.part_weight: 2,
        parts.whole_logarithm: 2,
    }
    texts = [device_function(formula.__name__, formula, *[F32] * count) for formula, count in floats_taken.items()]
    return "".join(["namespace formula {\n", *texts, device_function("drop", softmax.drop, F32, F32, F32, BOOL), "}\n"])
