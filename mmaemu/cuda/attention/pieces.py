"""Cutting an attention call into pieces whose scratch memory is small, and where each piece finds its arrays."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from math import prod

from mmaemu.arithmetic.formats import FP32
from mmaemu.arithmetic.order import ceil_div
from mmaemu.arithmetic.softmax import MOST_PARTS
from mmaemu.cuda.kernels.attention import PART_BYTES, STATE_BYTES, finish_kernel, walk_fields
from mmaemu.cuda.launch import THREADS, Launch
from mmaemu.cuda.modules import Gpu
from mmaemu.cuda.views import RESULT, SCRATCH, Layout, View, row_major
from mmaemu.plans.attention import AttentionPlan
from mmaemu.plans.matmul import Shape

MOST_SCRATCH = 128 << 20
MOST_ROWS = 1 << 24  # so that kernels can count a warp for each in 32 bits
FEWEST_QUERIES = 64  # the rows of one instruction must visit the same keys
CODE_SIZE = 2

MEMBER, KV_HEAD, PART, HEAD, TOKEN, COLUMN = range(6)  # the axes of every View here


@dataclass(frozen=True)
class Piece:
    """Some queries of all the heads that share some kv heads, in some members of the batch.

    `views` has the call's arrays from the piece's first row, and the scratch arrays, which hold a row for each part.
    """

    plan: AttentionPlan
    shape: Shape  # up to TOKEN
    first_query: int
    views: dict[str, View]

    @property
    def seen(self) -> int:
        return self.first_query + self.plan.diagonal + 1

    @property
    def part_fields(self) -> dict[str, int]:
        """How a kernel gets from a row's first part to the others."""
        rows = self.views["states"].strides[PART] // STATE_BYTES
        return {"rows_a_part": rows, "pitch": chain_bytes(self.plan) // FP32.size}

    def without(self, axis: int, *names: str) -> dict[str, View | None]:
        """These arrays as a kernel's fields, which have room for five axes."""
        views = {name: self.views.get(name) for name in names}
        return {
            name: view and View(view.base, view.strides[:axis] + view.strides[axis + 1 :], view.offset)
            for name, view in views.items()
        }

    def finish(self, gpu: Gpu) -> Launch:
        extent = (*self.shape[:PART], 1, *self.shape[HEAD:])
        return finish_kernel(self.plan).launch(
            gpu,
            ceil_div(prod(extent) * 32, THREADS),
            THREADS,
            THREADS // 32 * MOST_PARTS * PART_BYTES,
            walk=walk_fields(self.plan, self.seen),
            extent=extent,
            combiners=self.plan.walk.combiners,
            **self.part_fields,
            **self.without(COLUMN, "states", "chains", "starts", "out"),
        )


def chain_bytes(plan: AttentionPlan) -> int:
    return ceil_div(plan.sizes.value_dim, 8) * 8 * FP32.size


def cut(
    plan: AttentionPlan, layouts: Sequence[Layout | None], scratch: dict[str, tuple[int, int]]
) -> tuple[Iterator[Piece], int]:
    """The pieces, and the bytes that they use in turn. `scratch` gives each array's bytes a row and an element."""
    sizes, row_bytes = plan.sizes, sum(row for row, _ in scratch.values())
    most = max(min(MOST_SCRATCH // max(row_bytes, 1), MOST_ROWS) // (plan.parts * sizes.group), 1)
    # Long runs of queries make the fewest launches under a causal mask.
    queries = _even_share(sizes.queries, max(most, FEWEST_QUERIES), FEWEST_QUERIES if most < 256 else 256)
    kv_heads = _even_share(sizes.kv_heads, max(most // queries, 1))
    members = _even_share(sizes.batch, max(most // queries // kv_heads, 1))
    rows, arrays, end = (members, kv_heads, plan.parts, sizes.group, queries), _arrays(plan, layouts), 0
    own = {}
    for name, (row, element) in scratch.items():
        own[name] = View(SCRATCH, (*(stride * row for stride in row_major(rows)), element), end)
        end += ceil_div(prod(rows) * row, 256) * 256

    def piece(member: int, kv_head: int, query: int) -> Piece:
        counts = min(members, sizes.batch - member), min(kv_heads, sizes.kv_heads - kv_head)
        views = {
            name: moved(view, {MEMBER: member, KV_HEAD: kv_head, TOKEN: 0 if name in ("k", "v") else query})
            for name, view in arrays.items()
        }
        return Piece(plan, (*counts, plan.parts, sizes.group, min(queries, sizes.queries - query)), query, views | own)

    starts = product(
        range(0, sizes.batch, members), range(0, sizes.kv_heads, kv_heads), range(0, sizes.queries, queries)
    )
    return (piece(*start) for start in starts), end


def moved(view: View, steps: dict[int, int]) -> View:
    return View(view.base, view.strides, view.offset + sum(view.strides[axis] * step for axis, step in steps.items()))


def _arrays(plan: AttentionPlan, layouts: Sequence[Layout | None]) -> dict[str, View]:
    views, share = {}, plan.walk.share if plan.parts > 1 else 0
    bases = {"q": 0, "k": 1, "v": 2, "mask": 3, "out": RESULT}
    for (name, base), layout in zip(bases.items(), [*layouts, (plan.shape, row_major(plan.shape))], strict=True):
        if layout:
            size = 1 if name == "mask" and plan.mask == "boolean" else CODE_SIZE
            member, head, token, column = View.of(base, layout, size, 4).strides
            if name in ("k", "v"):
                views[name] = View(base, (member, head, token * share, 0, token, column))
            else:
                part = column * share if name == "mask" else 0
                views[name] = View(base, (member, head * plan.sizes.group, part, head, token, column))
    return views


def _even_share(length: int, most: int, multiple: int = 1) -> int:
    if length <= most:
        return length
    return ceil_div(length, ceil_div(length, most // multiple * multiple) * multiple) * multiple
