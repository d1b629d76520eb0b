"""The `reference` backend: the NumPy block steps, walked along K over small patches of the output."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmaemu.arithmetic import float64
from mmaemu.arithmetic.blocks import Terms, block_step, operand_terms
from mmaemu.arithmetic.epilogue import Stage, apply_stage, output_codes
from mmaemu.arithmetic.formats import FP32, FP64, Codes, Format, Values
from mmaemu.arithmetic.rounding import add
from mmaemu.plans.matmul import Operands, Plan
from mmaemu.runtime.floatmode import ieee_defaults

Indices = NDArray[np.intp]

PATCH_PRODUCTS = 1 << 18  # one block of a patch: small enough for the caches, large enough to hide NumPy's overhead
DECODED_VALUES = 1 << 18  # operand values decoded at a time


def run(plan: Plan, operands: Operands[Codes]) -> Codes:
    out = np.empty(plan.shape, plan.out.code_dtype)
    if plan.keeps_c or not out.size:
        out[...] = 0 if operands.c is None else operands.c
        return out
    matrices = out.reshape(prod(plan.batch), plan.m, plan.n)
    with ieee_defaults(), np.errstate(all="ignore"):
        for spans in _patches(plan):
            members, rows, columns = (np.arange(span.start, span.stop) for span in spans)
            patch = Patch(plan, operands, members, rows, columns)
            matrices[spans] = patch.float64_result() if plan.is_float64 else patch.result()
    return out


def _patches(plan: Plan) -> Iterator[tuple[slice, ...]]:
    outputs = PATCH_PRODUCTS // plan.arithmetic.step.block
    columns = min(plan.n, max(128, outputs // plan.m))
    rows = max(min(plan.m, outputs // columns), 1)
    sizes = zip((prod(plan.batch), plan.m, plan.n), (outputs // (rows * columns), rows, columns), strict=True)
    return product(*([slice(at, min(at + step, size)) for at in range(0, size, step)] for size, step in sizes))


class Watcher:
    """Is told of everything that a Patch computes. The sums form a stack, and each event concerns its top."""

    def starts(self, value: Values) -> None:
        """A part or a run puts its sum on the stack."""

    def adds_block(self, part: int, start: int, stop: int, products: Terms, before: Values) -> None:
        """`start` and `stop` count within the part."""

    def applies(self, stage: Stage, before: Values, read: Callable[[str], Values], after: Values) -> None:
        """One stage of the epilogue. `read` is as in `apply_stage`."""

    def promotes(self) -> None:
        """A run has been through its stages, and takes the place of the total below it."""

    def adds_parts(self, lower: Values, upper: Values, after: Values) -> None:
        """The top two sums become one."""

    def ends(self, value: Values) -> None:
        """Only the rounding to the output's format is left."""


@dataclass(frozen=True)
class Patch:
    """Some rows and columns of some members of the flattened batch. Its arrays are [member, row, column]."""

    plan: Plan
    operands: Operands[Codes]
    members: Indices
    rows: Indices
    columns: Indices
    watcher: Watcher = Watcher()  # noqa: RUF009  (it has no state)

    def result(self) -> Codes:
        return self.finish(self.plan.order.add_parts(self._part, self._add_parts))

    def float64_result(self) -> Codes:
        """float64 cannot hold the products of float64, and their NaNs keep payloads, so this chain works on codes."""
        a, b, c = self.operands[:3]
        zero = np.zeros((len(self.members), len(self.rows), len(self.columns)), FP64.code_dtype)
        total = zero if c is None else self._gather(c, self.rows, self.columns)
        for k in range(self.plan.k):
            at = np.array([k])
            total = float64.fma(self._gather(a, self.rows, at), self._gather(b, at, self.columns), total)
        return float64.fma(zero, zero, total) if self.plan.k % self.plan.arithmetic.step.block else total

    def finish(self, total: Values) -> Codes:
        """The output for this sum of the parts, which may have more axes in front."""
        value = self._apply(self.plan.epilogue.ending, total)
        self.watcher.ends(value)
        return output_codes(value, self.plan.out)

    def products(self, part: int, start: int, stop: int) -> Iterator[Terms]:
        """The blocks of one chain, each [k, member, row, column]. The last is padded with +0."""
        block = self.plan.arithmetic.step.block
        piece = max(DECODED_VALUES // (len(self.members) * (len(self.rows) + len(self.columns)) * block), 1) * block
        for at in range(start, stop, piece):
            a, b = self._terms(self.plan.order.positions(part, at, min(at + piece, stop)))
            for k in range(0, len(a.value), block):
                yield a[k : k + block, :, :, None] * b[k : k + block, :, None, :]

    def _part(self, part: int) -> Values:
        order = self.plan.order
        zeros = np.zeros((len(self.members), len(self.rows), len(self.columns)))
        c = self._per_output(self.operands.c if part == 0 else None, self.plan.arithmetic.acc)
        total = zeros if c is None else c
        self.watcher.starts(total)
        for start, stop in order.chains(part):
            if order.run:
                self.watcher.starts(zeros)
                run = int(order.positions(part, start, start + 1)[0]) // order.run
                total = self._apply(self.plan.epilogue.promotion, self._chain(part, start, stop, zeros), run, total)
                self.watcher.promotes()
            else:
                total = self._chain(part, start, stop, total)
        return total

    def _chain(self, part: int, start: int, stop: int, chain: Values) -> Values:
        arithmetic, block = self.plan.arithmetic, self.plan.arithmetic.step.block
        for at, products in zip(range(start, stop, block), self.products(part, start, stop), strict=True):
            self.watcher.adds_block(part, at, min(at + block, stop), products, chain)
            chain = block_step(products, chain, arithmetic)
        return chain

    def _add_parts(self, lower: Values, upper: Values) -> Values:
        self.watcher.adds_parts(lower, upper, total := add(lower, upper))
        return total

    def _terms(self, positions: Indices) -> tuple[Terms, Terms]:
        """Both operands at these indices along K, as [k, member, row] and [k, member, column]."""
        arithmetic, operands = self.plan.arithmetic, self.operands
        padding = -len(positions) % arithmetic.step.block

        def along_k(array: Codes, lines: Indices, places: Indices, fill: int) -> Codes:
            codes = np.full((len(places) + padding, len(self.members), len(lines)), fill, array.dtype)
            codes[: len(places)] = np.moveaxis(self._gather(array, lines, places), -1, 0)
            return codes

        def terms(codes: Codes, fmt: Format, scales: Codes | None, lines: Indices) -> Terms:
            if scales is not None:
                scales = along_k(scales, lines, positions // arithmetic.scale_block, fill=0)
            return operand_terms(along_k(codes, lines, positions, fill=0), fmt, arithmetic, scales)

        block_b = None if operands.block_b is None else operands.block_b.swapaxes(-1, -2)
        return (
            terms(operands.a, arithmetic.a, operands.block_a, self.rows),
            terms(operands.b.swapaxes(-1, -2), arithmetic.b, block_b, self.columns),
        )

    def _apply(self, stages: tuple[Stage, ...], y: Values, run: int = 0, total: Values | None = None) -> Values:
        epilogue, operands, at = self.plan.epilogue, self.operands, np.array([run])
        sources = {
            "a": (operands.scale_a, FP32, self.rows // epilogue.rows, at),
            "b": (operands.scale_b, FP32, at, self.columns // epilogue.columns),
            "result": (operands.scale_result, FP32, self.rows, self.columns),
            "bias": (operands.bias, self.plan.bias, self.rows, self.columns),
        }

        def read(name: str) -> Values:
            if name == "total" and total is not None:
                return total
            array, fmt, rows, columns = sources[name]
            if array is None or fmt is None:
                raise ValueError(f"the epilogue reads {name!r}, which the call lacks")
            return fmt.decode(self._gather(array, rows, columns))

        for stage in stages:
            self.watcher.applies(stage, y, read, y := apply_stage(stage, y, read))
        return y

    def _per_output(self, array: Codes | None, fmt: Format | None) -> Values | None:
        return None if array is None or fmt is None else fmt.decode(self._gather(array, self.rows, self.columns))

    def _gather(self, array: Codes, rows: Indices, columns: Indices) -> Codes:
        """`array` at this patch's members and the given rows and columns, reading axes of length 1 as broadcast."""
        batch = self.plan.batch or (1,)
        members = [index[:, None, None] for index in np.unravel_index(self.members, batch)]
        indices: list[Any] = [*members, rows[:, None], columns]
        array = array[(None,) * (len(indices) - array.ndim)]
        return array[tuple(index * (size > 1) for index, size in zip(indices, array.shape, strict=True))]
