"""Attention against torch 2.11 with cuDNN 9.19, on an H100 80GB HBM3 unless a line names another card."""

import json
from math import inf

import pytest

import mmaemu
from mmaemu.arithmetic.softmax import Softmax
from tests.support import SHARED
from tests.support.attention_calls import RECORDED, digest, emulated, operands, planned

FIXED = [call for call in RECORDED if "sha256" in call]


def cost(call):
    return call["batch"] * call["heads"] * (call["queries"] + 30) * call["keys"] * call["dim"]


def replays(call, backend="cpu", **walk):
    return digest(emulated(call, backend, call.get("card", "H100"), **walk)) == call["sha256"]


@pytest.mark.parametrize("setting", ["default", "deterministic", "flash", "efficient"])
def test_recordings_replay(setting):
    calls = [call for call in FIXED if call["attention"] == setting]
    assert calls
    assert not [call for call in calls if not replays(call)]


@pytest.mark.parametrize("kernel", ["cudnn", "flash", "efficient"])
def test_the_reference_replays_the_small_ones(kernel):
    for call in sorted((call for call in FIXED if call.get("kernel") == kernel), key=cost)[:24:3]:
        assert planned(call, operands(call))[0] == kernel
        assert replays(call, "reference"), call


def test_calls_that_went_to_cudnns_varying_kernel_are_refused():
    for call in (call for call in RECORDED if call.get("varies")):
        with pytest.raises(mmaemu.NotReproducibleError, match=r"varies from run to run.*use_deterministic_algorithms"):
            emulated(call, "cpu")


@pytest.mark.parametrize(
    ("kernel", "having", "mistake"),
    [
        ("cudnn", "", {"tile": 64, "reach": 64}),
        ("cudnn", "", {"softmax": Softmax("fused", "tiles", fast_math=True)}),
        ("cudnn", "/bool", {"excluded": -inf}),
        ("cudnn", "tiny", {"softmax": Softmax("folded", "tiles")}),
        ("flash", "", {"backward": False}),
        ("flash", "v:inf", {"reach": 256}),
        ("efficient", "", {"softmax": Softmax("stepwise", "tiles")}),
        ("efficient", "v:inf", {"reach": 128}),
    ],
)
def test_recordings_expose_a_wrong_walk(kernel, having, mistake):
    calls = (call for call in FIXED if call.get("kernel") == kernel and call["queries"] > 1 and having in str(call))
    assert not all(replays(call, **mistake) for call in calls)


@pytest.mark.parametrize("card", ["h100", "h200"])
def test_the_full_forward_recordings_replay(card):
    path = SHARED / f"{card}_forward.json"
    if not path.exists():
        pytest.skip(f"{path.name} is not here")
    calls = [call for call in json.loads(path.read_text()) if call["op"] == "attention"]
    assert calls
    assert not [call for call in calls if not replays(call | {"card": card})]
