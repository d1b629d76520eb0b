"""Whole models under ops="all", against an H100's recorded logits and against the card itself."""

import json

import pytest

import mmaemu
from tests.support import ROOT

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

import compare_logits  # noqa: E402
from tests.support import model_calls  # noqa: E402
from tests.support.operator_cases import require_hopper  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

RECORDED = json.loads((ROOT / "tests" / "data" / "h100_models.json").read_text())


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("call", RECORDED, ids=lambda call: call["config"]["model_type"])
def test_recorded_logits(call, device):
    model = model_calls.build(call).to(device)
    with mmaemu.emulate("H100", ops="all"):
        assert model_calls.digest(call, model) == call["sha256"]


def small(family, monkeypatch, *arguments):
    widths = compare_logits.FAMILIES[family]
    narrow = {name: 128 if name.endswith("size") else 2 if name.endswith("heads") else n for name, n in widths.items()}
    monkeypatch.setitem(compare_logits.FAMILIES, family, narrow or widths)
    options = compare_logits.parse(
        ["--layers=1", "--vocabulary=256", "--batch=2", "--tokens=40", "--steps=3", *arguments]
    )
    torch.manual_seed(0)
    return compare_logits.build(family, options, "cpu"), *compare_logits.prompts(options), options


@pytest.mark.parametrize("family", compare_logits.FAMILIES)
def test_each_family_generates_in_every_grad_mode(family, monkeypatch):
    call = small(family, monkeypatch)
    with mmaemu.emulate("H100", ops="all", split_k=1):
        plain = compare_logits.logits(*call)
        with torch.inference_mode():
            assert torch.equal(compare_logits.logits(*call), plain)
    torch.testing.assert_close(
        *(x[0, 0].view(torch.float32) for x in (plain, compare_logits.logits(*call))), atol=0.5, rtol=0.1
    )


def test_float16_experts_must_be_run_in_a_named_way(monkeypatch):
    unnamed, named = (small("qwen3_moe", monkeypatch, "--dtype=float16", *more) for more in ([], ["--experts=eager"]))
    with mmaemu.emulate("H100", ops="all", split_k=1):
        assert compare_logits.logits(*named).any()
        with pytest.raises(mmaemu.NotReproducibleError, match="experts_implementation"):
            compare_logits.logits(*unnamed)


@pytest.mark.gpu
@pytest.mark.parametrize("family", compare_logits.FAMILIES)
def test_a_padded_batch_against_the_card(family):
    require_hopper()
    assert compare_logits.compare(family, compare_logits.parse(["--batch=3", "--seed=1", "--on=cuda"]))
