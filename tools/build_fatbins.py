"""Rebuild fatbins/ with the pinned NVRTC, or check that it is up to date.

pip install -e ".[fatbins]" && python tools/build_fatbins.py
python tools/build_fatbins.py --check     (needs no compiler)
python tools/build_fatbins.py --report    (registers, spills and shared memory of each kernel)
"""

import argparse
import hashlib
import json
import re
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module, metadata
from itertools import product
from os import cpu_count
from pathlib import Path
from pkgutil import iter_modules
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

from mmaemu.cuda import kernels, nvrtc  # noqa: E402
from mmaemu.cuda.kernel import Kernel  # noqa: E402
from mmaemu.cuda.launch import Operation  # noqa: E402
from mmaemu.cuda.methods import METHODS, kernels_of  # noqa: E402
from mmaemu.cuda.source import Source, kernel_source  # noqa: E402
from mmaemu.hardware.chips import PRESETS  # noqa: E402
from mmaemu.runtime import cache  # noqa: E402

FOLDER = ROOT / "fatbins"
FORMAT_VERSION = 1
MOST_BYTES = 8_000_000
MOST_SPILLED = 8  # bytes: a value or two that is set aside for the epilogue
ARCHS = (75, 80, 86, 89, 90, 100, 120)
# CUDA 12 code loads on every driver from 525, and one version gives the same bytes on every machine.
COMPILER, COMPILER_VERSION = "nvidia-cuda-nvrtc-cu12", "12.9.86"


def shipped_kernels() -> dict[Kernel, list[int]]:
    """What the methods' records ask for, with the architectures that each kernel serves."""
    shipped = defaultdict(list)
    for method, arch in product(METHODS.values(), ARCHS):
        for preset, a, b in method.prebuilt:
            arithmetic = PRESETS[preset].arithmetic(a, b)
            assert arithmetic is not None
            if a.size > 1 and method.family != "native" and kernels_of("native", arithmetic, arch):
                continue  # this card has those bits already
            for tile in method.tiles(arithmetic, arch) if method.serves(arithmetic, arch) else ():
                shipped[Kernel(method, arithmetic, tile)].append(arch)
    return shipped


def shipped_operations() -> list[Operation]:
    modules = (import_module(f"{kernels.__name__}.{each.name}") for each in iter_modules(kernels.__path__))
    return [
        each for module in modules for each in vars(module).values() if isinstance(each, Operation) and each.prebuilt
    ]


def shipped_sources() -> dict[str, tuple[Source, list[int]]]:
    sources = {f"{operation.name}.fatbin": (operation.source, list(ARCHS)) for operation in shipped_operations()}
    for kernel, archs in shipped_kernels().items():
        sources[f"{label(kernel)}.fatbin"] = kernel_source(kernel), archs
    return sources


def label(kernel: Kernel) -> str:
    arithmetic, tile = kernel.arithmetic, kernel.tile
    sizes = f"{tile.m}x{tile.n}x{tile.depth}-{kernel.threads}"
    return f"{kernel.method}-{arithmetic.a}-{arithmetic.b}-block{arithmetic.step.block}-{sizes}"


def manifest(sources: dict[str, tuple[Source, list[int]]]) -> dict[str, Any]:
    """What the manifest must say of these sources and the files now in the folder."""
    entries = [
        {"file": name, "source": source.digest, "archs": archs, "sha256": _sha256(FOLDER / name)}
        for name, (source, archs) in sources.items()
    ]
    return {"format": FORMAT_VERSION, "nvrtc": COMPILER_VERSION, "options": list(nvrtc.OPTIONS), "fatbins": entries}


def _sha256(path: Path) -> str | None:
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.exists() else None


def check() -> None:
    sources = shipped_sources()
    present = {path.name: path.stat().st_size for path in FOLDER.glob("*.fatbin")}
    if present.keys() != sources.keys() or json.loads((FOLDER / "manifest.json").read_bytes()) != manifest(sources):
        sys.exit("fatbins/ is stale or damaged; run python tools/build_fatbins.py")
    if sum(present.values()) > MOST_BYTES:
        sys.exit(f"fatbins/ holds {sum(present.values())} bytes, over the limit of {MOST_BYTES}; ship fewer kernels")
    print(f"{len(present)} fatbins are up to date, {sum(present.values()) / 1e6:.2f} MB in all")


class PinnedNvrtc:
    """The one version that builds the fatbins, whichever others are installed."""

    def __init__(self) -> None:
        try:
            installed = metadata.distribution(COMPILER)
        except metadata.PackageNotFoundError:
            sys.exit(f'{COMPILER} is missing; run pip install -e ".[fatbins]"')
        if installed.version != COMPILER_VERSION:
            sys.exit(f'{COMPILER} must be version {COMPILER_VERSION}; run pip install -e ".[fatbins]"')
        library = nvrtc.wheel_library(12)
        assert library is not None
        self.nvrtc = nvrtc.Nvrtc(library)

    def compile(self, source: Source, arch: int) -> tuple[bytes, str]:
        """The cubin and the compiler's report, kept on disk so that a rebuild compiles only what has changed."""

        def report_then_cubin() -> bytes:
            cubin, report = self.nvrtc.compile(source, arch)
            return report.encode() + b"\0" + cubin

        key = f"pinned {source.digest} {COMPILER_VERSION} {nvrtc.options(source, arch)}"
        report, cubin = cache.cached(key, report_then_cubin).split(b"\0", 1)
        return cubin, report.decode()


def fatbin(compiler: PinnedNvrtc, source: Source, archs: list[int]) -> bytes:
    from cuda.bindings import nvfatbin

    options = ["-compress-all", "-compress-mode=speed"]
    handle = nvfatbin.create(options, len(options))
    for arch in archs:
        cubin, log = compiler.compile(source, arch)
        if _spilled(log) > MOST_SPILLED or "Performance Loss" in log:
            raise RuntimeError(f"a {source.name} kernel would be slow on sm_{arch}; see --report. NVRTC said:\n{log}")
        nvfatbin.add_cubin(handle, cubin, len(cubin), nvrtc.target(source, arch).removeprefix("sm_"), source.name)
    image = bytearray(nvfatbin.size(handle))
    nvfatbin.get(handle, image)
    nvfatbin.destroy(handle)
    return bytes(image)


def build() -> None:
    compiler, sources = PinnedNvrtc(), shipped_sources()
    stale = _stale(sources)
    with ThreadPoolExecutor(cpu_count()) as pool:
        images = list(pool.map(lambda name: fatbin(compiler, *sources[name]), stale))
    for path in FOLDER.glob("*.fatbin"):
        if path.name not in sources:
            path.unlink()
    for name, image in zip(stale, images, strict=True):
        (FOLDER / name).write_bytes(image)
    (FOLDER / "manifest.json").write_text(json.dumps(manifest(sources), indent=1) + "\n")
    check()


def _stale(sources: dict[str, tuple[Source, list[int]]]) -> list[str]:
    """The files that the manifest in the folder does not vouch for."""
    path, wanted = FOLDER / "manifest.json", manifest(sources)
    present = json.loads(path.read_bytes()) if path.exists() else {}
    same_compiler = present | {"fatbins": []} == wanted | {"fatbins": []}
    return [entry["file"] for entry in wanted["fatbins"] if not (same_compiler and entry in present["fatbins"])]


def report() -> None:
    compiler = PinnedNvrtc()
    print(f"{'registers (+ bytes spilled)':52}{'shared KB':>10}", *(f"{f'sm_{arch}':>9}" for arch in ARCHS))
    for kernel, archs in shipped_kernels().items():
        logs = {arch: compiler.compile(kernel_source(kernel), arch)[1] for arch in archs}
        cells = [_usage(logs[arch]) if arch in logs else "" for arch in ARCHS]
        shared = "/".join(str(kernel.shared_bytes(promotes) >> 10) for promotes in (False, True))
        print(f"{label(kernel):52}{shared:>10}", *(f"{cell:>9}" for cell in cells))


def _spilled(log: str) -> int:
    return sum(map(int, re.findall(r"(\d+) bytes spill stores", log)))


def _usage(log: str) -> str:
    spilled = _spilled(log)
    return re.findall(r"Used (\d+) registers", log)[0] + (f"+{spilled}" if spilled else "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for action in (check, report):
        parser.add_argument(f"--{action.__name__}", dest="action", action="store_const", const=action, default=build)
    parser.parse_args().action()


if __name__ == "__main__":
    main()
