"""`scaled_mm`'s options as one string, which an operator's schema can carry and a compiled graph can hold."""

import json
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

from mmaemu.arithmetic.formats import as_format
from mmaemu.dispatch import long_name
from mmaemu.hardware.chips import resolve_preset
from mmaemu.hardware.preset import Preset
from mmaemu.library import Recipe, SplitTable, resolve_recipe
from mmaemu.library.splits import checked_split_k
from mmaemu.ops.arguments import instruction


class _ThreadState(threading.local):
    options: str | None = None


_thread = _ThreadState()
_keys: dict[Any, str] = {}
_objects: dict[str, Any] = {}


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def encode_options(
    preset: str | Preset = "hopper",
    recipe: str | Recipe = "cublas",
    split_k: int | str | SplitTable = "auto",
    backend: str = "auto",
    **unknown: Any,
) -> str:
    """Check the options, and spell them as the `options` argument of `torch.ops.mmaemu.scaled_mm`."""
    if unknown:
        raise TypeError(f"unknown option {', '.join(unknown)}; the options are preset, recipe, split_k and backend")
    long_name(backend, resolve_preset(preset))
    resolve_recipe(recipe)
    split_k = checked_split_k(split_k)
    return json.dumps({"preset": preset, "recipe": recipe, "split_k": split_k, "backend": backend}, default=_reference)


def _reference(custom: Any) -> dict[str, str]:
    """A random key, so that a graph saved by another process can never pick up the wrong object."""
    key = _keys.setdefault(custom, uuid.uuid4().hex)
    _objects[key] = custom
    return {"object": key}


@cache
def decode_options(options: str) -> dict[str, Any]:
    try:
        fields = json.loads(options).items()
        return {name: _objects[value["object"]] if isinstance(value, dict) else value for name, value in fields}
    except (AttributeError, KeyError, ValueError):
        raise ValueError(
            f"cannot read the options {options!r}; make them with mmaemu.torch.encode_options, "
            "in this process if they name a Preset, Recipe or SplitTable of your own"
        ) from None


def require_call(options: str, dtype: torch.dtype, layout: str) -> None:
    """Refuse options under which a layer's every call would fail, before anything is changed for it."""
    decoded, fmt = decode_options(options), as_format(dtype)
    instruction(resolve_preset(decoded["preset"]), fmt, fmt)
    resolve_recipe(decoded["recipe"]).require_layout(layout)


def active_options() -> str | None:
    """The options of this thread's innermost `emulate`."""
    return _thread.options


@contextmanager
def activated(options: str) -> Iterator[None]:
    outer, _thread.options = _thread.options, options
    try:
        # Otherwise a GPU's backward pass would run on one of autograd's own threads, outside the block.
        with torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        _thread.options = outer
