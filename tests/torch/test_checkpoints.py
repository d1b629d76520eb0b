import copy

import pytest

import mmaemu
from mmaemu.testing import assert_bitwise_equal

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from safetensors.torch import load, load_file, save, save_file  # noqa: E402

from mmaemu.torch import Fp8Linear, convert_linears, load_fp8  # noqa: E402
from tests.support.small_models import (  # noqa: E402
    TOKENS,
    compressed_config,
    save_fp8,
    set_quantization_config,
    small_model,
    spread,
)
from tests.support.torch_blocks import DEVICES, values  # noqa: E402

DEEPSEEK = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
WHOLE, ROW, BLOCK, STATIC = (None, None), (1, None), (128, 128), 0.004
KINDS = {  # what shares an input's scale, and the arguments of save_fp8
    "deepseek": ((1, 128), DEEPSEEK, BLOCK, "weight_scale_inv"),
    "fp8 static": (STATIC, {"quant_method": "fp8", "activation_scheme": "static"}, WHOLE, "weight_scale", STATIC),
    "block": ((1, 128), compressed_config("group", "block"), BLOCK),
    "token, channel": (ROW, compressed_config("token", "channel"), ROW),
    "token, tensor": (ROW, compressed_config("token", "tensor"), WHOLE),
    "tensor, channel": (WHOLE, compressed_config("tensor", "channel"), ROW),
    "static, tensor": (STATIC, compressed_config("tensor", "tensor", False), WHOLE, "weight_scale", STATIC),
    "static, channel": (STATIC, compressed_config("tensor", "channel", False), ROW, "weight_scale", STATIC),
}


def saved(folder, family="qwen2", kind="deepseek", **options):
    return save_fp8(small_model(family), folder, *KINDS[kind][1:], **options)


def quantised(x, group):
    if group == STATIC:
        return (x.float() / torch.tensor(STATIC)).clamp(-448, 448).to(torch.float8_e4m3fn), torch.tensor([[STATIC]])
    largest = torch.stack([part.float().abs().amax(1) for part in x.split(group[1] or x.shape[1], 1)], 1)
    scale = (largest if group[0] else largest.amax(0, keepdim=True)) * (1 / 448)
    return (x / spread(scale, group, x.shape)).to(torch.float8_e4m3fn), scale


def dequantised_weight(layer):
    group = {"tensor": WHOLE, "block": BLOCK}.get(layer.scaling, ROW)
    codes = layer.weight_codes.view(layer.fp8_dtype).float()
    weight = codes * spread(layer.weight_scale.view(torch.float32), group, codes.shape)
    return weight[: layer.out_features, : layer.in_features]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", KINDS)
def test_each_layer_is_one_call_on_the_checkpoints_own_numbers(kind, device, tmp_path):
    layers, model = saved(tmp_path, kind=kind), load_fp8(tmp_path, device=device)
    assert {name for name, module in model.named_modules() if isinstance(module, Fp8Linear)} == set(layers)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    for name, (codes, scale) in layers.items():
        layer, x = model.get_submodule(name), values(5, codes.shape[1])
        a, scale_a = quantised(x, KINDS[kind][0])
        bias = None if layer.bias is None else layer.bias.detach().cpu()
        want = mmaemu.scaled_mm(a, codes.t(), scale_a, scale.t(), bias, out_dtype=x.dtype)
        assert_bitwise_equal(layer(x.to(device)), want)
        assert layer.mixes_tokens == (kind == "tensor, channel")


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "deepseek_v3"])
def test_experts_hold_the_weights_that_they_were_saved_with(family, tmp_path):
    layers, model, original = saved(tmp_path, family), load_fp8(tmp_path), small_model(family)
    assert sum(isinstance(module, Fp8Linear) for module in model.modules()) == len(layers)
    for name, (codes, scale) in layers.items():
        for old, new in {"block_sparse_moe": "mlp", "w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}.items():
            name = name.replace(old, new)
        want = codes.float() * spread(scale, BLOCK, codes.shape)
        assert_bitwise_equal(dequantised_weight(model.get_submodule(name)), want)
    got, want = model(TOKENS).logits.float(), original(TOKENS).logits.float()
    assert (got - want).norm() < 0.15 * want.norm()


def test_stacked_experts(tmp_path):
    model = small_model("qwen3_moe", moe_intermediate_size=128, hidden_size=128)
    model.save_pretrained(tmp_path)
    tensors, path = model.state_dict(), "model.layers.0.mlp.experts"
    for stack, blocks in (("gate_up_proj", 2), ("down_proj", 1)):
        tensors[f"{path}.{stack}"] = (tensors[f"{path}.{stack}"] * 100).to(torch.float8_e4m3fn)
        tensors[f"{path}.{stack}_scale_inv"] = torch.rand(4, blocks, 1)
    save_file(tensors, tmp_path / "model.safetensors")
    set_quantization_config(tmp_path, DEEPSEEK)
    want = tensors[f"{path}.gate_up_proj"][3, 128:].float() * tensors[f"{path}.gate_up_proj_scale_inv"][3, 1]
    assert_bitwise_equal(dequantised_weight(load_fp8(tmp_path).get_submodule(f"{path}.3.up_proj")), want)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", ["deepseek", "static, tensor"])
def test_generates_follows_emulate_and_round_trips(kind, device, tmp_path):
    saved(tmp_path, "qwen3_moe", kind)
    model, tokens = load_fp8(tmp_path, device=device, attn_implementation="eager"), TOKENS.to(device)
    with mmaemu.emulate("H100", ops="all", split_k=1) as run:
        assert model.generate(tokens, max_new_tokens=2, do_sample=False).shape == (1, 8)
    assert run.calls["_scaled_mm"] >= 20
    with mmaemu.emulate("B200", ops="fp8", split_k=1):
        other = model(tokens).logits
    assert_bitwise_equal(
        other, load_fp8(tmp_path, device=device, attn_implementation="eager", preset="B200", split_k=1)(tokens).logits
    )
    assert not torch.equal(other, model(tokens).logits)
    fresh = small_model("qwen3_moe").to(device)
    fresh.set_attn_implementation("eager")
    convert_linears(fresh, model.model.layers[0].mlp.experts.scaling, skip=["lm_head", "*.gate"], freeze=True)
    fresh.load_state_dict(load(save({key: tensor.cpu() for key, tensor in model.state_dict().items()})))
    assert_bitwise_equal(copy.deepcopy(fresh)(tokens).logits, model(tokens).logits)


def test_no_wide_weight_is_ever_allocated(tmp_path):
    model = small_model("mixtral", hidden_size=256, intermediate_size=512)
    save_fp8(model, tmp_path, *KINDS["deepseek"][1:])
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
        load_fp8(tmp_path)
    allocations = (event.self_cpu_memory_usage for event in profile.events() if event.name.startswith("aten::"))
    assert max(allocations) < 256 * 256 * 2


def test_an_fp8_head_leaves_its_tied_embeddings_and_groups_follow_their_targets(tmp_path):
    config = compressed_config("token", "channel")
    head = compressed_config("tensor", "channel")["config_groups"]["group_0"] | {"targets": ["re:.*head"]}
    config["config_groups"]["group_1"] = head
    model = small_model("qwen2", tie_word_embeddings=False)
    model.config.tie_word_embeddings, model.generation_config.max_new_tokens = True, 3
    save_fp8(model, tmp_path, config, ROW, also=["lm_head.weight"])
    loaded = load_fp8(str(tmp_path), dtype=torch.float32)
    assert (loaded.lm_head.scaling, loaded.model.layers[0].mlp.up_proj.scaling) == ("channel", "row")
    assert_bitwise_equal(loaded.model.embed_tokens.weight, model.model.embed_tokens.weight.float())
    assert loaded.generate(TOKENS).shape == (1, 9)


@pytest.mark.parametrize("scheme", ["FP8", "FP8_DYNAMIC", "FP8_BLOCK"])
def test_against_compressed_tensors_itself(scheme, tmp_path):
    library = pytest.importorskip("compressed_tensors")
    model = small_model("qwen2", hidden_size=256, intermediate_size=384)
    config = library.QuantizationConfig(config_groups={scheme: ["Linear"]}, ignore=["lm_head"])
    library.quantization.apply_quantization_config(model, config)
    for name, parameter in model.named_parameters():
        if name.endswith(("_scale", "_zero_point")):
            parameter.data.copy_(torch.rand(parameter.shape).add(1) * 0.001 * name.endswith("_scale"))
    compressor = library.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    compressor.decompress_model(model)
    layers = {name: layer for name, layer in load_fp8(tmp_path).named_modules() if isinstance(layer, Fp8Linear)}
    assert len(layers) == 7
    for name, layer in layers.items():
        assert_bitwise_equal(dequantised_weight(layer).bfloat16(), model.get_submodule(name).weight)


@pytest.mark.parametrize("stacked", [False, True])
def test_against_transformers_own_quantiser(stacked, tmp_path, monkeypatch):
    pytest.importorskip("accelerate")
    from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

    load_model = transformers.AutoModelForCausalLM.from_pretrained
    small_model("qwen3_moe", hidden_size=256, moe_intermediate_size=128).save_pretrained(tmp_path / "wide")
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *args, **kwargs: None)  # wants a GPU
    model = load_model(tmp_path / "wide", quantization_config=transformers.FineGrainedFP8Config())
    model.save_pretrained(tmp_path, max_shard_size="200KB", save_original_format=not stacked)
    got, experts = load_fp8(tmp_path).model.layers[0], model.model.layers[0].mlp.experts
    halves = [dequantised_weight(got.mlp.experts.get_submodule(f"2.{name}_proj")) for name in ("gate", "up")]
    codes, scale = experts.gate_up_proj[2].float(), experts.gate_up_proj_scale_inv[2]
    assert_bitwise_equal(torch.cat(halves), codes * spread(scale, BLOCK, codes.shape))
    if stacked:  # transformers 5.17 cannot dequantise the other form
        wide = load_model(tmp_path, quantization_config=transformers.FineGrainedFP8Config(dequantize=True))
        want = wide.model.layers[0].self_attn.o_proj.weight
        assert_bitwise_equal(dequantised_weight(got.self_attn.o_proj).bfloat16(), want)


def changed(side, **fields):
    config = compressed_config("token", "channel")
    group = config["config_groups"]["group_0"]
    group[side] = (group[side] or {}) | fields if fields else None
    return config


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (None, "no quantization_config"),
        ({"quant_method": "awq"}, "quant_method = 'awq'"),
        (DEEPSEEK | {"scale_fmt": "ue8m0"}, "scale_fmt = 'ue8m0'"),
        (DEEPSEEK | {"weight_block_size": [64, 64]}, "weight_block_size"),
        (DEEPSEEK | {"novelty": 1}, "novelty"),
        (DEEPSEEK | {"activation_scheme": "static"}, "activation_scheme"),
        (compressed_config("token", "channel") | {"kv_cache_scheme": {"num_bits": 8}}, "kv_cache_scheme"),
        (compressed_config("token", "block"), "strategy"),
        (changed("weights", type="int"), "weights.type"),
        (changed("weights", symmetric=False), "symmetric"),
        (changed("input_activations"), "input_activations = None"),
        (changed("output_activations", num_bits=8), "output_activations"),
    ],
)
def test_other_configs_are_refused_by_name(config, message, tmp_path):
    (tmp_path / "config.json").write_text("{}")
    set_quantization_config(tmp_path, config)
    with pytest.raises(ValueError, match=message):
        load_fp8(tmp_path)


@pytest.mark.parametrize(
    ("key", "tensor", "message"),
    [
        ("mlp.experts.2.up_proj.weight_scale_inv", None, "has no .*2.up_proj.weight_scale_inv"),
        ("mlp.experts.2.up_proj.weight_scale_inv", torch.ones(1, 2), r"shape \(2, 2\)"),
        ("mlp.experts.2.up_proj.weight", None, "no FP8 weight beside it"),
        ("self_attn.q_proj.input_scale", torch.ones(1), "dynamic input scales"),
        ("self_attn.q_proj.weight_zero_point", torch.ones(1), "zero points"),
        ("self_attn.k_scale", torch.ones(1), "key-value cache"),
        ("input_layernorm.weight", None, "lacks 1 of"),
    ],
)
def test_tensors_that_contradict_the_config(key, tensor, message, tmp_path):
    saved(tmp_path, "qwen3_moe")
    tensors = {key: each for path in tmp_path.glob("*.safetensors") for key, each in load_file(path).items()}
    tensors[f"model.layers.0.{key}"] = tensor
    save_file({key: each for key, each in tensors.items() if each is not None}, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=message):
        load_fp8(tmp_path)
