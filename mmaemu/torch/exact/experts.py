"""transformers picks the matmuls of a mixture of experts by the device, in Python, where no operator shows it."""

import sys
from traceback import walk_stack
from typing import Any

import torch
from torch import Tensor

from mmaemu.torch.exact.refusal import Refusal


def require_one_choice(x: Tensor, *args: Any, **kwargs: Any) -> None:
    """For a grouped matmul, in whose place a card might have run a batched one.

    In bfloat16 each is one chain along K, so the choice does not show. Other dtypes run a matmul for each expert.
    """
    if x.dtype == torch.bfloat16:
        return
    for frame, _ in walk_stack(sys._getframe()):
        name = frame.f_code.co_name if frame.f_globals.get("__name__", "").startswith("transformers.") else ""
        if name == "auto_experts_forward" or (name == "generate" and x.is_cpu):
            raise Refusal(
                f"on a card, transformers may run these {x.dtype} experts with other matmuls",
                "load the model with experts_implementation='eager' or 'batched_mm' on both machines",
            )
