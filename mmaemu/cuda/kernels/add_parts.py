"""The record of add_parts.cu, and how any order of additions is fitted into its argument."""

from collections.abc import Iterator
from typing import NamedTuple

from mmaemu.arithmetic.order import Turn
from mmaemu.cuda.kernels.epilogue import ENDING
from mmaemu.cuda.launch import Operation
from mmaemu.cuda.structs import FORMAT, I64, INT, Repeated, Struct
from mmaemu.cuda.views import EXTENT, STRIDED

MOST_TURNS, DEEPEST = 128, 9  # in one launch
STRIP_ROWS = 4  # that one thread takes

_ARGUMENTS = Struct(
    "AddPartsArguments",
    extent=EXTENT,
    rows=INT,
    parts=STRIDED,  # the first part's results
    part_stride=I64,
    parts_format=FORMAT,  # float32; or float16, for the c of a call with K = 0, which is then the only part
    scale_a=STRIDED,
    scale_b=STRIDED,
    reads_scales=INT,
    scale_row_shift=INT,
    scale_column_shift=INT,
    ending=ENDING,
    out=STRIDED,
    out_format=FORMAT,
    count=INT,
    turns=Repeated(Struct("Turn", Turn._asdict, part=INT, additions=INT), MOST_TURNS),
)
ADD_PARTS = Operation(
    "add_parts", _ARGUMENTS, config=f"constexpr int kDeepest = {DEEPEST}, kStripRows = {STRIP_ROWS};", prebuilt=True
)


class _Sum(NamedTuple):
    turns: list[Turn]
    depth: int = 1


def in_launches(turns: list[Turn]) -> Iterator[list[Turn]]:
    """The turns of each launch. All but the last must store their sum over the part of their first turn."""
    stack: list[_Sum] = []
    for part, additions in turns:
        stack.append(_Sum([Turn(part, 0)]))
        for _ in range(additions):
            right, left = stack.pop(), stack.pop()
            if right.depth == DEEPEST or len(right.turns) == MOST_TURNS:
                yield right.turns
                right = _Sum(right.turns[:1])
            if len(left.turns) + len(right.turns) > MOST_TURNS:
                yield left.turns
                left = _Sum(left.turns[:1])
            *others, last = right.turns
            joined = [*left.turns, *others, Turn(last.part, last.additions + 1)]
            stack.append(_Sum(joined, max(left.depth, right.depth + 1)))
    (total,) = stack
    yield total.turns
