"""Marking autograd's nodes with the block that made them, so that a backward pass takes its forward's arithmetic.

A mark lives and dies with its node, so it holds after the block, on any thread, and in whatever order passes run.
"""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.utils import checkpoint

from mmaemu.torch.blocks import TAG, Entry, active_run
from mmaemu.torch.operators import never_compiled

_DEVICES = ("CPU", "CUDA", "MPS", "XPU")


def mark_functions_and_checkpoints() -> None:
    """Every `torch.autograd.Function` makes a `BackwardCFunction`: compiled code and reentrant checkpoints too."""
    BackwardCFunction.__init__ = _mark_function  # type: ignore[method-assign, assignment]
    checkpoint._CheckpointFrame = _MarkedFrame  # type: ignore[misc]
    checkpoint._recomputation_hook = _Recomputation  # type: ignore[misc, assignment]


def mark_operators(library: torch.library.Library, operators: Iterable[Any]) -> None:
    """Wrap the kernels that make the nodes of torch's own operators."""
    for operator in operators:
        for key in (f"Autograd{device}" for device in _DEVICES):
            kernel = partial(_mark_result, torch.library.get_kernel(operator, key).call_boxed)
            library.impl(operator, kernel, key, with_keyset=True)  # type: ignore[no-untyped-call]


@never_compiled
def _mark_result(differentiate: Any, *args: Any, **kwargs: Any) -> Tensor:
    result = differentiate(*args, **kwargs)
    if result.requires_grad and torch.is_grad_enabled() and (run := active_run()) is not None:
        changed = result if result._base is None else result._base  # a write to a view gives its base the node
        if changed.grad_fn is not None:
            changed.grad_fn.metadata[TAG] = run
    return result


@never_compiled
def _mark_function(node: Any) -> None:
    if (run := active_run()) is not None:
        setattr(node, TAG, run)


class _MarkedFrame(checkpoint._CheckpointFrame):
    """Without reentry, any node of a checkpointed region may be the one that starts its recomputation."""

    @never_compiled
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        setattr(self, TAG, active_run())


class _Recomputation(checkpoint._recomputation_hook):
    @never_compiled
    def __init__(self, frame: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(frame, *args, **kwargs)
        self.entry = Entry(getattr(frame(), TAG, None))

    @never_compiled
    def __enter__(self) -> None:
        super().__enter__()
        self.entry.__enter__()

    @never_compiled
    def __exit__(self, *exception: object) -> None:
        self.entry.__exit__()
        super().__exit__(*exception)
