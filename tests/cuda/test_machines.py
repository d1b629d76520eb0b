"""Which code loads, which kernel is chosen and what each error says, on cards and drivers that CI does not have."""

import os
import re
import shutil
import sys
import venv
from ctypes.util import find_library
from functools import cache, partial
from importlib import metadata
from pathlib import Path

import pytest

from tests.support.machines import build_driver, run_on

NVRTC = {12: "nvidia-cuda-nvrtc-cu12", 13: "nvidia-cuda-nvrtc"}
pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="the stand-in driver is for Linux"),
    pytest.mark.skipif(not shutil.which("cc"), reason="the stand-in driver needs a C compiler"),
]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """All share one cache, as a cluster's machines share a home folder."""
    return partial(run_on, build_driver(tmp_path_factory.mktemp("driver")))


@pytest.fixture(scope="module")
def with_nvrtc(tmp_path_factory):
    """A Python that has just these of the NVRTC wheels, and all else of this one. A default install has 13."""
    if find_library("nvrtc") or {"CONDA_PREFIX", "CUDA_HOME", "CUDA_PATH"} & set(os.environ):
        pytest.skip("this machine may have an NVRTC beside pip's")

    @cache
    def python(*majors):
        site = Path(metadata.distribution("cuda-bindings").locate_file(""))
        links = {entry.name: entry for entry in site.iterdir() if not entry.name.startswith("nvidia")}
        try:
            links |= {file: file.locate() for major in majors for file in metadata.files(NVRTC[major])}
        except metadata.PackageNotFoundError as error:
            pytest.skip(f"needs {error.name}")
        folder = tmp_path_factory.mktemp("python")
        venv.create(folder, symlinks=True)
        own = next(folder.glob("lib/*/site-packages"))
        for name, target in links.items():
            (own / name).parent.mkdir(parents=True, exist_ok=True)
            (own / name).symlink_to(target)
        return folder / "bin" / "python"

    return python


@pytest.mark.parametrize(
    ("card", "driver", "arch"),
    [("A100", driver, 80) for driver in (525, 535, 565, 580)]
    + [("RTX 4090", 535, 89), ("RTX 4090", 580, 89), ("RTX 5090", 570, 120), ("RTX 5090", 580, 120)],
)
def test_e4m3_runs_from_the_fatbins_after_a_race(run, card, driver, arch):
    hopper, ada, named = run(card, driver, "hopper e4m3 auto", "ada e4m3 auto", "hopper e4m3 fma")
    for call in (hopper, ada):
        assert (call.error, call.loaded) == ("", {f"fatbin sm_{arch}"})
    assert hopper.timed
    assert {"tensor_decode", "fma"} <= set(hopper.launched)
    if card == "RTX 4090":
        assert (ada.timed, ada.launched[-1]) == (False, "mma_sync")
    else:
        assert (ada.timed, ada.launched[-1] in ("tensor_decode", "fma")) == (True, True)
    assert (named.error, named.launched[-1]) == ("", "fma")


@pytest.mark.parametrize(("card", "arch"), [("A100", 80), ("RTX 4090", 89)])
def test_hoppers_bf16_runs_from_the_fatbins_after_a_race(run, card, arch):
    (call,) = run(card, 535, "hopper bf16 auto")
    assert (call.error, call.loaded, call.timed) == ("", {f"fatbin sm_{arch}"}, True)
    assert {"wide", "plain"} <= set(call.launched)


@pytest.mark.parametrize(
    ("card", "driver", "installed", "code"),
    [
        ("A100", 580, [13], "cubin sm_80"),
        ("A100", 535, [13], "ptx sm_80"),
        ("A100", 535, [12, 13], "cubin sm_80"),
        ("A100", 580, [12], "cubin sm_80"),
        ("RTX 4090", 580, [13], "cubin sm_89"),
        ("RTX 4090", 535, [13], "ptx sm_89"),
        ("RTX 5090", 580, [13], "cubin sm_120"),
        ("RTX 5090", 570, [13], "ptx sm_120"),
    ],
    ids=str,
)
def test_other_formats_compile_to_code_that_the_driver_loads(run, with_nvrtc, card, driver, installed, code):
    (call,) = run(card, driver, "cdna3 bf16 auto", python=with_nvrtc(*installed))
    assert (call.error, call.launched[-1]) == ("", "compiled")
    assert code in call.loaded


@pytest.mark.parametrize(
    ("card", "driver", "code"),
    [
        ("Orin", 540, "ptx sm_87"),
        ("Orin", 580, "cubin sm_87"),
        ("Thor", 580, "cubin sm_110"),
        ("GB10", 580, "cubin sm_121"),
    ],
)
def test_an_integrated_gpu_gets_no_desktop_code(run, with_nvrtc, card, driver, code):
    (call,) = run(card, driver, "hopper e4m3 plain", python=with_nvrtc(13))
    assert (call.error, call.loaded) == ("", {code})


def test_auto_passes_over_a_kernel_that_the_driver_cannot_assemble(run, with_nvrtc):
    """Ada's FP8 instruction is newer than the PTX of driver 535."""
    (call,) = run("RTX 4090", 535, "ada e5m2 auto", python=with_nvrtc(13))
    assert (call.error, call.timed) == ("", True)


@pytest.mark.parametrize(
    ("card", "driver", "asked", "installed", "cause", "missing"),
    [
        ("RTX 4090", 535, "ada e5m2 native", [13], "the driver is too old for the installed NVRTC", 12),
        ("DRIVE Thor", 570, "hopper e4m3 plain", [13], "does not know sm_101", 12),
        ("Thor", 580, "hopper e4m3 plain", [12], "does not know sm_110", 13),
        ("A100", 535, "cdna3 bf16 auto", [], "no NVRTC was found", 12),
        ("RTX 5090", 580, "cdna3 bf16 auto", [], "no NVRTC was found", 13),
    ],
    ids=str,
)
def test_following_an_errors_advice_ends_it(run, with_nvrtc, card, driver, asked, installed, cause, missing):
    (call,) = run(card, driver, asked, python=with_nvrtc(*installed))
    assert re.search(f"{cause}.*`pip install --upgrade {NVRTC[missing]}`.*backend='cpu'", call.error)
    advised = with_nvrtc(*sorted([*installed, missing]))
    if card == "DRIVE Thor" and metadata.version(NVRTC[12]).startswith("12.6."):
        pytest.skip("the advice upgrades NVRTC 12.6, which is too old for this chip")
    (call,) = run(card, driver, asked, python=advised)
    assert (call.error, call.launched[-1]) == ("", "compiled")


@pytest.mark.parametrize(
    ("card", "driver", "variables", "message"),
    [
        ("RTX 5090", 535, {}, "no usable GPU.*RTX 50.*update it to version 570.*backend='cpu'"),
        ("V100", 535, {}, "V100.*older than Turing.*backend='cpu'"),
        ("Orin", 540, {"MMAEMU_CUDA_BUILD": "fatbin"}, "not prebuilt for the Orin; unset MMAEMU_CUDA_BUILD"),
    ],
)
def test_a_machine_that_cannot_run_the_kernel_is_told_why(run, card, driver, variables, message):
    (call,) = run(card, driver, "hopper e4m3 auto", **variables)
    assert re.search(message, call.error)
    assert not call.launched


def test_a_driver_before_cuda_12_is_told_the_version(tmp_path):
    (call,) = run_on(build_driver(tmp_path, "-DBEFORE_CUDA_12"), "A100", 470, "hopper e4m3 auto")
    assert re.search("version 525.*backend='cpu'", call.error)
