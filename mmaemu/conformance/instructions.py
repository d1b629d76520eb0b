"""A GPU's real instructions against the presets that claim to model them.

A sample is checked against the reference on the host. The bulk is compared on the device with the `plain` kernel,
which is far faster; the instruction itself takes no part in that kernel.
"""

from collections.abc import Callable
from functools import partial
from itertools import count
from math import ceil, sqrt

import numpy as np

from mmaemu import generators
from mmaemu.analysis.experiments import FINITE
from mmaemu.arrays.host import codes_of
from mmaemu.conformance.checks import Check, Job, formats_of, stacked
from mmaemu.conformance.records import Sample
from mmaemu.cuda import oracle
from mmaemu.cuda.instructions import INSTRUCTION_BYTES, Instruction
from mmaemu.ops import arguments
from mmaemu.ops.product import Product

SIDE = 256  # of one generated case
MOST_CASES = 16  # in one comparison, in which each case's a meets every case's b
KEPT_DIFFERENCES = 8


def instruction_jobs(device: int, outputs: float, exhaustive: bool = False, side: int = 16, seed: int = 0) -> list[Job]:
    """Jobs that compare at least `outputs` generated outputs, shared evenly among the device's instructions.

    `exhaustive` adds every pair of FP8 codes at every place in an instruction, and every code of c. The first job
    of each instruction keeps its sample of `side` x `side` outputs a generator, and any job keeps its differences.
    """
    instructions = oracle.instructions(device)
    jobs: list[Job] = []
    for instruction in instructions:
        fills: dict[str, Callable[..., None]] = {
            "generators": partial(_generated, share=outputs / len(instructions), side=side)
        }
        if exhaustive:
            fills["every c"] = _every_c
        if exhaustive and instruction.a.size == 1:
            fills["every pair"] = _every_pair
        for inputs, fill in fills.items():
            check = Check(instruction.name, formats_of(instruction.arithmetic), instruction.preset, inputs)
            jobs.append((check, partial(fill, instruction, seed)))
    return sorted(jobs, key=lambda job: job[0].inputs != "generators")


def _generated(instruction: Instruction, seed: int, check: Check, share: float, side: int) -> None:
    arithmetic, one = instruction.arithmetic, INSTRUCTION_BYTES // instruction.a.size
    case = stacked(arithmetic, side, 2 * one, side, [(name, seed) for name in generators.NAMES])
    sample = _sample(instruction, case, generators.NAMES)
    check.kept.append(sample)
    sample.replay(check)
    lengths = (one, 2 * one, 4 * one, 3 * one + 5)
    for turn in count():
        if (left := share - check.outputs) <= 0:
            return
        lap, index = divmod(turn, len(generators.NAMES))
        name, k = generators.NAMES[index], lengths[(lap + index + seed) % len(lengths)]
        cases = min(ceil(sqrt(left / (len(generators.NAMES) - index)) / SIDE), MOST_CASES)
        seeds = np.random.default_rng([seed, turn]).integers(1 << 62, size=cases).tolist()
        batch = stacked(arithmetic, SIDE, k, SIDE, [(name, each) for each in seeds])
        assert batch.c is not None
        _compare(instruction, Product(batch.a[:, None], batch.b, batch.c[:, None]), name, check)


def _every_pair(instruction: Instruction, seed: int, check: Check) -> None:
    """All 256 x 256 pairs at each of the 32 places: alone, and then among each generator's products and c."""
    arithmetic, places, codes = instruction.arithmetic, np.arange(INSTRUCTION_BYTES), np.arange(256)
    for name in ("alone", *generators.NAMES):
        a, b, c, _ = generators.for_arithmetic("gauss40" if name == "alone" else name, arithmetic, 256, 32, 256, seed)
        if name == "alone":
            a, b, c = map(np.zeros_like, (a, b, c))
        a, b = np.tile(a, (len(places), 1, 1)), np.tile(b, (len(places), 1, 1))
        codes_of(a)[places, :, places] = codes % (1 << instruction.a.bits)
        codes_of(b)[places, places] = codes % (1 << instruction.b.bits)
        _compare(instruction, Product(a, b, c), f"every pair, {name}", check)


def _every_c(instruction: Instruction, seed: int, check: Check) -> None:
    """Each code of c meets one dot product, from lines of every size that the generators draw."""
    arithmetic, names = instruction.arithmetic, [name for name in FINITE if name != "signed_zeros"]
    lines = stacked(arithmetic, SIDE, INSTRUCTION_BYTES // arithmetic.a.size, SIDE, [(name, seed) for name in names])
    order = np.random.default_rng(seed).permutation(len(names) * SIDE)
    a, b = np.vstack(list(lines.a))[order], np.hstack(list(lines.b))[:, order]
    found = oracle.compare_every_c(instruction, a, b)
    check.count(found.outputs, found.count, "")
    if found.first is not None:
        code, row, column = found.first
        c = np.array([[[code]]], arithmetic.acc.code_dtype).view(arithmetic.acc.dtype)
        _keep(instruction, Product(a[None, [row]], b[None][..., [column]], c), "every c", check)


def _compare(instruction: Instruction, product: Product, name: str, check: Check) -> None:
    found = oracle.compare(instruction, product.a, product.b, product.c)
    check.count(found.outputs, found.count, "")
    if found.first is not None and len(check.kept) <= KEPT_DIFFERENCES:
        batch, m, n, _ = arguments.product_sizes(product.a.shape, product.b.shape)
        _keep(instruction, product.window((*batch, m, n), tuple(np.array(found.first)[:, None])), name, check)


def _keep(instruction: Instruction, single: Product, name: str, check: Check) -> None:
    """Let the reference say whether the preset or only the plain kernel is at fault."""
    sample, alone = _sample(instruction, single, (name,)), Check(check.subject, check.formats, check.against)
    check.kept.append(sample)
    sample.replay(alone)
    check.count(0, 0, alone.problem or f"only the plain kernel differs, not the reference; generator: {name}")


def _sample(instruction: Instruction, case: Product, names: tuple[str, ...]) -> Sample:
    assert case.c is not None
    d = oracle.run(instruction, case.a, case.b, case.c)
    formats = (instruction.a, instruction.b, instruction.acc)
    return Sample(instruction.name, instruction.preset, formats, names, case.a, case.b, case.c, d)
