"""Tensors in `torch.save` files. These are pickles, so only torch's restricted loader may open them."""

import pickle
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from mmaemu.arithmetic.formats import BY_DTYPE, E2M1, dtype_name
from mmaemu.arrays.host import Array, to_numpy
from mmaemu.ops.arguments import PACKED_FP4

LEGACY_MAGIC = b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9"  # how a file starts that was saved without the zip container
SAFE_FROM = "2.6"  # before it, a file could run code through the restricted loader too (CVE-2025-32434)


class Unreadable(ValueError):
    """A sound file that does not hold what was asked for."""


def load(path: Path, zipped: bool) -> dict[str, list[Any]]:
    """The tensors and numbers, by their keys joined with dots, which two of them may share. A lone one's name is ''."""
    instead = "or save the tensors with safetensors.torch.save_file"
    try:
        import torch
    except ImportError:
        raise Unreadable(f"is a torch.save file, which needs torch to read; pip install torch, {instead}") from None
    if torch.__version__ < SAFE_FROM:
        raise Unreadable(f"is a torch.save file, which is unsafe before torch {SAFE_FROM}; upgrade torch, {instead}")
    if zipped and _is_torchscript(path):
        raise Unreadable(f"is a TorchScript program, which is never loaded; torch.save its state_dict(), {instead}")
    try:
        with warnings.catch_warnings(action="ignore"):
            saved = torch.load(path, map_location="cpu", weights_only=True, mmap=zipped)
    except pickle.UnpicklingError:
        raise Unreadable(
            "needs more than torch's restricted loader allows, and no other is ever used; "
            f"torch.save only tensors, or dicts of them such as a state_dict(), {instead}"
        ) from None
    except (RuntimeError, EOFError, AttributeError) as error:
        raise Unreadable("is a torch.save file that this torch cannot load; it may be damaged or cut short") from error
    found: dict[str, list[Any]] = {}
    for keys, leaf in _leaves(saved, (), set()):
        if isinstance(leaf, torch.Tensor | Real) and not isinstance(leaf, bool):
            found.setdefault(".".join(keys), []).append(leaf)
    return found


def as_array(candidates: list[Any], name: str) -> Array:
    """One of `load`'s entries, with its strides."""
    (tensor, *others), what = candidates, repr(name) if name else "its tensor"
    if others:
        raise Unreadable(f"holds {len(candidates)} things called {what}; save them under different keys")
    if isinstance(tensor, Real):
        return np.array(tensor, np.float64)
    import torch

    if tensor.layout is not torch.strided or tensor.is_meta or tensor.is_quantized or tensor.is_nested:
        raise Unreadable(f"holds {what} in a sparse, nested, quantized or meta form; save a dense tensor")
    held_as = dtype_name(tensor.dtype)
    if held_as in BY_DTYPE:
        return to_numpy(tensor, name)
    if held_as.startswith(("int", "uint")):
        return tensor.numpy()
    if held_as != PACKED_FP4 or not tensor.ndim:
        raise Unreadable(f"holds {what} as {held_as}; save floating-point values, or integers as codes")
    axis = (
        -2 if tensor.ndim > 1 and tensor.stride(-2) == 1 != tensor.stride(-1) else -1
    )  # pairs are neighbours in memory
    return unpacked(tensor.view(torch.uint8).numpy().swapaxes(axis, -1)).swapaxes(axis, -1)


def unpacked(pairs: Array) -> Array:
    """FP4 values from bytes that each hold two neighbours along the last axis, the first in the low half."""
    values = np.stack([pairs & 15, pairs >> 4], axis=-1).view(E2M1.dtype)
    return values.reshape(*pairs.shape[:-1], 2 * pairs.shape[-1])


def _is_torchscript(path: Path) -> bool:
    with zipfile.ZipFile(path) as archive:
        return any(name.endswith("/constants.pkl") for name in archive.namelist())


def _leaves(node: Any, keys: tuple[str, ...], entered: set[int]) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Each container is entered once, since a pickle can hold itself."""
    if not isinstance(node, Mapping | list | tuple):
        yield keys, node
    elif id(node) not in entered:
        entered.add(id(node))
        for key, child in node.items() if isinstance(node, Mapping) else enumerate(node):
            yield from _leaves(child, (*keys, str(key)), entered)
