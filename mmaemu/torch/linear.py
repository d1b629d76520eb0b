"""`Fp8Linear`: a linear layer whose product is one FP8 library call."""

from typing import Any, Self

import torch
from torch import Tensor, nn

from mmaemu.torch.fp8_module import Fp8Module, checked_settings
from mmaemu.torch.fp8_scaling import SCALINGS, Scaled
from mmaemu.torch.frozen import FORMAT, INPUT_SCALE, check_saved, format_mark


class Fp8Linear(Fp8Module, nn.Linear):
    """`nn.Linear` with input and weight scaled into FP8 at each call.

    scaling         "tensor", "row" (a scale per token and per output), "channel" (one for the input, and one per
                    output) or "block" (1x128 inputs, 128x128 weights).
    use_fast_accum  One chain along K, with no promotion. By default the forward call does as the recipe does, and the
                    backward calls promote. Not with block scaling.
    fp8_dtype       `torch.float8_e4m3fn` or `torch.float8_e4m3fnuz`; by default the one that `preset` multiplies.
    native          Hand the same FP8 operands to torch's own scaled matmul, which `emulate` reroutes like any other.
    gradients       "e4m3" or "e5m2": the format of the output's gradient in the two FP8 calls of the backward pass.
                    "straight-through" uses ordinary matmuls there.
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
        gradients: str = "e4m3",
        **options: Any,
    ) -> None:
        settings = checked_settings(scaling, use_fast_accum, fp8_dtype, native, gradients, **options)
        super().__init__(in_features, out_features, bias, device, dtype)
        vars(self).update(settings)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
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
            if prefix + INPUT_SCALE not in state:  # a static scale belongs to the weight that it was saved with
                self._buffers.pop(INPUT_SCALE, None)
            elif INPUT_SCALE not in self._buffers:
                self.register_buffer(INPUT_SCALE, self.weight_scale.new_zeros(1, 1))
        super()._load_from_state_dict(state, prefix, *args)

    def freeze(self) -> Self:
        """For inference: quantise the weight once and keep only its FP8 form. Gradients still reach the input."""
        return self if self.weight is None else self.hold(self._scaled_weight(self._matrix()))

    def hold(self, weight: Scaled, input_scale: Tensor | None = None) -> Self:
        """Freeze with this padded weight. All is held as integers, so that casting the model leaves it alone."""
        self.register_buffer("weight_codes", weight.codes.view(torch.uint8))
        self.register_buffer("weight_scale", weight.scale.view(torch.int32))
        if input_scale is not None:
            self.register_buffer(INPUT_SCALE, input_scale.view(torch.int32))
        self.register_parameter("weight", None)
        self._mark_format()
        return self

    @property
    def mixes_tokens(self) -> bool:
        """Whether a token's result depends on the other tokens of the call, through the scale that they share."""
        return SCALINGS[self.scaling].input == "tensor" and INPUT_SCALE not in self._buffers

    def _matrix(self) -> Tensor:
        return self.weight

    def forward(self, input: Tensor) -> Tensor:
        shape = input.shape
        if not shape or shape[-1] != self.in_features:
            raise ValueError(f"the input has shape {tuple(shape)}; its last size must be {self.in_features}")
        x, static = input.reshape(shape[:-1].numel(), shape[-1]), self._buffers.get(INPUT_SCALE)
        weight: Tensor | Scaled
        if self.weight is None:
            codes, scale = self.weight_codes.view(self.fp8_dtype), self.weight_scale.view(torch.float32)
            weight = Scaled(codes, scale, SCALINGS[self.scaling].weight)
        else:
            weight = self._matrix()
        input_scale = None if static is None else static.view(torch.float32)
        return self._linear(x, weight, self.bias, self.out_features, input_scale).view(*shape[:-1], self.out_features)

    def extra_repr(self) -> str:
        state = {"frozen": self.weight is None or None, "static": INPUT_SCALE in self._buffers or None}
        return ", ".join([super().extra_repr(), *self._shown_settings(**state)])


class Fp8Conv1D(Fp8Linear):
    """A converted `Conv1D` of transformers, as in GPT-2: a linear layer that holds its weight transposed."""

    def _matrix(self) -> Tensor:
        return self.weight.t()


def is_linear(module: nn.Module) -> bool:
    """Subclasses may compute something else."""
    kind = type(module)
    return kind is nn.Linear or (kind.__module__, kind.__name__) == ("transformers.pytorch_utils", "Conv1D")


def as_fp8_linear(layer: Any, settings: dict[str, Any]) -> Fp8Linear:
    """Change a layer that `is_linear`, in place."""
    if isinstance(layer, nn.Linear):
        layer.__class__ = Fp8Linear
    else:
        layer.__class__ = Fp8Conv1D
        layer.in_features, layer.out_features = layer.weight.shape
    vars(layer).update(settings)
    return layer
