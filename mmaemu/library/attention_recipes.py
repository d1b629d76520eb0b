"""torch's attention kernels: which calls each takes on a card, and how it then walks over the keys.

Hopper's are recorded on an H100 and an H200, with torch 2.11 and cuDNN 9.19. The A100's are read from the sources of
torch and FlashAttention, which give it the same kernels.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from mmaemu.arithmetic.formats import Format
from mmaemu.arithmetic.order import ceil_div
from mmaemu.arithmetic.rounding import round_to
from mmaemu.arithmetic.softmax import MOST_PARTS, Softmax
from mmaemu.arithmetic.steps import Aligned, Arithmetic
from mmaemu.errors import NotReproducibleError
from mmaemu.hardware.card_names import card_of
from mmaemu.hardware.chips import PRESETS, resolve_preset
from mmaemu.hardware.preset import Preset
from mmaemu.plans.attention import UNLIMITED, Sizes, Walk
from mmaemu.plans.matmul import Shape


class Card(NamedTuple):
    name: str
    multiprocessors: int
    recipes: tuple[str, ...]  # those that are known, in the order in which torch tries them


H100 = Card("H100", 132, ("cudnn", "flash", "efficient"))
A100 = Card("A100", 108, ("flash", "efficient"))
# By card, or by preset where no card is named.
_CARDS = {"h100": H100, "h200": H100, "hopper": H100, "hopper-mma-sync": H100}
_CARDS |= {"a100": A100, "a100pcie": A100, "ampere": A100}


class Call(NamedTuple):
    """What torch's choice of kernel depends on, and the kernel's choice of walk."""

    card: Card
    fmt: Format
    sizes: Sizes
    causal: bool
    mask: Shape | None


class Recipe(NamedTuple):
    refusals: Callable[[Call], dict[str, bool]]  # what torch will not give this kernel, and whether the call has it
    walk: Callable[[Call], Walk]
    instruction_k: int = 16  # how many products its tensor-core instruction takes

    def narrowed(self, arithmetic: Arithmetic) -> Arithmetic:
        """An instruction that is shorter than the hardware's block ends a block all the same."""
        step = arithmetic.step
        if isinstance(step, Aligned) and self.instruction_k < step.block == 16:
            return replace(arithmetic, step=replace(step, block=self.instruction_k))
        return arithmetic


def card_for(preset: str | Preset) -> Card:
    hardware = resolve_preset(preset)
    if hardware != PRESETS.get(hardware.name):
        return H100
    if card := _CARDS.get((isinstance(preset, str) and card_of(preset)) or hardware.name):
        return card
    raise NotReproducibleError(
        f"attention's kernels are not known for {getattr(preset, 'name', preset)!r}; use 'H100', 'H200' or 'A100', or "
        "put an H100's kernels around this instruction with preset=mmaemu.Preset('mine', mmaemu.PRESETS[name].units)"
    )


def first_taker(call: Call, names: Sequence[str]) -> str:
    """The first of these recipes whose kernel torch would give the call to."""
    reasons = []
    for name in names:
        refused = [what for what, present in RECIPES[name].refusals(call).items() if present]
        if not refused and name not in call.card.recipes:
            raise NotReproducibleError(
                f"attention's recipe {name!r} is not known on an {call.card.name}; use {' or '.join(call.card.recipes)}"
            )
        if not refused:
            return name
        reasons.append(f"{name} does not take {refused[0]}")
    raise NotReproducibleError(
        f"no attention kernel that is allowed takes this call, and torch's unfused fallback is not emulated: "
        f"{'; '.join(reasons) or 'none is allowed'}. Change the call, or allow more with recipe='auto' or sdpa_kernel"
    )


def _cudnn_refusals(call: Call) -> dict[str, bool]:
    sizes = call.sizes
    return {
        **_unaligned_dims(sizes),
        "head dims above 256": max(sizes.dim, sizes.value_dim) > 256,
        "a single key": sizes.keys == 1,
        "masks with other than 2 or 4 axes": call.mask is not None and len(call.mask) not in (2, 4),
    }


def _cudnn_walk(call: Call) -> Walk:
    sizes = call.sizes
    softmax = Softmax("folded" if call.mask is None and sizes.queries > 1 else "fused", "tiles", fast_math=True)
    excluded = float(round_to(np.array(-65504.0), call.fmt))
    if sizes.queries > 1:
        return Walk(softmax, tile=128, reach=128, excluded=excluded)
    most = 256 if sizes.batch * sizes.heads <= call.card.multiprocessors else 128
    if sizes.keys > most:
        raise NotReproducibleError(
            f"cuDNN's attention of one query on more than {most} keys (here {sizes.keys}) varies from run to run on a "
            f"real {call.card.name}, so it has no bits to reproduce. On the card and here, call "
            "torch.use_deterministic_algorithms(True), or leave cuDNN out with sdpa_kernel; for mmaemu.attention that "
            f"is recipe={'flash' if call.mask is None else 'efficient'!r}"
        )
    return Walk(softmax, tile=64, reach=64, excluded=excluded)


def _flash_refusals(call: Call) -> dict[str, bool]:
    sizes = call.sizes
    return {
        "a mask": call.mask is not None,
        "head dims above 256": sizes.dim > 256,
        "a head dim in v that differs from q's": sizes.dim != sizes.value_dim,
        "is_causal with unequal numbers of queries and keys": call.causal and sizes.queries != sizes.keys,
    }


def _flash_walk(call: Call) -> Walk:
    batch, heads, kv_heads, queries, keys, dim, _ = call.sizes
    width = next(width for width in (32, 64, 96, 128, 192, 256) if width >= dim)  # that a kernel is compiled for
    # A single query's grouped heads become the rows of one block.
    blocks = batch * (kv_heads * ceil_div(call.sizes.group, 64) if queries == 1 else heads * ceil_div(queries, 64))
    rows, tile = 64, 256 if width <= 64 else 128 if width <= 128 else 64
    parts = _flash_parts(blocks, ceil_div(keys, tile), 2 * call.card.multiprocessors)
    if parts == 1:
        rows, tile = 64 if width == 256 and call.card is H100 else 128, 128 if width <= 64 else 64
    walk = Walk(Softmax("late", "running"), tile, reach=max(rows, tile), backward=True, guarded=1)
    if call.causal:
        is_even = keys % walk.reach == 0 and dim == width <= 128
        walk = replace(walk, guarded=ceil_div(rows, tile) + (not is_even))
    share = ceil_div(ceil_div(keys, tile), parts) * tile if parts > 1 else UNLIMITED
    return replace(walk, share=share, combiners=32 if width % 128 == 0 else 16 if width % 64 == 0 else 8)


@lru_cache(maxsize=1024)
def _flash_parts(blocks: int, tiles: int, slots: int) -> int:
    """The fewest parts that fill the card's last wave of blocks nearly as well as any number would."""
    if not 0 < blocks < np.float32(0.8) * np.float32(slots):
        return 1
    counts = sorted({ceil_div(tiles, ceil_div(tiles, count)) for count in range(1, min(MOST_PARTS, slots, tiles) + 1)})
    waves = np.array(counts, np.float32) * blocks / slots
    use = (waves / np.ceil(waves)).astype(np.float64)
    return counts[np.argmax(use >= 0.85 * use.max())]


def _efficient_refusals(call: Call) -> dict[str, bool]:
    return {
        **_unaligned_dims(call.sizes),
        "grouped heads; repeat those of k and v": call.sizes.group > 1,
    }


def _efficient_walk(call: Call) -> Walk:
    width = max(call.sizes.dim, call.sizes.value_dim)
    softmax = Softmax("stepwise", "warps", restarts=width > 128)
    return Walk(softmax, tile=64 if width <= 64 else 128, reach=64 if width <= 128 else 32)


def _unaligned_dims(sizes: Sizes) -> dict[str, bool]:
    return {"head dims that are no multiples of 8": bool(sizes.dim % 8 or sizes.value_dim % 8)}


RECIPES = {
    "cudnn": Recipe(_cudnn_refusals, _cudnn_walk),
    "flash": Recipe(_flash_refusals, _flash_walk),
    "efficient": Recipe(_efficient_refusals, _efficient_walk, instruction_k=8),
}
