"""Reading a call's dtypes, shapes and options, with errors that name the remedy."""

from functools import cache
from math import prod
from numbers import Integral
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from mmaemu.arithmetic.formats import (
    ACCUMULATORS,
    BY_DTYPE,
    E2M1,
    FP32,
    FP64,
    INPUT_FORMATS,
    SCALE_FORMATS,
    UNIT_INPUTS,
    Format,
    as_format,
    dtype_name,
)
from mmaemu.arithmetic.order import ceil_div
from mmaemu.arithmetic.steps import Arithmetic
from mmaemu.arrays import kind_of
from mmaemu.arrays.deferred import any_lazy as any_lazy
from mmaemu.errors import NotReproducibleError
from mmaemu.hardware.chips import PRESETS
from mmaemu.hardware.preset import Preset
from mmaemu.ops.conversions import Conversions, unpacked_fp4
from mmaemu.plans.matmul import Shape

if TYPE_CHECKING:
    from functools import _lru_cache_wrapper as Cached

Result = TypeVar("Result")
Description = tuple[Any, Shape]  # an array's dtype and shape: hashable, so plans can be cached

MAX_K = 1 << 28
MAX_SIDE = (1 << 31) - 1024
MAX_OUTPUTS = 1 << 36
MAX_SPLIT = 4096

PACKED_FP4 = "float4_e2m1fn_x2"  # torch's dtype: two neighbours along K in each byte


def describe(array: Any, role: str) -> Description:
    try:
        kind_of(array, role)
    except TypeError:
        if any_lazy([array]):
            raise TypeError(f"{role} is a Dask array, which this function does not take; call its .compute()") from None
        raise
    return array.dtype, array.shape


def planned(planner: "Cached[Result]", *call: Any) -> Result:
    try:
        return planner(*call)
    except TypeError:
        pass  # an unhashable option fails in the cache, so plan without it to learn which is wrong
    return planner.__wrapped__(*call)


def whole_number(value: Any, role: str) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{role} must be an integer; got {value!r}")
    return int(value)


def positive_int(value: Any, role: str, at_most: int) -> int:
    number = whole_number(value, role)
    if not 1 <= number <= at_most:
        raise ValueError(f"{role} must lie between 1 and {at_most}; got {number}")
    return number


def value_shapes(a: Description, b: Description) -> tuple[Shape, Shape]:
    """The shapes of two stacks of matrices, counted in values even where they are packed."""
    (*a_lines, a_k), (*b_batch, b_k, n) = a[1], b[1]
    packed = unpackings(a[0], b[0])
    return (*a_lines, a_k * (2 if "a" in packed else 1)), (*b_batch, b_k * (2 if "b" in packed else 1), n)


@cache
def unpackings(a_dtype: Any, b_dtype: Any) -> Conversions:
    """Shared between calls, so not to be changed."""
    operands = ("a", a_dtype, -1), ("b", b_dtype, -2)
    return {role: unpacked_fp4(role, k_axis) for role, dtype, k_axis in operands if dtype_name(dtype) == PACKED_FP4}


def hashable_formats(in_format: Any) -> Any:
    """A pair may come as a list, but plans are cached by their options."""
    return tuple(in_format) if isinstance(in_format, list) else in_format


def operand_formats(a_dtype: Any, b_dtype: Any, in_format: Any = None) -> tuple[Format, Format]:
    pair = in_format if isinstance(in_format, tuple) else (in_format, in_format)
    if len(pair) != 2:
        raise ValueError(f"in_format is one format or a pair, for a and b; got {len(pair)} of them")
    return _operand_format(dtype_name(a_dtype), pair[0], "a"), _operand_format(dtype_name(b_dtype), pair[1], "b")


def _operand_format(held_as: str, wanted: Any, role: str) -> Format:
    if held_as == PACKED_FP4:
        held_as = E2M1.dtype_name
    if wanted is None:
        if BY_DTYPE.get(held_as) in INPUT_FORMATS:
            return BY_DTYPE[held_as]
        raise TypeError(
            f"{role} has dtype {held_as}, which tensor cores do not multiply, and nothing is rounded silently; "
            + _how_to_cast(held_as, role)
        )
    fmt = as_format(wanted)
    if fmt not in UNIT_INPUTS:
        raise ValueError(f"in_format cannot be {fmt}; choose from {', '.join(map(str, UNIT_INPUTS))}")
    if held_as not in (fmt.dtype_name, fmt.code_dtype.name):
        how = f"to {fmt.code_dtype} if it holds codes" if "int" in held_as else f"with mmaemu.quantize({role}, '{fmt}')"
        how = f"to {fmt.dtype_name}" if fmt not in INPUT_FORMATS else how
        raise TypeError(
            f"in_format={fmt.name!r} reads {fmt.dtype_name} values or {fmt.code_dtype.name} codes, but {role} has "
            f"dtype {held_as}; cast it first, {how}"
        )
    return fmt


def _how_to_cast(held_as: str, role: str) -> str:
    if held_as.startswith("uint"):
        return "say which format its codes are in, as in in_format='e4m3', or 'e2m1' for FP4"
    if held_as.startswith("void"):
        return f"np.save forgets narrow dtypes, so give it back its own, as in {role}.view(ml_dtypes.float8_e4m3fn)"
    if "float" not in held_as:
        return "cast it to float16, bfloat16 or an FP8 dtype"
    return (
        f"cast it, as in mmaemu.quantize({role}, 'e4m3'), {role}.astype(np.float16) or torch's {role}.half(), "
        "or pass float32 with in_format='tf32'" + ", or float64 with in_format='fp64'" * (held_as == "float64")
    )


def accumulator_format(acc_dtype: Any) -> Format:
    for fmt in ACCUMULATORS:
        if dtype_name(acc_dtype).lower() in (fmt.name, fmt.dtype_name):
            return fmt
    raise ValueError(f"acc_dtype must be float32 or float16, or float64 for fp64 inputs; got {dtype_name(acc_dtype)}")


def instruction(
    preset: Preset, a: Format, b: Format, acc: Format = FP32, scale: Format | None = None, scale_block: int = 0
) -> Arithmetic:
    """The preset's instruction for these formats, or an error that lists the presets that have one."""
    if arithmetic := preset.arithmetic(a, b, acc, scale, scale_block):
        return arithmetic
    able = [name for name, other in PRESETS.items() if other.arithmetic(a, b, acc, scale, scale_block)]
    scaled = f" with one {scale} scale per {scale_block} values" if scale else ""
    remedy = f"these presets can: {', '.join(able)}" if able else "no preset can: change a format or the accumulator"
    if a == b == FP64 != acc:
        remedy = "pass acc_dtype=np.float64 to mmaemu.matmul"
    raise ValueError(f"preset {preset.name!r} cannot multiply {a} by {b} into {acc}{scaled}; {remedy}")


def sparse_instruction(preset: Preset, a: Format, b: Format, acc: Format, scaled: bool = False) -> Arithmetic:
    """The step that the preset's sparse instruction runs on the kept products."""
    if not scaled and (arithmetic := preset.arithmetic(a, b, acc, sparse=True)):
        return arithmetic
    able = [name for name, other in PRESETS.items() if not scaled and other.arithmetic(a, b, acc, sparse=True)]
    raise NotReproducibleError(
        f"matmul: no sparse instruction of preset {preset.name!r} is known for {a} x {b} into {acc}"
        f"{' with block scales' * scaled}; leave out sparse=True for a dense one"
        + (f", or use one of these presets: {', '.join(able)}" if able else "")
    )


def product_sizes(a: Shape, b: Shape, *others: Shape) -> tuple[Shape, int, int, int]:
    """The batch shape, M, N and K of a product of two stacks of matrices. `others` also carry batch axes."""
    if a[-1] != b[-2]:
        raise ValueError(
            f"a has K = {a[-1]} but b has K = {b[-2]} (shapes {tuple(a)} and {tuple(b)}); "
            "b is [K, N], so pass w.T for a weight stored as [N, K]"
        )
    try:
        batch = np.broadcast_shapes(*(shape[:-2] for shape in (a, b, *others)))
    except ValueError:
        shapes = " and ".join(str(tuple(shape)) for shape in (a, b, *others))
        raise ValueError(f"the batch dimensions of shapes {shapes} do not broadcast") from None
    m, n, k = a[-2], b[-1], a[-1]
    if k > MAX_K:
        raise ValueError(f"K = {k} is past the limit of {MAX_K}; chain calls over pieces of K through c")
    if max(m, n) > MAX_SIDE or prod(batch) * m * n > MAX_OUTPUTS:
        raise ValueError(
            f"an output of shape {(*batch, m, n)} is past the limit of {MAX_OUTPUTS} elements and {MAX_SIDE} a side; "
            "outputs are independent, so compute it in pieces"
        )
    return batch, m, n, k


def broadcasts(shape: Shape, target: Shape) -> bool:
    sizes = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(size in (1, wanted) for size, wanted in sizes)


def require_broadcast(shape: Shape, target: Shape, role: str) -> None:
    if not broadcasts(shape, target):
        raise ValueError(f"{role} has shape {tuple(shape)}, which does not broadcast to {tuple(target)}")


def block_scale_format(a_dtype: Any, b_dtype: Any, wanted: Any = None) -> Format:
    names = {dtype_name(a_dtype), dtype_name(b_dtype)}
    for fmt in SCALE_FORMATS:
        named = wanted is not None and as_format(wanted).dtype_name == fmt.dtype_name
        if names <= {fmt.dtype_name, "uint8"} if named else wanted is None and names == {fmt.dtype_name}:
            return fmt
    raise TypeError(
        "block scales must both be float8_e8m0fnu or both float8_e4m3fn, or be uint8 codes with scale_format='e8m0' or "
        f"'e4m3'; got {' and '.join(sorted(names))}" + ("" if wanted is None else f" with scale_format={wanted!r}")
    )


def scale_blocks(a: Shape, b: Shape, m: int, n: int, k: int) -> list[int]:
    """The block sizes that the shapes of a pair of block scales allow."""
    shapes = {block: ((m, ceil_div(k, block)), (ceil_div(k, block), n)) for block in (32, 16)}
    blocks = [block for block, wanted in shapes.items() if (tuple(a[-2:]), tuple(b[-2:])) == wanted]
    if not blocks:
        options = " or ".join(f"{a} and {b} for blocks of {block}" for block, (a, b) in shapes.items())
        raise ValueError(f"block_scales have shapes {tuple(a)} and {tuple(b)}; they must end in {options}")
    return blocks
