"""Chat with a language model whose linear layers return a Hopper GPU's FP8 bits, on any device.

Needs torch and transformers. The default model is a 270 MB download.
"""

import argparse
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

from mmaemu.torch import convert_linears

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("prompt", nargs="?", default="What is the capital of France, and what is it known for?")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder")
parser.add_argument("--scaling", default="row", choices=["tensor", "row", "block"])
parser.add_argument("--device", default="cpu")
parser.add_argument("--tokens", type=int, default=48, help="the most tokens to generate")
given = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(given.model)
model = AutoModelForCausalLM.from_pretrained(given.model, dtype=torch.float32).to(given.device)
convert_linears(model, given.scaling, skip="lm_head", freeze=True, preset="hopper")

chat = [{"role": "user", "content": given.prompt}]
inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True, return_tensors="pt")
inputs = inputs.to(given.device)
model.generate(**inputs, max_new_tokens=2, do_sample=False)  # the first calls load or compile the kernels

start = time.perf_counter()
streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
output = model.generate(**inputs, max_new_tokens=given.tokens, do_sample=False, streamer=streamer)
count = output.shape[1] - inputs["input_ids"].shape[1]
print(f"[{count} tokens at {count / (time.perf_counter() - start):.1f} a second, the prompt's time included]")
