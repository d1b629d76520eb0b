"""A checkpoint's safetensors files, and the FP8 weights in them."""

import json
import os
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from mmaemu.arithmetic.order import ceil_div
from mmaemu.errors import NotReproducibleError
from mmaemu.library.scales import BLOCK
from mmaemu.torch.checkpoint_schemes import Scheme
from mmaemu.torch.fp8_module import FP8_DTYPES
from mmaemu.torch.fp8_scaling import SCALINGS, Scaled, padded

_INDEX, _SINGLE = "model.safetensors.index.json", "model.safetensors"
_WEIGHT_SCALES = ("_scale_inv", "_scale")  # after the weight's name. Both multiply the codes.
_INPUT_SCALES = ("input_scale", "activation_scale")
_ZERO_POINTS = ("weight_zero_point", "input_zero_point")
_CACHE_SCALES = ("k_scale", "v_scale", "kv_scale")
_SCALE_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def folder_of(name_or_path: str | os.PathLike[str], revision: str | None, *patterns: str) -> Path:
    """The folder itself, or the Hugging Face cache's, once it holds the files that match."""
    from huggingface_hub import snapshot_download

    path = Path(name_or_path).expanduser()
    if path.is_dir():
        return path
    if path.exists() or not isinstance(name_or_path, str) or name_or_path.startswith((".", "~")) or path.is_absolute():
        raise FileNotFoundError(f"{path} is no folder; pass the one that holds config.json, or a model's name")
    return Path(snapshot_download(name_or_path, revision=revision, allow_patterns=list(patterns)))


def read_tensors(folder: Path) -> dict[str, Tensor]:
    """They are mapped from the files, and take memory only as they are read."""
    from safetensors.torch import load_file

    if (folder / _SINGLE).exists():
        return load_file(folder / _SINGLE)
    if not (folder / _INDEX).exists():
        raise FileNotFoundError(f"{folder} has neither {_SINGLE} nor {_INDEX}; load_fp8 reads only safetensors")
    shards = json.loads((folder / _INDEX).read_text(encoding="utf-8"))["weight_map"].values()
    return {key: tensor for shard in sorted(set(shards)) for key, tensor in load_file(folder / shard).items()}


class Stored(NamedTuple):
    """An FP8 weight as the checkpoint holds it, with the key of its codes."""

    key: str
    codes: Tensor
    scale: Tensor | None
    input_scale: Tensor | None

    def for_layer(self, scheme: Scheme, shape: tuple[int, int]) -> tuple[Scaled, Tensor | None]:
        """The padded weight and static input scale of a layer with [outputs, inputs] of `shape`."""
        if self.codes.shape != shape:
            raise ValueError(f"{self.key} has shape {tuple(self.codes.shape)}, but config.json describes {shape}")
        if self.scale is None:
            raise ValueError(f"{self.key} is FP8, but the checkpoint has no {self.key}_scale_inv or {self.key}_scale")
        if scheme.static != (self.input_scale is not None):
            kind, found = ("static", "no") if scheme.static else ("dynamic", "a static")
            raise ValueError(f"the quantization_config has {kind} input scales, but {self.key} has {found} one")
        _, group, multiple, _ = SCALINGS[scheme.scaling]
        codes = padded(self.codes.view(torch.uint8), multiple, multiple).view(self.codes.dtype).contiguous()
        blocks = ceil_div(shape[0], BLOCK), ceil_div(shape[1], BLOCK)
        wanted = {"tensor": (1, 1), "row": (shape[0], 1)}.get(scheme.weight, blocks)
        scale = self._checked(self.scale, wanted, "scale")
        if group == "row":
            scale = torch.cat([scale.expand(shape[0], 1), scale.new_ones(len(codes) - shape[0], 1)])
        static = None if self.input_scale is None else self._checked(self.input_scale, (1, 1), "input scale")
        return Scaled(codes, scale, group), static

    def _checked(self, scale: Tensor, shape: tuple[int, int], role: str) -> Tensor:
        if scale.dtype not in _SCALE_DTYPES or scale.squeeze().shape != tuple(size for size in shape if size > 1):
            raise ValueError(
                f"the {role} of {self.key} is {scale.dtype} of shape {tuple(scale.shape)}, but the "
                f"quantization_config calls for 16-bit or 32-bit floats of shape {shape}"
            )
        return scale.to(torch.float32, copy=True).view(shape)


def take_fp8(tensors: dict[str, Tensor]) -> list[Stored]:
    """Remove the FP8 weights from `tensors`, with all that belongs to them."""
    for key in list(tensors):
        name = key.rpartition(".")[2]
        if name in _CACHE_SCALES or (name in _ZERO_POINTS and tensors.pop(key).float().any()):
            raise NotReproducibleError(f"load_fp8 has no quantised key-value cache and no zero points, but found {key}")
    scales = {key + ending for key in tensors for ending in _WEIGHT_SCALES}
    weights = [key for key, tensor in tensors.items() if _is_fp8(tensor) and key not in scales]
    stored = [_take(tensors, key) for key in weights]
    endings = (*(f".weight{ending}" for ending in _WEIGHT_SCALES), ".input_scale")
    if orphan := next((key for key in tensors if key.endswith(endings)), None):
        raise ValueError(f"the checkpoint has {orphan}, but no FP8 weight beside it; save it compressed")
    if not stored:
        raise ValueError("the checkpoint holds no FP8 weight; load it with transformers, and use convert_linears")
    return stored


def _is_fp8(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.itemsize == 1


def _take(tensors: dict[str, Tensor], key: str) -> Stored:
    def first(*keys: str) -> Tensor | None:
        return next((tensors.pop(each) for each in keys if each in tensors), None)

    codes, scale = tensors.pop(key), first(*(key + ending for ending in _WEIGHT_SCALES))
    if codes.dtype not in FP8_DTYPES:
        raise NotReproducibleError(f"{key} is {codes.dtype}, and load_fp8 runs only E4M3 weights")
    stem = key.removesuffix("weight") if key.endswith(".weight") else f"{key}_"
    return Stored(key, codes, scale, first(*(stem + name for name in _INPUT_SCALES)))
