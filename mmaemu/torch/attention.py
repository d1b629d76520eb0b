"""`F.scaled_dot_product_attention` with a card's bits: its choice of kernel under torch's settings, and its strides."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from mmaemu.errors import NotReproducibleError
from mmaemu.hardware.preset import Preset
from mmaemu.library.attention import choose, described
from mmaemu.library.attention_recipes import card_for
from mmaemu.library.decoding import Grouping, runs_of_steps
from mmaemu.ops.arguments import planned
from mmaemu.ops.attention import execute
from mmaemu.plans.attention import UNLIMITED, AttentionOperands

_NAMES = {
    SDPBackend.FLASH_ATTENTION.value: "flash",
    SDPBackend.EFFICIENT_ATTENTION.value: "efficient",
    SDPBackend.MATH.value: "math",
    SDPBackend.CUDNN_ATTENTION.value: "cudnn",
}
_FIRST_ORDER = ["flash", "efficient", "math", "cudnn"]
_HOPPERS_ORDER = ["cudnn", "flash", "efficient", "math"]  # torch switches to it at its first call on such a card


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    preset: str | Preset = "hopper",
    backend: str = "auto",
) -> Tensor:
    """What torch's function returns on that card, under the present `sdpa_kernel` and deterministic mode."""
    operands = AttentionOperands(query, key, value, attn_mask)
    if dropout_p:
        raise _refusal("dropout is not emulated", "call model.eval(), or pass dropout_p=0")
    _require_fused(operands, enable_gqa)
    recipe, plan = planned(choose, *described(operands), is_causal, scale, preset, _allowed(preset, attn_mask))

    def compute() -> Tensor:
        return _laid_out(execute(plan, operands, backend), query, recipe, plan.sizes.group)

    needs_grad = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in operands)
    return _ForwardOnly.apply(compute, *operands) if needs_grad else compute()  # type: ignore[no-untyped-call]


def decoded_one_by_one(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
    *,
    window: int | None = None,
    grouping: Grouping = "shared",
    preset: str | Preset = "hopper",
    backend: str = "auto",
) -> Tensor:
    """Each query's result when it was decoded alone, against the last `window` keys up to its own.

    The last query's own key is the last of all. Each step passed its stretch of `attn_mask`, or none if that is None.
    """
    operands = AttentionOperands(query, key, value, attn_mask)
    _require_fused(operands, enable_gqa=True)
    singly = not value[:, :, -query.shape[2] :].isfinite().all()
    runs = runs_of_steps(operands, scale, preset, _allowed(preset, attn_mask), window or UNLIMITED, grouping, singly)
    return torch.cat([execute(run.plan, run.cut(operands), backend) for run in runs], dim=2)


class _ForwardOnly(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, compute: Any, *operands: Tensor | None) -> Tensor:
        return compute()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> None:
        raise _refusal("its backward pass is not emulated", "run under torch.no_grad(), or train with ops='matmul'")


def _require_fused(operands: AttentionOperands[Tensor], enable_gqa: bool) -> None:
    """Refuse what torch leaves to its unfused fallback, or to a kernel that is not emulated."""
    query, key, value, mask = operands
    if query.dtype not in (torch.float16, torch.bfloat16):
        raise _refusal(f"{query.dtype} is not emulated", "use torch.bfloat16 or torch.float16")
    if mask is not None and mask.dtype not in (torch.bool, query.dtype):
        raise _refusal(f"a {mask.dtype} mask is not emulated", f"cast it to torch.bool or {query.dtype}")
    if not (query.ndim == key.ndim == value.ndim == 4 and query.shape[0] == key.shape[0] == value.shape[0]):
        raise _refusal("only [batch, heads, tokens, dim] with one batch size is emulated", "reshape or expand")
    if key.shape[1] != value.shape[1] or (query.shape[1] != key.shape[1] and not enable_gqa):
        raise _refusal("the numbers of heads differ", "give key and value the same, and pass enable_gqa=True")
    if any(x is not None and x.ndim and x.stride(-1) != 1 and x.shape[-1] > 1 for x in operands):
        raise _refusal("a last axis with gaps takes torch's unfused fallback", "make the tensors .contiguous()")


def _allowed(preset: str | Preset, mask: Tensor | None) -> tuple[str, ...]:
    """The kernels that torch would try before its unfused fallback, in order."""
    settings: Any = torch.backends.cuda
    is_strict = (
        torch.are_deterministic_algorithms_enabled() and not torch.is_deterministic_algorithms_warn_only_enabled()
    )
    enabled = {
        "cudnn": settings.cudnn_sdp_enabled() and not is_strict and not (mask is not None and mask.requires_grad),
        "flash": settings.flash_sdp_enabled(),
        "efficient": settings.mem_efficient_sdp_enabled(),
        "math": settings.math_sdp_enabled(),
    }
    order = [_NAMES[number] for number in torch._C._get_sdp_priority_order() if number in _NAMES]
    if order == _FIRST_ORDER or (order == _HOPPERS_ORDER and torch.cuda.is_initialized()):  # type: ignore[no-untyped-call]
        order = _HOPPERS_ORDER if "cudnn" in card_for(preset).recipes else _FIRST_ORDER
    names = [name for name in order if enabled[name]]
    return tuple(names[: names.index("math")] if "math" in names else names)


def _laid_out(result: Tensor, query: Tensor, recipe: str, group: int) -> Tensor:
    """With the strides that the kernel's own result has. They decide how the next matmul is computed."""
    batch, heads, queries, dim = result.shape
    if recipe == "efficient" or (recipe == "flash" and queries == 1 and group > 1):
        padded = result.new_empty(batch, queries, heads, dim + -dim % 8).transpose(1, 2)
    elif dim % 8:
        padded = result.new_empty(batch, heads, queries, dim + -dim % 8)
    elif result.shape == query.shape:
        padded = torch.empty_like(query)
    else:
        outermost_first = sorted(range(4), key=query.stride)[::-1]
        padded = torch.empty_permuted(result.shape, outermost_first, dtype=result.dtype, device=result.device)
    return result if padded.stride() == result.stride() else padded[..., :dim].copy_(result)


def _refusal(cause: str, remedy: str) -> NotReproducibleError:
    return NotReproducibleError(f"scaled_dot_product_attention: {cause}; {remedy}")
