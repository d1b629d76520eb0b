"""A GPU's real instructions against the presets that claim to model them.

A sample is checked against the reference on the host. The bulk is made on the device, and compared there with the
`plain` kernel, which is far faster; the instruction itself takes no part in that kernel.
"""

from collections.abc import Callable
from functools import partial
from itertools import count
from math import ceil, sqrt
from zlib import crc32

import numpy as np

from mmaemu import generators
from mmaemu.analysis.experiments import FINITE
from mmaemu.arithmetic.sparsity import group_of
from mmaemu.arrays.host import codes_of
from mmaemu.conformance.checks import Check, Pending, formats_of, stacked
from mmaemu.conformance.records import Sample
from mmaemu.cuda import oracle
from mmaemu.cuda.instructions import Instruction
from mmaemu.ops.product import Product

SIDE = 256  # of one generated case
MOST_COPIES = 32  # that the device makes of a case at a time; each copy of a meets every copy of b
MOST_FROM_A_CASE = 1 << 31  # outputs
KEPT_DIFFERENCES = 8


def instruction_jobs(
    device: int, outputs: float, exhaustive: bool = False, side: int = 16, seed: int = 0
) -> list[Pending]:
    """Jobs that compare at least `outputs` generated outputs, shared evenly among the device's instructions.

    `exhaustive` adds every pair of FP8 codes at every place in an instruction, and every code of c up to float32.
    The first job of each instruction keeps its sample of `side` x `side` outputs a generator, and any job keeps its
    differences.
    """
    instructions = oracle.instructions(device)
    jobs: list[Pending] = []
    for instruction in instructions:
        fills: dict[str, Callable[..., None]] = {
            "generators": partial(_generated, share=outputs / len(instructions), side=side)
        }
        if exhaustive and instruction.acc.bits <= 32:
            fills["every c"] = _every_c
        if exhaustive and instruction.a.size == 1:
            fills["every pair"] = _every_pair
        for inputs, fill in fills.items():
            check = Check(instruction.name, formats_of(instruction.arithmetic), instruction.preset, inputs)
            jobs.append((check, partial(fill, instruction, seed)))
    return sorted(jobs, key=lambda job: job[0].inputs != "generators")


def _generated(instruction: Instruction, seed: int, check: Check, share: float, side: int) -> None:
    arithmetic, one, names = instruction.arithmetic, instruction.k, generators.NAMES
    k = 2 * one * (1 + instruction.sparse)
    sample = _sample(
        instruction, stacked(arithmetic, side, k, side, [(name, seed) for name in names], instruction.sparse), names
    )
    check.kept.append(sample)
    sample.replay(check)
    lengths = (one, one, 2 * one - 3, one, 2 * one, one, 3 * one)
    for turn in count():
        if (left := share - check.outputs) <= 0:
            return
        index = turn % len(names)
        wanted = min(left / (len(names) - index), MOST_FROM_A_CASE) / SIDE**2
        rounds = ceil(wanted / MOST_COPIES**2)
        first = int(
            np.random.default_rng([seed, turn, crc32(f"{check.subject} {check.formats}".encode())]).integers(1 << 60)
        )
        k = lengths[first % len(lengths)]
        a, b, c, _ = generators.for_arithmetic(names[index], arithmetic, SIDE, k, SIDE, first)
        found = oracle.compare_varied(instruction, a, b, c, ceil(sqrt(wanted / rounds)), range(first, first + rounds))
        _count(instruction, found, names[index], check)


def _every_pair(instruction: Instruction, seed: int, check: Check) -> None:
    """All 256 x 256 pairs at each of the 32 places: alone, and then among each generator's products and c."""
    arithmetic, places, codes = instruction.arithmetic, np.arange(instruction.k), np.arange(256)
    for name in ("alone", *generators.NAMES):
        a, b, c, _ = generators.for_arithmetic("gauss40" if name == "alone" else name, arithmetic, 256, 32, 256, seed)
        if name == "alone":
            a, b, c = map(np.zeros_like, (a, b, c))
        a, b = np.tile(a, (len(places), 1, 1)), np.tile(b, (len(places), 1, 1))
        codes_of(a)[places, :, places] = codes % (1 << instruction.a.bits)
        codes_of(b)[places, places] = codes % (1 << instruction.b.bits)
        _count(instruction, oracle.compare(instruction, a, b, c), f"every pair, {name}", check)


def _every_c(instruction: Instruction, seed: int, check: Check) -> None:
    """Each code of c meets one dot product, from lines of every size that the generators draw."""
    arithmetic, names = instruction.arithmetic, [name for name in FINITE if name != "signed_zeros"]
    lines = stacked(arithmetic, SIDE, instruction.k, SIDE, [(name, seed) for name in names])
    order = np.random.default_rng(seed).permutation(len(names) * SIDE)
    a, b = np.vstack(list(lines.a))[order], np.hstack(list(lines.b))[:, order]
    _count(instruction, oracle.compare_every_c(instruction, a, b), "every c", check)


def _count(instruction: Instruction, found: oracle.Differences, name: str, check: Check) -> None:
    """Where outputs differ, the reference says whether the preset is at fault."""
    check.count(found.outputs, found.count, "")
    if found.first is None or len(check.kept) > KEPT_DIFFERENCES:
        return
    a, b, c = found.first
    if instruction.sparse:  # in the last places, which are kept even where they hold zeros
        half = group_of(instruction.a) // 2
        a, b = (np.pad(x.reshape(-1, half), ((0, 0), (half, 0))).reshape(1, -1) for x in (a, b))
        b = b.T
    sample = _sample(instruction, Product(a[None], b[None], c[None]), (name,))
    check.kept.append(sample)
    sample.replay(alone := Check(check.subject, check.formats, check.against))
    check.count(0, 0, alone.problem or f"only the plain kernel differs, not the reference; generator: {name}")


def _sample(instruction: Instruction, case: Product, names: tuple[str, ...]) -> Sample:
    assert case.c is not None
    d = oracle.run(instruction, case.a, case.b, case.c)
    formats = (instruction.a, instruction.b, instruction.acc)
    return Sample(instruction.name, instruction.preset, formats, names, case.a, case.b, case.c, d)
