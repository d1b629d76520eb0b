"""Sending a planned call to one backend, and its result back to the caller's array kind."""

from functools import cache
from typing import Any

from mmaemu import reference
from mmaemu.arithmetic.formats import Codes
from mmaemu.arrays import common_home
from mmaemu.arrays.kind import DeviceKind, Kind
from mmaemu.cpu import auto
from mmaemu.hardware.chips import PRESETS
from mmaemu.hardware.preset import Preset
from mmaemu.plans.matmul import FAMILIES, Operands, Plan

SHORT_NAMES = {
    letter + suffix: (preset, family)
    for letter, preset in (("h", "hopper"), ("v", "ada"))
    for suffix, family in (("1", "plain"), ("4", "fma"), ("t", "tensor"))
}
BACKENDS = ("auto", "reference", "cpu", "cuda", *FAMILIES, *SHORT_NAMES)


def execute(plan: Plan, operands: Operands[Any], backend: str) -> Any:
    if backend != "auto":
        backend = long_name(backend, plan.preset)
    kind, place = common_home(zip(Operands._fields, operands, strict=True))
    if backend not in ("reference", "cpu") and isinstance(kind, DeviceKind):
        index = kind.cuda_index(place)
        if index is not None:
            return _cuda().run_in_place(plan, operands, backend, kind, place, index)
    return kind.from_codes(_run_on_codes(plan, _host_codes(plan, operands, kind), backend), plan.out, place)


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
    codes: Operands[Codes] = Operands._make(None if array is None else kind.to_codes(array) for array in operands)
    for role, fmt, array in (("a", plan.arithmetic.a, codes.a), ("b", plan.arithmetic.b, codes.b)):
        if fmt.bits < 8 and array.max(initial=0) >> fmt.bits:
            raise ValueError(f"{role} holds bytes that are no {fmt} codes; unpack it to one value a byte")
    return codes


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
