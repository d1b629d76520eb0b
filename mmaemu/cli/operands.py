"""From files and flags to `matmul`'s arrays. What a file leaves open is asked for, never guessed."""

import os
from argparse import Namespace

import numpy as np

from mmaemu.arithmetic.formats import BY_DTYPE, E5M2, FP32, FP64, INPUT_FORMATS, UNIT_INPUTS, Format, as_format
from mmaemu.arrays.host import Array, codes_of
from mmaemu.cli.containers import read
from mmaemu.ops.product import Product
from mmaemu.ops.quantize import quantize

# The arrays that change a result, though no positional argument asks for them, and how each is passed.
_OPTIONAL = {
    "c": "pass it with --c",
    "scale_a": "pass it with --scale-a or --block-scales",
    "scale_b": "pass it with --scale-b or --block-scales",
    "scale_result": "pass it with --scale-result",
    "bias": "pass it with --bias",
}


def input_specs(options: Namespace) -> dict[str, str]:
    """Each FILE or FILE:NAME on the command line, by its role."""
    specs = {role: getattr(options, role, None) for role in ("a", "b", "observed", *_OPTIONAL)}
    files = {role: spec for role, spec in specs.items() if spec is not None}
    files = {role: spec for role, spec in files.items() if not role.startswith("scale") or as_number(spec) is None}
    return files | dict(zip(_block_roles(options), options.block_scales or (), strict=False))


def as_number(spec: str) -> float | None:
    """A scale may be written out, unless a file has that name."""
    try:
        return None if os.path.exists(spec) else float(spec)
    except ValueError:
        return None


def _block_roles(options: Namespace) -> tuple[str, str]:
    """Block scales are the operands' only scales, unless tensor scales come with them."""
    alone = getattr(options, "scale_a", None) is None and getattr(options, "scale_b", None) is None
    return ("scale_a", "scale_b") if alone else ("block_a", "block_b")


class Inputs:
    """The arrays that a command line names."""

    def __init__(self, options: Namespace) -> None:
        self.options, self.specs = options, input_specs(options)
        if both := sorted({*options.values} & {*options.codes}):
            raise ValueError(f"{both[0]} is in both --values and --codes; it can be only one")
        self.stored = {role: read(spec, role) for role, spec in self.specs.items()}
        self._require_nothing_overlooked()

    def product(self, acc: str | None) -> Product:
        """The arrays as the files have them: a vector stays a vector."""
        options = self.options
        (a, a_format), (b, b_format) = self._operand("a", options.a_format), self._operand("b", options.b_format)
        _require_one_orientation(a, b, self.stored["b"].name, options.transpose_b)
        c = None if options.c is None else self.load("c", acc, "--acc" if acc else None)
        scales = None
        if options.block_scales:
            of_a, of_b = (self.load(role, options.scale_format, "--scale-format") for role in _block_roles(options))
            scales = of_a, self.like_b(of_b)
        return Product(a, _swapped(b) if options.transpose_b else b, c, scales, (a_format, b_format))

    def like_b(self, scales: Array) -> Array:
        """b's scales lie as b does, unless they are swizzled."""
        return _swapped(scales) if self.options.transpose_b and not getattr(self.options, "swizzled", None) else scales

    def load(self, role: str, named: str | None, flag: str | None) -> Array:
        """The array in the format `named`, which `flag` sets. Values must survive that, unless they may be rounded."""
        array, fmt, what = self.stored[role].array, as_format(named) if named else None, self._what(role)
        rounding = self.options.quantize if role in ("a", "b") else None
        if array.dtype.name not in BY_DTYPE:
            if self._holds_codes(role, fmt, bool(rounding)):
                return decoded(array, fmt, what, flag)
            array, fmt = array.astype(np.float64), fmt or (FP32 if role == "c" else None)
        elif role in self.options.codes:
            raise ValueError(f"{what} holds {array.dtype.name} values, not raw codes; leave it out of --codes")
        return array if fmt is None else converted(array, fmt, what, flag, rounding)

    def _operand(self, role: str, own_format: str | None) -> tuple[Array, Format]:
        named, flag = own_format or self.options.format, f"--format or --{role}-format"
        wanted = as_format(named) if named else None
        if wanted not in (None, *UNIT_INPUTS):
            raise ValueError(f"{flag} cannot be {wanted}; choose from {', '.join(map(str, UNIT_INPUTS))}")
        array = self.load(role, named, flag)
        fmt = wanted or BY_DTYPE[array.dtype.name]
        if wanted is None and fmt not in INPUT_FORMATS:
            raise ValueError(
                f"{self._what(role)} holds {self.stored[role].array.dtype.name}, which tensor cores do not multiply; "
                f"name the format of its values with {flag} (such as e4m3, bf16 or tf32), and add --quantize if they "
                "need rounding"
            )
        if not array.ndim:
            raise ValueError(f"{self._what(role)} is a scalar; it needs at least one dimension")
        return array, fmt

    def _holds_codes(self, role: str, fmt: Format | None, rounding: bool) -> bool:
        """Whether integer or void items are bit patterns. Integers could be numbers too, where rounded or added."""
        dtype, what = self.stored[role].array.dtype, self._what(role)
        if role in self.options.codes:
            return True
        if dtype.kind == "V":
            # np.save does not write E5M2 as void, so these bytes are more likely another format, to be rounded.
            if role in self.options.values or (rounding and fmt is E5M2):
                raise ValueError(
                    f"{what} holds raw bytes, whose values are unknown; save them as float32, "
                    f"or if they are already in the operand's format, say --codes {role}"
                )
            return True
        if role in self.options.values:
            return False
        if not (rounding or role == "c"):
            return True
        if dtype.itemsize == 8:  # no format has codes so wide
            return False
        raise ValueError(
            f"{what} holds {dtype.name}; say --values {role} if these are numbers, or --codes {role} for bit patterns"
        )

    def _require_nothing_overlooked(self) -> None:
        """A file that is given whole may be a whole case, so a `c` or a `bias` in it is not passed over in silence."""
        taken = {(each.path.resolve(), each.name) for each in self.stored.values()}
        for each in self.stored.values():
            for name, remedy in _OPTIONAL.items():
                passed = name in self.stored or getattr(self.options, name, None) is not None
                if name in each.offered and not passed and (each.path.resolve(), name) not in taken:
                    remedy = (
                        remedy
                        if hasattr(self.options, name)
                        else "this command has no scale but --block-scales, and no bias"
                    )
                    raise ValueError(
                        f"{each.path} also holds {name!r}, which would be ignored; {remedy}, "
                        f"or leave it out by naming the arrays you want, as in {each.path}:{each.name}"
                    )

    def _what(self, role: str) -> str:
        return f"{role} ({self.specs[role]})"


def decoded(codes: Array, fmt: Format | None, what: str, flag: str | None) -> Array:
    if fmt is None:
        remedy = f"name their format with {flag}" if flag else "save it as float32 or float16"
        raise ValueError(f"{what} holds raw {codes.itemsize}-byte items of no stated format; {remedy}")
    if fmt.size != codes.itemsize:
        raise ValueError(
            f"{what} holds {codes.itemsize}-byte codes, but {fmt} has {fmt.size}-byte ones; "
            f"change {flag}, or save numbers in a floating-point dtype"
        )
    return codes_of(codes).view(fmt.dtype)


def converted(array: Array, fmt: Format, what: str, flag: str | None, rounding: bool | None) -> Array:
    """`rounding` is None where it cannot be asked for."""
    if array.dtype == fmt.dtype and not (rounding and fmt.ignored_bits):
        return array
    if rounding and fmt != FP64:
        return quantize(array, fmt)
    with np.errstate(all="ignore"):
        values = array.astype(np.float64 if array.itemsize == 8 else FP32.dtype)
        converted = values.astype(fmt.dtype)
        exact = (converted.astype(values.dtype) == values) | (np.isnan(values) & np.isnan(converted))
    if not exact.all():
        remedy = "add --quantize to round them" if rounding is False else f"check {flag or 'the file'}"
        raise ValueError(f"{what} holds values that {fmt} does not, such as {values[~exact][0]}; {remedy}")
    return converted


def _require_one_orientation(a: Array, b: Array, b_name: str, stated: bool | None) -> None:
    if b.ndim < 2:
        return
    as_is, swapped = (a.shape[-1] == size for size in b.shape[-2:])
    shapes = f"a is {list(a.shape)} and b is {list(b.shape)}"
    if not (swapped if stated else as_is):
        remedy = "drop --transpose-b" if as_is else "add --transpose-b for a weight stored as [N, K]"
        raise ValueError(f"{shapes}, so their K differ" + (f"; {remedy}" if as_is or swapped else ""))
    if stated is None and swapped and b.shape[-1] > 1 and b_name.endswith("weight"):
        raise ValueError(f"{shapes}, and weights are usually [N, K]; say --transpose-b or --no-transpose-b")


def _swapped(array: Array) -> Array:
    return array.swapaxes(-1, -2) if array.ndim > 1 else array
