"""Named records of 64-bit words, as a kernel's parameters and as tables in memory.

A record is a NamedTuple whose fields are words or other records. Python fills one with integers, and a kernel sees
the same names holding Values, so a record that both use is generic in `Word`.
"""

import ctypes
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any, Generic, TypeVar, cast, get_origin, get_type_hints

from mmaemu.cpu.jit.function import Function, flattened
from mmaemu.cpu.jit.target import Target
from mmaemu.cpu.jit.values import I64, Operand, Value

Word = TypeVar("Word")
Record = TypeVar("Record")


def function_of(target: Target, kind: type[Record]) -> tuple[Function, Record]:
    """A new Function whose parameters are the words of one record, and that record. `Function.call` passes one."""
    f = Function(target, _words_in(cast(Any, kind)))
    return f, _assembled(kind, iter(f.parameters))


class Table:
    """Records and integers in a row, for a kernel to read. A Table among them stands for its address."""

    address: int

    def __init__(self, records: Iterable[Any]) -> None:
        self._entries = list(flattened(records))  # keeps the tables among them alive
        words = [entry.address if isinstance(entry, Table) else entry for entry in self._entries]
        self.words = (ctypes.c_int64 * len(words))(*words)
        self.address = ctypes.addressof(self.words)


class Stored(Generic[Record]):
    """A kernel's view of a Table of one kind of record. The kind `Value` stands for plain words.

    A field is loaded at each use, which is cheaper than keeping it across calls.
    """

    def __init__(self, address: Value, kind: type[Record]) -> None:
        self._address = address
        self._kind: Any = kind

    def __getitem__(self, index: Operand) -> Record:
        f = self._address.function
        return cast(Record, _read(self._address + f.integer(index) * (_words_in(self._kind) * I64.size), self._kind))

    def first(self, count: Value) -> Iterator[Record]:
        """A loop over the first `count` records."""
        return (self[index] for index in count.function.range(0, count))


class _Fields:
    def __init__(self, address: Value, kind: Any) -> None:
        self._address, self._kind = address, kind

    def __getattr__(self, name: str) -> Any:
        return _read(field_address(self._address, self._kind, name), _fields(self._kind)[name])


def field_address(record: Value, kind: Any, name: str) -> Value:
    fields = _fields(kind)
    earlier = list(fields.values())[: list(fields).index(name)]
    return record + sum(map(_words_in, earlier)) * I64.size


def _read(address: Value, kind: Any) -> Any:
    return _Fields(address, kind) if _fields(kind) else address.function.load(I64, address)


def _assembled(kind: Any, words: Iterator[Value]) -> Any:
    return kind(*(_assembled(field, words) for field in _fields(kind).values())) if _fields(kind) else next(words)


@cache
def _words_in(kind: Any) -> int:
    return sum(map(_words_in, _fields(kind).values())) or 1


@cache
def _fields(kind: Any) -> dict[str, Any]:
    """The kind of each field of a record. A word has none."""
    kind = get_origin(kind) or kind
    return get_type_hints(kind) if hasattr(kind, "_fields") else {}
