"""Attention's kernels on a processor that this machine may not be."""

from mmaemu.arithmetic.formats import BF16, FP16
from mmaemu.arithmetic.softmax import Softmax
from mmaemu.cpu.attention import softmax, walk
from mmaemu.cpu.jit.compiler import object_code
from mmaemu.cpu.jit.target import Target

ELF_ARM64 = 183


def test_the_kernels_compile_for_arm64():
    arm, restarting = Target("aarch64-unknown-linux-gnu", "generic"), Softmax("stepwise", "warps", restarts=True)
    for function in (
        walk.write_walk(arm),
        softmax.write_start(arm),
        softmax.write_weigh(arm, restarting, FP16, "boolean"),
        softmax.write_finish(arm, restarting),
        softmax.write_combine(arm, BF16, 8),
    ):
        assert object_code(function, "kernel")[18] == ELF_ARM64
