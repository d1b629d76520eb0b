"""`mmaemu.torch.replay`: the logits of a finished generation, with its decoding steps computed together.

A step's bits depend on its having been alone: matmuls and sums choose their order by the number of rows, and attention
by the number of keys. So the steps run as one call, in which those operators are told what each step looked like.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mmaemu.library.decoding import Grouping
from mmaemu.ops.arguments import whole_number
from mmaemu.torch.attention import decoded_one_by_one
from mmaemu.torch.blocks import active_run, as_rows
from mmaemu.torch.emulation import emulate

# In these, tokens meet only in attention.
_FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text", "gpt2", "gpt_neox")
_MIXTURES = ("qwen2_moe", "qwen3_moe")
_STEPS_AT_A_TIME = 512
_IMPLEMENTATION = "mmaemu_replay"


@torch.no_grad()
def replay(
    model: Any, tokens: Tensor, prompt_length: int, *, attention_mask: Tensor | None = None, **options: Any
) -> Tensor:
    """The float32 logits [batch, new tokens, vocabulary] that `model.generate` gave on a card while producing `tokens`.

    tokens          [batch, prompt and new tokens], as `generate` returned them.
    attention_mask  The one that `generate` was given, if any.
    options         Those of `emulate`, but for `ops`. Unset ones follow an enclosing block.
    """
    _check(model, tokens, prompt_length, attention_mask)
    tokens, outer = tokens.to(model.device), active_run()
    mask = None if attention_mask is None else attention_mask[:, :prompt_length].to(model.device)
    with emulate(ops="all", **(outer.options if outer else {}) | options) as run:
        first, cache_name, cache, mask = _prefill(model, tokens[:, :prompt_length], mask)
        mask = torch.cat([mask, mask.new_ones(len(mask), tokens.shape[1] - prompt_length)], dim=1)
        positions, logits = mask.cumsum(1) - 1, [first]
        size = _STEPS_AT_A_TIME if _steps_can_join(model) else 1
        for start in range(prompt_length, tokens.shape[1] - 1, size):
            stop = min(start + size, tokens.shape[1] - 1)
            steps = _Steps(mask[:, :stop], cache, model.config._attn_implementation)
            with _joined(model, steps, stop - start) if stop - start > 1 else nullcontext():
                inputs = {"attention_mask": steps.mask, "position_ids": positions[:, start:stop], "use_cache": True}
                logits.append(model(tokens[:, start:stop], **{cache_name: cache}, **inputs).logits)
        result = torch.cat(logits, dim=1).float()
    if outer:
        outer.calls += run.calls
    return result


def _check(model: Any, tokens: Any, prompt_length: Any, mask: Any) -> None:
    if not hasattr(model, "generate") or model.config.is_encoder_decoder:
        raise TypeError(f"model must be a decoder-only model of transformers, not {type(model).__name__}")
    if model.training:
        raise ValueError("the model is in training mode; call model.eval() first")
    if not isinstance(tokens, Tensor) or tokens.ndim != 2 or tokens.is_floating_point():
        raise TypeError("tokens must be an integer tensor [batch, prompt and new tokens], as generate returns it")
    if not 0 < whole_number(prompt_length, "prompt_length") < tokens.shape[1]:
        raise ValueError(
            f"prompt_length must leave a prompt and a new token among {tokens.shape[1]}; got {prompt_length}"
        )
    if mask is not None and tuple(mask.shape) not in ((len(tokens), prompt_length), tuple(tokens.shape)):
        raise ValueError(
            f"attention_mask has shape {tuple(mask.shape)}; pass the prompt's, {(len(tokens), prompt_length)}"
        )


class _PromptDoneError(Exception):
    pass


def _prefill(model: Any, prompt: Tensor, mask: Tensor | None) -> tuple[Tensor, str, Any, Tensor]:
    """The logits, cache and padding of `generate`'s own first call, since how it makes that call changes the bits."""
    seen: list[Any] = []

    def stop(module: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> None:
        seen.extend([output, kwargs])
        raise _PromptDoneError

    with model.register_forward_hook(stop, with_kwargs=True), suppress(_PromptDoneError):
        model.generate(prompt, attention_mask=mask, do_sample=False, num_beams=1, max_new_tokens=1, use_cache=True)
    output, passed = seen
    used, name = passed.get("attention_mask"), "cache" if "cache" in output else "past_key_values"  # by version
    if not (used is None or (isinstance(used, Tensor) and used.shape == prompt.shape)):
        raise ValueError(
            "replay follows generate's default cache; set model.generation_config.cache_implementation = None"
        )
    return output.logits[:, -1:], name, output[name], torch.ones_like(prompt) if used is None else used.long()


def _steps_can_join(model: Any) -> bool:
    """Whether only attention lets one token's numbers depend on another's. If not, the steps are taken one by one."""
    config = model.config
    experts = getattr(config, "_experts_implementation", None)
    known = config.model_type in _FAMILIES or (config.model_type in _MIXTURES and experts in ("auto", "grouped_mm"))
    plain_attention = config._attn_implementation in ("sdpa", "eager") and not getattr(
        config, "reorder_and_upcast_attn", False
    )
    rope_grows = any(name in str(getattr(config, "rope_parameters", "")) for name in ("dynamic", "longrope"))
    shares_a_scale = any(getattr(module, "mixes_tokens", False) for module in model.modules())
    plain_weights = all(type(weight) is nn.Parameter for weight in model.parameters())
    return known and plain_attention and plain_weights and not (rope_grows or shares_a_scale)


class _Steps(NamedTuple):
    """`mask` is 0 for padding, over every token up to the last step's own."""

    mask: Tensor
    cache: Any
    implementation: str


_steps_by_config: dict[int, _Steps] = {}


@contextmanager
def _joined(model: Any, steps: _Steps, count: int) -> Iterator[None]:
    from transformers import AttentionInterface

    from mmaemu.torch.exact import as_steps

    AttentionInterface.register(_IMPLEMENTATION, _attention)
    _steps_by_config[id(model.config)] = steps
    model.config._attn_implementation = _IMPLEMENTATION
    try:
        with as_rows(len(steps.mask)), as_steps(count):
            yield
    finally:
        model.config._attn_implementation = steps.implementation
        del _steps_by_config[id(model.config)]


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any
) -> tuple[Tensor, None]:
    """transformers' interface. The keys end with the steps' own, and a sliding cache has dropped the earliest."""
    steps = _steps_by_config[id(module.config)]
    window = getattr(steps.cache.layers[module.layer_idx], "sliding_window", None)
    visible = steps.mask[:, None, None, -key.shape[2] :].bool()
    attend = _eager_steps if steps.implementation == "eager" else _fused_steps
    return attend(module, query, key, value, visible, window, options), None


def _fused_steps(
    module: Any, query: Tensor, key: Tensor, value: Tensor, visible: Tensor, window: int | None, options: Any
) -> Tensor:
    """transformers passes a step no mask while nothing is padded and its keys do not yet fill the window."""
    run, count, before = active_run(), query.shape[2], key.shape[2] - query.shape[2]
    assert run is not None
    unmasked = min(max(window - 1 - before, 0), count) if window else count
    unmasked *= bool(visible.all())
    results = []
    for start, stop, mask in ((0, unmasked, None), (unmasked, count, visible)):
        if start < stop:
            arrays = query[:, :, start:stop], key[:, :, : before + stop], value[:, :, : before + stop]
            grouping = _grouping(mask, key, value)
            chosen = {name: run.options[name] for name in ("preset", "backend")}
            scale = options.get("scaling")
            results.append(decoded_one_by_one(*arrays, mask, scale, window=window, grouping=grouping, **chosen))
    return torch.cat(results, dim=2).transpose(1, 2).contiguous()


def _grouping(mask: Tensor | None, key: Tensor, value: Tensor) -> Grouping:
    from transformers.integrations import sdpa_attention

    if sdpa_attention.use_gqa_in_sdpa(mask, *(key, value)[: sdpa_attention.use_gqa_in_sdpa.__code__.co_argcount - 1]):
        return "shared"
    return "packed" if hasattr(sdpa_attention, "pack_gqa") else "repeated"


def _eager_steps(
    module: Any, query: Tensor, key: Tensor, value: Tensor, visible: Tensor, window: int | None, options: Any
) -> Tensor:
    """The model's own function, a step at a time: its matmuls have as many columns as the step has keys."""
    from mmaemu.torch.exact import as_steps

    attend = sys.modules[type(module).__module__].eager_attention_forward
    added = torch.zeros_like(visible, dtype=query.dtype).masked_fill(~visible, torch.finfo(query.dtype).min)
    results = []
    with as_rows(None), as_steps(1):
        for step in range(query.shape[2]):
            stop = key.shape[2] - query.shape[2] + step + 1
            seen = slice(max(stop - window, 0) if window else 0, stop)
            arrays = (x.contiguous() for x in (query[:, :, step, None], key[:, :, seen], value[:, :, seen]))
            results.append(attend(module, *arrays, added[..., seen], **options)[0])
    return torch.cat(results, dim=1)
