"""Checking a call of `mm` or `gemm`, finding the kernel that cuBLAS runs for it, and planning that kernel's steps."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

from mmaemu.arithmetic.epilogue import Epilogue
from mmaemu.arithmetic.formats import BF16, FP16, FP32, TF32, Format, as_format
from mmaemu.arithmetic.order import SPLIT_TILE_BYTES, Order
from mmaemu.arithmetic.steps import Aligned, Arithmetic, FmaChain
from mmaemu.errors import NotReproducibleError
from mmaemu.hardware.chips import resolve_preset
from mmaemu.hardware.preset import Preset
from mmaemu.library.choices import IN_PLACE, LAYOUTS, ROUNDED_PARTS, Choice, Variant
from mmaemu.library.core_walks import DOT, FEW_ROWS, ONE_PRODUCT, cuda_core_walk
from mmaemu.library.endings import Addend, Sum, epilogue_for
from mmaemu.library.gathering import bias_in_float32, prepared
from mmaemu.library.planning import WIDE_FORMATS, bias_format
from mmaemu.library.posing import Operand, Placement, Sizes, pose
from mmaemu.library.recipes import RECIPES, Recipe, resolve_recipe
from mmaemu.library.split_table import SplitTable
from mmaemu.library.splits import (
    Question,
    UnknownSplitError,
    UnsureWorkspace,
    Workspace,
    checked_split_k,
    checked_workspace,
)
from mmaemu.library.walks import Walk, tensor_core_walk
from mmaemu.ops import arguments
from mmaemu.ops.arguments import Description
from mmaemu.ops.conversions import Conversions, dropped, from_number
from mmaemu.ops.quantize import Nearest
from mmaemu.plans.matmul import Plan

Placements = tuple[Placement | None, Placement | None, Placement | None]  # of a, b and the addend
_ROUNDS_TIES_AWAY = ("ampere", "ada")  # their only conversion to tf32


class Request(NamedTuple):
    """What `gemm` asks beyond `mm`'s options. See there."""

    has_alpha: bool = False
    has_beta: bool = False
    fused_bias: bool = True
    rounded_parts: bool = True
    plain_workspace: int | None = None


@lru_cache(maxsize=4096, typed=True)
def plan_mm(
    a: Description,
    b: Description,
    c: Description | None,
    placements: Placements,
    request: Request,
    out_dtype: Any,
    preset: str | Preset,
    recipe: str | Recipe,
    split_k: int | str | SplitTable,
    in_format: Any,
    workspace: Workspace,
    layout: str | None,
    rows: int | None,
) -> tuple[Plan, Conversions]:
    hardware, fmt = resolve_preset(preset), _operand_format(a, b, in_format)
    if resolve_recipe(recipe) != RECIPES["cublas"]:
        raise ValueError(f"mm has only the recipe 'cublas', not {resolve_recipe(recipe).name!r}")
    out = (FP32 if fmt is TF32 else fmt) if out_dtype is None else as_format(out_dtype)
    if out not in WIDE_FORMATS:
        raise ValueError(f"the result cannot be {out}; pass an out_dtype among {', '.join(map(str, WIDE_FORMATS))}")
    if layout is not None and layout not in LAYOUTS:
        raise ValueError(f"layout must be one of {', '.join(map(repr, LAYOUTS))}; got {layout!r}")
    batch, m, n, k = arguments.product_sizes(a[1], b[1])
    if c is not None:
        arguments.require_broadcast(c[1], (*batch, m, n), "bias")
    addend = None if c is None else bias_format(c[0])
    instruction = arguments.instruction(hardware, fmt, fmt)
    split_k, workspace = checked_split_k(split_k), checked_workspace(workspace)
    rows = None if rows is None else arguments.positive_int(rows, "rows", arguments.MAX_SIDE)

    shapes = tuple(a[1]), tuple(b[1]), c and tuple(c[1])
    written = out if out is fmt else FP32  # cuBLAS has no other output, so another is that one, rounded
    call = _Call(shapes, placements, batch, request, fmt, written, preset, rows, (addend or out).size)
    if isinstance(split_k, int) or not prod((*batch, m, n, k)):
        steps = call.given(split_k if isinstance(split_k, int) else 1)
    else:
        steps = call.chosen(split_k, workspace, layout)

    walk, arithmetic = steps.walk, _arithmetic(instruction, steps.walk)
    conversions: Conversions = {}
    rounding: Nearest = "nearest_away" if hardware.name in _ROUNDS_TIES_AWAY else "nearest_even"
    if arithmetic.a is TF32 or walk.positions is not None or walk.order.k < k:
        for role in "ab":
            conversions[role] = prepared(role, walk.order.k, walk.positions, rounding if arithmetic.a is TF32 else None)
    if steps.choice.reduction == IN_PLACE and c is not None:
        addend, conversions["c"], conversions["bias"] = None, bias_in_float32, dropped
    if steps.choice.algorithm == ONE_PRODUCT:  # a multiplication, which keeps the sign of a zero
        conversions["c"] = lambda operands: from_number("c")(operands._replace(c=-0.0))
    scales = ["scale_a", "scale_b"] * request.has_alpha + ["scale_result"] * request.has_beta
    conversions |= {role: from_number(role) for role in scales}
    out = arithmetic.output_format(out)
    return Plan(arithmetic, batch, m, n, walk.order, out, steps.epilogue, addend, hardware), conversions


class _Steps(NamedTuple):
    walk: Walk
    epilogue: Epilogue
    choice: Choice


@dataclass(frozen=True)
class _Call:
    """`shapes` are those of a, b and the addend."""

    shapes: tuple[Sizes, Sizes, Sizes | None]
    placements: Placements
    batch: Sizes
    request: Request
    fmt: Format
    out: Format
    preset: str | Preset
    rows: int | None
    addend_size: int

    def given(self, parts: int) -> _Steps:
        """The library's own kernel, whatever the shape."""
        walk = Walk(Order.contiguous(self.shapes[0][-1], SPLIT_TILE_BYTES // self.fmt.size, parts), 32 // self.fmt.size)
        addend, choice = self._addend()[0], Choice(walk.order.parts)
        epilogue = epilogue_for(choice, self._sum("bias" if self._is_row() else addend), self.out)
        assert epilogue is not None
        return _Steps(walk, epilogue, choice)

    def chosen(self, table: str | SplitTable, workspace: Workspace, layout: str | None) -> _Steps:
        addend, through_lt = self._addend()
        if isinstance(table, SplitTable) and through_lt and addend == "matrix":  # the recorder does not ask about these
            workspace = workspace if isinstance(workspace, int) else table.origin.workspace
            table = "auto"
        if isinstance(table, str):
            table = "h100-1mib" if through_lt else "h100-32mib"
        if not (through_lt or isinstance(workspace, UnsureWorkspace)):  # plain cuBLAS has a workspace of its own
            workspace = checked_workspace(self.request.plain_workspace)
        has_layout = bool(layout or self.placements[1])
        question = self._question(layout if has_layout else "nt", addend, through_lt)
        choice = question.answer(table, workspace) if has_layout else self._either(question, addend, table, workspace)
        if choice != Choice(1) and self._shares_b() and not layout and self._folded(self._operand(0, None)) is None:
            question.refuse("torch makes a stack with these strides one matrix only if b requires a gradient")
        if choice.reduction in (IN_PLACE, ROUNDED_PARTS) and not self.request.rounded_parts:
            question.refuse("no table is for a torch that forbids reduced-precision reductions")
        walk = tensor_core_walk(choice, question.call.k, self.fmt, question.variant.layout)
        walk = walk or cuda_core_walk(choice, question.call, question.variant)
        epilogue = epilogue_for(choice, self._sum(addend), self.out)
        if walk is None or epilogue is None:
            what = "order of additions" if walk is None else "way with alpha, beta or an addend"
            raise NotReproducibleError(
                f"for {question}, cuBLAS runs algorithm {choice.algorithm}, option {choice.option}, whose {what} is "
                "not known. Pass split_k=1 for one chain"
            )
        return _Steps(walk, epilogue, choice)

    def _either(self, question: Question, addend: Addend, table: str | SplitTable, workspace: Workspace) -> Choice:
        """The choice for a b that has no strides, which must be the same whether it is held by columns or by rows."""
        other, cause = self._question("nn", addend, self._addend()[1]), "may depend"
        choice = question.answer(table, workspace)
        with suppress(UnknownSplitError):
            if other.answer(table, workspace) == choice and choice.algorithm not in (FEW_ROWS, DOT):
                return choice
            cause = "depends"
        raise NotReproducibleError(
            f"cuBLAS's order for {question} {cause} on how b lies in memory, and Dask's and JAX's arrays do not "
            "say. Pass layout='nt' for F.linear(a, b.T), or layout='nn' for a @ b with b held by rows"
        )

    def _question(self, layout: str | None, addend: Addend, through_lt: bool) -> Question:
        a, b = self._operand(0, layout), self._operand(1, layout)
        if self._shares_b():
            a = self._folded(a) or self._folded(a.copied()) or a
        elif self.batch:
            a, b = (self._stacked(x) for x in (a, b))
        call, letters, alignment, odd_stride = pose(a, b, through_lt, self.rows)
        variant = Variant.of_mm(self.fmt.name, bias=addend == "bias", layout=letters, out=self.out.name)
        question = Question(self.preset, call, variant._replace(alignment=alignment))
        if odd_stride:
            question.refuse("no table is for these strides; make the operands contiguous")
        return question

    def _operand(self, index: int, layout: str | None) -> Operand:
        placement = None if layout else self.placements[index]
        return Operand.of(self.shapes[index] or (), placement, self.fmt.size, (layout or "nn")[index] == "t")

    def _shares_b(self) -> bool:
        """Whether a is a stack, which counts as one matrix because b is not."""
        return len(self.shapes[0]) > 2 and len(self.shapes[1]) == 2

    def _folded(self, a: Operand) -> Operand | None:
        return a.joined(a.shape[:-1], kept=1) if self._shares_b() else None

    def _stacked(self, x: Operand) -> Operand:
        stack = x.joined(self.batch, kept=2)
        return stack or Operand.of((prod(self.batch), *x.shape[-2:]), None, x.size)

    def _is_row(self) -> bool:
        return self.shapes[2] == self.shapes[1][-1:] and self.request.fused_bias and not self.request.has_beta

    def _addend(self) -> tuple[Addend, bool]:
        """The addend's kind, and whether torch goes through cuBLASLt. It does for one contiguous row."""
        shape, (k, n), placement = self.shapes[2], self.shapes[1][-2:], self.placements[2]
        if shape is None:
            return "none", False
        usable = self.request.fused_bias and not self.request.has_beta and len(self.shapes[1]) == 2 and min(k, n) > 1
        if not (usable and shape[-1:] == (n,) and prod(shape) == n):
            return "matrix", False
        if Operand.of(shape, placement, self.addend_size).strides[-1] not in (1, -1):
            return "matrix", False
        widens = self.out is FP32 and self.fmt is not TF32
        return "bias" if len(shape) == 1 and not widens else "matrix", True

    def _sum(self, addend: Addend) -> Sum:
        return Sum(addend, self.request.has_alpha, self.request.has_beta)


def _arithmetic(instruction: Arithmetic, walk: Walk) -> Arithmetic:
    if walk.block is None:
        fmt = FP32 if instruction.a is TF32 else instruction.a
        return Arithmetic(FmaChain(1 if walk.order.stretch == 1 else 16), fmt, fmt, FP32)
    step = instruction.step
    if isinstance(step, Aligned) and walk.block < min(step.block, 32 // instruction.a.size):
        return replace(instruction, step=replace(step, block=walk.block))
    return instruction


def _operand_format(a: Description, b: Description, in_format: Any) -> Format:
    first, second = arguments.operand_formats(a[0], b[0], in_format)
    if first != second or first not in (FP16, BF16, TF32):
        raise TypeError(
            f"mm multiplies two operands of fp16, bf16 or tf32, not {first} by {second}; "
            "cast them to one of those, or use mmaemu.scaled_mm for FP8"
        )
    return first
