"""`load_fp8`: a Hugging Face FP8 checkpoint as a model of frozen layers.

transformers loads everything else. For each FP8 weight it is given a blank of the right shape that takes no memory.
"""

import copy
import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mmaemu.errors import NotReproducibleError
from mmaemu.library.scales import BLOCK
from mmaemu.torch.checkpoint_files import Stored, folder_of, read_tensors, take_fp8
from mmaemu.torch.checkpoint_schemes import Scheme, Schemes, read_schemes
from mmaemu.torch.experts import PARTS, as_fp8_experts, is_experts, parts_of
from mmaemu.torch.fp8_module import checked_settings
from mmaemu.torch.linear import Fp8Linear, as_fp8_linear, is_linear

_OF_AN_EXPERT = re.compile(r"(.+)\.(\d+)\.\w+\.weight")


class _Place(NamedTuple):
    """The model's parameter that an FP8 weight belongs to and, in a stack, the expert's number and projection."""

    parameter: str
    part: tuple[int, str] | None = None


def load_fp8(
    name_or_path: str | os.PathLike[str],
    *,
    dtype: torch.dtype | str = "auto",
    device: Any = "cpu",
    revision: str | None = None,
    attn_implementation: str | None = None,
    **options: Any,
) -> Any:
    """The transformers model of an FP8 checkpoint, whose FP8 layers are frozen with the checkpoint's codes and scales.

    name_or_path  A model's name on the Hugging Face Hub, or its folder.
    dtype         That of the other weights and of the activations; by default the checkpoint's.
    options       Those of `Fp8Linear`, but for `scaling` and `fp8_dtype`, which the checkpoint decides.
    """
    import transformers

    if fixed := options.keys() & {"scaling", "fp8_dtype"}:
        raise TypeError(f"the checkpoint decides {' and '.join(sorted(fixed))}; leave that out")
    folder = folder_of(name_or_path, revision, "*.json")
    schemes = read_schemes(_quantization_config(json.loads((folder / "config.json").read_text(encoding="utf-8"))))
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    for each in (config, config.get_text_config()):
        vars(each).pop("quantization_config", None)
    tensors = read_tensors(folder_of(name_or_path, revision, "model*.safetensors"))
    dtype = (config.dtype or torch.bfloat16) if dtype == "auto" else dtype
    dtype = getattr(torch, dtype) if isinstance(dtype, str) else dtype

    model, places = _load_the_rest(config, tensors, dtype, attn_implementation)
    by_module: dict[str, dict[Any, Stored]] = defaultdict(dict)
    for place, stored in places.items():
        by_module[place.parameter.rpartition(".")[0]][place.part] = stored
    for name, weights in by_module.items():
        _freeze(model.get_submodule(name), name, weights, schemes, options)
    if (folder / "generation_config.json").exists():
        model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    model.name_or_path = model.config.name_or_path = str(name_or_path)
    return model.to(device)


def _quantization_config(config: dict[str, Any]) -> dict[str, Any] | None:
    nested = (config.get("text_config") or {}).get("quantization_config")
    return config.get("quantization_config") or config.get("compression_config") or nested


def _load_the_rest(
    config: Any, tensors: dict[str, Tensor], dtype: torch.dtype, attention: str | None
) -> tuple[Any, dict[_Place, Stored]]:
    import transformers

    named = (getattr(transformers, name, None) for name in config.architectures or ())
    model_class: Any = next(filter(None, named), None) or transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    with torch.device("meta"):
        outline = model_class(copy.deepcopy(config))
    shapes = outline.state_dict()
    places = dict(_placed(outline, shapes, take_fp8(tensors), tensors))
    for name in {place.parameter for place in places}:
        tensors[name] = torch.zeros((), dtype=dtype).expand(shapes[name].shape)
        if name in outline.all_tied_weights_keys:  # an FP8 head has its own copy of the embeddings
            config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
    model, report = model_class.from_pretrained(
        None, config=config, state_dict=tensors, dtype=dtype, attn_implementation=attention, output_loading_info=True
    )
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"the checkpoint lacks {len(missing)} of the model's tensors, such as {missing[0]}")
    return model, places


def _placed(
    outline: Any, shapes: dict[str, Tensor], weights: list[Stored], rest: dict[str, Tensor]
) -> Iterator[tuple[_Place, Stored]]:
    """By transformers' own rules for renaming. A weight that the model has no use for goes back to `rest`."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, rename_source_key

    rules: list[Any] = get_model_conversion_mapping(outline)
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    renamings = [rule for rule in rules if not isinstance(rule, WeightConverter)]
    stacked_scales = set()
    for stored in weights:
        name, pattern = rename_source_key(stored.key, renamings, converters, outline.base_model_prefix, shapes)
        if name not in shapes and stored.key in shapes:
            name, pattern = stored.key, None
        if name not in shapes:
            rest[stored.key] = stored.codes
            continue
        path, _, leaf = name.rpartition(".")
        module: Any = outline.get_submodule(path)
        rule: Any = next((each for each in converters if pattern in each.source_patterns), None)
        stacked = is_experts(module) and leaf in PARTS and module.is_concatenated and not module.is_transposed
        if rule is None and type(module) is nn.Linear and leaf == "weight":
            yield _Place(name), stored
        elif rule is None and stacked:
            yield from _unstacked(name, stored, PARTS[leaf])
        elif stacked and _only_stacks(rule, leaf) and (match := _OF_AN_EXPERT.fullmatch(stored.key)):
            holder, number = match.groups()
            index, key = rule.source_patterns.index(pattern), f"{holder}.{leaf}_scale_inv"
            if stored.scale is None and key in rest:  # transformers can save weights apart, but their scales stacked
                stacked_scales.add(key)
                stored = _with_share(stored, rest[key][int(number)], index, len(PARTS[leaf]))
            yield _Place(name, (int(number), PARTS[leaf][index])), stored
        else:
            cause = f"it belongs to a {type(module).__name__}" if rule is None else "transformers rearranges it"
            raise NotReproducibleError(f"load_fp8 runs nn.Linear layers and experts, but not {stored.key}: {cause}")
    for key in stacked_scales:
        del rest[key]


def _only_stacks(rule: Any, stack: str) -> bool:
    steps = {type(step).__name__ for step in rule.operations}
    return steps <= {"MergeModulelist", "Concatenate"} and len(rule.source_patterns) == len(PARTS[stack])


def _unstacked(name: str, stack: Stored, projections: tuple[str, ...]) -> Iterator[tuple[_Place, Stored]]:
    """Each expert's projections, from a checkpoint that stacks them as transformers does."""
    for number, expert in enumerate(stack.codes):
        static = None if stack.input_scale is None else stack.input_scale[number]
        for index, codes in enumerate(expert.chunk(len(projections))):
            stored = Stored(stack.key, codes, None, static)
            if stack.scale is not None:
                stored = _with_share(stored, stack.scale[number], index, len(projections))
            yield _Place(name, (number, projections[index])), stored


def _with_share(stored: Stored, scale: Tensor, index: int, count: int) -> Stored:
    """`scale` serves `count` projections of one expert, one above the other."""
    if scale.numel() == 1 or count == 1:
        return stored._replace(scale=scale)
    if len(scale) != count * len(stored.codes) and len(stored.codes) % BLOCK:
        raise NotReproducibleError(f"in {stored.key} the gate and up projections share a block; quantise them apart")
    return stored._replace(scale=scale.chunk(count)[index])


def _freeze(module: Any, name: str, weights: dict[Any, Stored], schemes: Schemes, options: dict[str, Any]) -> None:
    def settings(stored: Stored) -> dict[str, Any]:
        return checked_settings(scheme_of(stored).scaling, fp8_dtype=stored.codes.dtype, **options)

    def scheme_of(stored: Stored) -> Scheme:
        return schemes((stored.key.removesuffix(".weight"), name))

    def filled(layer: Fp8Linear, stored: Stored) -> Fp8Linear:
        return layer.hold(*stored.for_layer(scheme_of(stored), (layer.out_features, layer.in_features)))

    if is_linear(module):
        filled(as_fp8_linear(module, settings(weights[None])), weights[None])
        return
    experts: list[dict[str, Fp8Linear]] = []
    for number, parts in enumerate(parts_of(module)):
        experts.append({})
        for projection, part in parts.items():
            if (stored := weights.pop((number, projection), None)) is None:
                raise ValueError(f"{name} has FP8 weights, but none for the {projection} of expert {number}")
            experts[-1][projection] = filled(part.layer(last := settings(stored)), stored)
    if weights:
        raise ValueError(f"the checkpoint has more experts in {name} than the {len(experts)} of config.json")
    as_fp8_experts(module, last).hold(experts)
