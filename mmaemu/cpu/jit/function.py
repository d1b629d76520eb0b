"""One LLVM function being written: memory, variables and control flow.

Addresses are plain 64-bit integers. Python's own loops and `if` run while the function is written; `Function.range`,
`Function.when` and their like become loops and branches in it.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any

from mmaemu.cpu.jit.target import Target
from mmaemu.cpu.jit.values import BOOL, I64, U32, Displaced, Operand, Type, Value


class Function:
    """Takes 64-bit integers and returns one."""

    def __init__(self, target: Target, parameters: int) -> None:
        self.target = target
        self.parameters = [Value(self, I64, f"%p{index}") for index in range(parameters)]
        self._numbers = count()
        self._declarations: dict[str, None] = {}
        self._tables: dict[tuple[int, ...], int] = {}
        self._stack: list[str] = []
        self._body: list[str] = []

    def source(self, name: str) -> str:
        header = f"define i64 @{name}({', '.join(map(str, self.parameters))}) nounwind {{"
        return "\n".join([*self._declarations, header, *self._stack, *self._body, "ret i64 0", "}"])

    def emit(self, type_: Type, instruction: str) -> Value:
        name = f"%v{next(self._numbers)}"
        self._body.append(f"{name} = {instruction}")
        return Value(self, type_, name)

    def do(self, instruction: str) -> None:
        self._body.append(instruction)

    def constant(self, type_: Type, number: float) -> Value:
        return Value(self, type_, type_.literal(number))

    def integer(self, number: Operand) -> Value:
        return number if isinstance(number, Value) else Displaced(self, None, int(number))

    def intrinsic(self, name: str, result: Type, *arguments: Value) -> Value:
        return self.emit(result, self._call_of(name, str(result), [str(argument) for argument in arguments]))

    def procedure(self, name: str, *arguments: str) -> None:
        """Call an intrinsic that returns nothing."""
        self.do(self._call_of(name, "void", list(arguments)))

    def call(self, address: Value, *arguments: "Operand | tuple[Any, ...]") -> Value:
        """Call another compiled Function. A record stands for its words."""
        listed = ", ".join(str(self.integer(argument)) for argument in flattened(arguments))
        return self.emit(I64, f"call i64 {self.pointer(address).removeprefix('ptr ')}({listed})")

    def pointer(self, address: Value) -> str:
        base, offset = Displaced.parts(address)
        pointer = "null" if base is None else self.emit(I64, f"inttoptr {base} to ptr").name
        if offset:
            pointer = self.emit(I64, f"getelementptr i8, ptr {pointer}, i64 {offset}").name
        return f"ptr {pointer}"

    def load(self, type_: Type, address: Value) -> Value:
        return self.emit(type_, f"load {type_}, {self.pointer(address)}, align 1")

    def store(self, value: Value, address: Value) -> None:
        self.do(f"store {value}, {self.pointer(address)}, align 1")

    def gather(self, lane: Type, address: Value, index: Value) -> Value:
        """The elements numbered `index`, a signed scalar or vector, of the array at `address`."""
        lanes = index.type.lanes
        pointers = self.emit(I64, f"getelementptr {lane}, {self.pointer(address)}, {index}").name
        if lanes == 1:
            return self.emit(lane, f"load {lane}, ptr {pointers}, align 1")
        result, name = lane.times(lanes), f"masked.gather.{lane.times(lanes).suffix}.v{lanes}p0"
        arguments = [
            f"<{lanes} x ptr> {pointers}",
            "i32 1",
            str(self.constant(BOOL.times(lanes), 1)),
            f"{result} poison",
        ]
        return self.emit(result, self._call_of(name, str(result), arguments))

    def table(self, words: tuple[int, ...]) -> Value:
        """The address of a constant array of 32-bit words."""
        name = f"@t{self._tables.setdefault(words, len(self._tables))}"
        entries = ", ".join(str(self.constant(U32, word)) for word in words)
        self._declarations[f"{name} = private constant [{len(words)} x i32] [{entries}]"] = None
        return self.emit(I64, f"ptrtoint ptr {name} to i64")

    def prefetch(self, address: Value) -> None:
        """Start moving a line toward the second-level cache. Any address is allowed."""
        self.procedure("prefetch.p0", self.pointer(address), *(str(self.constant(U32, flag)) for flag in (0, 2, 1)))

    def load_shared(self, address: Value) -> Value:
        """Read a counter that other threads write, and see all that they wrote before it."""
        return self.emit(I64, f"load atomic i64, {self.pointer(address)} acquire, align 8")

    def increment_shared(self, address: Value) -> Value:
        """Add one to such a counter, and return what it held."""
        return self.emit(I64, f"atomicrmw add {self.pointer(address)}, i64 1 acq_rel")

    def slot(self, type_: Type, length: int = 1) -> str:
        name = f"%s{next(self._numbers)}"
        self._stack.append(f"{name} = alloca {type_}, i32 {length}, align {self.target.vector_bytes}")
        return f"ptr {name}"

    def array(self, type_: Type, length: int) -> Value:
        """The address of room on the stack."""
        return self.emit(I64, f"ptrtoint {self.slot(type_, length)} to i64")

    def variable(self, initial: Operand) -> "Variable":
        return Variable(self.integer(initial))

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        body, after = self._labels(2)
        self.do(f"br {condition}, label %{body}, label %{after}\n{body}:")
        yield
        self.do(f"br label %{after}\n{after}:")

    def either(self, condition: Value) -> Iterator[bool]:
        """Yields True while the branch for a true condition is written, then False for the other."""
        *branches, after = self._labels(3)
        self.do(f"br {condition}, label %{branches[0]}, label %{branches[1]}")
        for label, holds in zip(branches, (True, False), strict=True):
            self.do(f"{label}:")
            yield holds
            self.do(f"br label %{after}")
        self.do(f"{after}:")

    @contextmanager
    def repeat_while(self, condition: Callable[[], Value]) -> Iterator[None]:
        test, body, after = self._labels(3)
        self.do(f"br label %{test}\n{test}:")
        self.do(f"br {condition()}, label %{body}, label %{after}\n{body}:")
        yield
        self.do(f"br label %{test}\n{after}:")

    def range(self, start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Value]:
        """Yields the counter once, while the loop's body is written."""
        counter = self.variable(start)
        with self.repeat_while(lambda: counter.value < stop):
            index = counter.value
            yield index
            counter.value = index + step

    def unrolled(self, length: int, factor: int) -> Iterator[Value]:
        """Count to `length`, writing the body up to `factor` times in a row."""
        looped = length - length % factor if length >= 2 * factor else 0
        if looped:
            for start in self.range(0, looped, factor):
                yield from (Displaced(self, start, offset) for offset in range(factor))
        yield from map(self.integer, range(looped, length))

    def leave(self, result: Operand = 0) -> None:
        self.do(f"ret {self.integer(result)}\n{self._labels(1)[0]}:")

    def _labels(self, how_many: int) -> list[str]:
        return [f"b{next(self._numbers)}" for _ in range(how_many)]

    def _call_of(self, name: str, result: str, arguments: list[str]) -> str:
        types = (text[: text.index(">") + 1] if text[0] == "<" else text.split()[0] for text in arguments)
        self._declarations[f"declare {result} @llvm.{name}({', '.join(types)})"] = None
        return f"call {result} @llvm.{name}({', '.join(arguments)})"


def flattened(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        yield from flattened(item) if isinstance(item, tuple) else (item,)


class Variable:
    """A value that loops and branches may replace. LLVM keeps it in registers."""

    def __init__(self, initial: Value) -> None:
        self._initial, self._slot = initial, initial.function.slot(initial.type)
        self.value = initial

    @property
    def value(self) -> Value:
        type_ = self._initial.type
        return self._initial.function.emit(type_, f"load {type_}, {self._slot}, align 1")

    @value.setter
    def value(self, new: Operand) -> None:
        self._initial.function.do(f"store {self._initial.like(new)}, {self._slot}, align 1")
