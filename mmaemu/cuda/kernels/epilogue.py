"""The stages of arithmetic/epilogue.py as the kernels take them. A stage that they do not know is refused."""

from typing import Any

from mmaemu.arithmetic.epilogue import ADD_TOTAL, AddScaledBias, MultiplyAdd, RoundTo, Stage, ZeroWithScales
from mmaemu.cuda.structs import FORMAT, INT, U8, Enum, Repeated, Struct
from mmaemu.cuda.views import STRIDED

MOST_ROUNDS = 16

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
        None: "kNoAction",
        "times 1": "kTimesOne",
        "times a": "kTimesA",
        "times b": "kTimesB",
        "times ab": "kTimesBoth",
        "times result": "kTimesResult",
        "add scaled bias": "kAddScaledBias",
    },
)
_ADDEND = Enum("Addend", {"+0": "kPlusZero", "-0": "kMinusZero", "bias": "kBias", "scaled bias": "kScaledBias"})
_ROUNDING = Enum("Rounding", {None: "kUnrounded", "round to fp16": "kToFp16", "round to bf16": "kToBf16"})


def _words(stage: Stage) -> tuple[str, str]:
    """What a stage does, and its addend."""
    match stage:
        case MultiplyAdd(factor, addend):
            return f"times {factor}", addend
        case AddScaledBias():
            return "add scaled bias", "bias"
        case ZeroWithScales():
            return "zero with scales", "+0"
        case RoundTo(fmt):
            return f"round to {fmt}", "+0"
    raise ValueError(f"the GPU kernels know no stage like {stage}; pass backend='cpu'")


# A loop over the stages would cost a native kernel a tenth of its speed. So they go into rounds with these slots, in
# this order, each of which a kernel executes or skips. The libraries' usual endings take one round.
_SLOTS = ("adds_zero", "first", "multiply_add", "zeroes", "rounding", "adds_bias", "times_result")
_RARE_ACTIONS = ("times 1", "times result", "add scaled bias")


def _slots_for(stage: Stage) -> list[str]:
    action, addend = _words(stage)
    match action, addend:
        case "times 1", "-0":
            return []  # it changes nothing
        case "times 1", "+0":
            return ["adds_zero"]
        case "times 1", "bias":
            return ["adds_bias"]
        case "times a" | "times b", "-0":
            return ["first", "multiply_add"]
        case "times result", "-0":
            return ["times_result"]
        case "zero with scales", _:
            return ["zeroes"]
    return ["rounding" if isinstance(stage, RoundTo) else "multiply_add"]


def in_rounds(stages: tuple[Stage, ...]) -> list[dict[str, Stage]]:
    """Each stage takes the first slot that suits it after the last stage's."""
    rounds: list[dict[str, Stage]] = []
    free: tuple[str, ...] = ()
    for stage in filter(_slots_for, stages):
        if not set(free) & set(_slots_for(stage)):
            rounds, free = [*rounds, {}], _SLOTS
        slot = next(slot for slot in _slots_for(stage) if slot in free)
        rounds[-1][slot], free = stage, free[free.index(slot) + 1 :]
        if _words(stage)[1] == "scaled bias":
            free = ()  # the round no longer has the bias itself
    return rounds


def _round_fields(slots: dict[str, Stage]) -> dict[str, Any]:
    def words(slot: str) -> tuple[str | None, str]:
        return _words(slots[slot]) if slot in slots else (None, "-0")

    read, (action, addend) = arrays_read(tuple(slots.values())), words("multiply_add")
    rare_head = "scale_result" in read or "adds_zero" in slots
    rare_tail = action in _RARE_ACTIONS or "zeroes" in slots or "rounding" in slots
    return {
        **{slot: slot in slots for slot in ("adds_zero", "zeroes", "adds_bias", "times_result")},
        "first": words("first")[0],
        "action": action,
        "addend": addend,
        "rounding": words("rounding")[0],
        "reads_bias": "bias" in read,
        "reads_result": "scale_result" in read,
        "has_head": rare_head or "bias" in read or "first" in slots,
        "has_rare_head": rare_head,
        "has_tail": rare_tail or "adds_bias" in slots or "times_result" in slots,
        "has_rare_tail": rare_tail,
    }


_ROUND = Struct(
    "Round",
    _round_fields,
    first=_ACTION,
    action=_ACTION,
    addend=_ADDEND,
    rounding=_ROUNDING,
    adds_zero=U8,
    zeroes=U8,
    adds_bias=U8,
    times_result=U8,
    reads_bias=U8,
    reads_result=U8,
    has_head=U8,  # whether anything comes before the usual multiply-adds
    has_rare_head=U8,
    has_tail=U8,  # or after them
    has_rare_tail=U8,
)
ENDING = Struct(
    "Ending", bias=STRIDED, scale_result=STRIDED, bias_format=FORMAT, count=INT, rounds=Repeated(_ROUND, MOST_ROUNDS)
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
    return {name for stage in stages for word in _words(stage) for name in _READS.get(word, ())}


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
        action, addend = _words(stage)
        if action not in _FACTORS | _OTHERS or addend not in _ADDENDS:
            raise ValueError(f"the GPU kernels cannot promote with {stage}; pass backend='cpu'")
        lines.append(_OTHERS.get(action) or f"__fmaf_rn(y, {_FACTORS[action]}, {_ADDENDS[addend]})")
    body = "".join(f"y = {line}; " for line in lines)
    return f"INLINE float own_promotion(float y, float a, float b, float total) {{ {body}return y; }}"
