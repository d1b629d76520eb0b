"""Sending a planned attention call to one backend, and its result back to the caller's array kind."""

from functools import cache
from importlib import import_module
from typing import Any

import numpy as np

from mmaemu.arithmetic.formats import Codes
from mmaemu.arrays import common_home
from mmaemu.arrays.kind import DeviceKind
from mmaemu.cpu.jit.target import CpuError
from mmaemu.dispatch import long_name
from mmaemu.plans.attention import AttentionOperands, AttentionPlan
from mmaemu.reference import attention as reference

_ROLES = ("q", "k", "v", "attn_mask")


def execute(plan: AttentionPlan, operands: AttentionOperands[Any], backend: str) -> Any:
    backend = long_name(backend, plan.preset)
    kind, place = common_home(zip(_ROLES, operands, strict=True))
    if 0 in plan.shape:
        return kind.from_codes(np.empty(plan.shape, plan.out.code_dtype), plan.out, place)
    if backend not in ("reference", "cpu") and isinstance(kind, DeviceKind):
        index = kind.cuda_index(place)
        if index is not None:
            return _backend("cuda").run_in_place(plan, operands, backend, kind, place, index)
    codes: AttentionOperands[Codes] = AttentionOperands._make(None if x is None else kind.to_codes(x) for x in operands)
    return kind.from_codes(_run_on_codes(plan, codes, backend), plan.out, place)


def _run_on_codes(plan: AttentionPlan, codes: AttentionOperands[Codes], backend: str) -> Codes:
    if backend == "reference":
        return reference.run(plan, codes)
    if backend not in ("auto", "cpu"):
        return _backend("cuda").run_from_host(plan, codes, backend)
    try:
        return _backend("cpu").run(plan, codes)
    except CpuError:
        if backend == "cpu":
            raise
        return reference.run(plan, codes)


@cache
def _backend(name: str) -> Any:
    return import_module(f"mmaemu.{name}.attention")
