"""Letting torchao's `quantize_` make float8 layers inside `emulate`, on a machine without FP8 hardware."""

import sys
from functools import cache
from typing import Any

from mmaemu.torch.blocks import active_run


def waive_hardware_checks() -> None:
    if hasattr(module := sys.modules.get("torchao.quantization.quant_api"), "_check_hardware_support"):
        _wrap_checks(module)


@cache
def _wrap_checks(api: Any) -> None:
    """The wrappers stay, and change nothing outside a block. Block scaling runs torchao's own kernel, so is checked."""
    check, has_fp8 = api._check_hardware_support, api.is_sm_at_least_89

    def check_unless_emulated(granularities: Any) -> None:
        if active_run() is None or not all(isinstance(each, api.PerRow | api.PerTensor) for each in granularities):
            check(granularities)

    api._check_hardware_support = check_unless_emulated
    api.is_sm_at_least_89 = lambda: active_run() is not None or has_fp8()
