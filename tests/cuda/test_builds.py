"""Where kernels come from: the fatbins, NVRTC and its cache. No GPU is needed."""

import json
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata

import pytest

from mmaemu.cuda import CudaError, DeviceInfo, NoCompilerError, modules, nvrtc, prebuilt
from mmaemu.cuda.kernels.quantize import QUANTIZE
from mmaemu.cuda.methods import kernels_of
from mmaemu.cuda.source import Source, kernel_source
from mmaemu.runtime import cache
from tests.support import ROOT
from tests.support.instructions import instruction

TINY = Source("tiny", 'extern "C" __global__ void matmul(int* x) { *x = 1; }')


@pytest.fixture
def compiler():
    try:
        nvrtc.version()
    except NoCompilerError as error:
        pytest.skip(str(error))


@pytest.fixture
def image(monkeypatch, tmp_path):
    """A source's code for a described device, past the process's own memory of it."""
    monkeypatch.setenv("MMAEMU_CACHE_DIR", str(tmp_path / "cache"))

    def image(source, arch=90, build=""):
        monkeypatch.setattr(modules, "device_info", lambda index: DeviceInfo(0, "card", arch, 1, 0, 13000, True))
        return modules.image.__wrapped__(source, modules.Gpu(0, build))

    return image


@pytest.fixture
def own_fatbins(monkeypatch, tmp_path):
    for name in ("manifest.json", "quantize.fatbin"):
        shutil.copy(ROOT / "fatbins" / name, tmp_path)
    monkeypatch.setattr(prebuilt, "folder", lambda: tmp_path)
    prebuilt.entries.cache_clear()
    yield tmp_path
    prebuilt.entries.cache_clear()


def test_the_fatbins_are_those_of_todays_sources():
    checked = subprocess.run(
        [sys.executable, ROOT / "tools/build_fatbins.py", "--check"], capture_output=True, text=True
    )
    assert checked.returncode == 0, checked.stderr


@pytest.mark.parametrize("arch", [75, 80, 86, 89, 90, 100, 103, 120, 121])
@pytest.mark.parametrize("family", ["plain", "fma", "tensor"])
@pytest.mark.parametrize("preset", ["hopper", "ada"])
def test_e4m3_needs_no_compiler_on_any_card(image, preset, family, arch):
    for kernel in kernels_of(family, instruction(preset, "e4m3").arithmetic, arch):
        assert image(kernel_source(kernel), arch, "fatbin")[:4] == b"\x50\xed\x55\xba"


@pytest.mark.parametrize("arch", [80, 86, 89])
@pytest.mark.parametrize("family", ["plain", "wide"])
def test_hoppers_bf16_needs_no_compiler_on_ampere_and_ada(image, family, arch):
    kernels = kernels_of(family, instruction("hopper", "bf16").arithmetic, arch)
    assert {image(kernel_source(kernel), arch, "fatbin")[:4] for kernel in kernels} == {b"\x50\xed\x55\xba"}


@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: data[:99] + b"?" + data[100:], None])
def test_a_damaged_fatbin_is_refused_with_the_remedy(image, own_fatbins, damage):
    path = own_fatbins / "quantize.fatbin"
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    with pytest.raises(CudaError, match=r"quantize\.fatbin.*reinstall mmaemu"):
        image(QUANTIZE.source)


@pytest.mark.parametrize("text", ["", "[]", json.dumps({"fatbins": [{}]})])
def test_a_damaged_manifest_is_refused_with_the_remedy(image, own_fatbins, text):
    (own_fatbins / "manifest.json").write_text(text)
    with pytest.raises(CudaError, match=r"manifest.*reinstall mmaemu"):
        image(QUANTIZE.source)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"arch": 70}, "older than Turing"), ({"build": "fatbin"}, "not prebuilt")],
)
def test_a_kernel_that_cannot_be_had_says_why(image, options, message):
    with pytest.raises(CudaError, match=message):
        image(TINY, **options)


@pytest.mark.usefixtures("compiler")
def test_a_failed_compile_quotes_the_compiler():
    with pytest.raises(CudaError, match=r'(?s)NVRTC 1\d\.\d+ could not build the broken kernel.*"y" is undefined'):
        nvrtc.compile_cubin(Source("broken", "int x = y;"), 90)


@pytest.mark.usefixtures("compiler")
def test_the_cache_spares_a_compile_and_repairs_itself(image, monkeypatch):
    compiles, compile_cubin = [], nvrtc.Nvrtc.compile
    monkeypatch.setattr(nvrtc.Nvrtc, "compile", lambda *args: compiles.append(args) or compile_cubin(*args))
    cubin = image(TINY)
    assert (image(TINY), len(compiles)) == (cubin, 1)
    (entry,) = cache.cache_folder().iterdir()
    entry.write_bytes(entry.read_bytes()[:-1])
    assert (image(TINY), image(TINY), len(compiles)) == (cubin, cubin, 2)


def test_readers_never_see_a_half_written_entry(monkeypatch, tmp_path):
    monkeypatch.setenv("MMAEMU_CACHE_DIR", str(tmp_path))
    payloads = [bytes([value]) * 100_000 for value in range(40)]
    with ThreadPoolExecutor(8) as pool:
        seen = list(pool.map(lambda payload: cache.store("key", payload) or cache.load("key"), payloads))
    assert set(seen) <= set(payloads)
    assert len(list(tmp_path.iterdir())) == 1


def test_an_unwritable_cache_costs_only_time(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("MMAEMU_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert cache.cached("key", lambda: b"built") == b"built"


@pytest.mark.usefixtures("compiler")
@pytest.mark.parametrize(
    ("family", "arch", "spec"),
    [
        ("tensor", 80, ("hopper", "e5m2", "e4m3")),
        ("fma", 86, ("ada", "e5m2")),
        ("native", 75, ("turing", "fp16", "fp16", "fp16")),
        ("native", 80, ("ampere", "tf32")),
        ("native", 89, ("ada", "e5m2", "e4m3", "fp16")),
        ("native", 100, ("blackwell", "bf16")),
        ("native", 120, ("rtx-blackwell", "e2m1", "e3m2")),
        ("wide", 120, ("ampere", "tf32")),
        ("wide", 80, ("blackwell", "e2m1", "e2m1", "fp32", "e8m0", 32)),
        ("plain", 89, ("hopper", "fp16")),
        ("plain", 120, ("cdna3", "e4m3fnuz")),
        ("plain", 80, ("blackwell", "e2m1", "e2m1", "fp32", "ue4m3", 16)),
    ],
    ids=str,
)
def test_kernels_that_are_not_shipped_compile_for_other_cards(family, arch, spec):
    smallest = kernels_of(family, instruction(*spec).arithmetic, arch)[-1]
    cubin, report = nvrtc.compile_cubin(kernel_source(smallest), arch)
    assert cubin.startswith(b"\x7fELF")
    assert re.search(r"Used \d+ registers", report)


@pytest.mark.parametrize(
    ("family", "arch", "spec"),
    [
        ("plain", 89, ("hopper", "bf16")),
        ("fma", 86, ("ada", "e5m2")),
        ("tensor", 80, ("hopper", "e5m2")),
        ("wide", 90, ("ampere", "bf16")),
        ("native", 80, ("ampere", "bf16")),
        ("native", 90, ("hopper", "tf32")),
    ],
    ids=str,
)
def test_the_assembler_of_driver_535_takes_the_ptx_of_a_newer_nvrtc(tmp_path, family, arch, spec):
    assembler = next(metadata.distributions(name="nvidia-cuda-nvcc-cu12"), None)
    if not (assembler and assembler.version.startswith("12.2.") and nvrtc.wheel_library(13)):
        pytest.skip("needs nvidia-cuda-nvcc-cu12 12.2, whose ptxas is that of driver 535, and nvidia-cuda-nvrtc")
    source = kernel_source(kernels_of(family, instruction(*spec).arithmetic, arch)[-1])
    (tmp_path / "kernel.ptx").write_bytes(nvrtc.compiler(arch).image(source, arch, 12020).rstrip(b"\0"))
    ptxas = assembler.locate_file("nvidia/cuda_nvcc/bin/ptxas")
    subprocess.run([ptxas, "-arch", nvrtc.target(source, arch), "kernel.ptx"], cwd=tmp_path, check=True)


@pytest.mark.parametrize("backend", ["cuda", "ht", "plain"])
def test_without_a_gpu_a_cuda_backend_raises_and_names_the_cpu(backend):
    hidden = (
        "import os; os.environ['CUDA_VISIBLE_DEVICES'] = ''; import mmaemu, numpy; "
        f"a = mmaemu.quantize(numpy.ones((2, 2)), 'e4m3'); mmaemu.matmul(a, a, backend={backend!r})"
    )
    stderr = subprocess.run([sys.executable, "-c", hidden], capture_output=True, text=True, cwd=ROOT).stderr
    assert re.search(r"CudaError: .*backend='cpu'", stderr.splitlines()[-1])


def test_a_misspelt_build_variable_is_refused(monkeypatch):
    monkeypatch.setenv("MMAEMU_CUDA_BUILD", "ptx")
    with pytest.raises(ValueError, match="'fatbin' or 'nvrtc'"):
        modules.Gpu.of(0)
