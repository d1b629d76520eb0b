"""The device's own instructions as evidence: they run with no self-test, and no model stands in their way.

`run` takes operands as `matmul` does. The comparisons take a sparse instruction's kept values, and find them places.
"""

import threading
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any, NamedTuple

import numpy as np

from mmaemu.arithmetic.formats import TF32, Codes, Format
from mmaemu.arithmetic.order import Order, ceil_div
from mmaemu.arithmetic.sparsity import Places, kept_places
from mmaemu.arrays.host import Array
from mmaemu.arrays.numpy_kind import KIND
from mmaemu.cuda import call, memory, selection
from mmaemu.cuda.driver import device_info, on_device
from mmaemu.cuda.instructions import Instruction, every_instruction
from mmaemu.cuda.kernels import bare
from mmaemu.cuda.kernels.compare import COMPARE
from mmaemu.cuda.kernels.count_up import COUNT_UP
from mmaemu.cuda.kernels.tiled import at_tiles, over_tiles
from mmaemu.cuda.kernels.vary import vary_program
from mmaemu.cuda.launch import Program
from mmaemu.cuda.memory import DeviceArray, Place
from mmaemu.cuda.modules import Gpu
from mmaemu.cuda.structs import PerCall
from mmaemu.cuda.views import MOST_ELEMENTS, View
from mmaemu.generators.sparsity import random_places
from mmaemu.plans.forms import require_sparse
from mmaemu.plans.matmul import Operands, Plan, Shape

__all__ = ["Differences", "Instruction", "compare", "compare_every_c", "compare_varied", "instructions", "run"]

_MOST_COMPARED = MOST_ELEMENTS // 2  # one launch, within which `compare` counts its words
_comparing = threading.Lock()  # threads would only queue on the stream, each holding its outputs


class Differences(NamedTuple):
    """`first` is a [1, K], b [K, 1] and c [1, 1] of one output that differs. A float64 may count once for each half."""

    outputs: int
    count: int  # type: ignore[assignment]
    first: tuple[Array, Array, Array] | None


class _Lines(NamedTuple):
    """Codes on the device. Rows of a and columns of b run along the last axis, in whole instructions."""

    a: DeviceArray
    b: DeviceArray
    c: DeviceArray
    met: DeviceArray  # b as the instruction reads it: for a sparse one, with the values that are dropped
    metadata: DeviceArray | None

    @property
    def shape(self) -> Shape:
        return (*np.broadcast_shapes(self.a.shape[:-2], self.b.shape[:-2]), self.a.shape[-2], self.b.shape[-2])


def instructions(index: int = 0) -> tuple[Instruction, ...]:
    return tuple(replace(instruction, index=index) for instruction in every_instruction(device_info(index).arch))


def run(instruction: Instruction, a: Array, b: Array, c: Array | None = None) -> Array:
    """The instruction, chained along K."""
    rows, columns, sums = _padded(instruction, a, b, c, instruction.k * (1 + instruction.sparse))
    metadata = None
    if instruction.sparse:
        require_sparse(rows, instruction.a)
        places = kept_places(rows, instruction.a)
        rows, metadata = np.take_along_axis(rows, places, -1), _metadata(places, instruction.a)
    return _on_hardware(instruction, _upload(instruction, rows, columns, sums, columns, metadata))().numpy()


def compare(instruction: Instruction, a: Array, b: Array, c: Array | None = None) -> Differences:
    """The instruction against its preset's `plain` kernel, without bringing the outputs back."""
    return _differences(instruction, _placed(instruction, a, b, c, seed=0), [0], lambda _: None)


def compare_every_c(instruction: Instruction, a: Array, b: Array) -> Differences:
    """`compare`, with c counting through all its codes over the outputs."""
    lines, size = _placed(instruction, a, b, None, seed=0), instruction.acc.size
    c = DeviceArray.empty(lines.shape, instruction.acc.code_dtype, Place(instruction.index))
    count_up = COUNT_UP.over(
        c.shape, Gpu.of(instruction.index), out=View.dense(0, c.shape, size), size=size, first=PerCall(1)
    )
    starts = range(0, 1 << instruction.acc.bits, prod(c.shape))
    return _differences(instruction, lines._replace(c=c), starts, partial(_enqueue, count_up, instruction.index, c))


def compare_varied(instruction: Instruction, a: Array, b: Array, c: Array, copies: int, seeds: range) -> Differences:
    """`compare` on new cases, which vary.cu makes of this one. For each seed, `copies` of a meet as many of b."""
    given, gpu = _placed(instruction, a, b, c, seeds.start), Gpu.of(instruction.index)
    fills: list[tuple[Program, DeviceArray, int, DeviceArray]] = []

    def varied(old: DeviceArray, fmt: Format, batch: Shape, stream: int) -> DeviceArray:
        """Arrays that share a `stream` of random numbers change alike."""
        new = DeviceArray.empty((*batch, *old.shape), old.dtype, old.memory.place)
        fills.append((vary_program((old.shape, old.strides), new.shape, fmt, gpu), old, stream, new))
        return new

    def fill(seed: int) -> None:
        for program, old, stream, new in fills:
            _enqueue(program, instruction.index, old, 3 * seed + stream, new, 0)

    rows, sums = varied(given.a, instruction.a, (copies, 1), 0), varied(given.c, instruction.acc, (copies, 1), 1)
    columns = varied(given.b, instruction.b, (copies,), 2)
    met = varied(given.met, instruction.b, (copies,), 2) if instruction.sparse else columns
    return _differences(instruction, _Lines(rows, columns, sums, met, given.metadata), seeds, fill)


def _padded(instruction: Instruction, a: Array, b: Array, c: Array | None, step: int) -> tuple[Codes, Codes, Codes]:
    if b.shape[-2] != a.shape[-1] or (a.itemsize, b.itemsize) != (instruction.a.size, instruction.b.size):
        raise ValueError(f"{instruction} cannot multiply {a.dtype} {a.shape} by {b.dtype} {b.shape}")

    def whole(lines: Codes) -> Codes:
        padded = np.zeros((*lines.shape[:-1], max(ceil_div(lines.shape[-1], step), 1) * step), lines.dtype)
        padded[..., : lines.shape[-1]] = lines
        return padded

    sums = KIND.to_codes(np.zeros((1, 1), instruction.acc.dtype) if c is None else c)
    return whole(KIND.to_codes(a)), whole(KIND.to_codes(b).swapaxes(-1, -2)), sums


def _placed(instruction: Instruction, a: Array, b: Array, c: Array | None, seed: int) -> _Lines:
    """All rows keep the same random places. Between those, each column of b gets values of its neighbour."""
    rows, columns, sums = _padded(instruction, a, b, c, instruction.k)
    if not instruction.sparse:
        return _upload(instruction, rows, columns, sums, columns, None)
    places = random_places(instruction.a, 1, rows.shape[-1], np.random.default_rng(seed))
    met = np.repeat(np.roll(columns, 1, axis=-2), 2, axis=-1)
    met[..., places[0]] = columns
    return _upload(instruction, rows, columns, sums, met, _metadata(places, instruction.a))


def _metadata(places: Places, fmt: Format) -> Codes:
    """Two bits for each kept value's place in its group. A tf32 value counts as two neighbours of 16 bits."""
    if fmt == TF32:
        places = (2 * places[..., None] + np.arange(2)).reshape(*places.shape[:-1], -1)
    return ((places.reshape(*places.shape[:-1], -1, 8) & 3) << np.arange(0, 16, 2)).sum(-1).astype(np.uint16)


def _upload(instruction: Instruction, a: Codes, b: Codes, c: Codes, met: Codes, metadata: Codes | None) -> _Lines:
    def copy(codes: Codes) -> DeviceArray:
        return DeviceArray.from_numpy(np.ascontiguousarray(codes), instruction.index)

    columns = copy(b)
    return _Lines(
        copy(a), columns, copy(c), columns if met is b else copy(met), None if metadata is None else copy(metadata)
    )


def _on_hardware(instruction: Instruction, lines: _Lines) -> Callable[[], DeviceArray]:
    shape, index = lines.shape, instruction.index
    arrays = (lines.a, lines.met.swapaxes(-1, -2), lines.c, lines.metadata or lines.a)
    a, b, c, places = (View.of(at, (x.shape, x.strides), x.dtype.itemsize, len(shape)) for at, x in enumerate(arrays))
    fields: dict[str, Any] = {"metadata": at_tiles(places, across=False), "metadata_row": places.strides[-2]}
    room = bare.THREADS_EACH, bare.SHARED_BYTES
    steps, size = lines.a.shape[-1] // instruction.k, instruction.acc.size
    program = over_tiles(bare.bare(instruction), shape, size, Gpu.of(index), *room, a, b, c, steps=steps, **fields)
    return partial(program, arrays, shape, instruction.acc, memory.KIND, Place(index), index)


def _differences(
    instruction: Instruction, lines: _Lines, seeds: Iterable[int], fill: Callable[[int], None]
) -> Differences:
    """Compare once for each seed, after `fill(seed)` has rewritten the lines. The host waits only at the end."""
    shape, k, seeds, gpu = lines.shape, lines.a.shape[-1], list(seeds), Gpu.of(instruction.index)
    if prod(shape) > _MOST_COMPARED:
        raise ValueError(f"at most {_MOST_COMPARED} outputs are compared at a time; make several calls")
    plan = Plan(instruction.arithmetic, shape[:-2], shape[-2], shape[-1], Order(k, k), instruction.acc)
    operands = Operands(lines.a, lines.b.swapaxes(-1, -2), lines.c)
    model = call.prepare(plan, operands, partial(selection.choose, "plain", plan.arithmetic, gpu), gpu)
    hardware, size = _on_hardware(instruction, lines), min(instruction.acc.size, 4)
    words = (prod(shape) * instruction.acc.size // size,)
    x, y = (View.dense(base, words, size) for base in (0, 1))
    tally = COMPARE.over(words, gpu, x=x, y=y, tally=PerCall(2), size=size)
    with _comparing:
        tallies = DeviceArray.from_numpy(np.array([[0, *words]] * len(seeds), np.uint32), instruction.index)
        for turn, seed in enumerate(seeds):
            fill(seed)
            _enqueue(tally, instruction.index, hardware(), model(), tallies.memory.address + 8 * turn)
        counts, firsts = tallies.numpy().T.tolist()
    if not any(counts):
        return Differences(prod(shape) * len(seeds), 0, None)
    turn = np.flatnonzero(counts)[0]
    fill(seeds[turn])
    first = _case_at(instruction, lines, firsts[turn] * size // instruction.acc.size)
    return Differences(prod(shape) * len(seeds), sum(counts), first)


def _case_at(instruction: Instruction, lines: _Lines, flat: int) -> tuple[Array, Array, Array]:
    *member, row, column = np.unravel_index(flat, lines.shape)
    a, b = (np.broadcast_to(x.numpy(), (*lines.shape[:-2], *x.shape[-2:]))[tuple(member)] for x in lines[:2])
    c = np.broadcast_to(lines.c.numpy(), lines.shape)[tuple(member)][[row]][:, [column]]
    return a[[row]].view(instruction.a.dtype), b[[column]].view(instruction.b.dtype).T, c.view(instruction.acc.dtype)


def _enqueue(program: Program, index: int, *inputs: Any) -> None:
    with on_device(index):
        program.enqueue([each if isinstance(each, int) else each.memory.address for each in inputs], 0)
