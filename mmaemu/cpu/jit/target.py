"""The processor that kernels are compiled for."""

import os
from dataclasses import dataclass, field
from functools import cache

# What MMAEMU_CPU_TARGET can name on x86-64: LLVM's name for the level, and the features that kernels ask about.
X86_LEVELS = {
    "sse4": ("x86-64-v2", ("sse4.2",)),
    "avx2": ("x86-64-v3", ("avx2", "fma", "f16c")),
    "avx512": ("x86-64-v4", ("avx2", "fma", "f16c", "avx512f", "avx512bw", "avx512dq", "avx512vl")),
}


class CpuError(RuntimeError):
    """The compiled kernels cannot run on this machine."""


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: str = field(default="", repr=False)

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def vector_bytes(self) -> int:
        return 64 if self.has("avx512bw") else 32 if self.has("avx2") else 16

    @property
    def registers(self) -> int:
        return 32 if self.is_arm or self.has("avx512bw") else 16

    @property
    def has_fma(self) -> bool:
        return self.is_arm or self.has("fma")

    @property
    def converts_fp16(self) -> bool:
        return self.is_arm or self.has("f16c")

    def has(self, feature: str) -> bool:
        return f"+{feature}," in f"{self.features},"


@cache
def host_target() -> Target:
    """This machine's processor, or the lower x86-64 level that MMAEMU_CPU_TARGET names."""
    level = os.environ.get("MMAEMU_CPU_TARGET")
    return x86_level(level) if level else native_target()


@cache
def native_target() -> Target:
    from llvmlite import binding

    triple = binding.get_process_triple()
    if not triple.startswith(("x86_64", "aarch64", "arm64")):
        raise CpuError(f"mmaemu compiles for x86-64 and ARM64, not {triple}; use backend='reference'")
    try:
        features = binding.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot list them on Apple's processors, whose name implies them
        features = ""
    return Target(triple, binding.get_host_cpu_name(), features)


def x86_level(level: str) -> Target:
    native = native_target()
    usable = [name for name, (_, features) in X86_LEVELS.items() if all(map(native.has, features))]
    if level not in usable:
        raise ValueError(f"MMAEMU_CPU_TARGET is {level!r}, but this processor runs only {usable}; change or unset it")
    cpu, features = X86_LEVELS[level]
    return Target(native.triple, cpu, ",".join(f"+{feature}" for feature in features))
