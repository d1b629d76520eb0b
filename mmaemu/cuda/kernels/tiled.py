"""Launching a kernel that builds on tiled.cuh."""

from dataclasses import replace
from typing import Any

from mmaemu.arithmetic.order import ceil_div
from mmaemu.cuda.launch import Operation, Program
from mmaemu.cuda.modules import Gpu
from mmaemu.cuda.structs import I64, INT, Repeated, Struct
from mmaemu.cuda.views import EXTENT, RESULT, SCRATCH, STRIDED, View
from mmaemu.plans.matmul import Shape

_TILES = Struct("Tiles", **dict.fromkeys(("a", "b", "c", "out"), Repeated(I64, 2)), m=INT, n=INT)
FIELDS = {"extent": EXTENT, **dict.fromkeys(("a", "b", "c", "out", "top", "left"), STRIDED), "tiles": _TILES}
SIDE = 64  # of a tile; kSide in the kernels


def counter(*strides: int) -> View:
    """No array: the address of an element is its index, weighted by `strides`. For a program with no scratch memory."""
    return View(SCRATCH, strides)


def at_tiles(view: View, down: bool = True, across: bool = True) -> View:
    """Where a matrix's tiles start. a is the same across, and b the same down."""
    *batch, row, column = view.strides
    return replace(view, strides=(*batch, row * SIDE * down, column * SIDE * across))


def over_tiles(operation: Operation, shape: Shape, size: int, gpu: Gpu, threads_each: int, shared_bytes: int, a: View,
               b: View, c: View | None, **fields: Any) -> Program:  # fmt: skip
    """`threads_each` threads for each tile of a row-major result of `size`-byte codes."""
    (*batch, m, n), out = shape, View.dense(RESULT, shape, size)
    inner = {"a": a.strides[-2:], "b": b.strides[-2:], "c": c.strides[-2:] if c else (), "out": out.strides[-2:]}
    fields |= {"a": at_tiles(a, across=False), "b": at_tiles(b, down=False), "c": c and at_tiles(c)}
    fields |= {"top": counter(*[0] * len(batch), SIDE, 0), "left": counter(*[0] * len(batch), 0, SIDE)}
    fields |= {"out": at_tiles(out), "tiles": inner | {"m": m, "n": n}}
    program = operation.over((*batch, ceil_div(m, SIDE), ceil_div(n, SIDE)), gpu, 0, threads_each, **fields)
    return Program(tuple(launch._replace(shared_bytes=shared_bytes) for launch in program.launches))
