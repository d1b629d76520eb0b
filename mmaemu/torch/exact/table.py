"""The operators that `ops="all"` knows, by aten's names. A name covers its overloads and its in-place form."""

from collections.abc import Callable
from functools import partial
from operator import neg
from typing import Any

import torch

from mmaemu.arithmetic import functions
from mmaemu.arithmetic.expressions import Expr
from mmaemu.torch.exact import conversions, indexing, norms, pointwise, reductions, selection
from mmaemu.torch.exact.pointwise import unary

# fmt: off
# These handle shapes and memory, and compute nothing. Nor does any view.
BOOKKEEPING = frozenset({
    "_unsafe_view", "_reshape_alias", "lift_fresh", "set", "resize", "t", "transpose", "squeeze", "unsqueeze",
    "as_strided", "detach", "is_pinned", "_pin_memory", "record_stream", "_local_scalar_dense", "_assert_async",
    "is_same_size", "sym_size", "sym_stride", "sym_numel", "empty", "empty_like", "empty_strided", "new_empty",
    "new_empty_strided", "lift_fresh_copy",
})

# These copy, fill, compare or count, with one result on every device.
AGREEING = frozenset({
    "clone", "unsafe_split", "unsafe_split_with_sizes", "embedding", "index", "_unsafe_index", "index_select",
    "masked_select", "masked_fill", "masked_scatter", "index_fill", "repeat", "repeat_interleave", "flip", "roll",
    "tril", "triu", "constant_pad_nd", "zeros", "zeros_like", "new_zeros", "zero", "ones", "ones_like", "new_ones",
    "full", "full_like", "new_full", "scalar_tensor", "fill", "eye", "eq", "ne", "lt", "le", "gt", "ge",
    "isnan", "isinf", "isposinf", "isneginf", "argmax", "argmin", "nonzero", "any", "all", "count_nonzero",
    "logical_not", "logical_and", "logical_or", "logical_xor",
})

# These agree while no operand or result is a float.
AGREEING_ON_INTEGERS = frozenset({
    "bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_not", "floor_divide", "remainder", "fmod", "sign",
    "cumprod", "prod", "isin", "bincount", "searchsorted", "bucketize", "_unique2", "unique_consecutive",
    "scatter_add", "aminmax",
})

# Emulated operators whose 16-bit operands autocast converts on a card, but not on a CPU.
WIDENED_BY_AUTOCAST = frozenset({
    "exp", "log", "log2", "pow", "reciprocal", "rsqrt", "sum", "_softmax", "_log_softmax", "native_layer_norm",
    "_fused_rms_norm",
})
# fmt: on

# Each takes the operator's arguments, and returns None where the device's own kernel is right for them.
# "name.overload" comes before "name". One that ends in _ works in place, and serves the other form on a copy.
EMULATED: dict[str, Callable[..., Any]] = {
    "_to_copy": conversions.to_copy,
    "copy_": conversions.copy,
    "cat": conversions.cat,
    "stack": conversions.stack,
    "where.self": conversions.where,
    "arange": pointwise.arange,
    "add": pointwise.add,
    "sub": pointwise.sub,
    "rsub": pointwise.rsub,
    "mul": pointwise.multiply,
    "div": pointwise.divide,
    "pow": pointwise.power,
    "maximum": pointwise.maximum,
    "minimum": pointwise.minimum,
    "clamp": pointwise.clamp,
    "clamp_min": pointwise.clamp,
    "clamp_max": lambda x, high: pointwise.clamp(x, None, high),
    "neg": unary(neg, keeps_integers=True),
    "abs": unary(abs, keeps_integers=True),
    "floor": unary(Expr.floor, keeps_integers=True),
    "ceil": unary(pointwise.ceil, keeps_integers=True),
    "trunc": unary(pointwise.trunc, keeps_integers=True),
    "round.default": unary(Expr.rint, keeps_integers=True),
    "relu": unary(pointwise.relu, keeps_integers=True, keeps_nan=True),
    "reciprocal": unary(pointwise.reciprocal),
    "sqrt": unary(Expr.sqrt),
    "rsqrt": unary(functions.rsqrtf),
    "exp": unary(functions.expf),
    "exp2": unary(functions.exp2f),
    "log": unary(functions.logf),
    "log2": unary(functions.log2f),
    "sin": unary(functions.sinf),
    "cos": unary(functions.cosf),
    "tanh": unary(functions.tanhf),
    "erf": unary(functions.erff),
    "sigmoid": unary(pointwise.sigmoid),
    "silu": unary(pointwise.silu),
    "gelu": pointwise.gelu,
    "sum": reductions.total,
    "cumsum": reductions.running_total,
    "mean": reductions.mean,
    "_softmax": reductions.softmax,
    "_log_softmax": partial(reductions.softmax, log=True),
    "native_layer_norm": norms.layer_norm,
    "_fused_rms_norm": norms.rms_norm,
    "amax": selection.extreme(torch.amax),
    "amin": selection.extreme(torch.amin),
    "max.default": selection.extreme(torch.amax),
    "min.default": selection.extreme(torch.amin),
    "max.dim": selection.extreme_with_index(torch.max),
    "min.dim": selection.extreme_with_index(torch.min),
    "equal": selection.equal,
    "sort": selection.sort,
    "topk": selection.topk,
    "index_put_": indexing.index_put_,
    "index_copy_": indexing.index_copy_,
    "index_add_": indexing.index_add_,
    "gather": indexing.gather,
    "scatter_": indexing.scatter_,
    "histc": indexing.histc,
}
