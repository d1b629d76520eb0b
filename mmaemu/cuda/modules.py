"""From a source to a launchable function: a shipped fatbin, the disk cache, or NVRTC."""

import os
from dataclasses import dataclass
from typing import Any

from mmaemu.cuda import nvrtc, prebuilt
from mmaemu.cuda.driver import DeviceInfo, bindings, check, device_info
from mmaemu.cuda.errors import CudaError, NoCompilerError
from mmaemu.cuda.source import Source
from mmaemu.runtime import cache
from mmaemu.runtime.once import once

BUILD_VARIABLE = "MMAEMU_CUDA_BUILD"


@dataclass(frozen=True)
class Gpu:
    """A device, and the way its kernels are had: "fatbin", "nvrtc", or "" for a fatbin where there is one."""

    index: int
    build: str

    @classmethod
    def of(cls, index: int) -> "Gpu":
        build = os.environ.get(BUILD_VARIABLE, "")
        if build not in ("", "fatbin", "nvrtc"):
            raise ValueError(f"{BUILD_VARIABLE} must be 'fatbin' or 'nvrtc', or unset; got {build!r}")
        return cls(index, build)

    @property
    def device(self) -> DeviceInfo:
        return device_info(self.index)


@once
def function(source: Source, entry: str, gpu: Gpu) -> Any:
    """A handle that launches in any context on this GPU, with as much shared memory as it has."""
    cu = bindings()
    handle = check(cu.cuLibraryGetKernel(_library(source, gpu), entry.encode()))
    attribute = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    check(cu.cuKernelSetAttribute(attribute, gpu.device.shared_memory, handle, check(cu.cuDeviceGet(gpu.index))))
    return cu.CUfunction(int(handle))


@once
def _library(source: Source, gpu: Gpu) -> Any:
    return check(bindings().cuLibraryLoadData(image(source, gpu), [], [], 0, [], [], 0))


@once
def image(source: Source, gpu: Gpu) -> bytes:
    device = gpu.device
    if device.arch < 75:
        raise CudaError(f"the {device.name} is older than Turing (compute capability 7.5); pass backend='cpu'")
    if gpu.build != "nvrtc" and not device.is_tegra and (shipped := prebuilt.fatbin(source, device.arch)):
        return shipped
    if gpu.build == "fatbin":
        raise NoCompilerError(
            f"this {source.name} kernel is not prebuilt for the {device.name}; unset {BUILD_VARIABLE}"
        )
    compiler = nvrtc.compiler(device.arch, device.driver_version)
    key = f"image {source.digest} {device.arch} {device.driver_version} {compiler.version} {nvrtc.OPTIONS}"
    return cache.cached(key, lambda: compiler.image(source, device.arch, device.driver_version))
