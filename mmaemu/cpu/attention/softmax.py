"""The kernels that do attention's float32 arithmetic, a row at a time, on a thread's scratch memory."""

from collections.abc import Callable, Iterator
from functools import partial
from math import inf
from typing import NamedTuple

from mmaemu.arithmetic.expressions import fma
from mmaemu.arithmetic.formats import Format
from mmaemu.arithmetic.softmax import (
    LANES,
    MOST_PARTS,
    WARP_KEYS,
    Softmax,
    larger,
    part_logarithm,
    part_weight,
    whole_logarithm,
)
from mmaemu.cpu.advance import Sums
from mmaemu.cpu.jit.codes import code_type, decode, encode
from mmaemu.cpu.jit.expressions import inline
from mmaemu.cpu.jit.function import Function
from mmaemu.cpu.jit.records import function_of
from mmaemu.cpu.jit.target import Target
from mmaemu.cpu.jit.values import F32, I32, U8, U32, Value
from mmaemu.plans.attention import MaskKind

WIDE, QUAD = F32.times(16), F32.times(LANES)
# A row's state is three quads: its largest score, its last shrink factor, and its lanes' sums.
TOP, SHRINK, SUMS, STATE_SIZE = range(0, 4 * QUAD.size, QUAD.size)
LOGARITHMS_SIZE = (MOST_PARTS + LANES) * F32.size  # for one row; each is stored as a quad


class Outputs(NamedTuple):
    """Some rows' states, and their float32 outputs so far."""

    rows: Value
    columns: Value
    states: Value
    chain: Sums
    earlier: Sums


class Weigh(NamedTuple):
    """Turn a tile's products into the codes of its weights, and make the rows ready for the second product.

    Floats are passed as their bits. The mask's and the weights' lines are as far apart as the products'.
    """

    outputs: Outputs
    products: Sums
    mask: Value
    weights: Value
    keys: Value
    seen: Value  # by the first row; each row sees one key more
    stretch: Value
    guarded: Value
    factor: Value
    excluded: Value


class Finish(NamedTuple):
    """Leave a part's results in its chain, and each row's logarithm at `logarithms`."""

    outputs: Outputs
    logarithms: Value
    scale: Value


class Combine(NamedTuple):
    """Turn the parts' results, which lie `part_size` apart, into codes. Those overwrite the start of each first row."""

    rows: Value
    columns: Value
    results: Sums
    part_size: Value
    parts: Value
    logarithms: Value


def write_start(target: Target) -> Function:
    f, given = function_of(target, Outputs)
    for row in f.range(0, given.rows):
        for field, value in ((TOP, -inf), (SHRINK, 0.0), (SUMS, 0.0)):
            f.store(f.constant(QUAD, value), given.states + row * STATE_SIZE + field)
        for at in _vectors(given.columns):
            for sums in (given.chain, given.earlier):
                f.store(f.constant(WIDE, 0.0), sums.at(row) + at)
    return f


def write_weigh(target: Target, softmax: Softmax, fmt: Format, mask: MaskKind) -> Function:
    f, given = function_of(target, Weigh)
    outputs, factor, keys = given.outputs, _float(given.factor), (given.keys + (WARP_KEYS - 1)) & -WARP_KEYS
    for row in f.range(0, outputs.rows):
        state, scores = outputs.states + row * STATE_SIZE, given.products.at(row)
        old_top, old_shrink = f.load(QUAD, state + TOP), f.load(QUAD, state + SHRINK)
        top = inline(larger, old_top, _score_row(given, row, keys, softmax, fmt, mask))
        shrink = inline(softmax.shrink, old_top, top, factor, given.guarded.differs(0))
        f.store(top, state + TOP)
        f.store(shrink, state + SHRINK)
        for key in f.range(0, keys, WIDE.lanes):
            weights = inline(softmax.weight, f.load(WIDE, scores + key * F32.size), _widened(top), factor)
            f.store(weights, scores + key * F32.size)
            f.store(encode(weights, fmt), given.weights + row * given.products.pitch + key * fmt.size)
        _add_weights(softmax, state + SUMS, shrink, scores, keys, given.stretch)
        for at in _vectors(outputs.columns):
            chain, earlier = outputs.chain.at(row) + at, outputs.earlier.at(row) + at
            if softmax.restarts:
                joined = inline(softmax.joined, f.load(WIDE, earlier), _widened(old_shrink), f.load(WIDE, chain))
                f.store(joined, earlier)
                f.store(f.constant(WIDE, 0.0), chain)
            else:
                f.store(inline(softmax.shrunk, f.load(WIDE, chain), _widened(shrink)), chain)
    return f


def write_finish(target: Target, softmax: Softmax) -> Function:
    f, (outputs, logarithms, scale) = function_of(target, Finish)
    for row in f.range(0, outputs.rows):
        top, shrink, sums = (f.load(QUAD, outputs.states + row * STATE_SIZE + at) for at in (TOP, SHRINK, SUMS))
        total = sums if softmax.summing == "warps" else _across_lanes(softmax, sums)
        f.store(inline(part_logarithm, top, total, _float(scale)), logarithms + row * LOGARITHMS_SIZE)
        reciprocal = _widened(inline(softmax.reciprocal, total))
        for at in _vectors(outputs.columns):
            earlier, chain = (f.load(WIDE, each.at(row) + at) for each in (outputs.earlier, outputs.chain))
            f.store(inline(softmax.result, earlier, _widened(shrink), chain, reciprocal), outputs.chain.at(row) + at)
    return f


def write_combine(target: Target, fmt: Format, combiners: int) -> Function:
    """With one combiner there is one part, which is only narrowed."""
    f, given = function_of(target, Combine)
    for row in f.range(0, given.rows):
        results, weights = given.results.at(row), given.logarithms + row * LOGARITHMS_SIZE
        if combiners > 1:
            _weigh_parts(weights, given.parts, combiners)
        for at in _vectors(given.columns):
            out = f.variable(f.constant(WIDE, 0.0) if combiners > 1 else f.load(WIDE, results + at))
            for part in f.range(0, given.parts) if combiners > 1 else ():
                result = f.load(WIDE, results + part * given.part_size + at)
                out.value = inline(fma, f.load(F32, weights + part * F32.size), result, out.value)
            f.store(encode(out.value, fmt), results + at // F32.size * fmt.size)
    return f


def _score_row(given: Weigh, row: Value, keys: Value, softmax: Softmax, fmt: Format, mask: MaskKind) -> Value:
    """Replace a row's products by its scores, and return the largest in every lane of a quad."""
    f, scores, biases = row.function, given.products.at(row), given.mask + row * given.products.pitch
    seen, top = (given.seen + row).min(given.keys), f.variable(f.constant(WIDE, -inf))
    lane = f.load(I32.times(WIDE.lanes), f.table(tuple(range(WIDE.lanes))))
    for key in f.range(0, keys, WIDE.lanes):
        bias = f.constant(WIDE, 0.0)
        if mask == "boolean":
            bias = f.load(U8.times(WIDE.lanes), biases + key).differs(0).select(bias, _float(given.excluded))
        elif mask:
            bias = decode(f.load(code_type(fmt, WIDE.lanes), biases + key * fmt.size), fmt)
        score = inline(softmax.score, f.load(WIDE, scores + key * F32.size), bias, _float(given.factor))
        score = (lane < (seen - key).to(I32)).select(score, -inf)
        f.store(score, scores + key * F32.size)
        top.value = inline(larger, score, top.value)
    return _folded(top.value, partial(inline, larger), LANES)


def _add_weights(softmax: Softmax, address: Value, shrink: Value, weights: Value, keys: Value, stretch: Value) -> None:
    f = address.function

    def pairs_at(key: Value) -> tuple[Value, Value]:
        eight = f.load(F32.times(2 * LANES), weights + key * F32.size)
        return eight.shuffle(eight, range(0, 2 * LANES, 2)), eight.shuffle(eight, range(1, 2 * LANES, 2))

    for start in f.range(0, keys, stretch):
        sums, factor = f.load(QUAD, address), start.equals(0).select(shrink, 1.0)
        first, second = pairs_at(start)
        added = f.variable(inline(softmax.open_sum, sums, factor, first) + second)
        for key in f.range(start + 2 * LANES, (start + stretch).min(keys), 2 * LANES):
            first, second = pairs_at(key)
            added.value = added.value + first + second
        total = _across_lanes(softmax, added.value) if softmax.summing == "warps" else added.value
        f.store(inline(softmax.close_sum, sums, factor, total), address)


def _weigh_parts(address: Value, parts: Value, combiners: int) -> None:
    """Replace a row's logarithms by its parts' weights."""
    f, dealt = address.function, F32.times(combiners)
    for part in f.range(parts, (parts + (combiners - 1)) & -combiners):
        f.store(f.constant(F32, -inf), address + part * F32.size)
    rounds = partial(f.range, address, address + parts * F32.size, dealt.size)
    tops, sums = f.variable(f.constant(dealt, -inf)), f.variable(f.constant(dealt, 0.0))
    for at in rounds():
        tops.value = inline(larger, tops.value, f.load(dealt, at))
    top = _folded(tops.value, partial(inline, larger), combiners)
    for at in rounds():
        sums.value += inline(part_weight, f.load(dealt, at), top)
    whole = inline(whole_logarithm, _folded(sums.value, Value.__add__, combiners), top)
    for at in rounds():
        f.store(inline(part_weight, f.load(dealt, at), whole), at)


def _folded(x: Value, join: Callable[[Value, Value], Value], lanes: int) -> Value:
    """Join the upper half to the lower until one value is left, and repeat that."""
    half = width = x.type.lanes
    while half := half // 2:
        x = join(x, x.shuffle(x, [lane ^ half for lane in range(width)]))
    return x.shuffle(x, [0] * lanes)


def _across_lanes(softmax: Softmax, sums: Value) -> Value:
    return inline(softmax.across_lanes, *(sums.shuffle(sums, [lane] * LANES) for lane in range(LANES)))


def _widened(quad: Value) -> Value:
    return quad.shuffle(quad, [0] * WIDE.lanes)


def _vectors(columns: Value) -> Iterator[Value]:
    return columns.function.range(0, columns * F32.size, WIDE.size)


def _float(bits: Value) -> Value:
    return bits.to(U32).view(F32)
