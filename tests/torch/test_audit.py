"""examples/audit.py, on a receipt that an H100 made for a seeded model."""

import json
import runpy

import pytest

from tests.support import DATA, ROOT

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

from tests.support.model_calls import build  # noqa: E402

RECEIPT = DATA / "receipt_v1.json"
SIZES = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
MODEL = {
    "dtype": "bfloat16",
    "seed": 0,
    "config": {"model_type": "llama", "num_hidden_layers": 2, "vocab_size": 1024, **SIZES},
}
RECORD = ["--tokens", *map(str, range(3, 240)), "--new-tokens", "40"]
main = runpy.run_path(str(ROOT / "examples" / "audit.py"))["main"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    build(MODEL).save_pretrained(path)
    return str(path)


def test_an_honest_receipt_passes(folder, capsys):
    assert main(["check", folder, str(RECEIPT)]) == 0
    assert "all 40 tokens" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("field", "at", "value", "message"),
    [("tokens", 267, 5, "new token 30 (position 267) differs: it is 5"), ("logits_sha256", 7, "0", "new token 7 ")],
)
def test_the_first_forged_token_is_named(folder, tmp_path, capsys, field, at, value, message):
    receipt = json.loads(RECEIPT.read_text())
    receipt[field][at] = value
    (tmp_path / "forged.json").write_text(json.dumps(receipt))
    assert main(["check", folder, str(tmp_path / "forged.json")]) == 1
    assert message in capsys.readouterr().out


def test_another_torch_is_refused(folder, tmp_path, capsys):
    (tmp_path / "other.json").write_text(json.dumps(json.loads(RECEIPT.read_text()) | {"torch": "2.9.0"}))
    with pytest.raises(SystemExit, match="2"):
        main(["check", folder, str(tmp_path / "other.json")])
    assert "only 2.11 is covered" in capsys.readouterr().err


@pytest.mark.gpu
def test_a_fresh_receipt_passes(folder, tmp_path):
    if torch.cuda.get_device_name() not in ("NVIDIA H100 80GB HBM3", "NVIDIA H200") or not torch.__version__.startswith(
        "2.11."
    ):
        pytest.skip("only torch 2.11 on an H100 or H200 is covered")
    main(["record", folder, str(tmp_path / "receipt.json"), *RECORD])
    assert main(["check", folder, str(tmp_path / "receipt.json")]) == 0
