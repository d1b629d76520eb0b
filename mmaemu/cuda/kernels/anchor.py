"""What the records of the anchored methods share."""

from mmaemu.arithmetic.formats import E4M3, E5M2, FP32
from mmaemu.arithmetic.steps import Aligned, Arithmetic

SCOPE = "E4M3 and E5M2 into float32 on presets like 'hopper' and 'ada'"


def can_anchor(arithmetic: Arithmetic) -> bool:
    """Whether the exactness arguments of anchor.cuh hold."""
    step = arithmetic.step
    return (
        isinstance(step, Aligned)
        and step.block in (16, 32)
        and 8 <= step.aligned_bits <= 14
        and step == Aligned(step.block, step.aligned_bits, result_bits=step.aligned_bits)
        and {arithmetic.a, arithmetic.b} <= {E4M3, E5M2}
        and arithmetic == Arithmetic(step, arithmetic.a, arithmetic.b, FP32)
    )
