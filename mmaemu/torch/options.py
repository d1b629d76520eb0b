"""A library call's options as one string, which an operator's schema can carry and a compiled graph can hold."""

import json
from functools import cache
from typing import Any

import torch

from mmaemu.arithmetic.formats import as_format
from mmaemu.dispatch import long_name
from mmaemu.hardware.chips import resolve_preset
from mmaemu.hardware.preset import Preset
from mmaemu.library import Recipe, SplitTable, resolve_recipe
from mmaemu.library.splits import checked_split_k, checked_workspace
from mmaemu.ops.arguments import instruction
from mmaemu.ops.torch_operators import from_text, to_text

DEFAULTS = {"preset": "hopper", "recipe": "cublas", "split_k": "auto", "backend": "auto", "workspace": None}


def encode_options(
    preset: str | Preset = "hopper",
    recipe: str | Recipe = "cublas",
    split_k: int | str | SplitTable = "auto",
    backend: str = "auto",
    workspace: int | None = None,
    **unknown: Any,
) -> str:
    """Check the options, and spell them as the `options` argument of `torch.ops.mmaemu.scaled_mm`."""
    return encode_some(preset=preset, recipe=recipe, split_k=split_k, backend=backend, workspace=workspace, **unknown)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def encode_some(**options: Any) -> str:
    """The same for a call that inherits the options left out."""
    if unknown := [name for name in options if name not in DEFAULTS]:
        raise TypeError(f"unknown option {', '.join(unknown)}; the options are {', '.join(DEFAULTS)}")
    long_name(options.get("backend", "auto"), resolve_preset(options["preset"]) if "preset" in options else None)
    resolve_recipe(options.get("recipe", "cublas"))
    for name, checked in (("split_k", checked_split_k), ("workspace", checked_workspace)):
        if name in options:
            options[name] = checked(options[name])
    return to_text(options)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def inheriting(own: str | None, outer: str) -> str:
    """`own`, with each option that it leaves out taken from `outer`."""
    return _inheriting(own, outer) if own else outer


@cache
def _inheriting(own: str, outer: str) -> str:
    decode_options(own)
    return json.dumps(json.loads(outer) | json.loads(own))


@cache
def decode_options(options: str) -> dict[str, Any]:
    """Shared between calls, so not to be changed."""
    try:
        return dict(from_text(options).items())
    except (AttributeError, ValueError):
        raise ValueError(
            f"cannot read the options {options!r}; make them with mmaemu.torch.encode_options, "
            "in this process if they name a Preset, Recipe or SplitTable of your own"
        ) from None


def require_call(options: str, dtypes: tuple[torch.dtype, torch.dtype], layout: str) -> None:
    """Refuse options under which a layer's every call would fail, before anything is changed for it."""
    decoded = decode_options(options)
    if "preset" in decoded:
        instruction(resolve_preset(decoded["preset"]), as_format(dtypes[0]), as_format(dtypes[1]))
    if "recipe" in decoded:
        resolve_recipe(decoded["recipe"]).require_layout(layout)
