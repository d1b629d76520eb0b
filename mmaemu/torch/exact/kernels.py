"""Running maps and folds on tensors, wherever they live."""

import math
import struct
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache, partial, reduce
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from mmaemu.arithmetic.codes import OnCodes
from mmaemu.arithmetic.expressions import U32, Expr
from mmaemu.arithmetic.formats import BF16, E4M3, E5M2, FP16, FP32, Format
from mmaemu.arrays.torch_kind import KIND, torch_dtype
from mmaemu.cpu.jit.target import CpuError
from mmaemu.plans.formulas import Fold, Folding, Input, Map, RowOrder
from mmaemu.reference import formulas as reference
from mmaemu.runtime.cores import get_num_threads
from mmaemu.torch.blocks import active_run
from mmaemu.torch.exact.refusal import Refusal

Operand: TypeAlias = Tensor | float  # a number reaches the formula as a float32
Launch = Callable[[Sequence[Operand]], None]

FLOATS = {torch_dtype(fmt): fmt for fmt in (FP32, BF16, FP16)}
FORMATS = FLOATS | {torch_dtype(fmt): fmt for fmt in (E4M3, E5M2)}
_MOST_MAPS = 4096
_FLOAT = struct.Struct("<f")


class _Prepared(NamedTuple):
    launch: Launch
    allocate: Callable[[], Tensor]


_maps: dict[Any, _Prepared] = {}


def format_of(dtype: torch.dtype) -> Format:
    if dtype not in FLOATS:
        raise Refusal(f"its arithmetic is known for float32, bfloat16 and float16, not {dtype}", "convert the tensor")
    return FLOATS[dtype]


def mapped(
    function: Callable[..., Expr], dtype: torch.dtype, *operands: Operand, keeps_nan: bool = False, like: Any = None
) -> Tensor:
    """`function` of the broadcast operands, rounded to `dtype` and laid out as torch's own result would be.

    `like` gives that result's layout, where it is not a pointwise operator's.
    """
    layouts = [(x.dtype, x.shape, x.stride(), x.device) if isinstance(x, Tensor) else None for x in operands]
    key = (function, dtype, like, _uses_reference(), get_num_threads(), *layouts)
    prepared = _maps.get(key)
    if prepared is None:
        if len(_maps) >= _MOST_MAPS:
            _maps.clear()
        formats = tuple(FORMATS[x.dtype] if isinstance(x, Tensor) else FP32 for x in operands)
        prepared = _maps[key] = _prepare_map(OnCodes(function, formats, FORMATS[dtype], keeps_nan), operands, like)
    out = prepared.allocate()
    prepared.launch((*operands, out))
    return out


def folded(
    folding: Folding, order: RowOrder, x: Tensor, axes: Sequence[int], dtype: torch.dtype, *others: Operand
) -> Tensor:
    """[results, *x.shape], with 1 for each of `axes`: the fold of the row there. Tensors among `others` are as long."""
    shape = tuple(1 if axis in axes else length for axis, length in enumerate(x.shape))
    out = torch.empty((folding.results, *shape), dtype=dtype, device=x.device)
    inputs = (*(_input(each, len(shape)) for each in (x, *others)), Input(FORMATS[dtype].code_dtype, out.stride()[1:]))
    prepare = _fold_launch.__wrapped__ if order.is_large else _fold_launch
    prepare(Fold(shape, inputs, folding, order), x.device, _uses_reference(), get_num_threads())((x, *others, out))
    return out


def _uses_reference() -> bool:
    run = active_run()
    return run is not None and run.options["backend"] == "reference"


def _prepare_map(formula: OnCodes, operands: Sequence[Operand], like: Any) -> _Prepared:
    first, *rest = (x for x in operands if isinstance(x, Tensor))
    native = like(first) if like else reduce(torch.mul, rest, first) if rest else -first  # also checks the operands
    shape, strides, device = tuple(native.shape), native.stride(), native.device
    inputs = (*(_input(x, len(shape)) for x in operands), Input(formula.out.code_dtype, strides))
    allocate = partial(torch.empty_strided, shape, strides, dtype=torch_dtype(formula.out), device=device)
    return _Prepared(_launch(Map(shape, inputs, formula), device, _uses_reference()), allocate)


def _input(x: Operand, axes: int) -> Input:
    if not isinstance(x, Tensor):
        return Input(U32, None)
    strides = [0 if length == 1 else stride for length, stride in zip(x.shape, x.stride(), strict=True)]
    return Input(FORMATS[x.dtype].code_dtype, (*[0] * (axes - x.ndim), *strides))


@lru_cache(maxsize=64)
def _fold_launch(plan: Fold, device: torch.device, uses_reference: bool, threads: int) -> Launch:
    return _launch(plan, device, uses_reference)


def _launch(plan: Map | Fold, device: torch.device, uses_reference: bool) -> Launch:
    if not math.prod(plan.shape):
        return lambda operands: None
    plan = plan.merged()
    tables = [torch.from_numpy(plan.order.table).to(device)] if isinstance(plan, Fold) else []
    if (index := KIND.cuda_index(device)) is not None:
        return _on_gpu(plan, tables, device, index)
    if device.type != "cpu":
        raise Refusal(f"it is emulated on CPU and CUDA tensors, not on {device}", "move the model to the CPU")
    if not uses_reference:
        with suppress(CpuError):
            from mmaemu.cpu.formulas import prepare

            run_at = prepare(plan).run_at
            return lambda operands: run_at(_words((*operands, *tables)), operands)
    return lambda operands: reference.run(plan, [_memory(x) if isinstance(x, Tensor) else _code(x) for x in operands])


def _on_gpu(plan: Map | Fold, tables: list[Tensor], device: torch.device, index: int) -> Launch:
    from mmaemu.cuda.driver import on_device
    from mmaemu.cuda.formulas import prepare
    from mmaemu.cuda.modules import Gpu

    program = prepare(plan, Gpu.of(index))

    def launch(operands: Sequence[Operand]) -> None:
        scratch = [torch.empty(program.scratch_bytes, dtype=torch.uint8, device=device)] if tables else []
        with on_device(index):
            program.enqueue(_words((*operands, *tables, *scratch)), KIND.stream(device))

    return launch


def _words(operands: Sequence[Operand]) -> list[int]:
    return [x.data_ptr() if isinstance(x, Tensor) else _code(x) for x in operands]


def _code(number: float) -> int:
    try:
        return int.from_bytes(_FLOAT.pack(number), "little")
    except OverflowError:
        return _code(math.copysign(math.inf, number))


def _memory(x: Tensor) -> Any:
    span = 1 + sum((length - 1) * stride for length, stride in zip(x.shape, x.stride(), strict=True))
    return KIND.to_codes(x.as_strided((span,), (1,)))
