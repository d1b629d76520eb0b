"""torch's pointwise CUDA kernels. They compute in float32 and round once, unless a formula here says otherwise."""

import math
from collections.abc import Callable
from functools import cache
from operator import mul, truediv
from typing import Any

import torch
from torch import Tensor

from mmaemu.arithmetic import functions
from mmaemu.arithmetic.codes import narrow, widen
from mmaemu.arithmetic.expressions import F32, Expr, fma, where, with_sign_of
from mmaemu.torch.exact import scalars
from mmaemu.torch.exact.conversions import cast, rounded
from mmaemu.torch.exact.kernels import FLOATS, Operand, format_of, mapped
from mmaemu.torch.exact.refusal import Refusal

Handler = Callable[..., Any]


def unary(function: Callable[[Expr], Expr], keeps_integers: bool = False, keeps_nan: bool = False) -> Handler:
    def handler(x: Tensor) -> Tensor | None:
        if x.dtype not in FLOATS:
            if keeps_integers and _is_integer(x.dtype):
                return None
            x = cast(x, _floating(x.dtype))
        return mapped(function, x.dtype, x, keeps_nan=keeps_nan)

    return handler


def reciprocal(x: Expr) -> Expr:
    return 1 / x


def sigmoid(x: Expr) -> Expr:
    return 1 / fma(*functions.exp_factors(-x), 1)


def silu(x: Expr) -> Expr:
    return x / fma(*functions.exp_factors(-x), 1)


def relu(x: Expr) -> Expr:
    return where(x > 0, x, 0)


def ceil(x: Expr) -> Expr:
    return -(-x).floor()


def trunc(x: Expr) -> Expr:
    return with_sign_of(abs(x).floor(), x)


def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    if approximate not in ("none", "tanh"):
        raise RuntimeError("approximate argument must be either none or tanh.")
    format_of(x.dtype)
    return mapped(_gelu_tanh if approximate == "tanh" else _gelu, x.dtype, x)


def add(x: Tensor, y: Operand, alpha: float = 1) -> Tensor | None:
    return _binary(lambda dtype, x, y: mapped(_add, dtype, x, y, alpha), x, y)


def sub(x: Tensor, y: Operand, alpha: float = 1) -> Tensor | None:
    return add(x, y, -alpha)


def rsub(x: Tensor, y: Operand, alpha: float = 1) -> Tensor | None:
    return _binary(lambda dtype, x, y: mapped(_add, dtype, y, x, -alpha), x, y)


def multiply(x: Tensor, y: Operand) -> Tensor | None:
    return _binary(_multiply, x, y)


def divide(x: Tensor, y: Operand, *, rounding_mode: str | None = None) -> Tensor | None:
    if rounding_mode is None:
        return _binary(_divide, x, y, keeps_integers=False)
    if not _is_integer(torch.result_type(x, y)):
        raise Refusal("division with a rounding mode is known only for integers")
    return None


def power(x: Operand, y: Operand) -> Tensor | None:
    return _binary(_power, x, y)


def maximum(x: Tensor, y: Tensor) -> Tensor | None:
    return _binary(lambda dtype, x, y: _choose(_maximum, dtype, x, y), x, y)


def minimum(x: Tensor, y: Tensor) -> Tensor | None:
    return _binary(lambda dtype, x, y: _choose(_minimum, dtype, x, y), x, y)


def clamp(x: Tensor, min: float | None = None, max: float | None = None) -> Tensor | None:
    bounds = [bound for bound in (min, max) if bound is not None]
    if not bounds or all(_is_integer(torch.result_type(x, bound)) for bound in bounds):
        return None
    if any(isinstance(bound, Tensor) or math.isnan(bound) for bound in bounds):
        raise Refusal("it is known only for bounds that are Python numbers", "use torch.maximum and torch.minimum")
    x = cast(x, _floating(x.dtype))
    return mapped(
        _clamp, x.dtype, x, -math.inf if min is None else min, math.inf if max is None else max, keeps_nan=True
    )


def arange(*bounds: float, dtype: torch.dtype | None = None, **options: Any) -> Tensor | None:
    native = torch.arange(*bounds, dtype=dtype, **options)
    if not native.is_floating_point():
        return native
    format_of(native.dtype)
    start, step = bounds[0] if len(bounds) > 1 else 0, bounds[2] if len(bounds) > 2 else 1
    return mapped(fma, native.dtype, torch.arange(len(native), device=native.device).float(), step, start)


def _is_integer(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex)


def _floating(dtype: torch.dtype) -> torch.dtype:
    dtype = torch.get_default_dtype() if _is_integer(dtype) else dtype
    format_of(dtype)
    return dtype


def _binary(compute: Callable[..., Tensor], x: Any, y: Any, keeps_integers: bool = True) -> Tensor | None:
    """Tensors are converted to the result's dtype first. Numbers are not."""
    dtype = getattr(x, "dtype", None)
    if dtype in FLOATS and (type(y) in (int, float) or (getattr(y, "dtype", None) == dtype and x.ndim and y.ndim)):
        return compute(dtype, x, y)
    dtype = torch.result_type(x, y)
    if keeps_integers and _is_integer(dtype):
        return None
    dtype = _floating(dtype)
    return scalars.in_every_reading(
        lambda *pair: compute(dtype, *(cast(each, dtype) if isinstance(each, Tensor) else each for each in pair)), x, y
    )


def _add(x: Expr, y: Expr, alpha: Expr) -> Expr:
    return fma(alpha, y, x)


def _multiply(dtype: torch.dtype, x: Operand, y: Operand) -> Tensor:
    return mapped(mul, dtype, x, y)


def _divide(dtype: torch.dtype, x: Operand, y: Operand) -> Tensor:
    """Division by a number is multiplication by its reciprocal."""
    if isinstance(y, Tensor):
        return mapped(truediv, dtype, x, y)
    return mapped(mul, dtype, x, 1 / y if y else math.copysign(math.inf, y))


def _power(dtype: torch.dtype, x: Operand, y: Operand) -> Tensor:
    if isinstance(y, Tensor):
        return mapped(functions.powf, dtype, x if isinstance(x, Tensor) else rounded(x, dtype), y)
    assert isinstance(x, Tensor)
    if y == 1:
        return x.clone()
    if y in _ROOTS:
        return mapped(_ROOTS[y], dtype, x)
    y = y if y == 2 else rounded(y, dtype)
    return mapped(_small_power(dtype, y), dtype, x) if y in (2, 3, -2) else mapped(functions.powf, dtype, x, y)


_ROOTS: dict[float, Callable[[Expr], Expr]] = {0.5: Expr.sqrt, -0.5: functions.rsqrtf, -1: reciprocal}


@cache
def _small_power(dtype: torch.dtype, exponent: float) -> Callable[[Expr], Expr]:
    """The square is rounded to the tensor's dtype before it is used."""

    def function(x: Expr) -> Expr:
        square = widen(narrow(x * x, FLOATS[dtype]), FLOATS[dtype])
        return square if exponent == 2 else square * x if exponent == 3 else 1 / square

    return function


def _choose(function: Callable[..., Expr], dtype: torch.dtype, *pair: Operand) -> Tensor:
    device = next(each.device for each in pair if isinstance(each, Tensor))
    x, y = (torch.as_tensor(each, dtype=dtype, device=device) for each in pair)
    return mapped(function, dtype, x, y, keeps_nan=True)


def _maximum(x: Expr, y: Expr) -> Expr:
    """+0 counts as above -0."""
    return where(x.equals(y), (x.bits & y.bits).view(F32), where(x > y, x, y))


def _minimum(x: Expr, y: Expr) -> Expr:
    return -_maximum(-x, -y)


def _clamp(x: Expr, low: Expr, high: Expr) -> Expr:
    return _minimum(_maximum(x, low), high)


def _gelu(x: Expr) -> Expr:
    return x * 0.5 * (1 + functions.erff(x * math.sqrt(0.5)))


def _gelu_tanh(x: Expr) -> Expr:
    return x * 0.5 * (1 + functions.tanhf(fma(x * x * x, 0.044715, x) * math.sqrt(2 / math.pi)))
