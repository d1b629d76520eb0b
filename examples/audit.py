"""Check, on any machine, that an H100 or H200 really generated a text with a given model.

On the GPU, with no emulation:   python examples/audit.py record MODEL receipt.json --prompt "Once upon a time"
Anywhere else:                   python examples/audit.py check MODEL receipt.json

MODEL is a name on Hugging Face or a folder. `check` exits with 0 if every step's logits are the card's, and 1 if not.
"""

import argparse
import hashlib
import json
import sys
from pathlib import Path

import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel

FORMAT, VERSION = "mmaemu receipt", 1
COVERED = {"torch": "2.11.", "cuda": "13.0"}
REPEATABLE = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]  # cuDNN's long decoding varies by run


def load(name, dtype):
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=getattr(torch, dtype)).eval()


def hashes(logits):
    return [hashlib.sha256(step.float().cpu().numpy()).hexdigest() for step in logits]


def record(options):
    model = load(options.model, options.dtype).cuda()
    prompt = options.tokens or transformers.AutoTokenizer.from_pretrained(options.model).encode(options.prompt)
    prompt = torch.tensor([prompt], device="cuda")
    greedy = {"do_sample": False, "repetition_penalty": 1.0, "max_new_tokens": options.new_tokens}
    with sdpa_kernel(REPEATABLE):
        out = model.generate(
            prompt, attention_mask=torch.ones_like(prompt), output_logits=True, return_dict_in_generate=True, **greedy
        )
    # The rotary frequencies are in no checkpoint, and their last bits depend on the machine that built the model.
    buffers = {name: buffer.tolist() for name, buffer in model.named_buffers() if buffer.is_floating_point()}
    receipt = {
        "format": FORMAT,
        "version": VERSION,
        "card": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "cuda": torch.version.cuda,
        "transformers": transformers.__version__,
        "dtype": options.dtype,
        "buffers": buffers,
        "prompt_length": prompt.shape[1],
        "tokens": out.sequences[0].tolist(),
        "logits_sha256": hashes(torch.cat(out.logits)),
    }
    with options.receipt.open("x") as file:
        json.dump(receipt, file)
    print(f"recorded {len(out.logits)} tokens on the {receipt['card']}")


def check(options):
    import mmaemu.torch

    receipt = json.loads(options.receipt.read_bytes())
    if (receipt.get("format"), receipt.get("version")) != (FORMAT, VERSION):
        raise ValueError(f"{options.receipt} is not a version {VERSION} receipt; make one with `record`")
    for name, covered in COVERED.items():
        if not receipt[name].startswith(covered):
            raise ValueError(f"the receipt is from {name} {receipt[name]}, and only {covered.rstrip('.')} is covered")
    model, tokens, start = load(options.model, receipt["dtype"]), receipt["tokens"], receipt["prompt_length"]
    for name, values in receipt["buffers"].items():
        model.get_buffer(name).copy_(torch.tensor(values))
    mask = torch.ones(1, start, dtype=torch.long)
    with sdpa_kernel(REPEATABLE):
        logits = mmaemu.torch.replay(model, torch.tensor([tokens]), start, attention_mask=mask, preset=receipt["card"])[
            0
        ]
    steps = zip(tokens[start:], logits.argmax(-1).tolist(), receipt["logits_sha256"], hashes(logits), strict=True)
    for index, (claimed, greedy, claimed_hash, true_hash) in enumerate(steps):
        if claimed != greedy or claimed_hash != true_hash:
            how = (
                f"it is {claimed}, where the card picks {greedy}"
                if claimed != greedy
                else "its logits are not the card's"
            )
            print(f"new token {index} (position {start + index}) differs: {how}")
            if receipt["transformers"] != transformers.__version__:
                print(f"The receipt is from transformers {receipt['transformers']}; install that version to be sure.")
            return 1
    print(f"all {len(logits)} tokens, and all their logits, are those of the {receipt['card']}")
    return 0


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=("record", "check"))
    parser.add_argument("model")
    parser.add_argument("receipt", type=Path)
    parser.add_argument("--prompt", default="Once upon a time")
    parser.add_argument("--tokens", type=int, nargs="+", help="the prompt as token numbers, in place of --prompt")
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--dtype", choices=("bfloat16", "float16"), default="bfloat16")
    options = parser.parse_args(arguments)
    try:
        return {"record": record, "check": check}[options.action](options)
    except (OSError, ValueError) as error:
        parser.exit(2, f"{error}\n")


if __name__ == "__main__":
    sys.exit(main())
