"""`mmaemu diff`."""

from argparse import Namespace
from collections.abc import Callable
from math import prod

from mmaemu.arithmetic.formats import BY_DTYPE, Codes, Format, as_format
from mmaemu.arrays.host import Array, codes_of
from mmaemu.arrays.numpy_kind import stored_codes
from mmaemu.cli import containers
from mmaemu.cli.operands import converted, decoded
from mmaemu.cli.output import print_json
from mmaemu.testing.bitwise import compare, pieces, unlike


def diff(options: Namespace) -> int:
    names, named = (options.x, options.y), as_format(options.format) if options.format else None
    x, y = (containers.read(name, containers.OUTPUT, mapped=True).array for name in names)
    if named is None and (x.dtype.name not in BY_DTYPE or y.dtype.name not in BY_DTYPE):
        _require_same_items(x, y, names)
    dtypes = (named.dtype_name,) * 2 if named else (x.dtype.name, y.dtype.name)
    shapes, difference = (list(x.shape), list(y.shape)), None
    text = unlike(names, dtype=(dtypes[0], dtypes[1]), shape=shapes)
    if dtypes[0] != dtypes[1] and x.itemsize != y.itemsize:
        narrower = BY_DTYPE[min(x, y, key=lambda array: array.itemsize).dtype.name]
        text += f"\nIf one was widened before it was saved, add --format {narrower.name}."
    if not text:
        of_x, of_y = _reader(x, named, names[0]), _reader(y, named, names[1])
        pairs = ((of_x(ours), of_y(theirs)) for ours, theirs in pieces(stored_codes(x), stored_codes(y)))
        difference = compare(pairs, x.shape, BY_DTYPE.get(dtypes[0]))
        text = difference.text(names, labels=("", "against ")) if difference else ""
    if options.json:
        print_json(
            {"same": not text, "dtypes": dtypes, "shapes": shapes, "difference": difference and vars(difference)}
        )
    else:
        print(text or f"the same bits in all {prod(x.shape)} outputs: {dtypes[0]} {shapes[0]}")
    return int(bool(text))


def _require_same_items(x: Array, y: Array, names: tuple[str, str]) -> None:
    """Raw codes can be compared with their like. Against anything else, their format matters."""
    if x.dtype.name != y.dtype.name:
        raise ValueError(
            f"{names[0]} holds {x.dtype.name} and {names[1]} holds {y.dtype.name}; "
            "name the format of the raw codes with --format, such as e4m3 or bf16"
        )


def _reader(array: Array, fmt: Format | None, what: str) -> Callable[[Codes], Codes]:
    """From a piece of the array's own codes to those of `fmt`."""
    if fmt is None:
        return lambda codes: codes
    if (own := BY_DTYPE.get(array.dtype.name)) is None:
        return lambda codes: codes_of(decoded(codes, fmt, what, "--format"))
    return lambda codes: codes_of(converted(codes.view(own.dtype), fmt, what, "--format", None))
