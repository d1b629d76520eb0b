"""Small random models of transformers, and FP8 checkpoints of them. Importing this imports torch and transformers."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file

SIZES = {"vocab_size": 96, "hidden_size": 160, "intermediate_size": 200, "num_hidden_layers": 1}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2}
ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 136}
FAMILIES = {
    "qwen2": {"tie_word_embeddings": True},
    "qwen2_moe": {**ROUTED, "num_experts": 4, "shared_expert_intermediate_size": 48},
    "qwen3_moe": {**ROUTED, "num_experts": 4, "head_dim": 64},
    "mixtral": {"num_experts_per_tok": 2, "num_local_experts": 4},
    "gpt_oss": {"num_experts_per_tok": 2, "num_local_experts": 4},
    "deepseek_v3": {
        **ROUTED,
        **{"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 0},
        **{"q_lora_rank": 32, "kv_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 16},
    },
}
TOKENS = torch.tensor([[5, 17, 3, 80, 41, 9]])


def small_model(family, dtype=torch.bfloat16, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | HEADS | FAMILIES[family] | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    for name, weight in model.named_parameters():
        if name.endswith(("bias", "gate.weight")):
            torch.nn.init.normal_(weight, std=0.1)
    return model


def compressed_config(inputs, weights, dynamic=True):
    values = {"num_bits": 8, "type": "float", "symmetric": True, "observer": "minmax", "actorder": None}
    group = {
        "targets": ["Linear"],
        "weights": values | {"strategy": weights, "block_structure": [128, 128] if weights == "block" else None},
        "input_activations": values | {"strategy": inputs, "dynamic": dynamic},
        "output_activations": None,
    }
    return {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": {"group_0": group}}


def save_fp8(model, folder, config, group, scale_name="weight_scale", input_scale=None, also=(), **options):
    """Write two shards, with weights and scales apart. Returns each FP8 layer's codes and scales, by name."""
    model.save_pretrained(folder, **options)
    tensors, layers = load_file(folder / "model.safetensors"), {}
    (folder / "model.safetensors").unlink()
    for key in [key for key in tensors if key.endswith(("proj.weight", "w1.weight", "w2.weight", "w3.weight", *also))]:
        weight, name = tensors[key].float(), key.removesuffix(".weight")
        rows, columns = (size or whole for size, whole in zip(group, weight.shape, strict=True))
        largest = [[part.abs().max() for part in band.split(columns, 1)] for band in weight.split(rows)]
        scale = (torch.tensor(largest) / 400).bfloat16()  # not the scale that quantising again would find
        tensors[key] = (weight / spread(scale, group, weight.shape)).to(torch.float8_e4m3fn)
        tensors[f"{name}.{scale_name}"] = scale if any(group) else scale.view(1)
        if input_scale:
            tensors[f"{name}.input_scale"] = torch.tensor([input_scale])
        layers[name] = tensors[key], scale.float()
    files = {key: f"model-{1 + key.endswith('weight')}.safetensors" for key in tensors}
    for file in set(files.values()):
        save_file({key: tensor for key, tensor in tensors.items() if files[key] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    set_quantization_config(folder, config)
    return layers


def set_quantization_config(folder, config):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": config}))


def spread(scale, group, shape):
    rows, columns = (torch.arange(whole) // (size or whole) for size, whole in zip(group, shape, strict=True))
    return scale.float()[rows][:, columns]
