"""`Scaling`: a library's rule for its float32 scales, and the epilogue that the rule comes to."""

from dataclasses import dataclass
from typing import Literal

from mmaemu.arithmetic.epilogue import ADD_BIAS, ADD_TOTAL, Epilogue, MultiplyAdd, Stage, ZeroWithScales


@dataclass(frozen=True)
class Scaling:
    """How float32 scales meet a sum x. The last multiplication is always an FMA onto some addend.

    order         "together": fma(x, sa * sb, addend); "a_first": fma(x * sa, sb, addend); "b_first" likewise.
    per_run       Each run of the Order has its own scales (the run that starts at k takes column k // run of
                  scale_a and that row of scale_b), and the addend is the running total. Otherwise the scales are
                  applied once, after the parts are added, and `addend` names it.
    addend        "+0", "-0" (a plain multiplication: zeros keep their sign) or "bias" ("-0" where there is none).
                  "reduce" is cuBLASLt's kernel that adds split parts: it turns a sum of -0 into +0, multiplies
                  plainly, and gives +0 where sa * sb rounds to zero, whatever the sum.
                  A bias that is not the addend is added afterwards, with a rounding of its own.
    rows          How many neighbouring rows of a share one scale; `columns` likewise for b.
    """

    order: Literal["together", "a_first", "b_first"] = "together"
    per_run: bool = False
    addend: Literal["+0", "-0", "bias", "reduce"] = "+0"
    rows: int = 1
    columns: int = 1


def epilogue_of(scaling: Scaling | None, has_bias: bool = False, scales_result: bool = False) -> Epilogue:
    bias = [ADD_BIAS] * has_bias
    last = [MultiplyAdd("result")] * scales_result
    if scaling is None:
        return Epilogue(ending=(*bias, *last))
    promotion: list[Stage] = [ADD_TOTAL]
    ending: list[Stage] = [MultiplyAdd(addend="+0")] * (scaling.addend == "reduce")
    if scaling.per_run:
        promotion = _scaled(scaling, "total")
    elif scaling.addend == "bias" and has_bias:
        ending, bias = _scaled(scaling, "bias"), []
    else:
        ending += _scaled(scaling, "+0" if scaling.addend == "+0" else "-0")
        ending += [ZeroWithScales()] * (scaling.addend == "reduce")
    return Epilogue(tuple(promotion), (*ending, *bias, *last), scaling.rows, scaling.columns)


def _scaled(scaling: Scaling, addend: Literal["+0", "-0", "bias", "total"]) -> list[Stage]:
    if scaling.order == "together":
        return [MultiplyAdd("ab", addend)]
    if scaling.order == "a_first":
        return [MultiplyAdd("a"), MultiplyAdd("b", addend)]
    return [MultiplyAdd("b"), MultiplyAdd("a", addend)]
