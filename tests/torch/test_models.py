import copy
import runpy

import pytest

import mmaemu
from tests.support import ROOT

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

from mmaemu.torch import convert_linears  # noqa: E402

TOOL = ROOT / "tools" / "compare_model.py"


@pytest.fixture(scope="module")
def tool():
    return runpy.run_path(str(TOOL))


@pytest.mark.parametrize("scaling", ["tensor", "row", "block"])
def test_a_language_model_gives_the_same_logits_by_either_route(tool, scaling):
    plain, prompt = tool["random_model"]("tiny", "cpu"), torch.arange(6)[None]
    direct = tool["generate"](convert_linears(copy.deepcopy(plain), scaling, preset="hopper"), prompt, 2)
    model = convert_linears(copy.deepcopy(plain), scaling, native=True, freeze=True)
    with mmaemu.emulate("hopper"):
        same = tool["compare"](direct, tool["generate"](model, prompt, 2))
    with mmaemu.emulate("blackwell", split_k=1):
        other = tool["compare"](direct, tool["generate"](model, prompt, 2))
    assert (same["logits"], same["different"], same["finite"]) == (8 * 512, 0, True)
    assert other["different"] > 0
    unquantized = plain(prompt).logits.float()
    assert (direct.logits[:, :6] - unquantized).norm() < 0.15 * unquantized.norm()
