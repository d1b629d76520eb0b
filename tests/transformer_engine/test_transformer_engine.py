import contextlib
import io
import os
import pickle
import subprocess
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

import mmaemu
from mmaemu.testing import assert_bitwise_equal

torch = pytest.importorskip("torch")

FORMS = ["buffer", "tensor"]
PROMPT = "ACGTTGCAAGGCTTAACGGAT"


@pytest.fixture(scope="module")
def te():
    finders, mmaemu_te = list(sys.meta_path), mmaemu.transformer_engine
    mmaemu_te.install()
    yield import_module("transformer_engine.pytorch")
    sys.meta_path[:] = finders
    for name in [name for name in sys.modules if name.split(".")[0] in ("transformer_engine", "vortex", "evo2")]:
        del sys.modules[name]


def serialized(state, form):
    """As Transformer Engine 1 ("buffer") and 2 ("tensor") save a layer's state."""
    if form == "tensor":
        return torch.frombuffer(bytearray(pickle.dumps(state)), dtype=torch.uint8)
    buffer = io.BytesIO()
    torch.save(state, buffer)
    return buffer


def saved_scales(scales, form):
    recipes = import_module("transformer_engine.common.recipe")
    recipe = recipes.DelayedScaling(fp8_format=recipes.Format.HYBRID, amax_history_len=16)
    recipe.override_linear_precision = recipes._OverrideLinearPrecision()
    state = {
        "recipe": recipe,
        "scale_fwd": torch.tensor([*scales, 1.0]),
        "amax_history_fwd": torch.rand(16, 3),
        "scale_bwd": torch.ones(2),
        "amax_history_bwd": torch.rand(16, 2),
        "extra_fp8_variables": {"fp8_checkpoint": True, "num_gemms": 1},
    }
    return serialized(state, form)


def projection(x, weight, scales, preset="hopper"):
    scales = np.array(scales, np.float32)
    a, b = (
        mmaemu.quantize(each.detach().flatten(0, -2).float().cpu().numpy() * scale, "e4m3")
        for each, scale in zip((x, weight), scales, strict=True)
    )
    sums = mmaemu.matmul(a, b.T, preset=preset, backend="reference")
    return torch.from_numpy(sums * np.prod(1 / scales) + 0).bfloat16().view(*x.shape[:-1], -1)


@pytest.fixture
def layer(te):
    torch.manual_seed(0)
    return te.Linear(256, 48, bias=False, params_dtype=torch.bfloat16)


@pytest.mark.parametrize("form", FORMS)
def test_layer_uses_the_saved_scales_and_saves_them_again(te, layer, form):
    x, scales = torch.randn(2, 8, 256).bfloat16(), (211.3, 5003.7)  # the first saturates some inputs
    layer.load_state_dict({"weight": layer.weight, "_extra_state": saved_scales(scales, form)})
    other = te.Linear(256, 48, bias=False, params_dtype=torch.bfloat16)
    other.load_state_dict(layer.state_dict())
    with te.fp8_autocast():
        assert_bitwise_equal(layer(x), projection(x, layer.weight, scales))
        assert_bitwise_equal(other(x), layer(x))
    assert_bitwise_equal(layer(x), x @ layer.weight.t())


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_every_write_to_the_weight_shows(te, layer, device):
    from mmaemu.transformer_engine.linear import cast_weight

    x, weight = torch.randn(4, 256, device=device).bfloat16(), layer.to(device).weight
    for write in (lambda: weight.data.mul_(3), lambda: weight[0].zero_(), lambda: weight.set_(weight.flip(0))):
        with torch.no_grad(), te.fp8_autocast():
            assert cast_weight(weight, x.dtype, 1.0) is cast_weight(weight, x.dtype, 1.0)
            write()
            assert_bitwise_equal(layer(x), projection(x, weight, (1, 1)))


def test_gradients_pass_straight_through(te, layer):
    x = torch.randn(4, 256).bfloat16().requires_grad_()
    layer.set_extra_state(saved_scales((64, 4096), "tensor"))
    with te.fp8_autocast():
        with torch.inference_mode():
            layer(x)
        layer(x).sum().backward()
    torch.testing.assert_close(x.grad[0], layer.weight.sum(0), atol=0.03, rtol=0)


def test_a_later_install_changes_the_preset(te, layer):
    x = torch.randn(16, 256).bfloat16()
    mmaemu.transformer_engine.install("blackwell", split_k=1)
    try:
        with te.fp8_autocast():
            assert_bitwise_equal(layer(x), projection(x, layer.weight, (1, 1), "blackwell"))
    finally:
        mmaemu.transformer_engine.install()


class Calls:
    def __init__(self, function, *args):
        self.call = function, args

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("nested", [False, True])
def test_a_saved_state_cannot_run_code(layer, form, nested, tmp_path):
    payload = Calls(os.mkdir, str(tmp_path / "made"))
    if nested:
        payload = Calls(torch.storage._load_from_bytes, serialized(payload, "buffer").getvalue())
    with pytest.raises(ValueError, match="more than tensors"):
        layer.set_extra_state(serialized({"scale_fwd": payload}, form))
    assert not (tmp_path / "made").exists()


def test_damaged_and_empty_states(layer):
    with pytest.raises(ValueError, match="damaged"):
        layer.set_extra_state(saved_scales((2, 2), "tensor")[:-20])
    with pytest.raises(ValueError, match="positive finite"):
        layer.set_extra_state(saved_scales((2, 0), "buffer"))
    for empty in (None, torch.empty(0, dtype=torch.uint8), *(serialized(None, form) for form in FORMS)):
        layer.set_extra_state(empty)
        assert torch.load(layer.get_extra_state())["scale_fwd"].tolist() == [1, 1, 1]


def test_installing_too_late_is_refused(te, monkeypatch):
    monkeypatch.delitem(sys.modules, "transformer_engine.pytorch")
    with pytest.raises(RuntimeError, match="already imported"):
        mmaemu.transformer_engine.install()


def test_runs_an_unchanged_script(tmp_path):
    (tmp_path / "run.py").write_text("import sys, transformer_engine.pytorch as te; print(te.Linear, sys.argv[1:])")
    command = [sys.executable, "-m", "mmaemu.transformer_engine", tmp_path / "run.py", "--model_name", "x"]
    printed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert printed == "<class 'mmaemu.transformer_engine.linear.Linear'> ['--model_name', 'x']\n"


@pytest.fixture(scope="module")
def small_evo2(te, tmp_path_factory):
    """The stock packages, with the 1B's own configuration cut down to one block of each kind, and a way to load it."""
    if not (find_spec("evo2") and find_spec("vortex")):
        pytest.skip("evo2 and vtx are not installed")
    folder = tmp_path_factory.mktemp("evo2")
    with contextlib.chdir(folder):  # vortex opens a log file where it is imported
        models, yaml = import_module("evo2.models"), import_module("yaml")
    package = Path(models.__file__).parent
    config = yaml.safe_load((package / models.CONFIG_MAP["evo2_1b_base"]).read_text())
    config |= {"hidden_size": 256, "num_filters": 256, "hcl_filter_groups": 256, "inner_mlp_size": 128}
    config |= {"num_layers": 4, "num_attention_heads": 2, "hcm_filter_groups": 16, "hcs_filter_groups": 16}
    config |= {f"{kind}_layer_idxs": [index] for index, kind in enumerate(("hcs", "hcm", "hcl", "attn"))}
    (folder / "small.yml").write_text(yaml.safe_dump(config))
    models.CONFIG_MAP["evo2_1b_base"] = os.path.relpath(folder / "small.yml", package)
    torch.manual_seed(0)
    state = models.StripedHyena(models.dotdict(config)).state_dict()
    for name in state:
        if name.endswith("log_poles"):
            state[name] = -state[name].abs()
        elif name.endswith(("filter.h", "residues", "short_filter_weight", "embedding_layer.weight")):
            state[name] = state[name] * 0.1
    scales = {index: (97.3 + 20 * index, 3001.9 - 500 * index) for index in range(3)}

    def load(form):
        extra = {f"blocks.{i}.projections._extra_state": form and saved_scales(scales[i], form) for i in scales}
        torch.save(state | extra, folder / f"{form}.pt")
        return models.Evo2("evo2_1b_base", local_path=str(folder / f"{form}.pt"))

    return load, scales


@pytest.mark.parametrize("form", FORMS)
def test_stock_evo2_scores_and_generates_with_its_checkpoints_scales(small_evo2, form):
    load, scales = small_evo2
    model, lengths = load(form), []
    for index, pair in scales.items():

        def check(layer, inputs, output, pair=pair):
            assert_bitwise_equal(output[0], projection(inputs[0], layer.weight, pair))
            lengths.append(inputs[0].shape[1])

        model.model.blocks[index].projections.register_forward_hook(check)
    (score,) = model.score_sequences([PROMPT])
    assert -50 < score < 0
    generated = model.generate([PROMPT], n_tokens=3, top_k=1, verbose=0)
    assert len(generated.sequences[0]) == 3
    assert generated.logits[0].isfinite().all()
    assert lengths == [32] * 6 + [16] * 6


def test_a_checkpoint_without_scales_warns(small_evo2):
    with pytest.warns(UserWarning, match="no FP8 scales"):
        small_evo2[0](None)


@pytest.mark.parametrize("interleaved", [False, True])
def test_rotation_agrees_with_vortexs_plain_version(small_evo2, interleaved):
    from mmaemu.transformer_engine.vortex_support import rotate

    x, angles = torch.randn(2, 5, 3, 16), torch.randn(9, 6)
    want = import_module("vortex.model.rotary").apply_rotary_emb_torch(
        x, angles[4:].cos(), angles[4:].sin(), interleaved
    )
    torch.testing.assert_close(rotate(x, angles.cos(), angles.sin(), 4, interleaved=interleaved, inplace=True), want)


@pytest.mark.parametrize(("options", "message"), [({"preset": "cdna3"}, "e4m3"), ({"recipe": "deepgemm"}, "tensor")])
def test_options_that_could_run_no_layer_are_refused_at_once(te, options, message):
    before = te.Linear.options
    with pytest.raises(ValueError, match=message):
        mmaemu.transformer_engine.install(**options)
    assert te.Linear.options == before
