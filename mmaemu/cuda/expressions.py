"""Formulas as CUDA C++. They use IEEE operations and tables alone, so every GPU gives the same bits."""

from collections.abc import Callable
from typing import Any

import numpy as np

from mmaemu.arithmetic.expressions import BOOL, F32, F64, I32, I64, U8, U16, U32, Engine, Expr, Lane
from mmaemu.runtime.floatmode import ieee_defaults

C_TYPES = {
    BOOL: "bool",
    U8: "unsigned char",
    U16: "unsigned short",
    U32: "unsigned",
    I32: "int",
    I64: "long long",
    F32: "float",
    F64: "double",
}
_SYMBOLS = {
    "add": "+",
    "subtract": "-",
    "multiply": "*",
    "bitwise_and": "&",
    "bitwise_or": "|",
    "bitwise_xor": "^",
    "left_shift": "<<",
    "right_shift": ">>",
    "less": "<",
    "less_equal": "<=",
    "equal": "==",
}
_WRAPPING = ("add", "subtract", "multiply", "left_shift")  # C++ defines their overflow only for unsigned types
_NEVER_FUSED = {"add": "add", "subtract": "sub", "multiply": "mul", "divide": "div", "sqrt": "sqrt", "fma": "maf"}
_FROM_BITS = {F32: "__uint_as_float", F64: "__longlong_as_double"}
_TO_BITS = {F32: "__float_as_uint", F64: "__double_as_longlong"}


def device_function(name: str, formula: Callable[..., Any], *lanes: Lane) -> str:
    """The text of a function with parameters of these types. A tuple of results goes to reference parameters."""
    engine = _Cpp()
    with ieee_defaults():
        result = formula(*(Expr(engine, lane, f"p{index}") for index, lane in enumerate(lanes)))
    parameters = [f"{C_TYPES[lane]} p{index}" for index, lane in enumerate(lanes)]
    if isinstance(result, Expr):
        returned, ending = C_TYPES[result.lane], [f"return {result.raw};"]
    else:
        returned, ending = "void", [f"r{index} = {each.raw};" for index, each in enumerate(result)]
        parameters += [f"{C_TYPES[each.lane]}& r{index}" for index, each in enumerate(result)]
    header = f"__device__ inline {returned} {name}({', '.join(parameters)}) {{"
    return "\n".join([header, *engine.lines, *ending, "}\n"])


class _Cpp(Engine):
    def __init__(self) -> None:
        self.lines: list[str] = []

    def constant(self, number: np.generic) -> str:
        bits = number.view(f"u{number.itemsize}")
        return f"{_FROM_BITS.get(number.dtype, f'({C_TYPES[number.dtype]})')}({int(bits):#x})"

    def apply(self, operation: str, result: Lane, *operands: Expr) -> str:
        lane, texts = operands[0].lane, [operand.raw for operand in operands]
        if operation == "where":
            return self._named(result, "{} ? {} : {}".format(*texts))
        if operation in ("view", "convert"):
            cast = (_FROM_BITS.get(result) or _TO_BITS.get(lane, "")) if operation == "view" else ""
            return self._named(result, f"{cast}({texts[0]})")
        if lane.kind == "f" and operation in _NEVER_FUSED:
            return self._named(result, f"__{'fd'[lane == F64]}{_NEVER_FUSED[operation]}_rn({', '.join(texts)})")
        if operation in ("floor", "rint"):
            return self._named(result, f"{operation}f({texts[0]})")
        if lane.kind == "i" and operation in _WRAPPING:
            texts[0] = f"(unsigned {C_TYPES[lane]}){texts[0]}"
        return self._named(result, f" {_SYMBOLS[operation]} ".join(texts))

    def look_up(self, table: tuple[int, ...], index: Expr) -> str:
        name = f"t{len(self.lines)}"
        self.lines.append(f"static const unsigned {name}[] = {{{', '.join(map(hex, table))}}};")
        return self._named(U32, f"{name}[{index.raw}]")

    def rarely(self, condition: Expr, chosen: Callable[[], Expr], otherwise: Expr) -> str:
        name = self._named(otherwise.lane, otherwise.raw)
        self.lines.append(f"if ({condition.raw}) {{")
        self.lines.append(f"{name} = {chosen().raw};\n}}")
        return name

    def _named(self, lane: Lane, text: str) -> str:
        name = f"v{len(self.lines)}"
        self.lines.append(f"{C_TYPES[lane]} {name} = ({C_TYPES[lane]})({text});")
        return name
