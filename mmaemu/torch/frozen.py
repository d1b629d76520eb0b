"""The format of a frozen layer's state dict.

Version 1 holds `weight_codes` and `weight_scale`. Version 2 adds `weight_format`, the text "2 DTYPE SCALING" as a
tensor of bytes, because safetensors keeps nothing of a state dict but its tensors. It may also hold `input_scale`.
"""

from typing import Any

import torch
from torch import Tensor

FORMAT = "weight_format"
INPUT_SCALE = "input_scale"
_VERSION = "2"
_BY_LARGEST_CODE = {0x7E: "float8_e4m3fn", 0x7F: "float8_e4m3fnuz"}


def format_mark(dtype: torch.dtype, scaling: str) -> Tensor:
    return torch.tensor(list(f"{_VERSION} {_name(dtype)} {scaling}".encode()), dtype=torch.uint8, device="cpu")


def check_saved(state: dict[str, Any], prefix: str, dtype: torch.dtype, scaling: str) -> str | None:
    """Why the weight saved under `prefix` cannot serve a layer with this dtype and scaling, if it cannot."""
    mark, where = state.get(prefix + FORMAT), f"{prefix}weight_codes"
    if state[where].is_meta:
        return None
    if (
        state[where].dtype is not torch.uint8
        or getattr(state.get(f"{prefix}weight_scale"), "dtype", None) is not torch.int32
    ):
        return f"{where} must be uint8, with an int32 weight_scale beside it; load them without casting"
    if prefix + INPUT_SCALE in state and state[prefix + INPUT_SCALE].dtype is not torch.int32:
        return f"{prefix}{INPUT_SCALE} must be int32; load it without casting"
    if mark is None:  # torch's own check of the shapes tells the scalings apart
        saved = [_dtype_of(state[where], state[f"{prefix}weight_scale"]) or _name(dtype), scaling]
    else:
        version, *saved = bytes(mark.to(torch.uint8).flatten().tolist()).decode(errors="replace").split(" ")
        if version != _VERSION or len(saved) != 2:
            return f"{where} has format version {version!r}, and this mmaemu reads 1 and 2; upgrade mmaemu"
    if saved == [_name(dtype), scaling]:
        return None
    return (
        f"{where} was frozen as {saved[0]} with {saved[1]} scaling, but this layer is {_name(dtype)} with {scaling} "
        f"scaling; build it with fp8_dtype=torch.{saved[0]} and scaling={saved[1]!r}, or freeze the weights again"
    )


def _dtype_of(codes: Tensor, scale: Tensor) -> str | None:
    """Scaling sends a group's largest magnitude to its format's largest, and the two formats' codes for that differ."""
    if not codes.numel() or not scale.view(torch.float32).isfinite().all():
        return None
    return _BY_LARGEST_CODE.get(int((codes & 0x7F).max()))


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
