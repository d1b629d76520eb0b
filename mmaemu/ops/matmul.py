"""`mmaemu.matmul`: one instruction family, chained along K."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import numpy as np

from mmaemu.arithmetic.formats import E2M1, FP16, FP64, Format, dtype_name
from mmaemu.arithmetic.order import SPLIT_TILE_BYTES, Order
from mmaemu.arithmetic.steps import Arithmetic
from mmaemu.hardware.chips import resolve_preset
from mmaemu.hardware.preset import Preset
from mmaemu.ops import arguments
from mmaemu.ops.arguments import Description, planned
from mmaemu.ops.conversions import converted
from mmaemu.ops.routing import route
from mmaemu.ops.tracing import traceable
from mmaemu.plans.matmul import Form, Operands, Plan

Options = tuple[Any, ...]  # those of `plan_matmul`, from `preset` on


@traceable
def matmul(
    a: Any,
    b: Any,
    c: Any = None,
    *,
    preset: str | Preset = "hopper",
    acc_dtype: Any = np.float32,
    promote_every: int | None = None,
    split_k: int = 1,
    in_format: Any = None,
    block_scales: tuple[Any, Any] | None = None,
    backend: str = "auto",
    scale_format: Any = None,
    sparse: bool = False,
) -> Any:
    """The exact bits of `a @ b + c` on the tensor cores of `preset`, as the inputs' array kind on their device.

    Shapes follow `numpy.matmul`, and the dtypes name the formats: nothing is rounded on the way in. Dask
    arrays give a lazy result, and torch's packed FP4 counts as two values along K.

    preset          A preset, card or architecture name, or an `mmaemu.Preset`.
    acc_dtype       float32, float16 or float64: the dtype of the accumulator, of `c` and of the result.
    promote_every   Restart the chain every so many values of K, adding each to a float32 total. cuBLAS's slow
                    accumulation is 128.
    split_k         Cut K into this many parts, of whole 128-byte tiles, and add their results in float32.
    in_format       "tf32" or "fp32" to admit float32, and "fp64" for float64; or a format, or a pair of them, to
                    read unsigned integers as raw codes. tf32 is truncated, as by the instruction, while libraries
                    round first: [0, 3.14] times the identity gives 3.138671875 here and 3.140625 on an A40. `mm` and
                    `quantize(x, "tf32", rounding=...)` round.
    block_scales    (scale_a [..., M, K/g], scale_b [..., K/g, N]) for Blackwell's MX and NVFP4 instructions.
    backend         "auto", "reference", "cpu", "cuda" or one kernel. All give the same bits; none falls back.
    scale_format    "e8m0" or "e4m3", to read uint8 block scales as raw codes.
    sparse          Use the 2:4 sparse instruction. `a` is dense, with two zeros in each four along K; in tf32, with
                    one in each two.
    """
    if block_scales is None:
        operands = Operands(a, b, c)
    elif isinstance(block_scales, tuple | list) and len(block_scales) == 2 and all(s is not None for s in block_scales):
        operands = Operands(a, b, c, *block_scales)
    else:
        raise TypeError("block_scales must be a pair of arrays: (scale_a, scale_b)")
    options = (preset, acc_dtype, promote_every, split_k, arguments.hashable_formats(in_format), scale_format, sparse)
    return _multiply(operands, options, backend)


def _multiply(operands: Operands[Any], options: Options, backend: str) -> Any:
    describe, execute = route(operands)
    a, b = describe(operands.a, "a"), describe(operands.b, "b")
    if len(a[1]) < 2 or len(b[1]) < 2:
        return with_vectors(operands, partial(_multiply, options=options, backend=backend))
    c = None if operands.c is None else describe(operands.c, "c")
    scales = None
    if operands.block_a is not None:
        scales = describe(operands.block_a, "block_scales[0]"), describe(operands.block_b, "block_scales[1]")
    plan = planned(plan_matmul, a, b, c, scales, *options)
    if plan.arithmetic.a is E2M1 or plan.arithmetic.b is E2M1:
        operands = converted(operands, arguments.unpackings(a[0], b[0]))
    return execute(plan, operands, backend)


def with_vectors(operands: Operands[Any], multiply: Callable[[Operands[Any]], Any]) -> Any:
    """As in `numpy.matmul`, a vector counts as one row of a or one column of b, and that axis leaves the result."""
    arrays: tuple[Any, ...] = operands
    a, b, c, block_a, block_b, _, _, bias, _ = arrays
    if not (a.ndim and b.ndim):
        raise ValueError("a and b need at least one dimension; reshape a scalar to [1]")
    row, column = a.ndim == 1, b.ndim == 1

    def like_result(array: Any) -> Any:
        if not getattr(array, "ndim", 0):
            return array
        array = array[..., None] if column else array
        return array[..., None, :] if row else array

    if row:
        a, block_a = a[None], block_a[None] if getattr(block_a, "ndim", 0) == 1 else block_a
    if column:
        b, block_b = b[:, None], block_b[:, None] if getattr(block_b, "ndim", 0) == 1 else block_b
    result = multiply(Operands(a, b, like_result(c), block_a, block_b, bias=like_result(bias)))
    return result[..., 0 if row else slice(None), 0 if column else slice(None)]


@lru_cache(maxsize=1024, typed=True)
def plan_matmul(
    a: Description,
    b: Description,
    c: Description | None = None,
    scales: tuple[Description, Description] | None = None,
    preset: str | Preset = "hopper",
    acc_dtype: Any = np.float32,
    promote_every: int | None = None,
    split_k: int = 1,
    in_format: Any = None,
    scale_format: Any = None,
    sparse: bool = False,
) -> Plan:
    """Check a call on stacks of matrices, given as (dtype, shape) pairs, and plan it."""
    hardware = resolve_preset(preset)
    a_format, b_format = arguments.operand_formats(a[0], b[0], in_format)
    acc = arguments.accumulator_format(acc_dtype)
    batch, m, n, k = arguments.product_sizes(*arguments.value_shapes(a, b), *(shape for _, shape in scales or ()))
    if not isinstance(sparse, bool | np.bool_):
        raise TypeError(f"sparse must be True or False; got {sparse!r}")
    half_c = c is not None and dtype_name(c[0]) == FP16.dtype_name and not (sparse or scales)
    half_c = half_c and hardware.arithmetic(a_format, b_format, acc, half_c=True) is not None
    if c is not None:
        if dtype_name(c[0]) != acc.dtype_name and not half_c:
            raise TypeError(f"c has dtype {dtype_name(c[0])} but acc_dtype is {acc.dtype_name}; make them the same")
        arguments.require_broadcast(c[1], (*batch, m, n), "c")
    if scales is None and scale_format is not None:
        raise ValueError(f"scale_format={scale_format!r} was given, but there are no block_scales")
    if sparse:
        arithmetic = arguments.sparse_instruction(hardware, a_format, b_format, acc, scaled=scales is not None)
    elif scales is None:
        arithmetic = hardware.arithmetic(a_format, b_format, acc, half_c=half_c) or arguments.instruction(
            hardware, a_format, b_format, acc
        )
    else:
        scale = arguments.block_scale_format(scales[0][0], scales[1][0], scale_format)
        blocks = arguments.scale_blocks(scales[0][1], scales[1][1], m, n, k)
        arithmetic = _scaled_instruction(hardware, (a_format, b_format, acc), scale, blocks)
    run = None if promote_every is None else arguments.positive_int(promote_every, "promote_every", arguments.MAX_K)
    if run and scales and run % arithmetic.scale_block:
        raise ValueError(f"promote_every must be a multiple of the scale block, {arithmetic.scale_block}; got {run}")
    parts = arguments.positive_int(split_k, "split_k", arguments.MAX_SPLIT)
    if (half_c or acc == FP64) and (run or parts > 1):
        what = "a float16 c into float32" if half_c else "float64"
        raise ValueError(f"{what} is one chain along K; leave out promote_every and split_k, which add in float32")
    if sparse and run and run % (2 * arithmetic.step.block):
        raise ValueError(f"promote_every must be a multiple of a sparse block, {2 * arithmetic.step.block}; got {run}")
    order = Order.contiguous(k, SPLIT_TILE_BYTES // a_format.size, parts, run)
    form: Form | None = "sparse" if sparse else "half c" if half_c else None
    return Plan(arithmetic, batch, m, n, order, out=arithmetic.output_format(acc), preset=hardware, form=form)


def _scaled_instruction(
    preset: Preset, formats: tuple[Format, Format, Format], scale: Format, blocks: list[int]
) -> Arithmetic:
    """Up to K = 16 the scales' shapes fit either block size, and either gives the same bits."""
    block = next((block for block in blocks if preset.arithmetic(*formats, scale, block)), blocks[-1])
    return arguments.instruction(preset, *formats, scale, block)
