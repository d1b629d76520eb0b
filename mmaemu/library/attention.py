"""`mmaemu.attention`: torch's scaled dot-product attention, as a card's own kernels compute it."""

from functools import lru_cache
from math import prod, sqrt
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from mmaemu.arithmetic.formats import BF16, BY_DTYPE, FP16, Format, dtype_name
from mmaemu.errors import NotReproducibleError
from mmaemu.hardware.chips import resolve_preset
from mmaemu.hardware.preset import Preset
from mmaemu.library.attention_recipes import RECIPES, Call, card_for, first_taker
from mmaemu.ops import arguments
from mmaemu.ops.arguments import Description, describe, planned
from mmaemu.ops.attention import execute
from mmaemu.ops.tracing import traceable
from mmaemu.plans.attention import UNLIMITED, AttentionOperands, AttentionPlan, MaskKind, Sizes
from mmaemu.plans.matmul import Shape
from mmaemu.runtime.floatmode import ieee_defaults

MAX_TOKENS = 1 << 24
MAX_DIM = 4096
MAX_HEADS = 65535  # and members of the batch: torch's kernels give each an axis of their grid
SCALE_RANGE = 2.0**-40, 2.0**40


class Choice(NamedTuple):
    recipe: str
    plan: AttentionPlan


@traceable
def attention(
    q: Any,
    k: Any,
    v: Any,
    attn_mask: Any = None,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    preset: str | Preset = "hopper",
    recipe: str = "auto",
    backend: str = "auto",
) -> Any:
    """The exact bits of `F.scaled_dot_product_attention` on that card, as the inputs' array kind on their device.

    q, k and v are float16 or bfloat16 `[batch, heads, tokens, dim]`. k and v may have fewer heads, as with torch's
    `enable_gqa`. Where the card's bits are not known, or vary from run to run, `NotReproducibleError` is raised.

    attn_mask   True where a query may see a key, or a bias in the dtype of q. It broadcasts to the scores,
                `[batch, heads, queries, keys]`.
    is_causal   Query i sees keys 0 to i.
    scale       What the scores are multiplied by; by default 1 / sqrt(dim).
    recipe      "cudnn", "flash" or "efficient": one of torch's kernels. "auto" is torch's own choice on that card.
    backend     As in `mmaemu.matmul`.
    """
    operands = AttentionOperands(q, k, v, attn_mask)
    if not isinstance(recipe, str) or recipe not in ("auto", *RECIPES):
        raise ValueError(f"unknown attention recipe {recipe!r}; choose from auto, {', '.join(RECIPES)}")
    recipes = None if recipe == "auto" else (recipe,)
    return execute(planned(choose, *described(operands), is_causal, scale, preset, recipes).plan, operands, backend)


def described(operands: AttentionOperands[Any]) -> tuple[Any, ...]:
    q, k, v, mask = operands
    return describe(q, "q"), describe(k, "k"), describe(v, "v"), None if mask is None else describe(mask, "attn_mask")


@lru_cache(maxsize=1024, typed=True)
def choose(
    q: Description,
    k: Description,
    v: Description,
    mask: Description | None,
    is_causal: bool,
    scale: float | None,
    preset: str | Preset,
    recipes: tuple[str, ...] | None,
) -> Choice:
    """Check a call, and plan it with the first of `recipes` that takes it; by default, of the card's own."""
    if not isinstance(is_causal, bool | np.bool_):
        raise TypeError(f"is_causal must be True or False; got {is_causal!r}")
    hardware, card = resolve_preset(preset), card_for(preset)
    fmt, sizes = _format(q[0], k[0], v[0]), _sizes(q[1], k[1], v[1])
    mask_kind = mask and _mask_kind(mask, fmt, sizes)
    call = Call(card, fmt, sizes, bool(is_causal), mask and tuple(mask[1]))
    recipe = first_taker(call, card.recipes if recipes is None else recipes)
    arithmetic = RECIPES[recipe].narrowed(arguments.instruction(hardware, fmt, fmt))
    with ieee_defaults():
        walk, scale = RECIPES[recipe].walk(call), _scale(scale, sizes.dim)
        factor = walk.softmax.factor(scale)
    diagonal = 0 if is_causal else UNLIMITED
    return Choice(recipe, AttentionPlan(arithmetic, sizes, walk, scale, factor, diagonal, mask_kind, hardware))


def _format(*dtypes: Any) -> Format:
    names = list(map(dtype_name, dtypes))
    if len(set(names)) > 1:
        raise TypeError(f"q, k and v must have one dtype; got {', '.join(names)}")
    if BY_DTYPE.get(names[0]) not in (FP16, BF16):
        raise TypeError(f"attention takes float16 or bfloat16, and nothing is rounded silently; cast from {names[0]}")
    return BY_DTYPE[names[0]]


def _sizes(q: Shape, k: Shape, v: Shape) -> Sizes:
    shapes = f"got shapes {tuple(q)}, {tuple(k)} and {tuple(v)}"
    if not len(q) == len(k) == len(v) == 4:
        raise ValueError(f"q, k and v must each be [batch, heads, tokens, dim]; {shapes}")
    if k[:3] != v[:3] or (q[0], q[3]) != (k[0], k[3]):
        raise ValueError(f"k must have the batch and dim of q, and the batch, heads and tokens of v; {shapes}")
    if 0 in (*k[1:], v[3]) or q[1] % k[1]:
        raise ValueError(f"k and v need keys and dims, and a number of heads that divides that of q; {shapes}")
    sizes = Sizes(q[0], q[1], k[1], q[2], k[2], q[3], v[3])
    limits = {
        "tokens": (max(q[2], k[2]), MAX_TOKENS),
        "heads or members of the batch": (max(q[:2]), MAX_HEADS),
        "values in a head": (max(q[3], v[3]), MAX_DIM),
        "outputs": (prod(q[:3]) * v[3], arguments.MAX_OUTPUTS),
    }
    for what, (count, limit) in limits.items():
        if count > limit:
            raise ValueError(f"attention takes at most {limit} {what}; {shapes}")
    return sizes


def _mask_kind(mask: Description, fmt: Format, sizes: Sizes) -> MaskKind:
    name, shape = dtype_name(mask[0]), mask[1]
    if name not in ("bool", fmt.dtype_name):
        raise TypeError(
            f"attn_mask has dtype {name}; cast it to bool if it marks the keys to keep, or to {fmt.dtype_name} if it "
            "is added to the scores"
        )
    arguments.require_broadcast(shape, (sizes.batch, sizes.heads, sizes.queries, sizes.keys), "attn_mask")
    if len(shape) < 2 or shape[-1] != sizes.keys:
        raise ValueError(
            f"attn_mask has shape {tuple(shape)}; torch's kernels need two axes or more, and all {sizes.keys} keys in "
            "the last"
        )
    return "boolean" if name == "bool" else "additive"


def _scale(scale: Any, dim: int) -> float:
    if scale is None:
        return float(np.float32(1 / sqrt(dim)))
    if not isinstance(scale, Real):
        raise TypeError(f"scale must be a number or None, not {type(scale).__name__}")
    if not SCALE_RANGE[0] <= float(scale) <= SCALE_RANGE[1]:
        raise NotReproducibleError(
            f"attention is emulated for a scale from 2**-40 to 2**40, not {scale}; for a negative one, negate q"
        )
    return float(np.float32(scale))
