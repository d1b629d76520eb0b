"""Recording a table: from layers, from a model's config, and from the shell."""

import json
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

import mmaemu.cuda
from mmaemu import NotReproducibleError, mm, scaled_mm
from mmaemu.cli import main, splits
from mmaemu.library import Shape, SplitTable, Variant, layers_of, record_split_table
from mmaemu.testing import assert_bitwise_equal
from tests.support.library_arrays import held_in, values

FP32 = Variant(out="fp32")
LLAMA = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}


@pytest.fixture
def library(monkeypatch):
    """A stand-in for an L4's cuBLASLt, which splits outputs below `library.splits_below` and notes its workspaces."""
    card = SimpleNamespace(name="NVIDIA L4", arch=89, index=0)
    stand_in = SimpleNamespace(splits_below=1000, workspaces={}, version=lambda: "cuBLASLt 12.8.3")

    @contextmanager
    def chooser(variant, workspace, device):
        stand_in.workspaces[str(variant)] = workspace
        yield lambda call: max(call.k // 512, 1) + variant.fast if call.m * call.n < stand_in.splits_below else 1

    stand_in.chooser = chooser
    monkeypatch.setitem(sys.modules, "mmaemu.library.cublaslt", stand_in)
    monkeypatch.setattr(mmaemu.library, "cublaslt", stand_in, raising=False)
    monkeypatch.setattr(mmaemu.cuda, "device_info", lambda index: card)
    monkeypatch.setattr(splits, "usable_gpu", lambda index: card)
    return stand_in


@pytest.mark.parametrize(("splits_below", "beyond"), [(1000, 1), (5000, None)])
def test_the_recorder_bounds_splits_only_where_it_sees_them_end(library, splits_below, beyond):
    library.splits_below = splits_below
    table = record_split_table([(48, 1024), (64, 2048)], workspace=8192)
    assert table.origin.preset == "ada"
    sizes = [(20, 48, 1024), (15, 64, 2048), (15, 64, 1024), (500, 48, 1024)]
    assert [table.count(*each, Variant(fast=True)) for each in sizes] == [3, 5, None, beyond]


def test_a_recorded_table_serves_mm_on_its_card_up_to_the_largest_m(library):
    table = record_split_table([(48, 1024)], max_m=30)
    assert (library.workspaces["bf16 bf16 bf16"], library.workspaces["bf16 bf16 bf16 bias"]) == (8519680, 1 << 20)
    x, w = values((31, 1024), "bf16"), values((48, 1024), "bf16")
    assert_bitwise_equal(mm(x[:9], w.T, preset="L4", split_k=table), mm(x[:9], w.T, preset="L4", split_k=2))
    with pytest.raises(NotReproducibleError, match="does not hold it"):
        mm(x, w.T, preset="L4", split_k=table)


@pytest.mark.parametrize(
    ("config", "shards", "layers"),
    [
        (LLAMA, 1, [(1024, 4096), (4096, 4096), (4096, 14336), (6144, 4096), (14336, 4096), (28672, 4096)]),
        (
            {"text_config": LLAMA},
            8,
            [(128, 4096), (512, 4096), (768, 4096), (1792, 4096), (3584, 4096), (4096, 512), (4096, 1792)],
        ),
        (
            {"n_embd": 8, "n_head": 2, "n_inner": None, "vocab_size": 51},
            1,
            [(8, 8), (8, 32), (24, 8), (32, 8), (51, 8), (64, 8)],
        ),
    ],
)
def test_a_config_gives_its_layers(config, shards, layers):
    assert layers_of(config, shards) == layers


@pytest.mark.parametrize("model_type", ["llama", "qwen2_moe", "deepseek_v3", "gpt_neox", "opt", "falcon", "bert", "t5"])
def test_every_linear_layer_of_a_real_model_is_among_them(model_type):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(model_type, num_hidden_layers=4)
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(config)
    shapes = {tuple(module.weight.shape) for module in model.modules() if isinstance(module, torch.nn.Linear)}
    assert shapes <= {*layers_of(json.loads(config.to_json_string(use_diff=False)))}


def test_the_command_takes_a_models_folder(library, tmp_path, capsys):
    config = {"model_type": "gpt2", "n_embd": 256, "n_head": 4, "vocab_size": 101}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert main(["record-splits", str(tmp_path / "l4.npz"), str(tmp_path), "--max-m", "3", "--backward"]) == 0
    lines = SplitTable.load(tmp_path / "l4.npz").lines()
    assert lines["fp16 fp16 fp16 bias nn", Shape(0, 256, 1024)].tolist() == [2, 2, 2]
    assert {("bf16 bf16 bf16", Shape(0, 101, 256)), ("bf16 bf16 bf16 tn", Shape(101, 256, 0))} <= lines.keys()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{", "not a model's config"),
        ("[]", "holds no object"),
        ("{}", "no hidden_size"),
        ('{"dim": [8], "n_head": 1}', "dim is"),
    ],
)
def test_a_config_that_gives_no_layers_is_refused(library, tmp_path, capsys, text, cause):
    (tmp_path / "config.json").write_text(text)
    assert main(["record-splits", str(tmp_path / "l4.npz"), "--config", str(tmp_path / "config.json")]) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"layers": (64, 8192)}, ValueError, r"list of \(N, K\) pairs"),
        ({"layers": [(64, 0)]}, ValueError, "K must lie"),
        ({"variants": ["bf16"]}, TypeError, "Variant"),
        ({"variants": [Variant(out="fp64")]}, ValueError, "cuBLASLt has no call"),
        ({"max_m": 10**9}, ValueError, "smaller max_m"),
    ],
)
def test_the_recorder_checks_its_arguments_before_it_needs_a_gpu(changes, error, message):
    with pytest.raises(error, match=message):
        record_split_table(**{"layers": [(64, 8192)], **changes})


@pytest.mark.gpu
def test_a_table_recorded_here_gives_torchs_bits():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("the cublas recipe was measured on sm_90, and this needs torch with CUDA")
    table = record_split_table([(496, 12816)], variants=[FP32])
    assert max(line.max() for line in table.lines().values()) > 1
    b, one = held_in("torch-cuda", values((496, 12816))).T, torch.ones((), device="cuda")
    for m in (1, 9, 64, 200, 300):
        a = held_in("torch-cuda", values((m, 12816)))
        want = torch._scaled_mm(a, b, one, one, out_dtype=torch.float32)
        assert_bitwise_equal(scaled_mm(a, b, one, one, out_dtype=torch.float32, split_k=table), want)
