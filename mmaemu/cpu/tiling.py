"""Cutting a product into tasks: rectangles of outputs that keep their working set in cache and every thread busy."""

from dataclasses import replace
from itertools import product
from math import isqrt, prod
from operator import itemgetter
from typing import NamedTuple

from mmaemu.arithmetic.order import ceil_div
from mmaemu.cpu.problem import Problem
from mmaemu.cpu.spec import PANEL_ROWS, KernelSpec
from mmaemu.plans.matmul import Plan

# Copying and decoding a value of b costs about as much as this many products with it; likewise a.
B_COST, A_COST = 6, 8

MOST_ROWS = 128
# How many values of K are staged at a time, and for how many columns at most. With few rows the time goes into
# reading b, so a row-major b is then read in long pieces of its rows.
STAGE, WIDE_STAGE = (256, 512), (32, 2048)
# Nothing fetches a task's first stage ahead, so a single row with a short K takes fewer bytes of it at a time.
SHORT_K, SHORT_STAGE_BYTES = 2048, 256

SLOWNESS_BY_METHOD = {"integers": 2, "one_fma": 1, "step_for_step": 4}
SLOWNESS_BY_VECTORS = {4: 1.0, 2: 1.3, 1: 1.9}  # narrow panels load more for each product
TURNED_HANDICAP = 1.2  # a transposed output has to be turned back
WORTH_ANOTHER_KERNEL = 1 << 19
# Helpers wake one after another, each costing this much work, so the best number grows as the job's square root.
WORK_PER_THREAD = 3 << 18


class Tiling(NamedTuple):
    rows: int
    columns: int
    depth: int
    tasks: int
    threads: int


def work_of(plan: Plan, spec: KernelSpec) -> int:
    """Roughly the time that a product takes, in products of the fastest kernel."""
    order, block = plan.order, plan.arithmetic.step.block
    chain = min(order.run or order.k, order.length(0)) or 1
    padded_k = ceil_div(order.k, chain) * _round_up(chain, block)
    slowness = spec.lane.size // 4 * SLOWNESS_BY_METHOD[spec.method] * SLOWNESS_BY_VECTORS[spec.vectors]
    return int(prod(plan.batch) * _cost(plan.m, _round_up(plan.n, spec.columns)) * (padded_k + 64) * slowness)


def arrange(given: Problem, spec: KernelSpec) -> tuple[Problem, int]:
    """The form of a product that wastes the fewest lanes, and how many registers wide its panels should be."""
    straight = given.folded()
    if work_of(straight.plan, spec) < WORTH_ANOTHER_KERNEL:
        return straight, spec.vectors
    choices = [
        (work_of(problem.plan, replace(spec, vectors=vectors)) * handicap, problem, vectors)
        for problem, handicap in ((straight, 1), (given.transposed().folded(), TURNED_HANDICAP))
        for vectors in SLOWNESS_BY_VECTORS
    ]
    return min(choices, key=itemgetter(0))[1:]


def choose_tiling(problem: Problem, spec: KernelSpec, most_threads: int) -> Tiling:
    plan, b = problem.plan, problem.views["b"]
    threads = max(min(most_threads, isqrt(work_of(plan, spec) // WORK_PER_THREAD)), 1)
    streams_rows = plan.m <= PANEL_ROWS and abs(b.strides[-2]) >= abs(b.strides[-1])
    depth, most_columns = WIDE_STAGE if streams_rows else STAGE
    if spec.one_row and plan.k < SHORT_K:
        depth = min(depth, SHORT_STAGE_BYTES // b.size)

    def tasks(rows: int, columns: int) -> int:
        return prod(plan.batch) * ceil_div(plan.m, rows) * ceil_div(plan.n, columns)

    def duration(sides: tuple[int, int]) -> float:
        """Threads never finish together: one is left with part of a task."""
        return (ceil_div(tasks(*sides), threads) + 0.25 * (threads > 1)) * _cost(*sides)

    heights = [1] if spec.one_row else _sides(plan.m, MOST_ROWS, PANEL_ROWS)
    sides = product(heights, _sides(plan.n, most_columns, spec.columns))
    rows, columns = min(sides, key=duration)
    block, count = plan.arithmetic.step.block, tasks(rows, columns)
    return Tiling(min(rows, plan.m), columns, _round_up(min(depth, plan.k), block), count, min(threads, count))


def _sides(length: int, most: int, multiple: int) -> list[int]:
    """Sizes that cut `length` evenly, from `most` down."""
    fewest = ceil_div(length, most)
    return sorted({_round_up(ceil_div(length, fewest * times), multiple) for times in (1, 2, 3, 4, 8, 16)})


def _cost(rows: int, columns: int) -> int:
    return (rows + B_COST) * columns + _round_up(rows, PANEL_ROWS) * A_COST


def _round_up(count: int, multiple: int) -> int:
    return ceil_div(count, multiple) * multiple
