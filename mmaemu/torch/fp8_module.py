"""What FP8 linear layers and FP8 experts share: their settings, and one linear map computed with them."""

from typing import Any

import torch
from torch import Tensor, nn

from mmaemu.arithmetic.formats import E4M3, E4M3FNUZ
from mmaemu.hardware.chips import resolve_preset
from mmaemu.torch.fp8_products import Fp8Backward, Product, StraightThrough
from mmaemu.torch.fp8_scaling import SCALINGS, Scaled, padded, scaled
from mmaemu.torch.options import encode_some, inheriting, require_call

GRADIENTS = ("e4m3", "e5m2", "straight-through")
FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e4m3fnuz)
_E5M2 = {torch.float8_e4m3fn: torch.float8_e5m2, torch.float8_e4m3fnuz: torch.float8_e5m2fnuz}
_AS_THE_RECIPE = '{"use_fast_accum": null}'  # aten's schema has no room for an unset flag
_OUT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def checked_settings(
    scaling: str = "row",
    use_fast_accum: bool | None = None,
    fp8_dtype: torch.dtype | None = None,
    native: bool = False,
    gradients: str = "e4m3",
    **options: Any,
) -> dict[str, Any]:
    """The attributes of an `Fp8Module` with `Fp8Linear`'s options."""
    if scaling not in SCALINGS:
        raise ValueError(f"unknown scaling {scaling!r}; choose from {', '.join(SCALINGS)}")
    if scaling == "block" and use_fast_accum:
        raise ValueError("block scaling adds every 128 of K in float32; leave out use_fast_accum")
    if fp8_dtype is None:
        fp8_dtype = _usual_dtype(options.get("preset", "hopper"))
    if fp8_dtype not in FP8_DTYPES:
        raise ValueError(f"fp8_dtype must be {' or '.join(map(str, FP8_DTYPES))}; got {fp8_dtype!r}")
    if gradients not in GRADIENTS:
        raise ValueError(f"gradients must be one of {', '.join(map(repr, GRADIENTS))}; got {gradients!r}")
    if native and options:
        raise ValueError(f"native=True runs torch's own matmul, which takes no {', '.join(options)}; drop one")
    if native and scaling == "block" and gradients == "e5m2":
        raise ValueError("torch's own matmul takes no E5M2 with block scales; drop native=True or gradients='e5m2'")
    encoded = encode_some(**options)
    for dtype in (fp8_dtype, _E5M2[fp8_dtype]) if gradients == "e5m2" else (fp8_dtype,):
        require_call(encoded, (dtype, fp8_dtype), SCALINGS[scaling].layout)
    return {
        "scaling": scaling,
        "use_fast_accum": use_fast_accum,
        "fp8_dtype": fp8_dtype,
        "native": native,
        "gradients": gradients,
        "options": options,
        "_encoded": encoded,
    }


def _usual_dtype(preset: Any) -> torch.dtype:
    hardware = resolve_preset(preset)
    only_fnuz = hardware.arithmetic(E4M3FNUZ, E4M3FNUZ) and not hardware.arithmetic(E4M3, E4M3)
    return torch.float8_e4m3fnuz if only_fnuz else torch.float8_e4m3fn


class Fp8Module(nn.Module):
    scaling: str
    use_fast_accum: bool | None
    fp8_dtype: torch.dtype
    native: bool
    gradients: str
    options: dict[str, Any]
    _encoded: str

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"gradients": "straight-through", **state})  # type: ignore[no-untyped-call]
        self._encoded = encode_some(**self.options)  # that of a custom preset holds only in the process that made it

    def _scaled_weight(self, weight: Tensor) -> Scaled:
        _, group, multiple, _ = SCALINGS[self.scaling]
        return scaled(padded(weight.detach(), multiple, multiple), group, self.fp8_dtype)

    def _linear(
        self, x: Tensor, weight: Tensor | Scaled, bias: Tensor | None, n: int, input_scale: Tensor | None = None
    ) -> Tensor:
        """`x @ weight.T + bias`, with `n` columns."""
        device, scaling = x.device.type, SCALINGS[self.scaling]
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype
        if dtype not in _OUT_DTYPES:
            raise TypeError(f"the input has dtype {dtype}; cast it to bfloat16, float16 or float32")
        scaled_x = scaled(padded(x.detach(), 1, scaling.multiple), scaling.input, self.fp8_dtype, input_scale)
        wide, scaled_weight = (weight, self._scaled_weight(weight)) if isinstance(weight, Tensor) else (None, weight)
        product = Product(None if self.native else self._encoded, bool(self.use_fast_accum))
        forward = product
        if self.use_fast_accum is None and not self.native:
            forward = Product(inheriting(self._encoded, _AS_THE_RECIPE), False)

        def multiply() -> Tensor:
            return forward.of(scaled_x, scaled_weight, (x.shape[0], n), dtype, bias)

        if not torch.is_grad_enabled():
            return multiply()
        if self.gradients == "straight-through":
            return StraightThrough.apply(multiply, x, wide, bias, scaled_x, scaled_weight)  # type: ignore[no-untyped-call]
        gradient_dtype = _E5M2[self.fp8_dtype] if self.gradients == "e5m2" else self.fp8_dtype
        return Fp8Backward.apply(multiply, x, wide, bias, scaled_weight, product, self.scaling, gradient_dtype)  # type: ignore[no-untyped-call]

    def _shown_settings(self, **others: Any) -> list[str]:
        usual = self.fp8_dtype is _usual_dtype(self.options.get("preset", "hopper"))
        shown = {
            "scaling": self.scaling,
            "use_fast_accum": self.use_fast_accum,
            "fp8_dtype": None if usual else self.fp8_dtype,
            "native": self.native or None,
            "gradients": None if self.gradients == "e4m3" else self.gradients,
            **{name: getattr(value, "name", value) for name, value in self.options.items()},
            **others,
        }
        return [f"{name}={value!r}" for name, value in shown.items() if value is not None]
