"""The `reference` backend: each operation in plain NumPy. Every kernel is checked against it."""

from mmaemu.reference.matmul import run

__all__ = ["run"]
