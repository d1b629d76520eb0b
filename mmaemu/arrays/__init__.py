"""Adapters between users' arrays and codes. A library is touched only after its user has imported it."""

import sys
from collections.abc import Iterable
from importlib import import_module
from operator import attrgetter
from typing import Any

from mmaemu.arrays.kind import Kind

_LIBRARIES = {"numpy": "ndarray generic", "torch": "Tensor", "cupy": "ndarray", "jax": "Array core.Tracer"}
_kinds: dict[type, Kind] = {}


def register(array_type: type, kind: Kind) -> None:
    _kinds[array_type] = kind


def kind_of(array: Any, role: str = "an operand") -> Kind:
    kind = _kinds.get(type(array))
    if kind is None:
        library = next((name for name in _LIBRARIES if isinstance(array, _types(name))), None)
        if library is None:
            raise TypeError(
                f"{role} must be a NumPy, torch, CuPy or JAX array, not {type(array).__name__}; "
                "make one with a dtype that names the format, such as np.array(x, ml_dtypes.float8_e4m3fn)"
            )
        kind = _kinds[type(array)] = import_module(f"mmaemu.arrays.{library}_kind").KIND
    return kind


def common_home(named: Iterable[tuple[str, Any]]) -> tuple[Kind, Any]:
    """The one library and the one device that all these arrays share. None stands for an absent array."""
    pairs = iter(named)
    first_role, first = next(pairs)
    kind = kind_of(first, first_role)
    place = kind.place(first)
    for role, array in pairs:
        if array is None:
            continue
        if type(array) is not type(first) and (other := kind_of(array, role)) is not kind:
            raise TypeError(f"{first_role} is a {kind.name} array but {role} is a {other.name} array; convert one")
        if (elsewhere := kind.place(array)) != place:
            raise ValueError(f"{first_role} is on device {place} but {role} is on {elsewhere}; move them to one device")
    return kind, place


def _types(library: str) -> tuple[type, ...]:
    """None while the library is absent, or another thread is still importing it."""
    try:
        return tuple(attrgetter(name)(sys.modules.get(library)) for name in _LIBRARIES[library].split())
    except AttributeError:
        return ()
