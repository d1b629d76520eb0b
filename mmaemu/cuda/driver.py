"""The CUDA driver, with its failures as exceptions that name the remedy."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

from mmaemu.cuda.errors import CudaError, NoCompilerError, OutOfMemoryError

_USE_THE_CPU = "pass backend='cpu' or backend='reference' for the same bits without a GPU"
_OLDEST_DRIVER = 12000  # version 525


@dataclass(frozen=True)
class DeviceInfo:
    index: int
    name: str
    arch: int  # 90 for compute capability 9.0
    multiprocessors: int
    shared_memory: int  # the most bytes that one thread block can have
    driver_version: int  # 13000 for CUDA 13.0
    has_memory_pools: bool
    integrated: bool = False

    @property
    def is_tegra(self) -> bool:
        """Jetson and its kin, where NVIDIA does not support machine code that was built for a desktop card."""
        return self.integrated or self.arch in (87, 101, 110)


@cache
def bindings() -> Any:
    """`cuda.bindings.driver`, initialised."""
    try:
        from cuda.bindings import driver
    except ImportError as error:
        raise CudaError(f"cuda-bindings is not installed; install it, or {_USE_THE_CPU}") from error
    try:
        (status,) = driver.cuInit(0)
    except RuntimeError as error:
        # cuda-bindings reports an older driver as it does a missing one.
        raise CudaError(
            f"no NVIDIA driver of version 525 or later was found; install one, or {_USE_THE_CPU}"
        ) from error
    if status:
        knows_blackwell = (driver.cuDriverGetVersion()[1] or 0) >= 12080
        update = (
            "" if knows_blackwell else "for an RTX 50 or another Blackwell card, update it to version 570, or else "
        )
        raise CudaError(f"the NVIDIA driver found no usable GPU ({status.name}); {update}{_USE_THE_CPU}")
    if driver.cuDriverGetVersion()[1] < _OLDEST_DRIVER:
        raise CudaError(f"the NVIDIA driver is older than version 525; update it, or {_USE_THE_CPU}")
    return driver


def check(returned: tuple[Any, ...]) -> Any:
    """The value that a driver call returned beside its status."""
    status = returned[0]
    if not status:
        return returned[1] if len(returned) == 2 else returned[1:]
    if status.name == "CUDA_ERROR_OUT_OF_MEMORY":
        raise OutOfMemoryError(f"the GPU is out of memory; free some, multiply in pieces, or {_USE_THE_CPU}")
    if "_PTX" in status.name or "_JIT_" in status.name:
        raise NoCompilerError(
            f"this kernel is not prebuilt, and the driver is too old for the installed NVRTC ({status.name}); "
            f"run `pip install --upgrade nvidia-cuda-nvrtc-cu12`, update the driver to version 580, or {_USE_THE_CPU}"
        )
    raise CudaError(f"the CUDA driver failed with {status.name}; {_USE_THE_CPU}")


@cache
def device_info(index: int = 0) -> DeviceInfo:
    """Describe a device, or raise `CudaError` with the reason why there is none."""
    cu = bindings()
    device = check(cu.cuDeviceGet(index))

    def attribute(name: str) -> int:
        return check(cu.cuDeviceGetAttribute(getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), device))

    return DeviceInfo(
        index=index,
        name=check(cu.cuDeviceGetName(256, device)).split(b"\0")[0].decode(),
        arch=10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR"),
        multiprocessors=attribute("MULTIPROCESSOR_COUNT"),
        shared_memory=attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        driver_version=check(cu.cuDriverGetVersion()),
        has_memory_pools=bool(attribute("MEMORY_POOLS_SUPPORTED")),
        integrated=bool(attribute("INTEGRATED")),
    )


def current_index() -> int | None:
    """The device of this thread's current context, if it has one."""
    cu = bindings()
    return int(check(cu.cuCtxGetDevice())) if int(cu.cuCtxGetCurrent()[1]) else None


@contextmanager
def on_device(index: int) -> Iterator[None]:
    """Work in the caller's context if that is on this device, else in its primary one, as the CUDA runtime does."""
    if current_index() == index:
        yield
        return
    cu = bindings()
    check(cu.cuCtxPushCurrent(primary_context(index)))
    try:
        yield
    finally:
        cu.cuCtxPopCurrent()


def make_wait(index: int, ours: int, theirs: int) -> None:
    """Hold back what is queued on their stream from now on, until what is already queued on ours is done."""
    cu = bindings()
    with on_device(index):
        event = check(cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING))
        check(cu.cuEventRecord(event, ours))
        check(cu.cuStreamWaitEvent(theirs, event, 0))
        check(cu.cuEventDestroy(event))


def elapsed_ms(start_event: Any, stop_event: Any) -> float:
    """The time between two finished events.

    cuda-bindings' own `cuEventElapsedTime` wants that function's second version, which drivers before 570 lack.
    """
    cu, milliseconds = bindings(), ctypes.c_float()
    address, _ = check(cu.cuGetProcAddress(b"cuEventElapsedTime", _OLDEST_DRIVER, 0))
    first_version = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 3)(int(address))
    status = first_version(ctypes.byref(milliseconds), int(start_event), int(stop_event))
    return check((cu.CUresult(status), milliseconds.value))


class _Stream(int):
    """A stream's handle. The stream lives for as long as anything holds it, such as memory to be freed on it."""

    def __del__(self) -> None:
        bindings().cuStreamDestroy(int(self))


@contextmanager
def private_stream() -> Iterator[int]:
    """A stream that neither waits for the caller's work nor disturbs a graph that the caller is capturing."""
    cu = bindings()
    callers_mode = check(cu.cuThreadExchangeStreamCaptureMode(cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
    try:
        yield _Stream(check(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING)))
    finally:
        cu.cuThreadExchangeStreamCaptureMode(callers_mode)


@cache
def primary_context(index: int) -> Any:
    cu = bindings()
    return check(cu.cuDevicePrimaryCtxRetain(check(cu.cuDeviceGet(index))))
