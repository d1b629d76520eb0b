"""Triton's interpreter under `emulate`, against hashes that an H100 80GB HBM3 gave with Triton 3.6."""

import json
import os
import subprocess
import sys
import textwrap

import pytest

from tests.support import DATA, ROOT

pytest.importorskip("torch")
pytest.importorskip("triton")

RECORDED = json.loads((DATA / "triton" / "h100.json").read_text())
HEADER = """
import pytest, torch, triton, triton.language as tl, mmaemu
from tests.support.triton_kernels import drawn, run_convert, run_linear
"""


def printed(*arguments, interpret="1"):
    environment = os.environ | {"TRITON_INTERPRET": interpret, "PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])}
    done = subprocess.run([sys.executable, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_interpreter_gives_the_h100s_bits():
    pytest.importorskip("triton", "3.7", reason="older interpreters cannot run a loop beside NumPy 2.4")
    assert json.loads(printed("-m", "tests.support.triton_kernels")) == RECORDED


@pytest.mark.gpu
def test_a_hopper_still_gives_the_recorded_bits():
    from mmaemu.cuda import device_info

    if device_info().arch != 90:
        pytest.skip("the hashes are a Hopper's")
    assert json.loads(printed("-m", "tests.support.triton_kernels", interpret="0")) == RECORDED


def test_what_is_not_known_is_refused_and_other_code_is_left_alone(tmp_path):
    pytest.importorskip("triton", "3.7", reason="older interpreters cannot run a loop beside NumPy 2.4")
    script = """
    @triton.jit
    def reuses(a, out):
        places = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
        product = tl.dot(tl.load(a + places), tl.load(a + places))
        tl.store(out + places, (product + 1.0) * product)

    def refused(cause, call, preset="H100"):
        with pytest.raises(mmaemu.NotReproducibleError, match=cause), mmaemu.emulate(preset):
            call()

    own = run_linear("e4m3", 64, 16, 64)
    refused("used again", lambda: reuses[(1,)](drawn(0, "fp16", 16, 16), torch.empty(16, 16)))
    refused("narrower data", lambda: run_linear("fp16", 32, 32, 64, b="e4m3", widen=True))
    refused("tf32x3", lambda: run_linear("fp32", 32, 32, 64, precision="tf32x3"))
    refused("on 'cdna3'", lambda: run_linear("fp16", 32, 32, 64), "MI300X")
    refused("in software", lambda: run_convert("fp16", "e5m2"), "A100")
    with mmaemu.emulate("RTX 4090") as run:
        ada = run_linear("e4m3", 64, 16, 64, "plus")
    assert run.calls == {"tl.dot": 5}
    assert torch.equal(ada, mmaemu.matmul(drawn(0, "e4m3", 64, 300), drawn(1, "e4m3", 16, 300).T, preset="ada"))
    with pytest.warns(match="rerouted nothing"), mmaemu.emulate("H100", ops="fp8"):
        assert torch.equal(run_linear("e4m3", 64, 16, 64), own)
    assert torch.equal(run_linear("e4m3", 64, 16, 64), own) and not torch.equal(own, ada)
    print("done")
    """
    (tmp_path / "script.py").write_text(HEADER + textwrap.dedent(script))
    assert printed(tmp_path / "script.py") == "done\n"


@pytest.mark.parametrize("interpret", ["1", pytest.param("0", marks=pytest.mark.gpu)])
def test_the_example(interpret):
    if interpret == "1":
        pytest.importorskip("triton", "3.7", reason="older interpreters cannot run a loop beside NumPy 2.4")
    assert "promoted, but checked as one chain" in printed("examples/check_triton_kernel.py", interpret=interpret)
