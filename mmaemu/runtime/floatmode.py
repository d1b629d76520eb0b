"""The thread's floating-point mode: results must not depend on a caller's flush-to-zero or rounding direction."""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

# Variables, so that Python computes with them at each call. The hex form is read exactly in any mode.
_SMALLEST_NORMAL = float.fromhex("0x1p-1022")
_NEGLIGIBLE = float.fromhex("0x1p-60")

_ROOM_FOR_FENV_T = 128  # bytes; x86-64 has the largest, of 32


def is_default() -> bool:
    """Whether this thread rounds to nearest and keeps subnormals."""
    return 1.0 + _NEGLIGIBLE == 1.0 - _NEGLIGIBLE and _SMALLEST_NORMAL / 2 * 2 == _SMALLEST_NORMAL


@contextmanager
def ieee_defaults() -> Iterator[None]:
    """Round to nearest and keep subnormals within the block, then put the caller's mode back."""
    if is_default():
        yield
        return
    library, default = _c_library()
    callers = ctypes.create_string_buffer(_ROOM_FOR_FENV_T)
    library.fegetenv(callers)
    try:
        library.fesetenv(default)
        if not is_default():
            raise RuntimeError("this thread's floating-point mode cannot be reset; turn off flush-to-zero first")
        yield
    finally:
        library.fesetenv(callers)


@cache
def _c_library() -> tuple[ctypes.CDLL, Any]:
    """The library that holds <fenv.h>, and its FE_DFL_ENV, which is a macro and so has to be spelled out."""
    if sys.platform == "win32":
        return ctypes.CDLL("ucrtbase"), (ctypes.c_ulong * 2)(0x3F00003F if "AMD64" in sys.version else 0x3F, 0)
    if sys.platform == "darwin":
        library = ctypes.CDLL(None)
        return library, ctypes.byref(ctypes.c_char.in_dll(library, "_FE_DFL_ENV"))
    return ctypes.CDLL("libm.so.6"), ctypes.c_void_p(-1)
