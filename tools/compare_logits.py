"""Generate with seeded models natively on an H100 or H200, then under ops="all", and count the logits that differ.

python tools/compare_logits.py llama gpt2 --batch 3 --on cuda cpu
python tools/compare_logits.py llama --tokens 4096 --flash
python tools/compare_logits.py mistral --layers 32      # 7B
"""

import argparse
import sys
import time
from contextlib import nullcontext
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoConfig, AutoModelForCausalLM

import mmaemu


def _sizes(hidden: int, intermediate: int, heads: int, kv_heads: int, **others: Any) -> dict[str, Any]:
    widths = {"hidden_size": hidden, "intermediate_size": intermediate}
    return widths | {"num_attention_heads": heads, "num_key_value_heads": kv_heads} | others


NOT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
_EXPERTS = {"moe_intermediate_size": 768, "num_experts": 16, "num_experts_per_tok": 4}
FAMILIES = {
    "llama": _sizes(2048, 8192, 32, 8),
    "qwen2": _sizes(896, 4864, 14, 2),
    "qwen3": _sizes(1024, 3072, 16, 8, head_dim=128),
    "mistral": _sizes(4096, 14336, 32, 8),
    "gemma": _sizes(2048, 16384, 8, 1, head_dim=256),
    "gemma2": _sizes(2304, 9216, 8, 4, head_dim=256),
    "gemma3_text": _sizes(1152, 6912, 4, 1, head_dim=256, sliding_window=32),
    "gpt2": {"n_positions": 8192},
    "gpt_neox": _sizes(768, 3072, 12, 12),
    "qwen2_moe": _sizes(2048, 5632, 16, 16, shared_expert_intermediate_size=5632, **_EXPERTS),
    "qwen3_moe": _sizes(1024, 3072, 16, 4, head_dim=128, **_EXPERTS),
}


def build(family: str, options: argparse.Namespace, device: str) -> Any:
    config = AutoConfig.for_model(
        family,
        **FAMILIES[family],
        num_hidden_layers=options.layers,
        vocab_size=options.vocabulary,
        pad_token_id=0,
        bos_token_id=1,
        eos_token_id=2,
    )
    choices = {"attn_implementation": options.attention, "experts_implementation": options.experts}
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=getattr(torch, options.dtype), **choices)  # type: ignore[no-untyped-call]
    for name, weight in model.named_parameters():  # large enough that each layer changes the result
        spread = 1.5 * weight.shape[-1] ** -0.5 if weight.ndim > 1 else 0.2
        weight.data.normal_(float(weight.ndim == 1 and "bias" not in name), spread)
    return model.eval()


def prompts(options: argparse.Namespace) -> tuple[torch.Tensor, torch.Tensor]:
    """Tokens and their mask. All rows but the first are padded on the left."""
    padding = torch.randint(1, options.tokens, (options.batch, 1))
    padding[0] = 0
    mask = (torch.arange(options.tokens) >= padding).long()
    return torch.randint(3, options.vocabulary, mask.shape) * mask, mask


def logits(model: Any, tokens: torch.Tensor, mask: torch.Tensor, options: argparse.Namespace) -> torch.Tensor:
    """Of each generated token, with their log_softmax, as bits."""
    with sdpa_kernel(NOT_CUDNN) if options.flash else nullcontext():
        generation = model.generate(
            tokens.to(model.device),
            attention_mask=mask.to(model.device),
            do_sample=False,
            min_new_tokens=options.steps,
            max_new_tokens=options.steps,
            output_logits=True,
            return_dict_in_generate=True,
        )
    steps = torch.stack(generation.logits)
    return torch.stack([steps, steps.log_softmax(-1)]).cpu().view(torch.int32)


def compare(family: str, options: argparse.Namespace) -> bool:
    torch.manual_seed(options.seed)
    model, inputs, agrees = build(family, options, "cuda"), prompts(options), True
    native = logits(model, *inputs, options)
    for device in options.on:
        model, start = model.to(device), time.perf_counter()
        try:
            with mmaemu.emulate(torch.cuda.get_device_name(), ops="all"):
                emulated = logits(model, *inputs, options)
            differing = int((emulated != native).any(0).sum())
            outcome = f"{differing:,} of {native[0].numel():,} logits differ"
        except mmaemu.NotReproducibleError as error:
            differing, outcome = 1, f"refused: {error}"
        print(f"{family} on {device}, seed {options.seed}: {outcome} ({time.perf_counter() - start:.1f} s)", flush=True)
        agrees &= not differing
    return agrees


def parse(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("families", nargs="*", default=list(FAMILIES), help=f"of {', '.join(FAMILIES)}; default all")
    parser.add_argument("--on", nargs="+", choices=("cuda", "cpu"), default=["cuda", "cpu"], help="where to emulate")
    parser.add_argument("--seed", type=int, default=time.time_ns() % 1_000_000)
    parser.add_argument("--dtype", choices=("bfloat16", "float16"), default="bfloat16")
    for name, default in {"layers": 2, "vocabulary": 4096, "batch": 1, "tokens": 50, "steps": 5}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--flash", action="store_true", help="turn cuDNN off, as decoding past 256 tokens needs")
    parser.add_argument("--attention", choices=("sdpa", "eager"))
    parser.add_argument("--experts", choices=("eager", "grouped_mm", "batched_mm"))
    return parser.parse_args(arguments)


if __name__ == "__main__":
    chosen = parse()
    outcomes = [compare(family, chosen) for family in chosen.families]
    sys.exit(not all(outcomes))
