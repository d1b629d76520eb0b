"""Triton's compiler turns `x + tl.dot(a, b)` into `tl.dot(a, b, x)`, which has other bits.

It does so where the dot starts from a constant zero and the addition is its only use. The interpreter runs line by
line, so such a dot waits until its first use. Whether a loop lies between them is read from the kernel's source.
"""

import ast
import linecache
import sys
from collections.abc import Iterator
from functools import cache
from types import FrameType
from typing import Any, NamedTuple

import triton.language as tl
from triton.runtime import interpreter

from mmaemu.arrays.host import Array
from mmaemu.errors import NotReproducibleError
from mmaemu.triton.dots import Dot

_READ_AT_RUN_TIME = {"load", "program_id", "num_programs"}
_STATE_IT = "write tl.dot(a, b, x) for one chain through x, or give the dot an accumulator that is loaded or computed"


class Statement(NamedTuple):
    """A loop or a branch that the compiled kernel has, unless its bounds are constants that let it run only once."""

    node: ast.stmt
    has_constant_bounds: bool


class PendingDot(interpreter.TensorHandle):  # type: ignore[misc]
    """The result of a dot from zero, computed when it is first read."""

    def __init__(self, dot: Dot, zeros: Any) -> None:
        self.dtype, self.attr = zeros.dtype.scalar, dict[str, Any]()
        self._dot, self._zeros, self._within = dot, zeros, enclosing_statements()
        self._result: Array | None = None
        self._is_folded = False

    @property
    def data(self) -> Array:
        if self._is_folded:
            raise NotReproducibleError(
                f"a tl.dot's result is added to something and then used again, which mmaemu cannot follow; {_STATE_IT}"
            )
        if self._result is None:
            self._result = self._dot.onto(self._zeros.data)
        return self._result

    def folds_here(self) -> bool:
        """Whether an addition at the kernel's present line would join the dot's chain."""
        if self._result is not None or self._is_folded:
            return False
        entered, left = self._within - self._zeros.attr["zeros_within"], self._within - enclosing_statements()
        if not all(statement.has_constant_bounds for statement in entered | left):
            return False
        # A loop that was both entered and left around a dot from zero has run once, and the compiler removes it.
        if entered != left:
            raise NotReproducibleError(
                f"whether Triton adds this tl.dot within its chain depends on how often a loop runs; {_STATE_IT}"
            )
        return True

    def folded(self, addend: Array) -> Array:
        self._is_folded = True
        return self._dot.onto(addend)


def enclosing_statements() -> frozenset[Statement]:
    """The loops and run-time branches around the kernel's present line, in each function that it is within."""
    found = set()
    for frame in _kernel_frames():
        function, nodes = _around(frame.f_code.co_filename, frame.f_lineno)
        for node in nodes:
            header = node.iter if isinstance(node, ast.For) else node.test
            constant = not isinstance(node, ast.While) and not _varies(header, function, frame, set())
            unrolled = isinstance(node, ast.If) or "static_range" in ast.unparse(header)
            if not (constant and unrolled):
                found.add(Statement(node, constant))
    return frozenset(found)


def _kernel_frames() -> Iterator[FrameType]:
    """The interpreter calls each function of a kernel itself, from a `__call__`."""
    frame: FrameType | None = sys._getframe()
    while frame and (caller := frame.f_back):
        if caller.f_code.co_filename == interpreter.__file__ and caller.f_code.co_name == "__call__":
            if frame.f_code.co_filename != interpreter.__file__:
                yield frame
            if isinstance(caller.f_locals["self"], interpreter.GridExecutor):
                return
        frame = caller


@cache
def _around(file: str, line: int) -> tuple[ast.FunctionDef | None, list[ast.For | ast.While | ast.If]]:
    """The innermost function that holds this line, and its statements that do."""
    holders = [
        node
        for node in ast.walk(_parsed(file))
        if isinstance(node, ast.stmt) and node.lineno <= line <= (node.end_lineno or 0)
    ]
    function = next((node for node in reversed(holders) if isinstance(node, ast.FunctionDef)), None)
    inside = holders[holders.index(function) :] if function else []
    return function, [node for node in inside if isinstance(node, ast.For | ast.While | ast.If)]


@cache
def _parsed(file: str) -> ast.Module:
    return ast.parse("".join(linecache.getlines(file)))


def _varies(expression: ast.AST, function: ast.FunctionDef | None, frame: FrameType, seen: set[str]) -> bool:
    """Whether a value depends on memory or on an argument. The interpreter makes tensors of assigned constants too."""
    assert function is not None
    for node in ast.walk(expression):
        if isinstance(node, ast.Attribute) and node.attr in _READ_AT_RUN_TIME:
            return True
        if isinstance(node, ast.Name) and node.id not in seen:
            seen.add(node.id)
            is_argument = any(argument.arg == node.id for argument in function.args.args)
            if is_argument and isinstance(frame.f_locals.get(node.id), tl.tensor):
                return True
            if any(_varies(value, function, frame, seen) for value in _assigned(function, node.id)):
                return True
    return False


@cache
def _assigned(function: ast.FunctionDef, name: str) -> list[ast.AST]:
    def stores(node: ast.AST) -> bool:
        return any(
            isinstance(each, ast.Name) and each.id == name and isinstance(each.ctx, ast.Store)
            for each in ast.walk(node)
        )

    assignments = (node for node in ast.walk(function) if isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign))
    loops = (node.iter for node in ast.walk(function) if isinstance(node, ast.For) and stores(node.target))
    return [*(node.value for node in assignments if node.value and stores(node)), *loops]
