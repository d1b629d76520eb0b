"""`Fp8Linear`: a linear layer whose product is one FP8 library call."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from mmaemu.arithmetic.formats import E4M3, E4M3FNUZ
from mmaemu.hardware.chips import resolve_preset
from mmaemu.torch import operators
from mmaemu.torch.fp8_scaling import SCALINGS, from_fp8, padded, to_fp8
from mmaemu.torch.frozen import FORMAT, check_saved, format_mark
from mmaemu.torch.options import encode_some, inheriting, require_call

FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e4m3fnuz)
_AS_THE_RECIPE = '{"use_fast_accum": null}'  # aten's schema has no room for an unset flag
_OUT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


class Scaled(NamedTuple):
    """A matrix in FP8, the float32 scales that multiply it back, and what shares one scale."""

    codes: Tensor
    scale: Tensor
    group: str


class StraightThrough(torch.autograd.Function):
    """Gives `result` the gradients of `x @ weight.T + bias` at the quantised operands, as if rounding had slope 1."""

    @staticmethod
    def forward(
        ctx: Any,
        multiply: Callable[[], Tensor],
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        scaled_x: Scaled,
        scaled_weight: Scaled,
    ) -> Tensor:
        ctx.save_for_backward(*scaled_x[:2], *scaled_weight[:2])
        ctx.groups, ctx.k = (scaled_x.group, scaled_weight.group), x.shape[1]
        return multiply()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x_codes, x_scale, weight_codes, weight_scale = ctx.saved_tensors
        to_x = to_weight = to_bias = None
        if ctx.needs_input_grad[1]:
            weight = from_fp8(weight_codes, weight_scale, ctx.groups[1], gradient.dtype)
            to_x = gradient @ weight[: gradient.shape[1], : ctx.k]
        if ctx.needs_input_grad[2]:
            to_weight = gradient.t() @ from_fp8(x_codes, x_scale, ctx.groups[0], gradient.dtype)[:, : ctx.k]
        if ctx.needs_input_grad[3]:
            to_bias = gradient.sum(0)
        return None, to_x, to_weight, to_bias, None, None


class Fp8Linear(nn.Linear):
    """`nn.Linear` with input and weight scaled into FP8 at each call, and a straight-through backward pass.

    scaling         "tensor", "row" (a scale per token and per output) or "block" (1x128 inputs, 128x128 weights).
    use_fast_accum  One chain along K, with no promotion; by default as the recipe does. Not with block scaling.
    fp8_dtype       `torch.float8_e4m3fn` or `torch.float8_e4m3fnuz`; by default the one that `preset` multiplies.
    native          Hand the same FP8 operands to torch's own scaled matmul, which `emulate` reroutes like any other.
    options         `preset`, `recipe`, `split_k`, `workspace` and `backend`, as in `mmaemu.scaled_mm`. Each one that is
                    left out follows the enclosing `emulate`. Outside one it has its default, which is a Hopper.
    """

    weight_codes: Tensor
    weight_scale: Tensor

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        scaling: str = "row",
        use_fast_accum: bool | None = None,
        fp8_dtype: torch.dtype | None = None,
        native: bool = False,
        **options: Any,
    ) -> None:
        if scaling not in SCALINGS:
            raise ValueError(f"unknown scaling {scaling!r}; choose from {', '.join(SCALINGS)}")
        if scaling == "block" and use_fast_accum:
            raise ValueError("block scaling adds every 128 of K in float32; leave out use_fast_accum")
        if fp8_dtype is None:
            fp8_dtype = _usual_dtype(options.get("preset", "hopper"))
        if fp8_dtype not in FP8_DTYPES:
            raise ValueError(f"fp8_dtype must be {' or '.join(map(str, FP8_DTYPES))}; got {fp8_dtype!r}")
        if native and options:
            raise ValueError(f"native=True runs torch's own matmul, which takes no {', '.join(options)}; drop one")
        require_call(encode_some(**options), fp8_dtype, SCALINGS[scaling].layout)
        super().__init__(in_features, out_features, bias, device, dtype)
        self.scaling, self.use_fast_accum, self.fp8_dtype, self.native = scaling, use_fast_accum, fp8_dtype, native
        self.options = options
        self._encode()

    def _encode(self) -> None:
        self._encoded = encode_some(**self.options)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._encode()  # the encoding of a custom preset holds only in the process that made it
        if self.weight is None and FORMAT not in self._buffers:
            self._mark_format()

    def _mark_format(self) -> None:
        self.register_buffer(FORMAT, format_mark(self.fp8_dtype, self.scaling).to(self.weight_codes.device))

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        if self.weight is None and f"{prefix}weight_codes" in state:
            if problem := check_saved(state, prefix, self.fp8_dtype, self.scaling):
                args[-1].append(problem)  # torch raises these together, whether or not the load is strict
                return
            state.setdefault(prefix + FORMAT, format_mark(self.fp8_dtype, self.scaling))
        super()._load_from_state_dict(state, prefix, *args)

    def freeze(self) -> Self:
        """For inference: quantise the weight once and keep only its FP8 form. Gradients still reach the input."""
        if self.weight is not None:
            codes, scale, _ = self._scaled_weight()
            # Held as integers, so that casting the model leaves them alone.
            self.register_buffer("weight_codes", codes.view(torch.uint8))
            self.register_buffer("weight_scale", scale.view(torch.int32))
            self.register_parameter("weight", None)
            self._mark_format()
        return self

    def forward(self, input: Tensor) -> Tensor:
        shape = input.shape
        if not shape or shape[-1] != self.in_features:
            raise ValueError(f"the input has shape {tuple(shape)}; its last size must be {self.in_features}")
        device = input.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else input.dtype
        if dtype not in _OUT_DTYPES:
            raise TypeError(f"the input has dtype {dtype}; cast it to bfloat16, float16 or float32")
        x, scaling = input.reshape(shape[:-1].numel(), shape[-1]), SCALINGS[self.scaling]
        scaled_x = self._scaled(padded(x.detach(), 1, scaling.multiple), scaling.input)
        scaled_weight = self._scaled_weight()

        def multiply() -> Tensor:
            return self._multiply(scaled_x, scaled_weight, dtype)

        if torch.is_grad_enabled():
            y = StraightThrough.apply(multiply, x, self.weight, self.bias, scaled_x, scaled_weight)  # type: ignore[no-untyped-call]
        else:
            y = multiply()
        return y.view(*shape[:-1], self.out_features)

    def _scaled_weight(self) -> Scaled:
        _, group, multiple, _ = SCALINGS[self.scaling]
        if self.weight is None:
            return Scaled(self.weight_codes.view(self.fp8_dtype), self.weight_scale.view(torch.float32), group)
        return self._scaled(padded(self.weight.detach(), multiple, multiple), group)

    def _scaled(self, matrix: Tensor, group: str) -> Scaled:
        codes, scale = to_fp8(matrix, group, self.fp8_dtype)
        return Scaled(codes, scale, group)

    def _multiply(self, x: Scaled, weight: Scaled, dtype: torch.dtype) -> Tensor:
        bias = None if self.bias is None else self.bias.to(dtype)
        # torch takes no bias with a float32 result. Adding it afterwards is the same single rounding.
        fused = None if dtype is torch.float32 else bias
        if fused is not None and weight.codes.shape[0] != self.out_features:
            fused = functional.pad(fused, (0, weight.codes.shape[0] - self.out_features))
        call = (x.codes, weight.codes.t(), x.scale, weight.scale.t(), fused, None, dtype, bool(self.use_fast_accum))
        if not self.native:
            options = inheriting(self._encoded, _AS_THE_RECIPE) if self.use_fast_accum is None else self._encoded
            y = operators.scaled_mm(*call, options=options)
        elif self.scaling == "block":
            y = _native_block_product(x, weight, fused, dtype)
        else:
            y = torch._scaled_mm(*call)
        if y.shape != (x.codes.shape[0], self.out_features):  # a copy, since autograd forbids changing a view in place
            y = y[: x.codes.shape[0], : self.out_features].clone(memory_format=torch.contiguous_format)
        return y + bias if bias is not None and fused is None else y

    def extra_repr(self) -> str:
        usual = self.fp8_dtype is _usual_dtype(self.options.get("preset", "hopper"))
        shown = {
            "scaling": self.scaling,
            "use_fast_accum": self.use_fast_accum,
            "fp8_dtype": None if usual else self.fp8_dtype,
            "native": self.native or None,
            **{name: getattr(value, "name", value) for name, value in self.options.items()},
            "frozen": self.weight is None or None,
        }
        settings = (f"{name}={value!r}" for name, value in shown.items() if value is not None)
        return ", ".join([super().extra_repr(), *settings])


def _usual_dtype(preset: Any) -> torch.dtype:
    hardware = resolve_preset(preset)
    only_fnuz = hardware.arithmetic(E4M3FNUZ, E4M3FNUZ) and not hardware.arithmetic(E4M3, E4M3)
    return torch.float8_e4m3fnuz if only_fnuz else torch.float8_e4m3fn


def _native_block_product(x: Scaled, weight: Scaled, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """cuBLAS reads both scale arrays in lines padded to 4 elements, which only `functional.scaled_mm` can describe."""
    codes = padded(x.codes.view(torch.uint8), 4, 1).view(x.codes.dtype)
    return functional.scaled_mm(
        codes,
        weight.codes.t(),
        padded(x.scale.t(), 1, 4).contiguous().t(),
        functional.ScalingType.BlockWise1x128,
        padded(weight.scale, 1, 4).t(),
        functional.ScalingType.BlockWise128x128,
        bias=bias,
        output_dtype=dtype,
    )
