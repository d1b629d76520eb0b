"""torch's grouped matmuls, which mixture-of-experts layers call: one product for each group."""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mmaemu import library
from mmaemu.errors import NotReproducibleError
from mmaemu.hardware.chips import PRESETS, resolve_preset
from mmaemu.torch.gemm import Call, gemm, require

_ALL = slice(None)
_ROW_WISE = [1]  # torch's ScalingType
_SCALED = library.Recipe("torch-grouped", {"row": library.Scaling("a_first", addend="-0")})


class Group(NamedTuple):
    """A group's number, and its share of M, N and K. An operand with two dimensions holds all groups side by side."""

    number: int
    rows: slice = _ALL
    columns: slice = _ALL
    depth: slice = _ALL


def grouped_mm(
    call: Call,
    a: Tensor,
    b: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Hopper has one CUTLASS kernel for bfloat16, which never splits. Otherwise torch calls cuBLAS for each group."""
    require(bias is None and out_dtype in (None, a.dtype), "_grouped_mm takes no bias, and no other out_dtype")
    if a.dtype is torch.bfloat16 and _is_hopper(call):
        call = call._replace(options=call.options | {"split_k": _unless_given(call, 1)})
    elif a.dtype is torch.bfloat16 and _has_own_kernel(call) and not isinstance(call.options["split_k"], int):
        raise NotReproducibleError("Blackwell's grouped kernel has not been recorded; pass split_k=1 for one chain")
    elif a.dim() == b.dim() == 3 and offs is None:
        return gemm(call, a, b)
    return _each_group(call, a, b, offs, a.dtype, lambda left, right, group: gemm(call, left, right))


def scaled_grouped_mm(
    call: Call,
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> Tensor:
    require(bias is None and scale_result is None, f"{call.name} takes no bias and no scale_result")
    if scale_a.dtype is not torch.float32 or not (_is_hopper(call) or call.options["split_k"] != "auto"):
        raise NotReproducibleError(
            "only Hopper's kernel for float32 row-wise scales has been recorded; call torch._scaled_mm for each group"
        )
    dtype = out_dtype or torch.bfloat16
    recipe = _SCALED if call.options["recipe"] == "cublas" else call.options["recipe"]
    options: dict[str, Any] = call.options | {"recipe": recipe, "split_k": _unless_given(call, 1), "workspace": None}
    count = len(a) if offs is None else len(offs)
    lines_a = _lines(scale_a, "scale_a", count if a.dim() == 3 or b.dim() == 2 else 1, a.shape[-2])
    lines_b = _lines(scale_b, "scale_b", count if b.dim() == 3 or a.dim() == 2 else 1, b.shape[-1])

    def multiply(left: Tensor, right: Tensor, group: Group) -> Tensor:
        rows = lines_a[group.number % len(lines_a), group.rows, None]
        columns = lines_b[group.number % len(lines_b), None, group.columns]
        return library.scaled_mm(
            left, right, rows, columns, None, None, dtype, use_fast_accum, scaling="row", **options
        )

    return _each_group(call, a, b, offs, dtype, multiply)


def scaled_grouped_mm_v2(
    call: Call,
    a: Tensor,
    b: Tensor,
    scale_a: Sequence[Tensor],
    recipe_a: Sequence[int],
    swizzle_a: Sequence[int],
    scale_b: Sequence[Tensor],
    recipe_b: Sequence[int],
    swizzle_b: Sequence[int],
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    contraction_dim: Sequence[int] = (),
    use_fast_accum: bool = False,
) -> Tensor:
    if not list(recipe_a) == list(recipe_b) == _ROW_WISE or any((*swizzle_a, *swizzle_b)):
        raise NotReproducibleError("only row-wise scales have been recorded; call torch._scaled_mm for each group")
    axes = [axis % operand.dim() - operand.dim() for axis, operand in zip(contraction_dim, (a, b), strict=False)]
    require(axes in ([], [-1, -2]), f"contraction_dim must be (-1, -2); got {tuple(contraction_dim)}")
    return scaled_grouped_mm(call, a, b, scale_a[0], scale_b[0], offs, bias, None, out_dtype, use_fast_accum)


def _is_hopper(call: Call) -> bool:
    """A preset of the user's own gets Hopper's libraries."""
    preset = resolve_preset(call.options["preset"])
    return preset.name == "hopper" or preset != PRESETS.get(preset.name)


def _has_own_kernel(call: Call) -> bool:
    return resolve_preset(call.options["preset"]).name == "blackwell"


def _unless_given(call: Call, parts: int) -> int:
    return call.options["split_k"] if isinstance(call.options["split_k"], int) else parts


def _lines(scale: Tensor, role: str, groups: int, length: int) -> Tensor:
    fits = scale.shape in ((groups, length), (groups * length,))
    require(fits, f"{role} has shape {tuple(scale.shape)}; it must hold {length} scales for each of {groups} groups")
    return scale.reshape(groups, length)


def _each_group(
    call: Call,
    a: Tensor,
    b: Tensor,
    offs: Tensor | None,
    dtype: torch.dtype,
    multiply: Callable[[Tensor, Tensor, Group], Tensor],
) -> Tensor:
    """Rows or columns past the last offset, which torch leaves unwritten, are zero."""
    groups = list(_groups(call.name, a, b, offs))
    stacked = a.dim() == b.dim()
    result = _zeros(a, (*((len(groups),) if stacked else ()), a.shape[-2], b.shape[-1]), dtype)
    for group in groups:
        left = (a[group.number] if a.dim() == 3 else a)[group.rows, group.depth]
        right = (b[group.number] if b.dim() == 3 else b)[group.depth, group.columns]
        if left.numel() and right.numel():
            (result[group.number] if stacked else result)[group.rows, group.columns] = multiply(left, right, group)
    return result


def _zeros(like: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """torch pads each row to 16 bytes, so that the result can be the operand of another grouped matmul."""
    return like.new_zeros(*shape[:-1], shape[-1] + -shape[-1] % (16 // dtype.itemsize), dtype=dtype)[..., : shape[-1]]


def _groups(name: str, a: Tensor, b: Tensor, offs: Tensor | None) -> Iterator[Group]:
    ranks = a.dim(), b.dim()
    cuts: dict[Any, Any] = {(2, 3): ("rows", 0, a), (3, 2): ("columns", 1, b), (2, 2): ("depth", 1, a)}
    require(ranks in cuts or ranks == (3, 3), f"{name} takes 2-D and 3-D tensors; got {ranks[0]}-D and {ranks[1]}-D")
    require((offs is None) == (ranks == (3, 3)), f"{name} takes offs if, and only if, an operand is 2-D")
    require(offs is None or (offs.dim() == 1 and offs.dtype is torch.int32), "offs must be a vector of int32")
    counts = {len(each) for each in (a, b) if each.dim() == 3} | (set() if offs is None else {len(offs)})
    require(len(counts) == 1 and a.shape[-1] == b.shape[-2], f"{name} cannot multiply {a.shape} by {b.shape} in groups")
    if offs is None:
        yield from map(Group, range(len(a)))
        return
    field, axis, operand = cuts[ranks]
    for number, (start, end) in enumerate(pairwise([0, *offs.tolist()])):
        require(start <= end <= operand.shape[axis], f"offs must rise from 0 to at most {operand.shape[axis]}")
        yield Group(number, **{field: slice(start, end)})
