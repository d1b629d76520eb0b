"""Run a Qwen2.5-3B-shaped FP8 model with random weights on torch's own matmul and under `emulate`.

Every logit must have the same bits, which takes an H100. Prints a JSON line for each scaling, with tokens per second.
"""

import argparse
import copy
import json
import sys
import time
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, Qwen2Config

import mmaemu
from mmaemu.torch import convert_linears
from mmaemu.torch.fp8_scaling import SCALINGS

FIELDS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
SIZES = {"3b": ((2048, 11008, 36, 16, 2), 151936), "tiny": ((256, 384, 2, 2, 1), 512)}


@dataclass(frozen=True)
class Run:
    logits: Tensor
    prefill_rate: float
    decode_rate: float


def random_model(size: str, device: str) -> Any:
    sizes, vocabulary = SIZES[size]
    fields: dict[str, Any] = dict(zip(FIELDS, sizes, strict=True), vocab_size=vocabulary, tie_word_embeddings=True)
    torch.manual_seed(0)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(Qwen2Config(**fields), dtype=torch.bfloat16)  # type: ignore[no-untyped-call]
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):  # they start as zeros, which would hide a wrong epilogue
            torch.nn.init.normal_(parameter, std=0.5)
    return model.eval()


def clock() -> float:
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        torch.cuda.synchronize()
    return time.perf_counter()


@torch.inference_mode()
def generate(model: Any, prompt: Tensor, steps: int) -> Run:
    start = clock()
    output = model(prompt, use_cache=True)
    logits, prefilled = [output.logits], clock()
    for _ in range(steps):
        output = model(logits[-1][:, -1:].argmax(-1), past_key_values=output.past_key_values, use_cache=True)
        logits.append(output.logits)
    end = clock()
    return Run(torch.cat(logits, dim=1), prompt.shape[1] / (prefilled - start), steps / (end - prefilled))


def measure(model: Any, prompt: Tensor, steps: int) -> Run:
    """Greedy decoding, and the best of four prefills, of which the first also warms up."""
    prefills = [generate(model, prompt, warm_up_steps).prefill_rate for warm_up_steps in (2, 0, 0)]
    run = generate(model, prompt, steps)
    return Run(run.logits, max(run.prefill_rate, *prefills), run.decode_rate)


def compare(native: Run, emulated: Run) -> dict[str, Any]:
    return {
        "logits": native.logits.numel(),
        "different": int((native.logits.view(torch.int16) != emulated.logits.view(torch.int16)).sum()),
        "finite": bool(native.logits.isfinite().all()),
        "prefill_tokens_per_s": {"native": round(native.prefill_rate), "emulated": round(emulated.prefill_rate)},
        "decode_tokens_per_s": {"native": round(native.decode_rate, 1), "emulated": round(emulated.decode_rate, 1)},
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", default="3b", choices=SIZES)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--backend", default="ht")
    parser.add_argument("--scalings", nargs="+", default=list(SCALINGS), choices=SCALINGS)
    parser.add_argument("--prefill", type=int, default=512)
    parser.add_argument("--decode", type=int, default=128)
    given = parser.parse_args()

    torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for each length, at the cost of whichever run is first
    plain = random_model(given.size, given.device)
    prompt = torch.randint(plain.config.vocab_size, (1, given.prefill), device=given.device)
    models = {name: convert_linears(copy.deepcopy(plain), name, native=True, freeze=True) for name in given.scalings}
    # All native runs come first: once `emulate` has been used, native calls pass through its check too.
    natives = {name: measure(model, prompt, given.decode) for name, model in models.items()}
    agree = True
    for name, model in models.items():
        with mmaemu.emulate("hopper", ops="fp8", backend=given.backend):
            result = compare(natives[name], measure(model, prompt, given.decode))
        print(json.dumps({"scaling": name, "backend": given.backend, **result}), flush=True)
        agree &= result["finite"] and not result["different"]
    return 0 if agree else 1


if __name__ == "__main__":
    sys.exit(main())
