"""Attention on the CPU: matmul's kernel for both products, and the softmax's formulas between them."""

from mmaemu.cpu.attention.preparation import run

__all__ = ["run"]
