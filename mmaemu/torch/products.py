"""torch's matmul operators, each as the library calls that it makes on CUDA.

`linear`, `matmul`, `einsum` and the like reach these by code that is the same on every device.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from mmaemu.errors import NotReproducibleError
from mmaemu.torch import grouped, operators, settings
from mmaemu.torch.blocks import Run
from mmaemu.torch.gemm import Call, gemm, has_instruction, require

_SIXTEEN_BITS = (torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class Operator:
    """One overload of aten's. `translation` takes a `Call` and its arguments; `operand` is the index of its `a`."""

    native: Any
    name: str
    translation: Callable[..., Any]
    operand: int
    scaled: bool
    in_place: bool

    @property
    def differentiable(self) -> bool:
        return not (self.scaled or self.name == "_foreach_mm" or self.native._schema.arguments[-1].is_out)

    def applies(self, run: Run, args: tuple[Any, ...]) -> bool:
        a, b = args[self.operand : self.operand + 2]
        if not isinstance(a, Tensor):
            return any(self.applies(run, pair) for pair in zip(a, b, strict=False))
        if self.scaled:
            return not a.is_meta
        if run.ops == "fp8":
            return False
        wanted = a.dtype in _SIXTEEN_BITS or (a.is_floating_point() or a.is_complex() if run.ops == "all" else False)
        return (wanted or (a.dtype is torch.float32 and uses_tf32(run))) and _is_dense(a) and _is_dense(b)

    @operators.never_compiled
    def compute(self, *args: Any, options: str | None, out: Tensor | None = None, **kwargs: Any) -> Tensor:
        """With `options`, as in a traced graph, float32 is known to mean tf32."""
        run, chosen = operators.in_force(options, self.name)
        out = args[0] if self.in_place else out
        call = Call(self.name, run, chosen, out, tf32=bool(options or (run and not self.scaled and uses_tf32(run))))
        try:
            result = self.translation(call, *args, **kwargs)
        except NotReproducibleError as error:
            way_out = "" if self.scaled or not run or run.ops == "all" else ". With ops='fp8' such calls stay native"
            raise type(error)(f"torch's {self.name}: {error}{way_out}") from None
        if self.in_place:
            require(args[0].shape == result.shape, f"{self.name}_ cannot grow {args[0].shape} to {result.shape}")
        return result if out is None else operators.written_to(out, result)


def uses_tf32(run: Run) -> bool:
    allowed = settings.allows_tf32(run.environment) if run.tf32 is None else run.tf32
    return allowed and has_instruction(run.options["preset"], torch.float32)


def _is_dense(x: Tensor) -> bool:
    return x.layout is torch.strided and not (x.is_meta or x.is_nested)


def _product(rank: int, call: Call, a: Tensor, b: Tensor, out_dtype: torch.dtype | None = None) -> Tensor:
    return _sum(rank, call, None, a, b, out_dtype, beta=0)


def _sum(
    rank: int,
    call: Call,
    c: Tensor | None,
    a: Tensor,
    b: Tensor,
    out_dtype: torch.dtype | None = None,
    *,
    beta: float = 1,
    alpha: float = 1,
) -> Tensor:
    require(a.dim() == b.dim() == rank, f"{call.name} takes {rank}-D tensors; got {a.dim()}-D and {b.dim()}-D")
    return gemm(call, a, b, c, alpha, beta, out_dtype, may_fuse=rank == 2)


def _addbmm(call: Call, c: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    """torch adds the members one by one, rounding each time."""
    require(a.dim() == b.dim() == 3 and len(a) == len(b), f"addbmm cannot multiply {a.shape} by {b.shape}")
    if not len(a):
        return gemm(call, a.new_empty(a.shape[1], 0), b.new_empty(0, b.shape[2]), c, alpha, beta)
    for member in range(len(a)):
        c = gemm(call, a[member], b[member], c, alpha, 1 if member else beta)
    return c


def _mv(call: Call, matrix: Tensor, vector: Tensor) -> Tensor:
    return _addmv(call, None, matrix, vector, beta=0)


def _addmv(
    call: Call, c: Tensor | None, matrix: Tensor, vector: Tensor, *, beta: float = 1, alpha: float = 1
) -> Tensor:
    """A matmul of one column, for which torch rounds alpha and beta to the operands' format."""
    require(matrix.dim() == 2 and vector.dim() == 1, f"{call.name} cannot multiply {matrix.shape} by {vector.shape}")
    if alpha != 1 or beta not in (0, 1):
        alpha, beta = torch.tensor([alpha, beta], dtype=matrix.dtype, device="cpu").tolist()
    column = gemm(call._replace(out=None), matrix, vector[:, None], None if c is None else c[..., None], alpha, beta)
    return column.view(-1)


def _dot(call: Call, x: Tensor, y: Tensor) -> Tensor:
    require(x.dim() == 1 and x.shape == y.shape, f"{call.name} cannot multiply {x.shape} by {y.shape}")
    if not x.numel():
        return x.new_zeros(())
    raise NotReproducibleError(
        "cuBLAS computes it without tensor cores, in an order that is not known; "
        "multiply matrices, or call mmaemu.matmul for one chain of instructions"
    )


def _addmm_activation(call: Call, *args: Any, **kwargs: Any) -> NoReturn:
    raise NotReproducibleError(
        "cuBLASLt's fused activations have not been recorded. torch's encoder layers use them in inference, "
        "unless you call torch.backends.mha.set_fastpath_enabled(False)"
    )


def _foreach_mm(call: Call, *args: Any) -> NoReturn:
    raise NotReproducibleError("its kernel has not been recorded; call torch.mm for each pair")


def _scaled(translation: Callable[..., Tensor], out_dtype_at: int, call: Call, *args: Any) -> Tensor:
    args += (None,) * (out_dtype_at + 1 - len(args))
    out_dtype = args[out_dtype_at] or (None if call.out is None else call.out.dtype)
    options = operators.with_workspace(call.run, call.options, through_lt=True)
    return translation(options, *args[:out_dtype_at], out_dtype, *args[out_dtype_at + 1 :])


_TRANSLATIONS: dict[str, Callable[..., Any]] = {
    "mm": partial(_product, 2),
    "bmm": partial(_product, 3),
    "addmm": partial(_sum, 2),
    "baddbmm": partial(_sum, 3),
    "addbmm": _addbmm,
    "mv": _mv,
    "addmv": _addmv,
    "dot": _dot,
    "vdot": _dot,
    "_addmm_activation": _addmm_activation,
    "_foreach_mm": _foreach_mm,
    "_grouped_mm": grouped.grouped_mm,
    "_scaled_mm": partial(_scaled, operators.multiply_scaled, 6),
    "_scaled_mm_v2": partial(_scaled, operators.multiply_scaled_v2, 9),
    "_scaled_grouped_mm": grouped.scaled_grouped_mm,
    "_scaled_grouped_mm_v2": grouped.scaled_grouped_mm_v2,
}


def overloads(name: str) -> list[Any]:
    """Those that this torch's dispatcher knows, in-place forms included."""
    packets = [getattr(torch.ops.aten, each) for each in (name, f"{name}_") if hasattr(torch.ops.aten, each)]
    found = [getattr(packet, overload) for packet in packets for overload in packet.overloads()]
    return [native for native in found if torch._C._dispatch_has_kernel(native.name())]


REROUTED = {
    native: Operator(
        native,
        name,
        translation,
        operand=int("add" in name),
        scaled="scaled" in name,
        in_place=native._schema.name.endswith("_"),
    )
    for name, translation in _TRANSLATIONS.items()
    for native in overloads(name)
}
