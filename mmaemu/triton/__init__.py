"""A card's arithmetic inside Triton's interpreter. `mmaemu.emulate` loads this when the interpreter is in use."""

from mmaemu.triton.hooks import install

__all__ = ["install"]
