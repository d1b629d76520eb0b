"""The seeded models of tests/data/h100_models.json."""

import hashlib
import zlib

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM


def build(call):
    """Weights come from NumPy's frozen stream."""
    dtype = getattr(torch, call["dtype"])
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**call["config"]), dtype=dtype).eval()
    for name, weight in model.named_parameters():
        x = np.random.RandomState(zlib.crc32(name.encode()) ^ call["seed"]).standard_normal(weight.shape)
        x = x * 1.5 * weight.shape[-1] ** -0.5 if weight.ndim > 1 else x * 0.2 + ("bias" not in name)
        weight.data = torch.from_numpy(x.astype(np.float32)).to(dtype)
    return model


@torch.no_grad()
def digest(call, model):
    """Of every logit of a prompt and of some greedy steps."""
    prompt = np.random.RandomState(call["seed"]).randint(0, model.config.vocab_size, (call["batch"], call["tokens"]))
    out = model(torch.from_numpy(prompt).to(model.device), use_cache=True)
    logits = [out.logits]
    for _ in range(call["steps"]):
        out = model(out.logits[:, -1:].argmax(-1), past_key_values=out.past_key_values)
        logits.append(out.logits)
    return hashlib.sha256(torch.cat(logits, 1).cpu().view(torch.uint8).numpy().tobytes()).hexdigest()
