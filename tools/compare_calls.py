"""Make random torch calls on this GPU, natively and under `emulate` with default options, and compare their bits.

Prints how many of each form were equal, refused and wrong. Exits 1 if one is wrong, or is refused although the shipped
tables promise to know it.
"""

import argparse
import json
import secrets
import sys
import time
from collections import Counter
from dataclasses import asdict
from typing import Any

import torch

import mmaemu
from cublas.calls import Call
from cublas.drawing import FORMS, draw
from mmaemu.hardware.card_names import card_of
from mmaemu.library import SplitTable
from mmaemu.library.splits import CARDS

OUTCOMES = ("equal", "refused", "wrong", "invalid")  # the last is for calls that torch itself refuses here


def compare(call: Call, options: dict[str, Any], device: str = "cuda") -> tuple[str, str]:
    """The outcome, and its detail."""
    function = call.prepare(device)
    try:
        want = function()
    except RuntimeError as error:
        return "invalid", str(error).partition("\n")[0]
    try:
        with mmaemu.emulate(**options):
            got = function()
    except mmaemu.NotReproducibleError as error:
        return "refused", str(error).partition(". Pass")[0]
    bits = torch.int16 if want.element_size() == 2 else torch.int32
    differing = int((got.view(bits) != want.view(bits)).sum())
    return ("wrong", f"{differing} of {want.numel()} outputs differ") if differing else ("equal", "")


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=1000)
    parser.add_argument("--seconds", type=float, default=float("inf"), help="stop after this long")
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**9), help="of the first call (default: fresh)")
    parser.add_argument("--forms", nargs="+", choices=FORMS, default=list(FORMS))
    parser.add_argument("--max-products", type=float, default=4e10, help="of one call")
    parser.add_argument("--preset", help="default: this GPU's name")
    parser.add_argument("--table", type=SplitTable.load, help="from `mmaemu record-splits`")
    parser.add_argument("--backend", default="auto", help="'cpu' checks what a machine without a GPU computes")
    parser.add_argument("--replay", type=json.loads, metavar="JSON", help="one call, as printed for a failure")
    return parser.parse_args(arguments)


def main(arguments: list[str] | None = None) -> int:
    options = parse(arguments)
    if not torch.cuda.is_available():
        sys.exit("this comparison needs torch with a CUDA GPU")
    torch.backends.cuda.matmul.allow_tf32 = True
    preset = options.preset or torch.cuda.get_device_name()
    emulated = {"preset": preset, "backend": options.backend, "split_k": options.table or "auto"}
    if options.replay:
        outcome, detail = compare(Call(**options.replay), emulated)
        print(outcome, detail)
        return int(outcome != "equal")

    counts, failures, end = Counter[tuple[str, str]](), 0, time.monotonic() + options.seconds
    for seed in range(options.seed, options.seed + options.calls):
        form = options.forms[seed % len(options.forms)]
        call = draw(form, seed, options.max_products)
        outcome, detail = compare(call, emulated)
        counts[form, outcome] += 1
        if outcome == "wrong" or (outcome == "refused" and call.covered and card_of(preset) in CARDS):
            failures += 1
            print(
                f"{outcome}: {detail}\n  python tools/compare_calls.py --replay '{json.dumps(asdict(call))}'",
                flush=True,
            )
        if time.monotonic() > end:
            break
    print(f"{preset}, torch {torch.__version__}, {counts.total()} calls from seed {options.seed}")
    print(f"{'':12}" + "".join(f"{outcome:>9}" for outcome in OUTCOMES))
    for form in options.forms:
        print(f"{form:12}" + "".join(f"{counts[form, outcome]:9}" for outcome in OUTCOMES))
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
