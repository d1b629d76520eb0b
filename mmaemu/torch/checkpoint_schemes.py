"""Reading a checkpoint's `quantization_config`: how each FP8 layer scales its input and its weight."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from mmaemu.errors import NotReproducibleError


class Scheme(NamedTuple):
    scaling: str  # `Fp8Linear`'s
    weight: str  # what shares one scale in the checkpoint
    static: bool


Schemes = Callable[[tuple[str, ...]], Scheme]  # from the names that a layer goes by
Allowed = dict[str, tuple[Any, ...] | None]  # each field's values; None for a field that changes no number

_FP8: Allowed = {
    "activation_scheme": ("dynamic", "static"),
    "weight_block_size": ([128, 128],),
    "fmt": ("e4m3",),
    "scale_fmt": ("float",),
    "expert_dtype": ("fp8",),
    **dict.fromkeys(("weight_per_tensor", "act_per_tensor"), (False,)),
    **dict.fromkeys(("quant_method", "modules_to_not_convert", "ignored_layers", "dequantize")),
}
_FORMATS = ("float-quantized", "naive-quantized", "mixed-precision")
_COMPRESSED: Allowed = {
    "format": _FORMATS,
    "quantization_status": ("compressed", "frozen"),
    **dict.fromkeys(("quant_method", "config_groups", "ignore", "global_compression_ratio", "version")),
}
_GROUP: Allowed = {"format": _FORMATS, **dict.fromkeys(("targets", "weights", "input_activations"))}
_VALUES: Allowed = {
    "num_bits": (8,),
    "type": ("float",),
    "symmetric": (True,),
    "actorder": (False,),
    "scale_dtype": ("torch.float32", "torch.bfloat16", "torch.float16"),
    **dict.fromkeys(("observer", "observer_kwargs", "zp_dtype")),
}
_WEIGHTS: Allowed = {"strategy": ("tensor", "channel", "block"), "block_structure": ([128, 128],), "dynamic": (False,)}
_INPUTS: Allowed = {"strategy": ("tensor", "token", "group"), "group_size": (128,), "dynamic": (True, False)}
_SCHEMES = {  # by the strategies of the input and the weight
    ("tensor", "tensor"): ("tensor", "tensor"),
    ("tensor", "channel"): ("channel", "row"),
    ("token", "tensor"): ("row", "tensor"),
    ("token", "channel"): ("row", "row"),
    ("group", "block"): ("block", "128x128"),
}


def read_schemes(config: dict[str, Any] | None) -> Schemes:
    """The lists of layers to leave out are not needed, since the checkpoint holds those layers in a wide dtype."""
    if not config:
        raise ValueError(
            "this checkpoint has no quantization_config; load it with transformers, and use convert_linears"
        )
    _require({"quant_method": config.get("quant_method") or "unset"}, {"quant_method": ("fp8", "compressed-tensors")})
    if config["quant_method"] == "fp8":
        scheme = _fp8_scheme(config)
        return lambda names: scheme
    if (config.get("sparsity_config") or {}).get("format") == "dense":  # only notes how many weights are zero
        config = config | {"sparsity_config": None}
    _require(config, _COMPRESSED)
    by_target: dict[str, Scheme] = {}
    for name, group in (config.get("config_groups") or {}).items():
        scheme = _group_scheme(group, f"config_groups.{name}.")
        by_target |= dict.fromkeys(group.get("targets", ()), scheme)
    return lambda names: _targeted(by_target, names)


def _fp8_scheme(config: dict[str, Any]) -> Scheme:
    _require(config, _FP8)
    static = config.get("activation_scheme") == "static"
    if not config.get("weight_block_size"):
        return Scheme("tensor", "tensor", static)
    if static:
        raise _refusal("activation_scheme", "static", "with block scales it takes 'dynamic'")
    return Scheme("block", "128x128", False)


def _group_scheme(group: Any, where: str) -> Scheme:
    if not isinstance(group, dict):
        raise _refusal(where[:-1], group, "it takes groups that spell out their weights and input_activations")
    for side, allowed in (("weights", _WEIGHTS), ("input_activations", _INPUTS)):
        if not group.get(side):
            raise _refusal(where + side, None, "tensor cores need both the weights and the inputs in FP8")
        _require({"type": "int", **group[side]}, _VALUES | allowed, f"{where}{side}.")
    _require(group, _GROUP, where)
    strategies = group["input_activations"].get("strategy"), group["weights"].get("strategy")
    static = not group["input_activations"].get("dynamic")
    if strategies not in _SCHEMES:
        pairs = ", ".join("{} with {}".format(*pair) for pair in _SCHEMES)
        raise _refusal(f"{where}input_activations.strategy with weights.strategy", strategies, f"it takes {pairs}")
    if static and strategies[0] != "tensor":
        raise _refusal(f"{where}input_activations.strategy", strategies[0], "static scales must be 'tensor'")
    return Scheme(*_SCHEMES[strategies], static)


def _targeted(by_target: dict[str, Scheme], names: tuple[str, ...]) -> Scheme:
    """As in compressed-tensors, a name outranks a pattern, and a pattern a class."""
    if len(set(by_target.values())) == 1:
        return next(iter(by_target.values()))
    for target in sorted(by_target, key=lambda target: (target == "Linear", target.startswith("re:"), target)):
        pattern = target.removeprefix("re:") if target.startswith("re:") else re.escape(target) + "$"
        if target == "Linear" or any(re.match(pattern, name) for name in names):
            return by_target[target]
    raise ValueError(f"{names[0]} is stored in FP8, but no group of the quantization_config targets it")


def _require(fields: dict[str, Any], allowed: Allowed, where: str = "") -> None:
    for name, value in fields.items():
        choices = allowed.get(name, ())
        if value not in (None, {}, []) and choices is not None and value not in choices:
            way_out = f"it takes {' or '.join(map(repr, choices))}" if choices else "it does not implement this field"
            raise _refusal(where + name, value, way_out)


def _refusal(field: str, value: Any, reason: str) -> NotReproducibleError:
    return NotReproducibleError(f"load_fp8 cannot run a quantization_config with {field} = {value!r}: {reason}")
