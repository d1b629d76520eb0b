"""Compiling a source with NVRTC, which needs no GPU, driver or toolkit.

A driver loads only the machine code of its own major version of CUDA, or an older one. `cuda.bindings.nvrtc` takes the
newest NVRTC whatever the driver, so the library is chosen and called here. Where every NVRTC is newer than the driver,
the driver gets PTX to assemble itself. NVRTC 12 cannot simply be installed for everyone: a CUDA 13 torch may then
preload it in place of its own, and fail to compile.
"""

import ctypes
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path

from mmaemu.cuda.errors import CudaError, NoCompilerError
from mmaemu.cuda.source import Source

OPTIONS = ("--std=c++17", "--fmad=false", "--diag-suppress=177", "--device-as-default-execution-space")
_WHEELS = {13: "nvidia-cuda-nvrtc", 12: "nvidia-cuda-nvrtc-cu12"}
_ANY_DRIVER = 99000


def target(source: Source, arch: int) -> str:
    return f"sm_{arch}{'a' * source.exact_arch}"


def options(source: Source, arch: int) -> list[bytes]:
    return [each.encode() for each in (*OPTIONS, f"-arch={target(source, arch)}", "--ptxas-options=-v")]


class Nvrtc:
    """One copy of the library. Those of two major versions can be loaded side by side."""

    def __init__(self, path: Path) -> None:
        # NVRTC opens its builtins by name, and some builds do not look in their own folder.
        for pattern in ("libnvrtc-builtins.so.*", "nvrtc-builtins64_*.dll"):
            for builtins in path.parent.glob(pattern):
                ctypes.CDLL(str(builtins))
        self._library = ctypes.CDLL(str(path))
        major, minor, count = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
        self._library.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
        self._library.nvrtcGetNumSupportedArchs(ctypes.byref(count))
        archs = (ctypes.c_int * count.value)()
        self._library.nvrtcGetSupportedArchs(archs)
        self.version, self.archs = (major.value, minor.value), frozenset(archs)

    def __str__(self) -> str:
        return "NVRTC {}.{}".format(*self.version)

    def image(self, source: Source, arch: int, driver_version: int) -> bytes:
        """What a driver of this version can load: machine code, or else PTX."""
        major, minor = driver_version // 1000, driver_version % 1000 // 10
        if self.version[0] <= major:
            return self.compile(source, arch)[0]
        ptx, _ = self._build(
            source, arch, [each.replace(b"=sm_", b"=compute_") for each in options(source, arch)], "PTX"
        )
        # PTX only gains instructions, and the driver refuses any that the stated version lacks. CUDA 12.6 brought none.
        known = major - 4, minor - (major == 12 and minor >= 6)
        return re.sub(rb"\.version \S+", b".version %d.%d" % known, ptx, count=1)

    def compile(self, source: Source, arch: int) -> tuple[bytes, str]:
        """The machine code for one architecture, and the compiler's report of its registers and spills."""
        return self._build(source, arch, options(source, arch), "CUBIN")

    def _build(self, source: Source, arch: int, chosen: list[bytes], product: str) -> tuple[bytes, str]:
        program, name = ctypes.c_void_p(), f"{source.name}.cu".encode()
        self._library.nvrtcCreateProgram(ctypes.byref(program), source.text.encode(), name, 0, None, None)
        try:
            failed = self._library.nvrtcCompileProgram(program, len(chosen), (ctypes.c_char_p * len(chosen))(*chosen))
            report = self._fetch(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
            if failed:
                raise CudaError(
                    f"{self} could not build the {source.name} kernel for sm_{arch}; "
                    f"pass backend='cpu', and please report this. It said:\n{report}"
                )
            return self._fetch(program, product), report
        finally:
            self._library.nvrtcDestroyProgram(ctypes.byref(program))

    def _fetch(self, program: ctypes.c_void_p, what: str) -> bytes:
        size = ctypes.c_size_t()
        self._library[f"nvrtcGet{what}Size"](program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        self._library[f"nvrtcGet{what}"](program, buffer)
        return buffer.raw


@cache
def compiler(arch: int | None = None, driver_version: int = _ANY_DRIVER) -> Nvrtc:
    """An NVRTC that knows this architecture: if possible, the newest whose machine code this driver loads."""
    newest, too_new, faults = driver_version // 1000, [], []
    for path in _candidates(newest):
        try:
            found = _load(path)
        except OSError as error:
            faults.append(f"{path.name} does not load ({error})")
            continue
        if arch is not None and arch not in found.archs:
            faults.append(f"{found} does not know sm_{arch}")
        elif found.version[0] > newest:
            too_new.append(found)
        else:
            return found
    if too_new:
        return too_new[0]
    cause = " and ".join(dict.fromkeys(faults)) or "no NVRTC was found"
    raise NoCompilerError(
        f"this kernel is not prebuilt, and {cause}; "
        f"run `pip install --upgrade {_WHEELS[13 if newest >= 13 else 12]}`, or pass backend='cpu'"
    )


def version() -> tuple[int, int]:
    return compiler().version


def compile_cubin(source: Source, arch: int) -> tuple[bytes, str]:
    """For a test or a tool, where no driver is to load the code."""
    return compiler(arch).compile(source, arch)


def wheel_library(major: int) -> Path | None:
    """The library of NVIDIA's wheel for this major version of CUDA, if that is installed."""
    with suppress(metadata.PackageNotFoundError):
        for file in metadata.files(_WHEELS[major]) or ():
            if file.name in (f"libnvrtc.so.{major}", f"nvrtc64_{major}0_0.dll"):
                return Path(file.locate())
    return None


def _candidates(newest: int) -> Iterator[Path]:
    """The wheels that suit the driver, then the NVRTC of conda, a CUDA toolkit or JetPack, then the other wheels."""
    yield from filter(None, (wheel_library(major) for major in _WHEELS if major <= newest))
    with suppress(ImportError, RuntimeError):
        from cuda.pathfinder import load_nvidia_dynamic_lib

        yield Path(str(load_nvidia_dynamic_lib("nvrtc").abs_path))
    yield from filter(None, (wheel_library(major) for major in _WHEELS if major > newest))


_load = cache(Nvrtc)
