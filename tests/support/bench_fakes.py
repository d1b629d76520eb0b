"""A pretend GPU for the benchmark's tests: a driver, NVML, and CUDA backends that compute on the host."""

import sys
import time
from types import SimpleNamespace

import mmaemu.cuda.attention
from benchmark import gpu, runner
from benchmark.calls import example_array
from mmaemu import reference
from mmaemu.reference import attention


class Driver:
    def __getattr__(self, name):
        return lambda *arguments: (0, 0)

    def cuEventCreate(self, flags):
        return 0, SimpleNamespace()

    def cuEventRecord(self, event, stream):
        event.time = time.perf_counter()
        return (0,)

    def cuMemGetInfo(self):
        return 0, 1 << 30, 1 << 31

    def cuDeviceGetPCIBusId(self, length, device):
        return 0, b"0000:00:01.0\0   "


DEVICE = SimpleNamespace(name="Pretend GPU", multiprocessors=100, driver_version=12080)
NVML = SimpleNamespace(
    NVML_CLOCK_SM=1,
    nvmlInit=lambda: None,
    nvmlDeviceGetHandleByPciBusId={b"0000:00:01.0": "handle"}.__getitem__,
    nvmlDeviceGetClockInfo=lambda handle, clock: 1500,
    nvmlDeviceGetCurrentClocksEventReasons=lambda handle: 0x5,
    nvmlSystemGetDriverVersion=lambda: "1.2.3",
)


def pretend_gpu(monkeypatch, arrays="numpy"):
    """Returns a dict from kernel family to a function that is given, and may spoil, that kernel's result codes."""
    faults = {}

    def run_from_host(plan, codes, backend):
        result = reference.run(plan, codes)
        faults.get(backend, id)(result)
        return result

    monkeypatch.setattr(gpu, "bindings", Driver)
    monkeypatch.setattr(gpu, "elapsed_ms", lambda start, end: 1e3 * (end.time - start.time))
    monkeypatch.setattr(gpu, "device_info", lambda: DEVICE)
    monkeypatch.setitem(sys.modules, "pynvml", NVML)
    monkeypatch.setattr(mmaemu.cuda, "run_from_host", run_from_host)
    monkeypatch.setattr(mmaemu.cuda.attention, "run_from_host", lambda plan, codes, backend: attention.run(plan, codes))
    monkeypatch.setattr(mmaemu.cuda, "families", lambda arithmetic: ("plain", "fma", "tensor"))
    monkeypatch.setattr(runner, "example_array", lambda held, _: example_array(arrays if held == "device" else held))
    return faults
