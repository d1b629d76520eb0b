"""Tensors with no axes. One in host memory acts on a card as a Python number does, and one on the card does not."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mmaemu.torch.exact.refusal import Refusal

_ON_THE_CARD = "_mmaemu_on_the_card"
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def codes(x: Tensor) -> Tensor:
    return x.view(_INTEGERS[x.element_size()])


def note_origin(result: Tensor, arguments: tuple[Any, ...]) -> None:
    """A result with no axes that comes from the card's tensors stays on the card."""
    if any(isinstance(x, Tensor) and _is_on_the_card(x) for x in arguments):
        setattr(result, _ON_THE_CARD, True)


def in_every_reading(compute: Callable[..., Tensor], x: Any, y: Any) -> Tensor:
    """`compute(x, y)`, given a number for a tensor that acts as one. Where that is unknown, both ways must agree."""
    if not (isinstance(x, Tensor) and isinstance(y, Tensor)) or _is_on_the_card(x) == _is_on_the_card(y):
        return compute(x, y)
    as_number = compute(x, y.item()) if _is_on_the_card(x) else compute(x.item(), y)
    if x.device == y.device and not torch.equal(codes(as_number), codes(compute(x, y))):
        raise Refusal(
            "an operand has no axes, and the result depends on whether the card's run kept it in host memory",
            "pass its .item() if so, or else its .reshape(1)",
        )
    return as_number


def _is_on_the_card(x: Tensor) -> bool:
    return bool(x.ndim or x.is_cuda or hasattr(x, _ON_THE_CARD))
