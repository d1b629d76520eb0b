"""Time a language model natively, under ops="all", and through `mmaemu.torch.replay`. Runs from a plain checkout.

python tools/bench_model.py HuggingFaceTB/SmolLM2-135M-Instruct
python tools/bench_model.py mistral --layers 32 --vocabulary 32000 --device cuda --backend plain --profile

The native model is bfloat16 on a GPU, and float32 on a CPU. The three take turns, and each figure is the best seen.
The replay stands beside the time that the native model would take to generate the same tokens.
"""

import argparse
import copy
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.attention import sdpa_kernel
from transformers import AutoModelForCausalLM

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import mmaemu.torch
from compare_logits import FAMILIES, NOT_CUDNN, build


class Clock:
    """A streamer for `generate`, which hands it the prompt and then each token, once that is on the host."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def generate(model: Any, prompt: torch.Tensor, steps: int) -> dict[str, float]:
    clock, count = Clock(), steps + 1
    mask = torch.ones_like(prompt)
    model.generate(
        prompt, attention_mask=mask, do_sample=False, min_new_tokens=count, max_new_tokens=count, streamer=clock
    )
    prefill, *decodes = np.diff(clock.times)
    return {"prefill": prefill, "decode": float(np.median(decodes))}


def replay(model: Any, tokens: torch.Tensor, prompt_length: int, backend: str) -> dict[str, float]:
    start = time.perf_counter()
    mmaemu.torch.replay(model, tokens, prompt_length, preset="H100", backend=backend)[0, -1, 0].item()
    return {"whole": time.perf_counter() - start}


def load(options: argparse.Namespace) -> Any:
    if options.model in FAMILIES:
        return build(options.model, options, options.device)
    model: Any = AutoModelForCausalLM.from_pretrained(options.model, dtype=getattr(torch, options.dtype))
    return model.to(options.device)


def contenders(options: argparse.Namespace) -> dict[str, Callable[[], dict[str, float]]]:
    torch.manual_seed(0)
    model = load(options)
    native = model if model.device.type == "cuda" else copy.deepcopy(model).float()
    tokens = torch.randint(3, model.config.vocab_size, (1, options.tokens + options.replayed + 1), device=model.device)
    prompt, emulated = tokens[:, : options.tokens], mmaemu.emulate("H100", ops="all", backend=options.backend)
    return {
        "native": partial(generate, native, prompt, options.steps),
        "emulated": partial(emulated(generate), model, prompt, options.steps),
        "replay": partial(replay, model, tokens, options.tokens, options.backend),
    }


def report(best: dict[str, dict[str, float]], options: argparse.Namespace) -> None:
    native, emulated = best["native"], best["emulated"]
    rows = {
        f"prefill of {options.tokens} tokens": (native["prefill"], emulated["prefill"]),
        "one decoding step": (native["decode"], emulated["decode"]),
        f"replay of both, {options.replayed} steps": (
            native["prefill"] + options.replayed * native["decode"],
            best["replay"]["whole"],
        ),
    }
    print(f"{'':32}{'native, ms':>12}{'emulated, ms':>14}{'share of the rate':>19}")
    for name, (theirs, ours) in rows.items():
        print(f"{name:32}{theirs * 1e3:12.1f}{ours * 1e3:14.1f}{theirs / ours:19.2f}", flush=True)


def parse(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help=f"a name on the hub, a folder, or for seeded weights {', '.join(FAMILIES)}")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--backend", default="auto", help="as in mmaemu.emulate")
    parser.add_argument("--dtype", choices=("bfloat16", "float16"), default="bfloat16")
    counts = {
        "tokens": (300, "in the prompt"),
        "steps": (8, "of decoding, whose median counts"),
        "replayed": (64, "steps in the replay"),
        "rounds": (4, "the first also compiles the kernels"),
        "layers": (2, "of a seeded model"),
        "vocabulary": (4096, "of a seeded model"),
    }
    for name, (default, meaning) in counts.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"{meaning} (default {default})")
    parser.add_argument("--profile", action="store_true", help="also print torch.profiler's table for each")
    parser.set_defaults(attention=None, experts=None)
    options = parser.parse_args(arguments)
    if too_few := [f"--{name}" for name in counts if getattr(options, name) < 1]:
        parser.error(f"{', '.join(too_few)} must be at least 1")
    return options


@sdpa_kernel(NOT_CUDNN)  # cuDNN's decoding past 256 tokens cannot be reproduced
def main(options: argparse.Namespace) -> None:
    runs = contenders(options)
    rounds = [{name: run() for name, run in runs.items()} for _ in range(options.rounds)]
    report(
        {name: {part: min(each[name][part] for each in rounds) for part in rounds[0][name]} for name in runs}, options
    )
    for name in runs if options.profile else ():
        with torch.profiler.profile() as profile:
            runs[name]()
        clock = "cpu" if options.device == "cpu" else "device"
        print(
            name, profile.key_averages().table(sort_by=f"self_{clock}_time_total", row_limit=15), sep="\n", flush=True
        )


if __name__ == "__main__":
    main(parse())
