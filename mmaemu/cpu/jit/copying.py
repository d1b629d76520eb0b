"""Copying a rectangle of codes with any strides into contiguous rows. All data enters and leaves a task this way."""

from collections.abc import Iterator
from typing import NamedTuple

from mmaemu.cpu.jit.function import Function
from mmaemu.cpu.jit.records import function_of
from mmaemu.cpu.jit.target import Target
from mmaemu.cpu.jit.values import Type, Value, unsigned

SQUARE_BYTES = 16  # shuffles are cheapest within this much of a register


class Strided(NamedTuple):
    """A matrix of codes. Strides are in bytes."""

    address: Value
    row_stride: Value
    column_stride: Value


class Copy(NamedTuple):
    """Nothing is read outside the rectangle. The first `room` columns of each row of `out` may be overwritten."""

    out: Value
    pitch: Value
    source: Strided
    rows: Value
    columns: Value
    room: Value


def write_copy(target: Target, size: int, swapped: bool = False) -> Function:
    """The kernel that takes a Copy, for codes of `size` bytes. If they are `swapped`, it turns their bytes round."""
    f, (out, pitch, (source, row_stride, column_stride), rows, columns, room) = function_of(target, Copy)

    def read(type_: Type, address: Value) -> Value:
        return f.load(type_, address).intrinsic("bswap") if swapped else f.load(type_, address)

    code, side = unsigned(8 * size), SQUARE_BYTES // size
    vectors = [code.times(width // size) for width in sorted({target.vector_bytes, SQUARE_BYTES}, reverse=True)]

    for vector in vectors:
        with f.when(column_stride.equals(size) & (columns >= vector.lanes)):
            for row in f.range(0, rows):
                for column in _overlapping(columns, vector.lanes):
                    f.store(read(vector, source + row * row_stride + column * size), out + row * pitch + column * size)
            f.leave()
    with f.when(column_stride.equals(0) & (room >= side)):
        for row in f.range(0, rows):
            repeated = read(code, source + row * row_stride).repeat(side)
            for column in _overlapping(columns, side):
                f.store(repeated, out + row * pitch + column * size)
        f.leave()
    for vector in vectors:
        with f.when(row_stride.equals(size) & (rows >= vector.lanes) & (room >= side)):
            for column in _overlapping(columns, side):
                lines = [source + (column + index).min(columns - 1) * column_stride for index in range(side)]
                for row in _overlapping(rows, vector.lanes):
                    values = [read(vector, line + row * size) for line in lines]
                    _transpose(values, out + row * pitch + column * size, pitch)
            f.leave()

    repeats = row_stride.equals(0) & (room >= side)
    for row in f.range(0, repeats.select(rows.min(1), rows)):
        for column in f.range(0, columns):
            f.store(read(code, source + row * row_stride + column * column_stride), out + row * pitch + column * size)
    with f.when(repeats):
        for column in _overlapping(columns, side):
            first = f.load(code.times(side), out + column * size)
            for row in f.range(1, rows):
                f.store(first, out + row * pitch + column * size)
    return f


def _overlapping(length: Value, width: int) -> Iterator[Value]:
    """Where pieces of `width` start. The last is moved back, as far as it can be, to end at `length`."""
    last = (length - width).max(0)
    for start in length.function.range(0, length, width):
        yield start.min(last)


def _transpose(values: list[Value], out: Value, pitch: Value) -> None:
    """Takes a vector from each line. Interleaving the halves again and again transposes each square within them."""
    f, side, vector = out.function, len(values), values[0].type
    squares, half = range(0, vector.lanes, side), side // 2
    low = [square + lane + second for square in squares for lane in range(half) for second in (0, vector.lanes)]
    for _ in range(side.bit_length() - 1):
        values = [
            values[index].shuffle(values[index + half], [pick + offset for pick in low])
            for index in range(half)
            for offset in (0, half)
        ]
    for square in squares:
        for value in values:
            f.store(value.shuffle(value, range(square, square + side)), out)
            out += pitch
