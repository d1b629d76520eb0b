"""Replacing the interpreter's dot products and conversions, for as long as a block of `emulate` is in force."""

import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial, wraps
from typing import Any, Protocol

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.errors import InterpreterError

from mmaemu.arithmetic.formats import BF16, FP32
from mmaemu.errors import NotReproducibleError
from mmaemu.hardware.chips import resolve_preset
from mmaemu.hardware.preset import Preset
from mmaemu.triton import conversions
from mmaemu.triton.conversions import format_of
from mmaemu.triton.dots import Dot, imprecise_by_default
from mmaemu.triton.folding import PendingDot, enclosing_statements

_UNSET = -1  # stands for a max_num_imprecise_acc that the kernel left out
_USUAL_WARPS = 4
_WIDEST = 64


class Block(Protocol):
    """What the hooks need of the enclosing `emulate`."""

    ops: str
    options: dict[str, Any]
    calls: Counter[str]


class _Launch(threading.local):
    block: Block | None = None
    warps = _USUAL_WARPS


_launch = _Launch()


@cache
def install(active: Callable[[], Block | None]) -> None:
    """The hooks stay for good, and step aside in a launch during which `active` gives None."""
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, max_num_imprecise_acc_default=_UNSET)  # the interpreter never reads it
    for name, own in list(vars(interpreter.InterpreterBuilder).items()):
        if name in _HOOKS or name.startswith("create_"):
            setattr(interpreter.InterpreterBuilder, name, _hooked(own, name))
    launch = interpreter.GridExecutor.__call__

    def launch_in_block(self: Any, *arguments: Any, **options: Any) -> None:
        block = active()
        _launch.block = block if block and block.ops != "fp8" else None
        _launch.warps = options.get("num_warps", _USUAL_WARPS)
        try:
            launch(self, *arguments, **options)
        except InterpreterError as error:
            cause: BaseException | None = error
            while isinstance(cause, InterpreterError):
                cause = cause.__cause__
            if isinstance(cause, NotReproducibleError):
                raise cause from None
            raise
        finally:
            _launch.block = None

    interpreter.GridExecutor.__call__ = launch_in_block


def _hooked(own: Callable[..., Any], name: str) -> Callable[..., Any]:
    hook = _HOOKS.get(name)

    @wraps(own)
    def method(builder: Any, *arguments: Any, **options: Any) -> Any:
        if _launch.block is None:
            return own(builder, *arguments, **options)
        original = partial(own, builder, **options)
        result = hook(_launch.block, original, *arguments) if hook else original(*arguments)
        if isinstance(result, interpreter.TensorHandle) and name != "create_dot":
            _follow_loads(name, arguments, result)
        return result

    return method


def _follow_loads(name: str, arguments: tuple[Any, ...], result: Any) -> None:
    """Note the narrowest tile that was loaded on the way to a value: the compiler lays out a dot's operands by it."""
    widths = [each.attr.get("loaded_bits", _WIDEST) for each in arguments if isinstance(each, interpreter.TensorHandle)]
    if name.endswith("load") and result.data.size > 1:
        widths.append(8 * result.data.itemsize)
    result.attr["loaded_bits"] = min(widths, default=_WIDEST) // (2 if name == "create_join" else 1)


def _dot(block: Block, own: Callable[..., Any], a: Any, b: Any, acc: Any, precision: Any, imprecise: int) -> Any:
    if a.dtype.scalar.is_int():
        return own(a, b, acc, precision, imprecise)
    block.calls["tl.dot"] += 1
    imprecise = imprecise_by_default(_preset(block)) if imprecise == _UNSET else imprecise
    loaded_bits = min(side.attr.get("loaded_bits", _WIDEST) for side in (a, b))
    x, y = (side.data.view(format_of(side.dtype).dtype) for side in (a, b))
    dot = Dot(
        x,
        y,
        precision.name.lower(),
        imprecise,
        loaded_bits,
        _launch.warps,
        _preset(block),
        block.options["backend"],
    )
    if imprecise == 0 and "zeros_within" in acc.attr:
        return PendingDot(dot, acc)
    return interpreter.TensorHandle(dot.onto(acc.data), acc.dtype.scalar)


def _add(block: Block, own: Callable[..., Any], x: Any, y: Any) -> Any:
    for first, other in ((y, x), (x, y)):
        if isinstance(first, PendingDot) and first is not other and first.folds_here():
            return interpreter.TensorHandle(first.folded(other.data), first.dtype)
    return own(x, y)


def _null(block: Block, own: Callable[..., Any], dtype: Any) -> Any:
    return _marked(own(dtype), is_zero=True)


def _constant(block: Block, own: Callable[..., Any], value: float) -> Any:
    return _marked(own(value), is_zero=True) if value == 0 else own(value)


def _splat(block: Block, own: Callable[..., Any], dtype: Any, scalar: Any) -> Any:
    filled = own(dtype, scalar)
    return _marked(filled, zeros_within=enclosing_statements()) if "is_zero" in scalar.attr else filled


def _convert(block: Block, own: Callable[..., Any], x: Any, dtype: Any, *rounding: Any) -> Any:
    source, wanted = x.dtype.scalar, dtype.scalar
    if source.is_floating() and wanted.is_floating():
        toward_zero = getattr(next(iter(rounding), None), "name", None) == "RTZ"
        codes = conversions.convert(x.data, format_of(source), format_of(wanted), toward_zero, _preset(block))
        return interpreter.TensorHandle(codes.view(interpreter._get_np_dtype(wanted)), wanted)
    return own(x, dtype, *rounding)


def _binary(block: Block, own: Callable[..., Any], x: Any, y: Any, operation: np.ufunc) -> Any:
    """The interpreter holds bfloat16 as integers, and would compute with those."""
    if x.dtype.scalar != tl.bfloat16:
        return own(x, y, operation)
    result = operation(*(side.data.view(BF16.dtype).astype(np.float32) for side in (x, y)))
    if result.dtype != np.bool:
        result = conversions.convert(result, FP32, BF16, False, _preset(block))
    return interpreter.TensorHandle(result, tl.bfloat16)


def _scaled_dot(block: Block, own: Callable[..., Any], *arguments: Any) -> Any:
    raise NotReproducibleError(
        "the order that Triton gives tl.dot_scaled has not been recorded; check such a kernel on its GPU, "
        "against mmaemu.matmul(..., block_scales=...)"
    )


def _preset(block: Block) -> Preset:
    return resolve_preset(block.options["preset"])


def _marked(handle: Any, **marks: Any) -> Any:
    handle.attr.update(marks)
    return handle


_HOOKS: dict[str, Callable[..., Any]] = {
    "create_dot": _dot,
    "create_dot_scaled": _scaled_dot,
    "create_fadd": _add,
    "get_null_value": _null,
    "get_fp16": _constant,
    "get_fp32": _constant,
    "create_splat": _splat,
    "cast_impl": _convert,
    "create_fp_to_fp": _convert,
    "binary_op": _binary,
}
