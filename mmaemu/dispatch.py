"""Sending a planned call to one backend, and its result back to the caller's array kind."""

from functools import cache, partial
from typing import Any

import numpy as np

from mmaemu import reference
from mmaemu.arithmetic.formats import Codes
from mmaemu.arrays import common_home, numpy_kind
from mmaemu.arrays.kind import DeviceKind, Kind
from mmaemu.cpu import auto
from mmaemu.hardware.chips import PRESETS
from mmaemu.hardware.preset import Preset
from mmaemu.plans import forms
from mmaemu.plans.matmul import FAMILIES, Operands, Plan

SHORT_NAMES = {
    letter + suffix: (preset, family)
    for letter, preset in (("h", "hopper"), ("v", "ada"))
    for suffix, family in (("1", "plain"), ("4", "fma"), ("t", "tensor"))
}
BACKENDS = ("auto", "reference", "cpu", "cuda", *FAMILIES, *SHORT_NAMES)

CHECKED_AT_A_TIME = 1 << 24


def execute(plan: Plan, operands: Operands[Any], backend: str) -> Any:
    if backend != "auto":
        backend = long_name(backend, plan.preset)
    kind, place = common_home(zip(Operands._fields, operands, strict=True))
    if plan.form:
        return _execute_form(plan, operands, backend, kind, place)
    if backend not in ("reference", "cpu") and isinstance(kind, DeviceKind):
        index = kind.cuda_index(place)
        if index is not None:
            return _cuda().run_in_place(plan, operands, backend, kind, place, index)
    return kind.from_codes(_run_on_codes(plan, _host_codes(plan, operands, kind), backend), plan.out, place)


def _execute_form(plan: Plan, operands: Operands[Any], backend: str, kind: Kind, place: Any) -> Any:
    """A form is made of plain plans on the host, unless arrays on a GPU can go to one such plan as they are."""
    index = kind.cuda_index(place)
    if backend not in ("reference", "cpu") and index is not None:
        from mmaemu.cuda.sparsity import is_ordinary

        assert isinstance(kind, DeviceKind)
        if plan.form == "sparse" and forms.keeps_order(plan) and is_ordinary(plan, operands, kind, place, index):
            return execute(forms.with_zeros(plan), operands, backend)
        backend = "cuda" if backend == "auto" else backend
    codes, multiply = _host_codes(plan, operands, kind), partial(_run_on_codes, backend=backend)
    return kind.from_codes(forms.run(plan, codes, multiply, by_definition=backend == "reference"), plan.out, place)


def require_backend(backend: object) -> None:
    if not isinstance(backend, str) or backend not in BACKENDS:
        raise ValueError(f"unknown backend {backend!r}; choose from {', '.join(BACKENDS)}")


def long_name(backend: str, preset: Preset | None) -> str:
    """Check a backend's name, and turn a short one into its kernel family."""
    if not (isinstance(backend, str) and backend in SHORT_NAMES):
        require_backend(backend)
        return backend
    served, family = SHORT_NAMES[backend]
    if preset is not None and preset is not PRESETS[served] and preset != PRESETS[served]:
        raise ValueError(
            f"backend {backend!r} serves only preset {served!r}, not {preset.name!r}; "
            f"pass preset={served!r}, or backend={family!r} for the same method on any preset"
        )
    return family


def _host_codes(plan: Plan, operands: Operands[Any], kind: Kind) -> Operands[Codes]:
    to_codes = numpy_kind.stored_codes if kind is numpy_kind.KIND else kind.to_codes  # backends read any byte order
    codes: Operands[Codes] = Operands._make(None if array is None else to_codes(array) for array in operands)
    require_codes(plan, codes)
    return codes


def require_codes(plan: Plan, codes: Operands[Codes]) -> None:
    """FP4 and FP6 codes fill only part of their bytes, so packed ones can be told from them."""
    for role, fmt, array in (("a", plan.arithmetic.a, codes.a), ("b", plan.arithmetic.b, codes.b)):
        if fmt.bits < 8 and 0 not in plan.shape and _largest(numpy_kind.once_each(array)) >> fmt.bits:
            raise ValueError(f"{role} holds bytes that are no {fmt} codes; unpack it to one value a byte")


def _largest(codes: Codes) -> int:
    """In pieces, because Ctrl-C is not heard within one NumPy call."""
    if codes.size <= CHECKED_AT_A_TIME:
        return int(codes.max(initial=0))
    outermost = max(range(codes.ndim), key=lambda axis: (codes.shape[axis] > 1, abs(codes.strides[axis])))
    return max(map(_largest, np.array_split(codes, 2, outermost)))


def _run_on_codes(plan: Plan, codes: Operands[Codes], backend: str) -> Codes:
    if backend == "auto":
        return auto.run(plan, codes)
    if backend == "cpu":
        return auto.compiled()(plan, codes)
    if backend == "reference":
        return reference.run(plan, codes)
    return _cuda().run_from_host(plan, codes, backend)


@cache
def _cuda() -> Any:
    from mmaemu import cuda

    return cuda
