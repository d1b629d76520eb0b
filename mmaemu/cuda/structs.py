"""A kernel's argument, described once: both its C++ declaration and its bytes come from one list of fields."""

import struct
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from mmaemu.arithmetic.formats import FP64, Format
from mmaemu.arithmetic.order import ceil_div

MOST_BYTES = 4096  # that every GPU takes as a kernel's arguments

Leaf = tuple[int, str, Any]  # a number's offset, its code in the `struct` module, and its value


class PerCall(NamedTuple):
    """Stands for a number that changes with each call: the call's input of this index, or its address, + `offset`."""

    input: int
    offset: int = 0


class Scalar:
    """A C++ type. Those that need a declaration get a header of their own, "generated/NAME.h"."""

    def __init__(self, name: str, code: str) -> None:
        self.name, self.code = name, code
        self.size = self.alignment = struct.calcsize(code)

    def member(self, name: str) -> str:
        return f"{self.name} {name};"

    def headers(self) -> dict[str, str]:
        return {}

    def leaves(self, value: Any, offset: int) -> Iterator[Leaf]:
        yield offset, self.code, value


INT, U32, I64, U8 = Scalar("int", "i"), Scalar("u32", "I"), Scalar("i64", "q"), Scalar("u8", "B")
FLOAT, DOUBLE, ADDRESS = Scalar("float", "f"), Scalar("double", "d"), Scalar("u8*", "Q")


class Enum(Scalar):
    """`members` gives the C++ name of each Python value that the kernel knows. Any other value is refused.

    C++ also gets `kNAMECount`, so that it can assert that it handles them all.
    """

    def __init__(self, name: str, members: Mapping[Any, str]) -> None:
        super().__init__(name, "i")
        self.members = members

    def headers(self) -> dict[str, str]:
        names = ", ".join([*self.members.values(), f"k{self.name}Count"])
        return {f"generated/{self.name}.h": f"enum {self.name} : int {{ {names} }};"}

    def leaves(self, value: Hashable, offset: int) -> Iterator[Leaf]:
        if value not in self.members:
            raise ValueError(f"the GPU kernels know no {self.name.lower()} like {value}; pass backend='cpu'")
        yield offset, self.code, list(self.members).index(value)


class Repeated(Scalar):
    """A C++ array. Items that a value lacks are all zero bytes."""

    def __init__(self, item: Scalar, count: int) -> None:
        self.item, self.count = item, count
        self.size, self.alignment = count * item.size, item.alignment

    def member(self, name: str) -> str:
        return self.item.member(f"{name}[{self.count}]")

    def headers(self) -> dict[str, str]:
        return self.item.headers()

    def leaves(self, value: Sequence[Any], offset: int) -> Iterator[Leaf]:
        if len(value) > self.count:
            raise ValueError(
                f"a GPU kernel takes at most {self.count} of {self.item.name}, not {len(value)}; pass backend='cpu'"
            )
        for index, item in enumerate(value):
            yield from self.item.leaves(item, offset + index * self.item.size)


class Argument(NamedTuple):
    """A packed struct: `pieces` are its fixed bytes, with a gap for each `PerCall` number."""

    packer: struct.Struct
    pieces: list[Any]
    gaps: tuple[tuple[int, int, int], ...]  # the index among the pieces, then the fields of PerCall


class Struct(Scalar):
    """A value is a dict with exactly these fields, or whatever `as_fields` turns into one."""

    def __init__(self, name: str, as_fields: Callable[[Any], Mapping[str, Any]] = dict, /, **fields: Scalar) -> None:
        self.name, self.as_fields, self.fields = name, as_fields, fields
        self.alignment = max(field.alignment for field in fields.values())
        self.offsets, end = {}, 0
        for key, field in fields.items():
            self.offsets[key] = ceil_div(end, field.alignment) * field.alignment
            end = self.offsets[key] + field.size
        self.size = ceil_div(end, self.alignment) * self.alignment

    def headers(self) -> dict[str, str]:
        needed = {name: text for field in self.fields.values() for name, text in field.headers().items()}
        lines = [
            *(f'#include "{name}"' for name in ("base.cuh", *needed)),
            f"struct {self.name} {{ {' '.join(field.member(key) for key, field in self.fields.items())} }};",
            f'static_assert(sizeof({self.name}) == {self.size}, "structs.py must lay it out as C++ does");',
        ]
        return needed | {f"generated/{self.name}.h": "\n".join(lines)}

    def leaves(self, value: Any, offset: int) -> Iterator[Leaf]:
        values = self.as_fields(value)
        if values.keys() != self.fields.keys():
            raise TypeError(f"{self.name} has the fields {list(self.fields)}; got {list(values)}")
        for key, field in self.fields.items():
            yield from field.leaves(values[key], offset + self.offsets[key])

    def literal(self, value: Any) -> str:
        """A C++ initialiser, for a struct of plain numbers and enums."""
        spelt = (
            f"{float(number).hex()}" if code in "fd" else str(int(number)) for _, code, number in self.leaves(value, 0)
        )
        casts = (f"({field.name}){number}" for field, number in zip(self.fields.values(), spelt, strict=True))
        return f"{{{', '.join(casts)}}}"

    def pack(self, value: Any) -> Argument:
        fixed, codes, end = bytearray(self.size), "=", 0
        pieces: list[Any] = []
        gaps = []
        for offset, code, number in self.leaves(value, 0):
            if isinstance(number, PerCall):
                pieces += [bytes(fixed[end:offset]), 0]
                gaps.append((len(pieces) - 1, *number))
                codes, end = f"{codes}{offset - end}s{code}", offset + struct.calcsize(code)
            else:
                struct.pack_into(f"={code}", fixed, offset, number)
        return Argument(struct.Struct(f"{codes}{self.size - end}s"), [*pieces, bytes(fixed[end:])], tuple(gaps))


def _format_fields(fmt: Format) -> dict[str, Any]:
    widths = ("size", "exponent_bits", "fraction_bits", "ignored_bits", "bias", "specials", "min_exponent")
    fields = {name: getattr(fmt, name) for name in widths} | {"is_signed": fmt.signed}
    if fmt == FP64:  # kernels read it with the hardware's own instructions, and these would not fit
        return fields | {"nan_code": 0, "largest": 0}
    return fields | {"nan_code": fmt.nan_code or 0, "largest": fmt.largest}


FORMAT = Struct(
    "Format",
    _format_fields,
    size=INT,
    is_signed=INT,
    exponent_bits=INT,
    fraction_bits=INT,
    ignored_bits=INT,
    bias=INT,
    specials=Enum("Specials", {"ieee": "kIeee", "nan": "kNanOnly", "fnuz": "kFnuz", "none": "kNoSpecials"}),
    min_exponent=INT,
    nan_code=U32,
    largest=FLOAT,
)
