"""From files and flags to `matmul`'s arrays. What a file leaves open is asked for, never guessed."""

from argparse import Namespace

import numpy as np

from mmaemu.arithmetic.formats import BF16, BY_DTYPE, FP32, INPUT_FORMATS, Format, as_format
from mmaemu.arrays.host import Array, codes_of
from mmaemu.cli.containers import read
from mmaemu.ops.product import Product
from mmaemu.ops.quantize import quantize


def load_product(options: Namespace, acc: str | None) -> Product:
    """The arrays as the files have them: a vector stays a vector."""
    a, a_format, _ = _operand(options.a, "a", options.a_format or options.format, options.quantize)
    b, b_format, b_name = _operand(options.b, "b", options.b_format or options.format, options.quantize)
    transposed = _is_transposed(a, b, b_name, options.transpose_b)
    c = None if options.c is None else load(options.c, "c", acc, "--acc" if acc else None)
    scales = None
    if options.block_scales:
        roles = zip(options.block_scales, ("scale_a", "scale_b"), strict=True)
        of_a, of_b = (load(spec, role, options.scale_format, "--scale-format") for spec, role in roles)
        scales = of_a, _swapped(of_b) if transposed else of_b
    return Product(a, _swapped(b) if transposed else b, c, scales, (a_format, b_format))


def load(spec: str, role: str, named: str | None, flag: str | None) -> Array:
    array, _ = read(spec, role)
    return _in_format(array, as_format(named) if named else None, f"{role} ({spec})", flag, rounding=None)


def _operand(spec: str, role: str, named: str | None, rounding: bool) -> tuple[Array, Format, str]:
    array, name = read(spec, role)
    wanted, flag = as_format(named) if named else None, f"--format or --{role}-format"
    if wanted not in (None, *INPUT_FORMATS):
        raise ValueError(f"{flag} cannot be {wanted}; choose from {', '.join(map(str, INPUT_FORMATS))}")
    array = _in_format(array, wanted, f"{role} ({spec})", flag, rounding)
    fmt = wanted or BY_DTYPE[array.dtype.name]
    if fmt not in INPUT_FORMATS:
        raise ValueError(
            f"{role} ({spec}) holds {array.dtype.name}, which tensor cores do not multiply; name the format of its "
            f"values with {flag} (such as e4m3, bf16 or tf32), and add --quantize if they need rounding"
        )
    if not array.ndim:
        raise ValueError(f"{role} ({spec}) is a scalar; it needs at least one dimension")
    return array, fmt, name


def _in_format(array: Array, fmt: Format | None, what: str, flag: str | None, rounding: bool | None) -> Array:
    """Void and integer items are raw codes. Floating-point ones are values, which must survive the conversion."""
    if array.dtype.name not in BY_DTYPE:
        fmt = fmt or (BF16 if array.dtype == "V2" else None)  # the only two-byte type that np.save turns into void
        if fmt is None:
            remedy = f"name their format with {flag}" if flag else "save it as float32 or float16"
            raise ValueError(f"{what} holds raw {array.itemsize}-byte items of no stated format; {remedy}")
        if fmt.size != array.itemsize:
            raise ValueError(
                f"{what} holds {array.itemsize}-byte codes, but {fmt} has {fmt.size}-byte ones; "
                f"change {flag}, or save numbers in a floating-point dtype"
            )
        return codes_of(array).view(fmt.dtype)
    if fmt is None or (array.dtype == fmt.dtype and not (rounding and fmt.ignored_bits)):
        return array
    if rounding:
        return quantize(array, fmt)
    with np.errstate(all="ignore"):
        values = array.astype(np.float64 if array.itemsize == 8 else FP32.dtype)
        converted = values.astype(fmt.dtype)
        exact = (converted.astype(values.dtype) == values) | (np.isnan(values) & np.isnan(converted))
    if not exact.all():
        remedy = "add --quantize to round them" if rounding is False else f"check {flag}"
        raise ValueError(f"{what} holds values that {fmt} does not, such as {values[~exact][0]}; {remedy}")
    return converted


def _is_transposed(a: Array, b: Array, b_name: str, stated: bool | None) -> bool:
    if b.ndim < 2:
        return False
    as_is, swapped = (a.shape[-1] == size for size in b.shape[-2:])
    shapes = f"a is {list(a.shape)} and b is {list(b.shape)}"
    if not (swapped if stated else as_is):
        remedy = "drop --transpose-b" if as_is else "add --transpose-b for a weight stored as [N, K]"
        raise ValueError(f"{shapes}, so their K differ" + (f"; {remedy}" if as_is or swapped else ""))
    if stated is None and swapped and b.shape[-1] > 1 and b_name.endswith("weight"):
        raise ValueError(f"{shapes}, and weights are usually [N, K]; say --transpose-b or --no-transpose-b")
    return bool(stated)


def _swapped(array: Array) -> Array:
    return array.swapaxes(-1, -2) if array.ndim > 1 else array
