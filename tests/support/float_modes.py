"""Floating-point modes that a caller may have left its thread in."""

import ctypes
import ctypes.util
import platform
from contextlib import contextmanager

import pytest


@contextmanager
def flush_to_zero():
    torch = pytest.importorskip("torch")
    if not torch.set_flush_denormal(True):
        pytest.skip("this CPU cannot flush subnormals")
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


@contextmanager
def rounding_upward():
    upward = {"x86_64": 0x800, "aarch64": 0x400000, "arm64": 0x400000}.get(platform.machine())
    if upward is None:
        pytest.skip("FE_UPWARD is not known for this machine")
    libm = ctypes.CDLL(ctypes.util.find_library("m"))
    libm.fesetround(upward)
    try:
        yield
    finally:
        libm.fesetround(0)
