"""Moving between a vector and one of half as wide lanes, by the shuffles that stay within 16 bytes of a register.

Only those are cheap on x86-64. They leave the narrower lanes in an order of their own, which lane-wise work ignores.
"""

from mmaemu.cpu.jit.copying import SQUARE_BYTES
from mmaemu.cpu.jit.values import Operand, Type, Value, unsigned


def joined(lower: Value, upper: Operand) -> Value:
    """The lanes that have these halves."""
    lanes = lower.type.lanes
    picks = [lane + second for lane in _order(lower, lower.type) for second in (0, lanes)]
    return lower.shuffle(lower.like(upper), picks).view(unsigned(2 * lower.type.bits))


def upper_halves(x: Value) -> Value:
    half = unsigned(x.type.bits // 2, x.type.lanes)
    order, both = _order(x, half), x.view(half)
    return both.shuffle(both, [2 * order.index(lane) + 1 for lane in range(half.lanes)])


def as_quarters(x: Value) -> Value:
    """The same lanes, placed so that joining twice returns them to their present order."""
    first, second = _order(x, x.type), _order(x, unsigned(2 * x.type.bits, x.type.lanes))
    order = [first[lane] for lane in second]
    return x.shuffle(x, [order.index(lane) for lane in range(x.type.lanes)])


def _order(x: Value, half: Type) -> list[int]:
    """Which narrow lane goes into each wide one. A register gives two: of its squares' first halves, then the rest."""
    register = min(8 * x.function.target.vector_bytes // half.bits, half.lanes)
    square = min(8 * SQUARE_BYTES // half.bits, half.lanes)
    return sorted(range(half.lanes), key=lambda lane: (lane // register, lane % square >= square // 2, lane))
