"""`emulate(..., ops="all")`: every operator returns the bits of torch 2.11 on a Hopper card, or raises.

table                  Which operators agree on every device, and what emulates each of the others.
dispatch, composites   How calls reach that table.
kernels                Formulas on tensors. The remaining modules are torch's CUDA kernels, written as formulas.
"""

from mmaemu.torch.exact.dispatch import mode
from mmaemu.torch.exact.steps import as_steps

__all__ = ["as_steps", "mode"]
