"""The shapes of a transformer's linear layers, from its Hugging Face config."""

from collections.abc import Iterator, Mapping
from typing import Any

Layer = tuple[int, int]  # (N, K), a weight's shape

# The names under which configs hold each size.
_NAMES = {
    "hidden": ("hidden_size", "n_embd", "d_model", "dim", "n_embed"),
    "heads": ("num_attention_heads", "n_head", "n_heads", "num_heads", "encoder_attention_heads"),
    "kv_heads": ("num_key_value_heads", "num_kv_heads", "multi_query_group_num"),
    "head": ("head_dim", "d_kv", "kv_channels"),
    "inner": ("intermediate_size", "n_inner", "ffn_dim", "d_ff", "ffn_hidden_size", "encoder_ffn_dim", "hidden_dim"),
    "other_inner": ("intermediate_size_mlp", "shared_expert_intermediate_size", "shared_intermediate_size"),
    "experts": ("num_experts", "num_local_experts", "n_routed_experts"),
    "vocabulary": ("vocab_size", "padded_vocab_size"),
}


def layers_of(config: Mapping[str, Any], shards: int = 1) -> list[Layer]:
    """(N, K) of each projection, alone and fused, as one of `shards` tensor-parallel GPUs holds it."""
    if not isinstance(config, Mapping):
        raise TypeError(f"a config is the mapping that config.json holds, not {type(config).__name__}")
    config = config.get("text_config") or config
    hidden, heads = _size(config, "hidden"), _size(config, "heads")
    if not (hidden and heads):
        raise ValueError("this config gives no hidden_size and num_attention_heads; name its layers as (N, K) instead")
    layers = [*_attention(config, hidden, heads, shards)]
    expert = _size(config, "moe_intermediate_size")
    inners = _size(config, "inner") or 4 * hidden, _size(config, "other_inner"), expert
    for inner in (*inners, expert * _size(config, "n_shared_experts")):
        if inner % shards == 0:
            layers += [(inner // shards, hidden), (2 * inner // shards, hidden), (hidden, inner // shards)]
    layers.append((_size(config, "experts"), hidden))
    if config.get("model_type") in ("qwen2_moe", "qwen3_next"):  # the shared expert's gate
        layers.append((1, hidden))
    if (vocabulary := _size(config, "vocabulary")) % shards == 0:
        layers.append((vocabulary // shards, hidden))
    return sorted({layer for layer in layers if all(layer)})


def _attention(config: Mapping[str, Any], hidden: int, heads: int, shards: int) -> Iterator[Layer]:
    if heads % shards:
        return
    own_heads = heads // shards
    if latent := _size(config, "kv_lora_rank"):  # DeepSeek's latent attention
        plain, rotary, value = (_size(config, f"{name}_head_dim") for name in ("qk_nope", "qk_rope", "v"))
        rank = _size(config, "q_lora_rank")
        yield from ((rank, hidden), (latent + rotary, hidden), (rank + latent + rotary, hidden))
        yield from ((own_heads * (plain + rotary), rank or hidden), (own_heads * (plain + value), latent))
        yield hidden, own_heads * value
        return
    one_for_all = config.get("multi_query") and not config.get("new_decoder_architecture")
    kv_heads = 1 if one_for_all else _size(config, "kv_heads") or heads
    head = _size(config, "head") or hidden // heads
    query, key = own_heads * head, max(kv_heads // shards, 1) * head
    yield from ((query, hidden), (key, hidden), (query + 2 * key, hidden), (hidden, query))


def _size(config: Mapping[str, Any], size: str) -> int:
    """0 where the config lacks it."""
    name = next((name for name in _NAMES.get(size, (size,)) if config.get(name) is not None), None)
    value = 0 if name is None else config[name]
    if type(value) is not int or value < 0:
        raise ValueError(f"this config's {name} is {value!r}, not one size; name its layers as (N, K) instead")
    return value


def holds_weights_by_rows(config: Mapping[str, Any]) -> bool:
    """GPT-2 keeps its weights as [K, N], so its calls have the layout "nn"."""
    return config.get("model_type") in ("gpt2", "openai-gpt", "imagegpt")
