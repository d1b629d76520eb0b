"""Other people's machines: `mmaemu.matmul` in a new process, through the real cuda-bindings, on libcuda.c."""

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from tests.support import ROOT

# The versions of CUDA and of PTX that each driver knows.
DRIVERS = {
    470: "11040 74",
    525: "12000 80",
    535: "12020 82",
    540: "12060 85",
    565: "12070 86",
    570: "12080 87",
    580: "13000 90",
}
# Architecture, the first CUDA whose driver knows the card, multiprocessors, shared memory, integrated, name.
CARDS = {
    "V100": "70 9000 80 98304 0 Tesla V100-SXM2-16GB",
    "A100": "80 11000 108 166912 0 NVIDIA A100-SXM4-80GB",
    "RTX 4090": "89 11080 128 101376 0 NVIDIA GeForce RTX 4090",
    "RTX 5090": "120 12080 170 101376 0 NVIDIA GeForce RTX 5090",
    "Orin": "87 11040 16 166912 1 Orin",
    "Thor": "110 13000 20 232448 1 NVIDIA Thor",
    "DRIVE Thor": "101 12080 20 232448 1 Thor",
    "GB10": "121 13000 48 101376 1 NVIDIA GB10",
}
_PROGRAM = """
import contextlib, sys
import numpy as np
import mmaemu
from mmaemu.cuda import CudaError, DeviceArray, SelfTestError, selftest

def require_nothing(*args, require_pass=selftest.require_pass):
    with contextlib.suppress(SelfTestError):  # the stand-in computes nothing
        require_pass(*args)

selftest.require_pass = require_nothing
for call in sys.argv[1:]:
    print("call")
    preset, fmt, backend = call.split()
    try:
        a = DeviceArray.from_numpy(mmaemu.quantize(np.ones((16, 64)), fmt))
        mmaemu.matmul(a, a.T, preset=preset, backend=backend)
    except CudaError as error:
        print("error", error)
"""


@dataclass
class Call:
    """What one call made the driver do, and the message of its `CudaError`."""

    loaded: set
    launched: list
    timed: bool
    error: str


def build_driver(folder, *flags):
    source, library = Path(__file__).with_name("libcuda.c"), folder / "libcuda.so.1"
    subprocess.run(["cc", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", *flags, source, "-o", library], check=True)
    return folder


def run_on(folder, card, driver, *calls, python=sys.executable, **variables):
    """Each call is "preset format backend"."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("MMAEMU_")}
    environment |= {
        "LD_LIBRARY_PATH": str(folder),
        "MMAEMU_CACHE_DIR": str(folder / "cache"),
        "STAND_IN_GPU": f"{DRIVERS[driver]} {CARDS[card]}",
    }
    command = [python, "-u", "-W", "error::RuntimeWarning", "-c", _PROGRAM, *calls]
    done = subprocess.run(command, cwd=ROOT, env=environment | variables, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    return [_read(log.splitlines()) for log in done.stdout.split("call\n")[1:]]


def _read(lines):
    def after(word):
        return [line.removeprefix(word) for line in lines if line.startswith(word)]

    return Call(set(after("load ")), after("launch "), "time" in lines, "".join(after("error ")))
