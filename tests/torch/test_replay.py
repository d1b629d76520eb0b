"""`replay` against `generate`, which takes the steps one by one."""

from contextlib import nullcontext

import numpy as np
import pytest

import mmaemu
from mmaemu.testing import assert_bitwise_equal

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

from torch.nn.attention import SDPBackend, sdpa_kernel  # noqa: E402

from tests.support.model_calls import build  # noqa: E402

SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
EXPERTS = {"moe_intermediate_size": 64, "num_experts": 8, "num_experts_per_tok": 3}
CONFIGS = {
    "llama": {**SIZES, "hidden_size": 1024, "head_dim": 64, "intermediate_size": 4096, "num_hidden_layers": 1},
    "qwen2": SIZES,
    "qwen3": {**SIZES, "head_dim": 64},
    "mistral": {**SIZES, "sliding_window": 9},
    "gemma2": {**SIZES, "head_dim": 64, "sliding_window": 9},
    "gemma3_text": {**SIZES, "head_dim": 64, "sliding_window": 4},
    "gpt2": {"n_embd": 128, "n_head": 2},
    "gpt_neox": {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2},
    "qwen2_moe": {**SIZES, **EXPERTS, "shared_expert_intermediate_size": 64},
    "qwen3_moe": {**SIZES, **EXPERTS, "head_dim": 64},
}
PROMPT, STEPS = 6, 8


def model_of(family, device="cpu", **changes):
    tokens = {"vocab_size": 256, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = {"model_type": family, "num_hidden_layers": 2, **tokens, **CONFIGS.get(family, SIZES), **changes}
    return build({"dtype": "bfloat16", "seed": 0, "config": config}).to(device)


def generated(model, batch, steps=STEPS, pass_mask=True):
    """All rows but the first are padded."""
    mask = (torch.arange(PROMPT) >= torch.arange(batch)[:, None]).long().to(model.device)
    prompt = torch.from_numpy(np.random.RandomState(1).randint(3, 256, mask.shape)).to(model.device) * mask
    options = {"min_new_tokens": steps, "max_new_tokens": steps, "output_logits": True, "return_dict_in_generate": True}
    out = model.generate(prompt, attention_mask=mask if pass_mask else None, do_sample=False, **options)
    return out.sequences, mask if pass_mask else None, torch.stack(out.logits, 1)


def assert_replays(model, batch, forward_calls, **options):
    # No table has eager attention's batched matmuls, or a gate of one output, at these small sizes.
    split_k = 1 if model.config.model_type in ("gemma2", "qwen2_moe") else "auto"
    with mmaemu.emulate("H100", ops="all", split_k=split_k):
        tokens, mask, want = generated(model, batch, **options)
    calls = []
    with model.register_forward_pre_hook(lambda *call: calls.append(call)):
        got = mmaemu.torch.replay(model, tokens, PROMPT, attention_mask=mask, preset="H100", split_k=split_k)
    assert_bitwise_equal(got, want)
    assert len(calls) == forward_calls


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("family", CONFIGS)
def test_two_calls_give_the_bits_of_stepping(family, batch):
    assert_replays(model_of(family), batch, forward_calls=2)


def test_flash_attention_and_a_mask_that_generate_infers():
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]):
        assert_replays(model_of("qwen3"), 2, forward_calls=2, pass_mask=False)


@pytest.mark.parametrize(("scaling", "forward_calls"), [("row", 2), ("tensor", STEPS)])
def test_fp8_layers_whose_tokens_share_a_scale_are_stepped(scaling, forward_calls):
    assert_replays(mmaemu.torch.convert_linears(model_of("qwen2"), scaling, freeze=True), 2, forward_calls)


def test_another_family_is_stepped():
    assert_replays(model_of("granite"), 2, forward_calls=STEPS)


def test_an_enclosing_block_lends_its_options_and_counts_the_calls():
    model, tokens = model_of("qwen2"), torch.arange(3, 12)[None]
    mine = mmaemu.PRESETS["hopper"].vary("bf16", aligned_bits=12)
    with mmaemu.emulate(mine) as run:
        inherited = mmaemu.torch.replay(model, tokens, 4)
    assert run.calls["mm"]
    assert_bitwise_equal(inherited, mmaemu.torch.replay(model, tokens, 4, preset=mine))
    assert not torch.equal(inherited, mmaemu.torch.replay(model, tokens, 4))


@pytest.mark.parametrize("steps", [1, 2])
def test_short_generations(steps):
    assert_replays(model_of("qwen2"), 1, forward_calls=steps, steps=steps)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "batch", "flash"), [("llama", 1, False), ("mistral", 3, True), ("qwen3_moe", 2, False)]
)
def test_a_native_generation_replays(family, batch, flash):
    model, card = model_of(family, "cuda"), torch.cuda.get_device_name()
    if card not in ("NVIDIA H100 80GB HBM3", "NVIDIA H200"):
        pytest.skip(f"ops='all' has no bits for the {card}")
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]) if flash else nullcontext():
        tokens, mask, want = generated(model, batch, steps=40)
        for device in ("cuda", "cpu"):
            got = mmaemu.torch.replay(model.to(device), tokens, PROMPT, attention_mask=mask, preset=card)
            assert_bitwise_equal(got.cpu(), want.cpu())


def test_errors_name_the_cause():
    model, tokens = model_of("qwen2"), torch.ones(1, 5, dtype=torch.long)
    for arguments, options, error, message in [
        ((torch.nn.Linear(1, 1), tokens, 2), {}, TypeError, "decoder-only"),
        ((model, tokens[0], 2), {}, TypeError, "integer tensor"),
        ((model, tokens, 5), {}, ValueError, "leave a prompt and a new token"),
        ((model, tokens, 2), {"attention_mask": tokens[:, :3]}, ValueError, "attention_mask has shape"),
        ((model, tokens, 2), {"preset": "A100"}, mmaemu.NotReproducibleError, "A100|ampere"),
    ]:
        with pytest.raises(error, match=message):
            mmaemu.torch.replay(*arguments, **options)
    assert model.config._attn_implementation == "sdpa"
