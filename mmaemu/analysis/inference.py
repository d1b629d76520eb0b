"""`mmaemu.probe`: a unit's description, inferred from its answers alone.

Sums of two or three powers of two read off most of it: which products share an alignment, and how many bits survive.
The few descriptions that remain are then ranked on generated inputs, and the best must also predict fresh ones.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cache, partial
from itertools import product
from typing import Any, get_args

import numpy as np

from mmaemu.analysis.blackbox import BlackBox, as_sizes, input_formats
from mmaemu.analysis.experiments import FINITE, Bench
from mmaemu.arithmetic.formats import FP16, FP32, Format
from mmaemu.arithmetic.steps import MAX_ALIGNED_BITS, MAX_BLOCK, Aligned, LateAdd, Rounding
from mmaemu.hardware.chips import PRESETS
from mmaemu.hardware.preset import Evidence, Preset, Unit
from mmaemu.ops import arguments
from mmaemu.runtime.floatmode import ieee_defaults

Blocking = tuple[int, int]  # the size of an aligned block, and LateAdd's passes, or 0 where c is one of the terms

ROUNDS = 3
SHORTLIST = 48
PROBED = Evidence("custom", "inferred by mmaemu.probe")


class ProbeError(ValueError):
    """No description that probe can express gives the black box's answers."""


def probe(
    fn: Callable[..., Any] | None = None,
    *,
    in_format: Any = None,
    acc_dtype: Any = None,
    with_c: bool = False,
    kind: str = "numpy",
    device: Any = None,
    multiple_of: int | tuple[int, int, int] = 1,
    instruction: str | None = None,
) -> Preset:
    """A Preset that gives the bits of `fn(a, b)`; without `fn`, those of the instructions of CUDA device `device`.

    It is named after the shipped presets that give the same answers, or "probed" if none does. For a function,
    `in_format` is E4M3 and `acc_dtype` float32 unless given, and the other options are `testing.conform`'s. For a GPU
    they narrow down what is probed, and `instruction` chooses between "wgmma" (where there is one) and "mma.sync".
    """
    acc = None if acc_dtype is None else arguments.accumulator_format(acc_dtype)
    formats = None if in_format is None else input_formats(in_format)
    if fn is None:
        benches = _instruction_benches(device or 0, instruction, formats, acc)
    else:
        box = BlackBox(fn, acc or FP32, kind, device, as_sizes(multiple_of, "multiple_of"))
        benches = [Bench(box, *(formats or input_formats("e4m3")), with_c)]
    with ieee_defaults(), np.errstate(all="ignore"):
        found = [_unit_and_twins(bench) for bench in benches]
    names = [name for name in PRESETS if all(name in twins for _, twins in found)]
    units = [twins[names[0]] if names else unit for unit, twins in found]
    # A pair of formats stands for both of them alone too, so it must come after their own units.
    distinct = sorted(dict.fromkeys(units), key=lambda unit: len(unit.inputs))
    needed = [unit for unit in distinct if not any(_covers(other, unit) for other in distinct)]
    return Preset(" or ".join(names) or "probed", tuple(needed))


def infer(bench: Bench) -> Unit | None:
    """The NVIDIA-style unit that gives every answer, found without a look at the shipped presets."""
    high = bench.highest
    exponents = range(high, max(bench.smallest, bench.acc.min_exponent - bench.acc.fraction_bits) - 1, -1)
    lowest_returned = high + 1 - _leading(bench.dots([{0: (1, e)} for e in exponents]) == np.ldexp(1.0, exponents))
    low = max(lowest_returned, bench.acc.min_exponent, -60)
    together = _first_block(bench, high, low) if low < high else []
    blockings = list(_blockings(together))
    block = max((size * max(passes, 1) for size, passes in blockings), default=32)
    widths = _widths(bench, together, high, low) if blockings else []
    aligned_bits = widths[0][0] if widths else 13
    bench.long_chain()
    units, asked = list(_units(bench, blockings, widths)), len(bench.answers)
    bench.cases(FINITE, 6, block, aligned_bits, seed=0)
    if widths and len(together) == 2:
        # Nothing can cancel in so small a block, so its last bits show only in how a sum, or a tie, is rounded.
        tie, dust = high - min(widths[0]) - 1, range(max(low, high - MAX_ALIGNED_BITS - 2), high)
        bench.dots([{0: (1, high), 1: (-1, e)} for e in dust])
        bench.dots([{0: (1, high), 2: (1, max(tie, low)), 3: (1, e)} for e in dust])
        bench.dots([{0: (1, max(tie, low)), 1: (1, e), 2: (1, high)} for e in dust])
        units = [*_added_one_by_one(bench), *units]
    generated, likeliest_grid = bench.answers[asked:], None

    def mistakes(unit: Unit, grid: int | None) -> int:
        return bench.mistakes(_model(_floored(unit, grid)), generated)

    for seed in range(1, ROUNDS + 1):
        units = sorted(units, key=partial(mistakes, grid=likeliest_grid))[:SHORTLIST]
        if not units:
            break
        grids = _lowest_grids(bench, units[0], lowest_returned)
        models = (_floored(unit, grid) for unit in units[:3] for grid in grids)
        chosen = next((unit for unit in models if bench.explains(_model(unit))), None)
        if chosen is None:
            likeliest_grid = min(grids, key=partial(mistakes, units[0]))
        bench.cases(FINITE, 16, block, aligned_bits, seed)
        if chosen and bench.explains(_model(chosen)):
            return chosen
        generated.append(bench.answers[-1])
    return None


def _first_block(bench: Bench, high: int, low: int) -> list[int]:
    """The positions along K that are aligned together with the first two.

    A small product is lost beside two large ones that cancel. If the window is too wide to lose it, it is lost
    instead by the rounding that comes between them when they are in different blocks.
    """
    later = np.arange(2, MAX_BLOCK + 2)
    beside = bench.dots([{0: (1, high), 1: (-1, high), k: (1, low)} for k in later.tolist()])
    between = bench.dots([{0: (1, high), 1: (1, low), k: (-1, high)} for k in later.tolist()])
    return [0, 1, *later[(beside != 2.0**low) | (between == 2.0**low)].tolist()]


def _blockings(together: list[int]) -> Iterator[Blocking]:
    size = len(together)
    if together == [0, 1]:
        yield from ((1, 0), (2, 0), (2, 1), (2, 2), (2, 4), (2, 8))
    elif 2 < size <= MAX_BLOCK and together == list(range(size)):
        yield from ((size, 0), (size, 1))
    elif size > 2 and size % 2 == 0:
        passes = together[2] // 2
        if size * passes <= MAX_BLOCK and together == LateAdd(Aligned(size, 1), passes).members(0):
            yield size, passes


def _widths(bench: Bench, together: list[int], high: int, low: int) -> list[tuple[int, int]]:
    """The pairs of aligned_bits and result_bits that are possible, the plainest first."""
    below = range(high - 1, max(low, high - MAX_ALIGNED_BITS - 1) - 1, -1)
    small, most = np.ldexp(1.0, below), bench.acc.fraction_bits
    fewer = _leading(bench.dots([{0: (1, high), 1: (1, e)} for e in below]) - 2.0**high == small)
    aligned = range(fewer, MAX_ALIGNED_BITS + 1)
    if len(together) > 2:
        seen = _leading(bench.dots([{0: (1, high), 1: (-1, high), together[2]: (1, e)} for e in below]) == small)
        aligned = range(seen, (MAX_ALIGNED_BITS if seen == len(below) else min(seen, MAX_ALIGNED_BITS)) + 1)
    pairs = product(aligned, (most, *range(1, most)))
    return [(bits, result) for bits, result in pairs if min(bits, result) == fewer]


def _added_one_by_one(bench: Bench) -> list[Unit]:
    """A late addition after every product. Powers of two pass through its block whole, so `_widths` cannot see it."""
    most = bench.acc.fraction_bits
    widths = product(range(bench.a.fraction_bits + bench.b.fraction_bits, 0, -1), (most, *range(1, most)))
    bench.lone_products()
    return [unit for unit in _units(bench, [(1, 1)], widths) if not bench.mistakes(_model(unit), bench.answers[-1:])]


def _units(bench: Bench, blockings: list[Blocking], widths: Iterable[tuple[int, int]]) -> Iterator[Unit]:
    inputs = tuple(sorted({bench.a.name, bench.b.name}))
    widenings = (None, FP16.name) if bench.a.size == bench.b.size == 1 and "e5m2fnuz" not in inputs else (None,)
    for (size, passes), (bits, result), rounding, widen_to in product(blockings, widths, get_args(Rounding), widenings):
        step = Aligned(size, bits, 23 if result == bench.acc.fraction_bits else result, rounding)
        yield Unit(inputs, LateAdd(step, passes) if passes else step, bench.acc.name, widen_to, evidence=PROBED)


def _lowest_grids(bench: Bench, unit: Unit, lowest_returned: int) -> list[int | None]:
    """The grids at which an exponent floor could show. One below the last place shows in how that is rounded."""
    step = _aligned(unit)
    last_place = bench.acc.min_exponent - step.kept_bits(bench.acc)
    bottom = last_place - step.aligned_bits - 2
    leads = [e for e in (last_place, last_place - 1) if bench.smallest <= e <= bench.highest]
    dust = range(max(bottom, bench.smallest), last_place - 1)
    bench.dots([{0: (1, lead), 1: (sign, e)} for lead in leads for sign in (1, -1) for e in dust])
    if bench.with_c:
        bench.accumulators_alone()
    return [None, *range(bottom if bench.with_c else max(bottom, bench.smallest), lowest_returned + 1)]


def _floored(unit: Unit, grid: int | None) -> Unit:
    step = _aligned(unit)
    step = replace(step, floor=None if grid is None else grid + step.aligned_bits)
    return replace(unit, step=replace(unit.step, inner=step) if isinstance(unit.step, LateAdd) else step)


def _aligned(unit: Unit) -> Aligned:
    step = unit.step.inner if isinstance(unit.step, LateAdd) else unit.step
    assert isinstance(step, Aligned)
    return step


def _unit_and_twins(bench: Bench) -> tuple[Unit, dict[str, Unit]]:
    """The inferred unit, and the shipped units that give the same answers, by the names of their presets."""
    inferred = infer(bench)
    inputs = tuple(sorted({bench.a.name, bench.b.name}))
    explains = cache(lambda unit: bench.explains(_model(unit)))
    twins: dict[str, Unit] = {}
    for name, preset in PRESETS.items():
        if known := preset.arithmetic(bench.a, bench.b, bench.acc):
            widen_to = known.widen_to.name if known.widen_to else None
            unit = Unit(inputs, known.step, bench.acc.name, widen_to, evidence=PROBED, nan_code=known.nan_code)
            twins |= {name: unit} if explains(unit) else {}
    if unit_found := next(iter(twins.values()), inferred):
        return unit_found, twins
    raise ProbeError(
        f"no chain of aligned block sums, and no shipped preset, gives these {bench.a} x {bench.b} results. A kernel "
        "that promotes, splits K, reorders it or sums in float32 is not one chain: try mmaemu.identify on its output"
    )


def _instruction_benches(
    index: int, name: str | None, formats: tuple[Format, Format] | None, acc: Format | None
) -> list[Bench]:
    from mmaemu.cuda import oracle

    offered = [each for each in oracle.instructions(index) if not each.sparse and each.acc.bits <= 32]
    name = name or next((each.name for each in offered), "mma.sync")  # the fastest comes first
    chosen = [
        each
        for each in offered
        if each.name == name and formats in (None, (each.a, each.b)) and acc in (None, each.acc)
    ]
    if not chosen:
        has = ", ".join(f"{each.name} {each.a} x {each.b} into {each.acc}" for each in offered) or "none"
        raise ValueError(f"this GPU has no such instruction; those that it has are: {has}")
    return [Bench(BlackBox(partial(oracle.run, each), each.acc), each.a, each.b, with_c=True) for each in chosen]


def _covers(wider: Unit, unit: Unit) -> bool:
    return set(unit.inputs) < set(wider.inputs) and replace(unit, inputs=wider.inputs) == wider


def _model(unit: Unit) -> Preset:
    return Preset("probed", (unit,))


def _leading(flags: Any) -> int:
    """How many flags are set before the first that is not."""
    return int(np.argmin([*flags, False]))
