"""The `cpu` backend: vector kernels written from each instruction's parameters and compiled by LLVM at first use."""

from mmaemu.cpu.jit.target import CpuError
from mmaemu.runtime.cores import get_num_threads, set_num_threads

__all__ = ["CpuError", "get_num_threads", "set_num_threads"]
