"""Telling from their shapes how a call's float32 scales are laid out."""

from collections.abc import Iterable
from math import prod

from mmaemu.arithmetic.order import ceil_div
from mmaemu.library.scaling import Scaling
from mmaemu.plans.matmul import Shape

BLOCK = 128

# In torch's order of preference, which settles the shapes that fit more than one, as at K <= 128.
LAYOUTS = {
    "tensor": Scaling(),
    "row": Scaling(),
    "128x128,1x128": Scaling(per_run=True, rows=BLOCK),
    "1x128,128x128": Scaling(per_run=True, columns=BLOCK),
    "1x128,1x128": Scaling(per_run=True),
}


def find_layout(
    allowed: Iterable[str], a: Shape, b: Shape, batch: Shape, m: int, n: int, k: int
) -> tuple[str, Shape, Shape] | None:
    """The first allowed layout that scales of shapes `a` and `b` fit, and the shapes to read them in."""
    layouts = [layout for layout in LAYOUTS if layout in allowed]
    exact = [layout for layout in layouts if (a[-2:], b[-2:]) == scale_shapes(layout, m, n, k)]
    if exact and not ("tensor" in layouts and prod(a) == prod(b) == 1):
        return exact[0], a, b
    for layout in (layout for layout in layouts if not LAYOUTS[layout].per_run):
        read_a, read_b = map(_as_line, (a, b), scale_shapes(layout, m, n, k))
        if read_a is not None and read_b is not None:
            runs = ceil_div(k, BLOCK)
            _require_one_reading("scale_a", a, read_a, batch, per_run=(1, runs))
            _require_one_reading("scale_b", b, read_b, batch, per_run=(runs, 1))
            return layout, read_a, read_b
    return None


def scale_shapes(layout: str, m: int, n: int, k: int) -> tuple[Shape, Shape]:
    if layout == "tensor":
        return (1, 1), (1, 1)
    shape = LAYOUTS[layout]
    runs = ceil_div(k, BLOCK) if shape.per_run else 1
    return (ceil_div(m, shape.rows), runs), (runs, ceil_div(n, shape.columns))


def _require_one_reading(role: str, shape: Shape, read: Shape, batch: Shape, per_run: Shape) -> None:
    """A line of scales that is flat or turned must not also fit the members of the batch, or the runs along K."""
    if shape == read or prod(shape) == 1:
        return
    lines = "row" if role == "scale_a" else "column"
    if prod(shape) in (*batch, prod(batch)):
        other = f"member of the batch {batch}, which takes a shape such as {(*batch, 1, 1)}"
    elif shape == per_run:
        other = f"{BLOCK} values of K, which takes a layout with a scale for each {lines} of the other operand"
    else:
        return
    raise ValueError(
        f"{role} of shape {shape} could hold a scale for each {lines}, which takes shape {read}, or one for each "
        f"{other}; reshape it to say which"
    )


def _as_line(shape: Shape, wanted: Shape) -> Shape | None:
    """One scale serves a whole line of them, and a line may lie along either axis."""
    if prod(shape) == 1:
        return shape if len(shape) <= 2 else ()
    if shape[-2:] in (wanted, (1, 1)):
        return shape
    return wanted if shape in ((prod(wanted),), wanted[::-1]) else None
