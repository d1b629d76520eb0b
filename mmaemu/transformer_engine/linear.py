"""Transformer Engine's `Linear` and `fp8_autocast`: delayed scaling with the scales held fixed."""

import io
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, ClassVar
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from mmaemu.library import scaled_mm
from mmaemu.torch.fp8_products import StraightThrough
from mmaemu.torch.fp8_scaling import Scaled
from mmaemu.torch.options import decode_options
from mmaemu.transformer_engine.recipe import DelayedScaling, Format
from mmaemu.transformer_engine.saved_state import read_state, write_state

_LARGEST = Format.E4M3.value.max_fwd


class _ThreadState(threading.local):
    fp8 = False


_thread = _ThreadState()


@contextmanager
def fp8_autocast(
    enabled: bool = True, calibrating: bool = False, fp8_recipe: DelayedScaling | None = None, fp8_group: Any = None
) -> Iterator[None]:
    if calibrating:
        raise ValueError("mmaemu's stand-in keeps the scales that it loads; calibrate with Transformer Engine itself")
    if enabled and fp8_recipe is not None and fp8_recipe.fp8_format is Format.E5M2:
        raise ValueError("a forward pass is in E4M3; use Format.E4M3 or Format.HYBRID")
    outer, _thread.fp8 = _thread.fp8, enabled
    try:
        yield
    finally:
        _thread.fp8 = outer


class Linear(nn.Module):
    options: ClassVar[str]  # set by `install`

    def __init__(
        self,
        in_features: int,
        out_features: int,
        sequence_parallel: bool = False,
        fuse_wgrad_accumulation: bool = False,
        tp_group: Any = None,
        tp_size: int = 1,
        get_rng_state_tracker: Any = None,
        init_method: Callable[[Tensor], Any] | None = None,
        bias: bool = True,
        return_bias: bool = False,
        params_dtype: torch.dtype | None = None,
        parallel_mode: str | None = None,
        device: Any = None,
    ) -> None:
        if tp_size != 1 or tp_group is not None or fuse_wgrad_accumulation:
            raise ValueError("mmaemu's stand-in has no tensor parallelism or fused gradients; leave those options out")
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self.use_bias, self.return_bias = bias, return_bias
        self.weight = nn.Parameter(torch.empty(out_features, in_features, dtype=params_dtype, device=device))
        zeros = self.weight.new_zeros(out_features if bias else 0).detach()
        self.bias = nn.Parameter(zeros) if bias else zeros  # as there, an empty tensor that is not saved
        with torch.no_grad():
            init_method(self.weight) if init_method else self.weight.normal_(std=0.023)
        shapes = {"scale_fwd": (3,), "scale_bwd": (2,), "amax_history_fwd": (16, 3), "amax_history_bwd": (16, 2)}
        self._state = {
            name: torch.full(shape, float(name.startswith("scale")), dtype=torch.float32, device="cpu")
            for name, shape in shapes.items()
        }
        self._read_scales()

    def get_extra_state(self) -> io.BytesIO:
        return write_state(self._state)

    def set_extra_state(self, state: Any) -> None:
        saved = read_state(state)
        if "scale_fwd" not in saved and getattr(self, "use_fp8_input_projections", False):
            warnings.warn("this checkpoint has no FP8 scales for a layer that runs in FP8; it will use 1", stacklevel=2)
        self._state = {**self._state, **saved}
        self._read_scales()

    def _read_scales(self) -> None:
        scales = np.array(self._state["scale_fwd"].flatten()[:2].tolist(), np.float32)
        self._scales, self._inverses = scales.tolist(), (1 / scales).tolist()

    def forward(self, inp: Tensor, is_first_microbatch: bool | None = None) -> Any:
        bias = self.bias if self.use_bias and not self.return_bias else None
        out = self._fp8_forward(inp, bias) if _thread.fp8 else nn.functional.linear(inp, self.weight, bias)
        return (out, self.bias) if self.return_bias else out

    def _fp8_forward(self, inp: Tensor, bias: Tensor | None) -> Tensor:
        device = inp.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else inp.dtype
        x = inp.reshape(inp.shape[:-1].numel(), inp.shape[-1])
        codes = _cast(x.to(dtype), self._scales[0]), cast_weight(self.weight, dtype, self._scales[1])
        # Transformer Engine hands cuBLAS a 16-bit bias even for a float32 result.
        added = None if bias is None else bias.to(torch.bfloat16 if dtype is torch.float32 else dtype)

        def multiply() -> Tensor:
            (a, weight), (scale_a, scale_b) = codes, self._inverses
            return scaled_mm(a, weight.t(), scale_a, scale_b, added, None, dtype, True, **decode_options(self.options))

        if torch.is_grad_enabled():
            inverses = (x.new_full((1, 1), inverse, dtype=torch.float32) for inverse in self._inverses)
            operands = (Scaled(each, inverse, "tensor") for each, inverse in zip(codes, inverses, strict=True))
            out = StraightThrough.apply(multiply, x, self.weight, bias, *operands)  # type: ignore[no-untyped-call]
        else:
            out = multiply()
        return out.view(*inp.shape[:-1], self.out_features)


_cast_weights: WeakKeyDictionary[torch.UntypedStorage, tuple[tuple[Any, ...], Tensor]] = WeakKeyDictionary()


def cast_weight(weight: Tensor, dtype: torch.dtype, scale: float) -> Tensor:
    """The weight in FP8, kept until its storage is written.

    Version counters miss writes through `.data` and in inference mode. A copy-on-write mark does not, and costs no
    copy once the clone that set it is gone. Storage that cannot take the mark is cast at every call.
    """
    weight = weight.detach()
    storage, key = weight.untyped_storage(), (weight.storage_offset(), weight.shape, weight.stride(), dtype, scale)
    kept = _cast_weights.get(storage)
    if kept is None or kept[0] != key or not torch._C._is_cow_tensor(weight):  # type: ignore[attr-defined]
        with torch.inference_mode(False):  # so that a later backward pass may save it
            kept = _cast_weights[storage] = key, _cast(weight.to(dtype), scale)
        with suppress(RuntimeError):
            weight._lazy_clone()
    return kept[1]


def _cast(x: Tensor, scale: float) -> Tensor:
    """Transformer Engine rounds the product to float32 first, unlike `mmaemu.quantize`, which rounds once."""
    return x.detach().to(torch.float32, copy=True).mul_(scale).clamp_(-_LARGEST, _LARGEST).to(torch.float8_e4m3fn)
