"""Attention on a GPU: one kernel where the device has the instruction, and otherwise matmul's kernels, tile by tile."""

from mmaemu.cuda.attention.backend import run_from_host, run_in_place

__all__ = ["run_from_host", "run_in_place"]
