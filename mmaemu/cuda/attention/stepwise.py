"""Attention from matmul's kernels, for any preset: each tile of keys takes a product, the softmax and a product."""

from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from itertools import groupby
from math import prod
from typing import NamedTuple

from mmaemu.arithmetic.formats import FP32
from mmaemu.arithmetic.order import Order, ceil_div
from mmaemu.arithmetic.softmax import LANES
from mmaemu.arithmetic.steps import Arithmetic
from mmaemu.cuda import call, selection
from mmaemu.cuda.attention.pieces import CODE_SIZE, COLUMN, HEAD, PART, TOKEN, Piece, chain_bytes, cut, moved
from mmaemu.cuda.kernel import CHUNK_BYTES
from mmaemu.cuda.kernels.attention import STATE_BYTES, walk_fields, weigh_kernel
from mmaemu.cuda.launch import THREADS, Launch, Program
from mmaemu.cuda.modules import Gpu
from mmaemu.cuda.structs import PerCall
from mmaemu.cuda.views import RESULT, SCRATCH, Layout, View
from mmaemu.plans.attention import AttentionPlan
from mmaemu.plans.matmul import Operands, Plan, Shape

ZERO = 4  # the call's input after its arrays, to which plain numbers are added
_WEIGHED = ("mask", "products", "weights", "states", "chains", "starts")


class Band(NamedTuple):
    """The rows of a piece that take the same keys of a tile. The keys are those of the first of the parts."""

    parts: range
    queries: range
    keys: range


def stepwise_program(
    plan: AttentionPlan, layouts: Sequence[Layout | None], aligned: Sequence[bool], backend: str, gpu: Gpu
) -> Program:
    """`aligned` says whether each of q, k and v starts on a chunk's boundary."""
    tile, chain = plan.walk.tile, (chain_bytes(plan), FP32.size)
    scratch = {"products": (tile * FP32.size, FP32.size), "weights": (tile * CODE_SIZE, CODE_SIZE)}
    pieces, size = cut(plan, layouts, scratch | {"states": (STATE_BYTES, 0), "chains": chain, "starts": chain})
    steps = _Steps(plan, aligned, backend, gpu, size)
    launches: list[Launch] = []
    for piece in pieces:
        for band in _bands(piece):
            launches += steps.through(piece, band)
        launches.append(piece.finish(gpu))
    return Program(tuple(launches), size + steps.matmul_bytes)


def _bands(piece: Piece) -> Iterator[Band]:
    plan, first, count = piece.plan, piece.first_query, piece.shape[TOKEN]
    reach, most = plan.walk.reach, plan.visited(first + count - 1)
    # Each of these queries is the first to visit more keys.
    edges = [0, *range(reach - (first + plan.diagonal) % reach, count, reach)]
    alike = plan.visited(first) // plan.walk.share  # parts that every row visits whole
    for parts in (range(alike), *(range(part, part + 1) for part in range(alike, plan.parts))):
        for keys in plan.tiles(parts.start, most) if parts else ():
            runs = groupby(edges, lambda query: max(min(plan.visited(first + query), keys.stop), keys.start))  # noqa: B023
            starts = [(next(queries), stop) for stop, queries in runs]
            for (query, stop), (end, _) in zip(starts, [*starts[1:], (count, 0)], strict=True):
                if stop > keys.start:
                    yield Band(parts, range(query, end), range(keys.start, stop))


class _Steps:
    """Launches are planned once for each shape, and then pointed at each band's arrays."""

    def __init__(self, plan: AttentionPlan, aligned: Sequence[bool], backend: str, gpu: Gpu, own_bytes: int) -> None:
        self.plan, self.aligned, self.backend, self.gpu = plan, aligned, backend, gpu
        self.own_bytes, self.matmul_bytes = own_bytes, 0
        self._weighs: dict[Shape, Launch] = {}

    def through(self, piece: Piece, band: Band) -> Iterator[Launch]:
        plan, key, count = self.plan, band.keys.start, len(band.keys)
        shape = (*piece.shape[:PART], len(band.parts), piece.shape[HEAD], len(band.queries))
        row = {PART: band.parts.start, TOKEN: band.queries.start}
        steps = {"k": {TOKEN: key}, "v": {TOKEN: key}, "mask": {TOKEN: band.queries.start, COLUMN: key}}
        at = {name: moved(view, steps.get(name, row)) for name, view in piece.views.items()}
        *batch, token, column = at["k"].strides
        keys = View(at["k"].base, (*batch, column, token), at["k"].offset)
        yield from self._product(shape, count, plan.sizes.dim, at["q"], keys, None, at["products"])
        numbers = [View(ZERO, (), number) for number in (piece.seen + band.queries.start, key, count)]
        yield _pointed(self._weigh(piece, shape), [*(at.get(name) for name in _WEIGHED), *numbers])
        c = None if plan.walk.softmax.restarts else at["starts"]
        yield from self._product(shape, plan.sizes.value_dim, count, at["weights"], at["v"], c, at["chains"])

    def _weigh(self, piece: Piece, shape: Shape) -> Launch:
        if shape not in self._weighs:
            views = enumerate(piece.without(COLUMN, *_WEIGHED).items())
            seen, key, count = (PerCall(len(_WEIGHED) + index) for index in range(3))
            self._weighs[shape] = weigh_kernel(self.plan).launch(
                self.gpu,
                ceil_div(prod(shape) * LANES, THREADS),
                THREADS,
                0,
                walk=walk_fields(self.plan, seen),
                extent=shape,
                key=key,
                count=count,
                mask_stride=piece.views["mask"].strides[COLUMN] if self.plan.mask else 0,
                **{name: view and View(index, view.strides) for index, (name, view) in views},
            )
        return self._weighs[shape]

    def _product(self, rows: Shape, n: int, k: int, a: View, b: View, c: View | None, out: View) -> Iterator[Launch]:
        a_aligned, b_aligned = (
            (view.base == SCRATCH or self.aligned[view.base]) and not view.offset % CHUNK_BYTES for view in (a, b)
        )
        *batch, m = rows
        layouts = [
            view and ((*batch, *sides), tuple(stride // size for stride in view.strides))
            for view, sides, size in ((a, (m, k), CODE_SIZE), (b, (k, n), CODE_SIZE), (c, (m, n), 4), (out, (m, n), 4))
        ]
        program = _matmul(self.plan.arithmetic, *layouts, (a_aligned, b_aligned), self.backend, self.gpu)
        self.matmul_bytes = max(self.matmul_bytes, program.scratch_bytes)
        targets: list[View | None] = [*Operands(a, b, c), None, None]
        targets[RESULT], targets[SCRATCH] = out, View(SCRATCH, (), self.own_bytes)
        return (_pointed(launch, targets) for launch in program.launches)


@lru_cache(maxsize=1024)
def _matmul(
    arithmetic: Arithmetic,
    a: Layout,
    b: Layout,
    c: Layout | None,
    out: Layout,
    aligned: tuple[bool, bool],
    backend: str,
    gpu: Gpu,
) -> Program:
    (*batch, m, n), k = out[0], a[0][-1]
    plan = Plan(arithmetic, tuple(batch), m, n, Order(k, k), FP32)
    choose = partial(selection.choose, backend, arithmetic, gpu)
    return call.plan_program(plan, Operands(a, b, c), aligned, choose, gpu, out)


def _pointed(launch: Launch, targets: Sequence[View | None]) -> Launch:
    """The launch with each of its inputs replaced by a place in one of the call's."""
    gaps = tuple(
        (gap, target.base, target.offset + offset)
        for gap, index, offset in launch.argument.gaps
        if (target := targets[index])
    )
    return launch._replace(argument=launch.argument._replace(gaps=gaps))
