"""Turning a match into the call that gives its output again."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from mmaemu.arithmetic.formats import FP32, Format, as_format

if TYPE_CHECKING:
    from mmaemu.analysis.matches import Match


@dataclass(frozen=True)
class Given:
    """What all the calls of one `identify` share."""

    arrays: tuple[str, ...] = ()  # the names of those beyond a and b
    options: Mapping[str, Any] = field(default_factory=dict, hash=False)  # such as in_format
    out: Format = FP32
    scale: float | None = None
    scaled: bool = False  # whether the library's call is scaled_mm, not mm
    loses_bits: bool = False  # whether the operands are float32 values that tf32 does not hold
    torch: bool = False
    custom: Mapping[tuple[str, str], Any] = field(default_factory=dict, hash=False)  # by option and name


def options_of(match: "Match") -> dict[str, Any]:
    given = match.given
    options: dict[str, Any] = {"preset": match.preset}
    if match.recipe:
        options |= {"recipe": match.recipe, "use_fast_accum": match.use_fast_accum, "out_dtype": given.out.dtype_name}
    else:
        acc_dtype = None if match.acc_dtype == FP32.dtype_name else match.acc_dtype
        options |= {"promote_every": match.promote_every, "acc_dtype": acc_dtype}
    options |= {"split_k": match.split_k, **({} if match.triton_fp16 else given.options)}
    own = {option: value for (option, name), value in given.custom.items() if options.get(option) == name}
    return {name: value for name, value in (options | own).items() if value is not None}


def source_of(match: "Match") -> str:
    given, operands = match.given, "a, b"
    if match.triton_fp16:
        formats = [f"{name}={value!r}" for name, value in given.options.items()]
        operands = f"*mmaemu.analysis.triton_fp16({', '.join([operands, *formats])})"
    elif match.rounding:
        operands = ", ".join(f"mmaemu.quantize({role}, 'tf32', rounding={match.rounding!r})" for role in "ab")
    function = "matmul" if match.recipe is None else "scaled_mm" if given.scaled else "mm"
    arrays = [f"{name}={name}" for name in given.arrays if name != "bias" or match.recipe]
    own = {option for option, name in given.custom if getattr(match, option) == name}
    options = [f"{name}={name if name in own else repr(value)}" for name, value in options_of(match).items()]
    call = f"mmaemu.{function}({', '.join([operands, *arrays, *options])})"
    return call if match.recipe else _finished(call, as_format(match.acc_dtype), given)


def _finished(call: str, held_as: Format, given: Given) -> str:
    """`matmul` has no scale, bias or out_dtype."""

    def cast(source: str, fmt: Format) -> str:
        if fmt.size == 1:  # libraries saturate here, and the array's own cast does not
            return f"mmaemu.quantize({source}, {fmt.name!r})"
        return f"{source}.to(torch.{fmt.dtype_name})" if given.torch else f"{source}.astype({fmt.dtype_name!r})"

    if given.scale is not None:
        call, held_as = f"({call if held_as == FP32 else cast(call, FP32)} * {given.scale!r} + 0)", FP32
    if "bias" in given.arrays:
        call = f"({call} + {cast('bias', FP32)})"
    return call if held_as == given.out else cast(call, given.out)
