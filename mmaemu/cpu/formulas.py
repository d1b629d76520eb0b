"""Maps and folds as compiled, threaded kernels."""

from collections.abc import Callable, Sequence
from math import isqrt, prod
from typing import Generic, NamedTuple

from mmaemu.arithmetic.expressions import Expr, Lane
from mmaemu.arithmetic.order import ceil_div
from mmaemu.cpu.jit.compiler import kernel
from mmaemu.cpu.jit.expressions import inline, type_of
from mmaemu.cpu.jit.function import Function
from mmaemu.cpu.jit.records import Stored, Table, Word, function_of
from mmaemu.cpu.jit.target import Target, host_target
from mmaemu.cpu.jit.tasks import Worker
from mmaemu.cpu.jit.threads import TaskSet
from mmaemu.cpu.jit.values import F32, I32, I64, U32, Value
from mmaemu.plans.formulas import Fold, Folding, Map
from mmaemu.runtime.cores import get_num_threads

_TASK = 1 << 14  # elements
_WORTH_A_THREAD = 1 << 15  # elements
_WORK = 20  # of an element, in the units of TaskSet

# How a kernel moves through an array: its lane, and a stride of 0 or 1, _ANY, or None for a code passed by value.
Access = tuple[Lane, int | None]
_ANY = 2


class Settings(NamedTuple, Generic[Word]):
    """`axes` lists, fastest first, each axis's length and then every array's stride in bytes."""

    compute: Word
    total: Word  # elements of a map, rows of a fold
    share: Word  # of those, in one task
    arrays: Word
    axis_count: Word
    axes: Word
    phases: Word = 0  # type: ignore[assignment]
    steps: Word = 0  # type: ignore[assignment]
    accumulators: Word = 0  # type: ignore[assignment]
    merges: Word = 0  # type: ignore[assignment]


class Piece(NamedTuple):
    settings: Value
    words: Value  # the address of the call's addresses and codes
    scratch: Value
    start: Value
    stop: Value


def prepare(plan: Map | Fold) -> TaskSet:
    """Tasks whose words are those of `plan.arrays`, and for a fold then the address of its order's table."""
    target, total = host_target(), prod(plan.shape)
    lanes = target.vector_bytes // F32.size
    accesses = tuple((lane, None if strides is None else min(strides[-1], _ANY)) for lane, strides in plan.arrays)
    strides = [[step * lane.itemsize for step in steps or [0] * len(plan.shape)] for lane, steps in plan.arrays]
    axes = Table(reversed(list(zip(plan.shape, *strides, strict=True))))
    order: tuple[int, ...]
    if isinstance(plan, Map):
        compute, each, scratch, order = kernel(_write_map, target, lanes, plan.formula, accesses), 1, 0, ()
    else:
        phases, steps, accumulators = plan.order.picks.shape
        lanes = min(lanes, accumulators & -accumulators)
        accesses = tuple((lane, step if step is None else _ANY) for lane, step in accesses)
        compute, each = kernel(_write_fold, target, lanes, plan.folding, accesses), steps * accumulators
        scratch = plan.folding.states * (accumulators + lanes) * F32.size
        order = (phases, steps, accumulators, len(plan.order.merges))
    share = ceil_div(_TASK, each)
    settings = Table([Settings(compute, total, share, len(plan.arrays), len(plan.shape), axes, *order)])
    threads = min(get_num_threads(), isqrt(total * each // _WORTH_A_THREAD))
    return TaskSet(
        kernel(_write_worker, target), settings, ceil_div(total, share), threads, scratch, total * each * _WORK
    )


def _write_worker(target: Target) -> Function:
    worker = Worker(target)
    f, settings = worker.function, Stored(worker.settings, Settings[Value])[0]
    words = f.array(I64, 16)
    for index in f.range(0, settings.arrays + settings.phases.min(1)):
        f.store(worker.array(index), words + index * I64.size)
    for task in worker.tasks():
        start = task * settings.share
        stop = (start + settings.share).min(settings.total)
        f.call(settings.compute, Piece(worker.settings, words, worker.scratch, start, stop))
    return f


def _write_map(target: Target, lanes: int, formula: Callable[..., Expr], accesses: Sequence[Access]) -> Function:
    f, piece = function_of(target, Piece)
    length, *strides = (Stored(_settings(piece).axes, Value)[index] for index in range(len(accesses) + 1))
    position = f.variable(piece.start)
    with f.repeat_while(lambda: position.value < piece.stop):
        places = _places(piece, position.value, len(accesses))
        count = (length - position.value % length).min(piece.stop - position.value)
        whole = count - count % lanes
        for width, start, stop in ((lanes, f.integer(0), whole), (1, whole, count)):
            for index in f.range(start, stop, width):
                ends = [
                    (access, place + index * stride, stride)
                    for access, place, stride in zip(accesses, places, strides, strict=True)
                ]
                codes = [_load(*end, width) for end in ends[:-1]]
                f.store(inline(formula, *(code.repeat(width) for code in codes)), ends[-1][1])
        position.value = position.value + count
    return f


def _write_fold(target: Target, lanes: int, folding: Folding, accesses: Sequence[Access]) -> Function:
    f, piece = function_of(target, Piece)
    settings, words = _settings(piece), Stored(piece.words, Value)
    accumulators, steps, table = settings.accumulators, settings.steps, words[len(accesses)]
    element, vector = type_of(accesses[0][0]), F32.times(lanes)
    planes = [piece.scratch + (accumulators + lanes) * (index * F32.size) for index in range(folding.states)]
    for row in f.range(piece.start, piece.stop):
        first, *places, out = _places(piece, row, len(accesses))
        others = [_load(access, place, place, 1) for access, place in zip(accesses[1:], places, strict=False)]
        phase = (first - words[0]) // element.size & settings.phases - 1
        picks = table + (settings.merges * 2 + phase * steps * accumulators) * I32.size
        for at in f.range(0, accumulators, lanes):
            state = [f.variable(f.constant(vector, 0)) for _ in planes]
            for step in f.range(0, steps):
                chosen = f.load(I32.times(lanes), picks + (step * accumulators + at) * I32.size)
                old = [part.value for part in state]
                new = inline(folding.step, *old, f.gather(element, first, chosen.max(0)), *others)
                for part, before, after in zip(state, old, new, strict=True):
                    part.value = (chosen >= 0).select(after, before)
            for plane, part in zip(planes, state, strict=True):
                f.store(part.value, plane + at * F32.size)
        for merge in f.range(0, settings.merges):
            start, count = (f.load(I32, table + (merge * 2 + index) * I32.size).to(I64) for index in range(2))
            for at in f.range(0, count, lanes):
                own, other = ([f.load(vector, plane + i * F32.size) for plane in planes] for i in (at, at + start))
                wanted = f.load(I32.times(lanes), f.table(tuple(range(lanes)))) < (count - at).to(I32)
                for plane, before, after in zip(planes, own, inline(folding.merge, *own, *other), strict=True):
                    f.store(wanted.select(after, before), plane + at * F32.size)
        for index, result in enumerate(inline(folding.finish, *(f.load(F32, plane) for plane in planes), *others)):
            f.store(result, out + settings.total * (index * result.type.size))
    return f


def _settings(piece: Piece) -> Settings[Value]:
    return Stored(piece.settings, Settings[Value])[0]


def _places(piece: Piece, position: Value, count: int) -> list[Value]:
    """The address of each array's element with this number."""
    f, settings = position.function, _settings(piece)
    places = [f.variable(Stored(piece.words, Value)[index]) for index in range(count)]
    rest = f.variable(position)
    for axis in f.range(0, settings.axis_count):
        length, *strides = (Stored(settings.axes, Value)[axis * (count + 1) + index] for index in range(count + 1))
        for place, stride in zip(places, strides, strict=True):
            place.value = place.value + rest.value % length * stride
        rest.value = rest.value // length
    return [place.value for place in places]


def _load(access: Access, place: Value, stride: Value, width: int) -> Value:
    f, (lane, step) = place.function, access
    if step is None:
        return place.to(U32).to(type_of(lane))
    if step == _ANY and width > 1:
        counts = f.load(I32.times(width), f.table(tuple(range(width)))).to(I64)
        return f.gather(type_of(lane), place, counts * (stride // lane.itemsize))
    return f.load(type_of(lane).times(width if step else 1), place)
