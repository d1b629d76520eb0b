"""`convert_linears`: turning a model's linear layers and experts into FP8 ones."""

import re
import warnings
from collections import Counter
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any, TypeVar

from torch import nn

from mmaemu.torch.experts import as_fp8_experts, is_experts
from mmaemu.torch.fp8_module import Fp8Module, checked_settings
from mmaemu.torch.linear import Fp8Linear, as_fp8_linear, is_linear

Model = TypeVar("Model", bound=nn.Module)

_NO_MATMUL = (nn.Embedding, nn.EmbeddingBag, nn.LayerNorm, nn.RMSNorm, Fp8Module)
_ADDED = re.compile("bias|embed|token|^pos")  # in the names of parameters that are looked up or added


def convert_linears(
    model: Model, scaling: str = "row", *, skip: str | Iterable[str] = (), freeze: bool = False, **options: Any
) -> Model:
    """Make every `nn.Linear` in `model` an `Fp8Linear`, in place, and return the model.

    transformers' stacked experts and `Conv1D` layers are converted too. All keep their identity, parameters and hooks.
    A warning names any other weight matrix, such as a router's or that of a subclass of `nn.Linear`.

    skip     Names of layers, or of modules that hold them, to leave alone. Shell patterns such as "*.gate" work.
    freeze   For inference: quantise the weights now and keep only their FP8 form.
    options  Those of `Fp8Linear`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    settings = checked_settings(scaling, **options)
    skipped = _skipped(model, [skip] if isinstance(skip, str) else list(skip))
    chosen = _chosen_layers(model, skipped)
    _warn_of_the_rest(model, chosen, skipped)
    for layer in chosen:
        converted = as_fp8_linear(layer, settings) if is_linear(layer) else as_fp8_experts(layer, settings)
        if freeze:
            converted.freeze()
    _leave_fused_paths(model)
    return model


def _skipped(model: nn.Module, skip: list[str]) -> set[nn.Module]:
    modules = dict(model.named_modules(remove_duplicate=False))
    skipped: set[nn.Module] = set()
    for pattern in skip:
        matches = [module for name, module in modules.items() if fnmatchcase(name, pattern)]
        if not matches:
            raise ValueError(f"skip pattern {pattern!r} matches no module; use the names in model.named_modules()")
        skipped.update(inner for module in matches for inner in module.modules())
    return skipped


def _chosen_layers(model: nn.Module, skipped: set[nn.Module]) -> list[nn.Module]:
    modules = ((name, module) for name, module in model.named_modules() if module not in skipped)
    chosen = {name: module for name, module in modules if is_linear(module) or is_experts(module)}
    if not chosen:
        raise ValueError("the model has no nn.Linear left to convert; subclasses and skipped layers are not converted")
    for name, layer in chosen.items():
        if "forward" in vars(layer) or any(weight.is_meta for weight in layer.parameters()):
            raise ValueError(
                f"layer {name!r} is offloaded or has its forward method replaced, as by accelerate's device_map; "
                "convert the model after loading its weights and before dispatching it"
            )
    return list(chosen.values())


def _warn_of_the_rest(model: nn.Module, chosen: list[nn.Module], skipped: set[nn.Module]) -> None:
    left: Counter[str] = Counter()
    total, accounted_for = 0, {*chosen, *skipped}
    for path, module in model.named_modules():
        for name, weight in () if isinstance(module, _NO_MATMUL) else module.named_parameters(path, recurse=False):
            if nn.parameter.is_lazy(weight) or _ADDED.search(name.rpartition(".")[2]):
                continue
            size = weight.numel() if sum(length > 1 for length in weight.shape) > 1 else 0
            total += size
            if size and module not in accounted_for:
                left[".".join("*" if part.isdigit() else part for part in name.split("."))] += size
    if left:
        warnings.warn(
            f"convert_linears left {100 * left.total() / total:.3g}% of the matmul weights as they are: "
            f"{', '.join(name for name, _ in left.most_common())}. It converts nn.Linear itself, and transformers' "
            "experts and Conv1D. Name the other modules in skip= to leave them without this warning",
            stacklevel=3,
        )


def _leave_fused_paths(model: nn.Module) -> None:
    """In inference torch's encoder layers read their linear layers' weights and never call them."""
    for module in model.modules():
        if any(isinstance(inner, Fp8Linear) for inner in _encoder_parts(module)):
            vars(module).update(activation_relu_or_gelu=0, use_nested_tensor=False)


def _encoder_parts(module: nn.Module) -> Iterable[nn.Module]:
    return module.modules() if isinstance(module, nn.TransformerEncoder | nn.TransformerEncoderLayer) else ()
