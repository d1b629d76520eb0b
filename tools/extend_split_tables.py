"""Add to the shipped tables of this H100 or H200 the lines that they lack, the most useful first, for a given time."""

import argparse
import multiprocessing
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import cache

import numpy as np
import torch  # noqa: F401  # so that torch's copy of cuBLASLt is the one asked

from cublas.sweep import sweep
from cublas.wanted import Line, wanted
from mmaemu.cuda import device_info
from mmaemu.hardware.card_names import card_of
from mmaemu.library import Shape, SplitTable, Variant, cublaslt
from mmaemu.library.lines import Integers, Key
from mmaemu.library.splits import CARDS, SHIPPED, WORKSPACES

_OPEN_CHOOSERS = ExitStack()


@cache
def chooser(variant: Variant, workspace: int) -> Callable[[Shape], int]:
    return _OPEN_CHOOSERS.enter_context(cublaslt.chooser(variant, workspace, device=0))


def record(job: tuple[Line, int]) -> tuple[Line, Integers]:
    line, known = job
    return line, sweep(line, chooser(line.variant, line.workspace), known)


def missing(card: str, held: dict[int, dict[Key, Integers]]) -> Iterator[tuple[Line, int]]:
    """Each with the length up to which it is already whole."""
    for line in wanted(card):
        codes = held[line.workspace].get((str(line.variant), line.shape), np.zeros(0, np.uint32))
        codes = codes[: line.length]
        whole = line.shape.batch > 1 or codes[line.step - 1 :: line.step].all()
        if not whole or len(codes) // line.step < line.length // line.step:
            yield line, len(codes) if whole else 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--processes", type=int, help="default: one for each core")
    options = parser.parse_args()
    card = card_of(device_info(0).name)
    if card is None or card not in CARDS or not cublaslt.version().startswith("cuBLASLt 13.1"):
        parser.error("the shipped tables are those of cuBLASLt 13.1 on an H100 SXM and an H200")
    paths = {workspace: SHIPPED[f"{card}-{name}"] for name, workspace in WORKSPACES.items()}
    tables = {workspace: SplitTable.load(path) for workspace, path in paths.items()}
    held = {workspace: table.lines() for workspace, table in tables.items()}
    jobs, end, done = list(missing(card, held)), time.monotonic() + options.seconds, 0
    with multiprocessing.get_context("spawn").Pool(options.processes) as pool:
        for line, codes in pool.imap_unordered(record, jobs):
            lines, key = held[line.workspace], (str(line.variant), line.shape)
            lines[key], done = merged(lines.get(key, codes), codes), done + 1
            if time.monotonic() > end:
                break
    for workspace, table in tables.items():
        SplitTable.of(table.origin, held[workspace]).save(paths[workspace])
    print(f"recorded {done} of {len(jobs)} missing lines")


def merged(old: Integers, new: Integers) -> Integers:
    length = max(len(old), len(new))
    old, new = (np.pad(codes, (0, length - len(codes))) for codes in (old, new))
    return np.where(new > 0, new, old)


if __name__ == "__main__":
    main()
