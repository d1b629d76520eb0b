"""The stages of arithmetic/epilogue.py as the kernels take them. A stage that they do not know is refused."""

from typing import Any

from mmaemu.arithmetic.epilogue import ADD_TOTAL, AddScaledBias, MultiplyAdd, RoundTo, Stage, ZeroWithScales
from mmaemu.cuda.structs import FORMAT, INT, Enum, Repeated, Struct
from mmaemu.cuda.views import STRIDED

MOST_STAGES = 16

# Every matmul kernel has code for these. Another promotion is compiled into a kernel of its own.
USUAL_PROMOTIONS: dict[tuple[Stage, ...], str] = {
    (ADD_TOTAL,): "kUnscaled",
    (MultiplyAdd("ab", "total"),): "kTogether",
    (MultiplyAdd("a"), MultiplyAdd("b", "total")): "kAFirst",
    (MultiplyAdd("b"), MultiplyAdd("a", "total")): "kBFirst",
}
PROMOTION = Enum("Promotion", {**USUAL_PROMOTIONS, "own": "kOwnPromotion"})

_ACTION = Enum(
    "Action",
    {
        "times 1": "kTimesOne",
        "times a": "kTimesA",
        "times b": "kTimesB",
        "times ab": "kTimesBoth",
        "times result": "kTimesResult",
        "add scaled bias": "kAddScaledBias",
        "zero with scales": "kZeroWithScales",
        "round to fp16": "kRoundToFp16",
        "round to bf16": "kRoundToBf16",
    },
)
_ADDEND = Enum("Addend", {"+0": "kPlusZero", "-0": "kMinusZero", "bias": "kBias", "scaled bias": "kScaledBias"})


def _stage_fields(stage: Stage) -> dict[str, Any]:
    match stage:
        case MultiplyAdd(factor, addend):
            return {"action": f"times {factor}", "addend": addend}
        case AddScaledBias():
            return {"action": "add scaled bias", "addend": "bias"}
        case ZeroWithScales():
            return {"action": "zero with scales", "addend": "+0"}
        case RoundTo(fmt):
            return {"action": f"round to {fmt}", "addend": "+0"}
    raise ValueError(f"the GPU kernels know no stage like {stage}; pass backend='cpu'")


ENDING = Struct(
    "Ending",
    bias=STRIDED,
    scale_result=STRIDED,
    bias_format=FORMAT,
    count=INT,
    stages=Repeated(Struct("Stage", _stage_fields, action=_ACTION, addend=_ADDEND), MOST_STAGES),
)

_READS = {
    "times a": {"scale_a"},
    "times b": {"scale_b"},
    "times ab": {"scale_a", "scale_b"},
    "zero with scales": {"scale_a", "scale_b"},
    "times result": {"scale_result"},
    "add scaled bias": {"bias", "scale_result"},
    "bias": {"bias"},
    "scaled bias": {"bias", "scale_result"},
}


def arrays_read(stages: tuple[Stage, ...]) -> set[str]:
    """By their names in `Operands`."""
    return {name for stage in stages for word in _stage_fields(stage).values() for name in _READS.get(word, ())}


_FACTORS = {"times 1": "1.f", "times a": "a", "times b": "b", "times ab": "__fmul_rn(a, b)"}
_ADDENDS = {"+0": "0.f", "-0": "-0.f", "total": "total"}
_OTHERS = {
    "zero with scales": "zero_with_scales(y, a, b)",
    "round to fp16": "round_to_fp16(y)",
    "round to bf16": "round_to_bf16(y)",
}


def own_promotion_source(stages: tuple[Stage, ...]) -> str:
    lines = []
    for stage in stages:
        action, addend = _stage_fields(stage).values()
        if action not in _FACTORS | _OTHERS or addend not in _ADDENDS:
            raise ValueError(f"the GPU kernels cannot promote with {stage}; pass backend='cpu'")
        lines.append(_OTHERS.get(action) or f"__fmaf_rn(y, {_FACTORS[action]}, {_ADDENDS[addend]})")
    body = "".join(f"y = {line}; " for line in lines)
    return f"INLINE float own_promotion(float y, float a, float b, float total) {{ {body}return y; }}"
