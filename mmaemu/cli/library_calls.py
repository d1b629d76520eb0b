"""The flags that make `mmaemu matmul` a library's call, and those that `mmaemu identify` shares with it."""

from argparse import Namespace
from typing import Any

import numpy as np

from mmaemu.arithmetic.formats import BY_DTYPE, FP32, SCALE_FORMATS
from mmaemu.arrays.host import Array
from mmaemu.cli.operands import Inputs, as_number, converted
from mmaemu.library import SplitTable, mm, scaled_mm
from mmaemu.ops.product import Product

_CHOOSING = ("recipe", "scale_a", "scale_b", "bias")
_ONLY_SCALED = ("scale_a", "scale_b", "scale_result", "block_scales", "scale_format", "scaling", "swizzled")
_OF_ANY_LIBRARY = ("out_format", "workspace", "split_table", "rows")
_ONLY_LIBRARY = (*_OF_ANY_LIBRARY, "layout", "fast_accum", "scale_result", "scaling", "swizzled")
_ONLY_MATMUL = ("c", "acc", "promote_every", "sparse")


def is_library_call(options: Namespace) -> bool:
    """A library adds in another order than the bare instruction does, so no flag switches to it in passing."""
    chosen = _flags(options, _CHOOSING)
    needing = _flags(options, _ONLY_LIBRARY) + ["--split-k auto"] * (options.split_k == "auto")
    if needing and not chosen:
        raise ValueError(f"{needing[0]} belongs to a library's call; say which with --recipe, as in --recipe cublas")
    if chosen and (foreign := _flags(options, _ONLY_MATMUL)):
        raise ValueError(f"{chosen[0]} asks for a library's call, which has no {foreign[0]}; leave one of them out")
    if options.split_table and options.split_k is not None:
        raise ValueError("--split-table and --split-k both say how K is split; leave one of them out")
    return bool(chosen)


def multiply(inputs: Inputs) -> Array:
    options, product = inputs.options, inputs.product(acc=None)
    split_k = SplitTable.load(options.split_table) if options.split_table else options.split_k
    shared = {
        "out_dtype": options.out_format,
        "preset": options.preset,
        "recipe": options.recipe or "cublas",
        "split_k": "auto" if split_k is None else split_k,
        "workspace": options.workspace and options.workspace << 20,
        "in_format": product.in_format,
        "backend": options.backend,
        "rows": options.rows,
    }
    if product.in_format[0].size == 1:
        if options.layout:
            raise ValueError(f"--layout is for 16-bit and tf32 operands, not {product.in_format[0]}; leave it out")
        return scaled_mm(
            product.a, product.b, use_fast_accum=options.fast_accum, **arguments(inputs, product), **shared
        )
    if foreign := _flags(options, (*_ONLY_SCALED, "fast_accum")):
        raise ValueError(f"{foreign[0]} is for FP8, FP6 and FP4 operands, not {product.in_format[0]}; leave it out")
    return mm(product.a, product.b, layout=options.layout, **arguments(inputs, product), **shared)


def wants_library(options: Namespace) -> bool:
    """For `identify`."""
    return bool(_flags(options, (*_CHOOSING, "scale_result", "scaling", "swizzled")))


def arguments(inputs: Inputs, product: Product) -> dict[str, Any]:
    """The scales and the bias, as `scaled_mm`, `mm` and `identify` take them."""
    options = inputs.options
    found = {role: _array(inputs, role) for role in ("scale_a", "scale_b", "scale_result", "bias")}
    if (found["scale_a"] is None) != (found["scale_b"] is None):
        raise ValueError("a library takes both --scale-a and --scale-b; pass 1 for an operand that has no scale")
    if isinstance(found["scale_b"], np.ndarray):
        found["scale_b"] = inputs.like_b(found["scale_b"])
    for role, blocks in zip(("scale_a", "scale_b"), product.block_scales or (None, None), strict=True):
        if blocks is not None:
            found[role] = blocks if found[role] is None else [blocks, found[role]]
        elif found[role] is None and product.in_format[0].size == 1:
            found[role] = 1.0
    found |= {"scaling": options.scaling, "swizzled": options.swizzled}
    return {name: value for name, value in found.items() if value is not None}


def _array(inputs: Inputs, role: str) -> Any:
    options, spec = inputs.options, getattr(inputs.options, role)
    if spec is None or role not in inputs.stored:
        return None if spec is None else as_number(spec)
    array = inputs.stored[role].array
    if role in ("scale_a", "scale_b") and array.itemsize == 1 and not options.block_scales:
        array = inputs.load(role, options.scale_format, "--scale-format")
        if array.dtype in (fmt.dtype for fmt in SCALE_FORMATS):
            return array
    if array.dtype.name not in BY_DTYPE:
        raise ValueError(
            f"{role} ({spec}) holds {array.dtype.name}; save it in a floating-point dtype, such as float32"
        )
    if role == "bias" and array.itemsize in (2, 4):
        return array
    if role != "bias" and array.dtype == np.float64 and array.size == 1:  # a saved Python number, rounded as one is
        return array.item()
    return converted(array, FP32, f"{role} ({spec})", None, None)


def _flags(options: Namespace, names: tuple[str, ...]) -> list[str]:
    return [f"--{name.replace('_', '-')}" for name in names if getattr(options, name) is not None]
