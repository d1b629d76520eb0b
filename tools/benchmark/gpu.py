"""Device 0 as an instrument: CUDA events, free memory, and NVML's clock and throttle reasons."""

import warnings
from collections.abc import Callable
from typing import Any

from mmaemu.cuda import device_info
from mmaemu.cuda.driver import bindings, check, elapsed_ms

# NVML's nvmlClocksEventReason bits, without 0x1 (idle).
_THROTTLES = {
    0x2: "application clocks",
    0x4: "power cap",
    0x8: "hardware slowdown",
    0x10: "sync boost",
    0x20: "thermal (software)",
    0x40: "thermal (hardware)",
    0x80: "power brake",
    0x100: "display clocks",
}


class Gpu:
    def __init__(self) -> None:
        self.info = device_info()
        self.cu = cu = bindings()
        device = check(cu.cuDeviceGet(0))
        self.context = check(cu.cuDevicePrimaryCtxRetain(device))
        check(cu.cuCtxSetCurrent(self.context))
        self.events = [check(cu.cuEventCreate(0)) for _ in range(2)]
        self.nvml: Any = None
        try:
            import pynvml

            pynvml.nvmlInit()
            bus = check(cu.cuDeviceGetPCIBusId(32, device)).split(b"\0")[0]
            self.handle = pynvml.nvmlDeviceGetHandleByPciBusId(bus)
            self.nvml = pynvml
            self.clock()
        except Exception as error:  # NVML's own error class may be what failed to import
            self.nvml = None
            warnings.warn(f"clocks will not be reported: nvidia-ml-py gave {error!r}", stacklevel=1)

    def seconds(self, work: Callable[[], Any]) -> float:
        start, end = self.events
        self.synchronize()
        check(self.cu.cuEventRecord(start, 0))
        work()
        check(self.cu.cuEventRecord(end, 0))
        check(self.cu.cuEventSynchronize(end))
        return elapsed_ms(start, end) / 1e3

    def synchronize(self) -> None:
        check(self.cu.cuCtxSetCurrent(self.context))
        check(self.cu.cuCtxSynchronize())

    def free_bytes(self) -> int:
        return check(self.cu.cuMemGetInfo())[0]

    def clock(self) -> tuple[int, list[str]] | None:
        """The SM clock in MHz, and what is holding it down."""
        if self.nvml is None:
            return None
        reasons = self.nvml.nvmlDeviceGetCurrentClocksEventReasons(self.handle)
        megahertz = self.nvml.nvmlDeviceGetClockInfo(self.handle, self.nvml.NVML_CLOCK_SM)
        return megahertz, [name for bit, name in _THROTTLES.items() if reasons & bit]

    def driver(self) -> str:
        version = self.info.driver_version
        cuda = f"CUDA {version // 1000}.{version % 1000 // 10}"
        return f"{self.nvml.nvmlSystemGetDriverVersion()} ({cuda})" if self.nvml else cuda
