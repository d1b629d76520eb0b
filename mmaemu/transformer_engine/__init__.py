"""A stand-in for Transformer Engine's FP8 linear layer, with which stock Evo 2 runs on any GPU or on a CPU."""

import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from typing import Any

from mmaemu.hardware.preset import Preset

__all__ = ["install"]

_TOO_LATE = ("transformer_engine", "vortex.model.layers", "evo2.models")


def install(preset: str | Preset = "hopper", **options: Any) -> None:
    """Make `import transformer_engine` give the stand-in, for the rest of this process. Call it before importing evo2.

    The options are `recipe` (here "te" by default), `split_k`, `workspace` and `backend`, as in `mmaemu.scaled_mm`.
    A later call changes them for every layer, old and new.
    """
    import torch

    from mmaemu.torch.options import encode_options, require_call
    from mmaemu.transformer_engine import linear, recipe, vortex_support

    encoded = encode_options(preset, **{"recipe": "te", **options})
    require_call(encoded, (torch.float8_e4m3fn, torch.float8_e4m3fn), "tensor")
    if getattr(sys.modules.get("transformer_engine.pytorch"), "Linear", None) is not linear.Linear:
        if loaded := [name for name in _TOO_LATE if sys.modules.get(name)]:
            raise RuntimeError(
                f"{loaded[0]} is already imported, and would not use the stand-in; "
                "restart Python and call mmaemu.transformer_engine.install() before importing it"
            )
        _add_module("transformer_engine")
        _add_module("transformer_engine.common")
        _add_module(recipe.HOME, **recipe.CLASSES)
        _add_module("transformer_engine.pytorch", Linear=linear.Linear, fp8_autocast=linear.fp8_autocast)
        _add_module("transformer_engine.pytorch.module", Linear=linear.Linear)
        _add_module("transformer_engine.pytorch.module.linear", Linear=linear.Linear)
        vortex_support.adapt_on_import()
    linear.Linear.options = encoded


def _add_module(name: str, **members: Any) -> None:
    module = sys.modules[name] = module_from_spec(ModuleSpec(name, None, origin=__name__, is_package=True))
    vars(module).update(members)
    parent, _, child = name.rpartition(".")
    if parent:
        setattr(sys.modules[parent], child, module)
