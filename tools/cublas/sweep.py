"""Recording one line with as few queries as are safe."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from cublas.wanted import Line
from mmaemu.library.choices import Shape
from mmaemu.library.rules import is_aligned

CELL, DENSE_CELLS = 8, 4


def sweep(line: Line, choose: Callable[[Shape], int], known: int = 0) -> NDArray[np.uint32]:
    """The line's codes, of which the first `known` may be left as 0."""
    first = max(known // CELL - 1, 0)
    codes = np.zeros(line.length, np.uint32)

    def ask(sizes: NDArray[np.intp]) -> None:
        codes[sizes - 1] = [choose(line.shape.at(size)) for size in sizes.tolist()]

    sizes = np.arange(line.step, line.length + 1, line.step)
    sizes = sizes[sizes > first * CELL]
    if line.shape.batch > 1:  # aligned stacks never split
        ask(sizes[[not is_aligned(line.shape.at(size), line.variant) for size in sizes.tolist()]])
    elif line.step > 1 or line.shape.m or line.variant.a == "tf32" or not is_aligned(line.shape.at(1), line.variant):
        ask(sizes)
    else:
        # Between two multiples of 8 the tiles stay the same, and their costs only drift with M. So where the count
        # is the same at both ends of such a cell and of its two neighbours, the five sizes inside have it too.
        cells = codes[: line.length // CELL * CELL].reshape(-1, CELL)
        cell, place = np.divmod(sizes - 1, CELL)
        inside = (cell >= max(DENSE_CELLS, first + 1)) & (cell < len(cells) - 1) & (place > 0) & (place < CELL - 2)
        ask(sizes[~inside])
        for index in range(max(DENSE_CELLS, first + 1), len(cells) - 1):
            ends = cells[index - 1 : index + 2, [0, CELL - 2]]
            if (ends == ends[0, 0]).all():
                cells[index, 1 : CELL - 2] = ends[0, 0]
            else:
                ask(index * CELL + np.arange(2, CELL - 1))
    return codes
