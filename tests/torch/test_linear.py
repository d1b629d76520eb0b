import copy
import pickle
from pathlib import Path

import numpy as np
import pytest

import mmaemu
from mmaemu.testing import assert_bitwise_equal

torch = pytest.importorskip("torch")
nn = torch.nn

from mmaemu.torch import Fp8Linear, convert_linears  # noqa: E402

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
GROUPS = {"tensor": ((999, 999), (999, 999)), "row": ((1, 999), (1, 999)), "block": ((1, 128), (128, 128))}
scalings = pytest.mark.parametrize("scaling", GROUPS)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    yield
    torch.compiler.reset()


def scaled(matrix, rows, columns, fmt="e4m3"):
    """FP8 values, scales and the values that they stand for, one group at a time in NumPy."""
    x = matrix.detach().float().cpu().numpy()
    tops, lefts = range(0, x.shape[0], rows), range(0, x.shape[1], columns)
    largest = np.array([[np.abs(x[i : i + rows, j : j + columns]).max() for j in lefts] for i in tops])
    scale = largest * np.float32(1 / {"e4m3": 448, "e5m2": 57344}[fmt])
    spread = scale[np.arange(x.shape[0]) // rows][:, np.arange(x.shape[1]) // columns]
    codes = mmaemu.quantize(torch.from_numpy(x / spread), fmt)
    return codes, torch.from_numpy(scale), codes.float() * torch.from_numpy(spread)


@pytest.mark.parametrize("device", DEVICES)
@scalings
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_forward_is_one_library_call_on_ragged_sizes(scaling, device, dtype):
    layer = Fp8Linear(200, 140, device=device, dtype=dtype, scaling=scaling)
    x = torch.randn(2, 3, 200, device=device, dtype=dtype)
    (a, sa, _), (w, sw, _) = scaled(x.view(6, 200), *GROUPS[scaling][0]), scaled(layer.weight, *GROUPS[scaling][1])
    want = mmaemu.scaled_mm(a, w.t(), sa, sw.t(), layer.bias.detach().cpu(), None, dtype, backend="reference")
    assert_bitwise_equal(layer(x), want.view(2, 3, 140))
    assert_bitwise_equal(layer.freeze()(x), want.view(2, 3, 140))


@pytest.mark.parametrize("device", DEVICES)
@scalings
@pytest.mark.parametrize(("fmt", "preset", "tokens"), [("e4m3", "ada", 5), ("e5m2", "hopper", 150)])
def test_backward_is_two_library_calls_on_the_forward_blocks_preset(scaling, fmt, preset, tokens, device):
    layer = Fp8Linear(200, 140, device=device, scaling=scaling, gradients=fmt)
    x, gradient = torch.randn(tokens, 200, device=device, requires_grad=True), torch.randn(tokens, 140, device=device)
    with mmaemu.emulate(preset, split_k=1):
        y = layer(x)
    y.mul_(1).backward(gradient)

    def product(left, right, group, layout):
        (a, scale_a, _), (b, scale_b, _) = scaled(left, *GROUPS[scaling][0], fmt), scaled(right, *group)
        options = {"preset": preset, "split_k": 1, "scaling": layout if scaling == "block" else scaling}
        return mmaemu.scaled_mm(a, b.t(), scale_a, scale_b.t(), out_dtype=torch.float32, **options)

    assert_bitwise_equal(x.grad, product(gradient, layer.weight.t(), GROUPS[scaling][1], "1x128,128x128"))
    assert_bitwise_equal(layer.weight.grad, product(gradient.t(), x.t(), GROUPS[scaling][0], "1x128,1x128"))
    (through_frozen,) = torch.autograd.grad(layer.freeze()(x), x, gradient)
    assert (through_frozen - x.grad).norm() < 0.06 * x.grad.norm()


@scalings
@pytest.mark.parametrize(("tokens", "outputs"), [(40_001, 16), (3, 50_257), (0, 16)])
def test_backward_takes_any_count_of_tokens_and_outputs(scaling, tokens, outputs):
    layer, x = Fp8Linear(16, outputs, scaling=scaling, gradients="e5m2"), torch.ones(tokens, 16, requires_grad=True)
    layer(x).sum().backward()
    torch.testing.assert_close(layer.weight.grad, torch.full((outputs, 16), float(tokens)), rtol=0.01, atol=0)


@scalings
def test_straight_through_gradients(scaling):
    layer = Fp8Linear(200, 140, scaling=scaling, gradients="straight-through")
    x, gradient = torch.randn(5, 200, requires_grad=True), torch.randn(5, 140)
    layer(x).mul_(1).backward(gradient)
    torch.testing.assert_close(x.grad, gradient @ scaled(layer.weight, *GROUPS[scaling][1])[2])
    torch.testing.assert_close(layer.weight.grad, gradient.t() @ scaled(x, *GROUPS[scaling][0])[2])
    assert_bitwise_equal(layer.bias.grad, gradient.sum(0))
    assert_bitwise_equal(torch.autograd.grad(layer.freeze()(x), x, gradient)[0], x.grad)


@scalings
def test_native_layer_gets_the_same_operands_and_both_follow_emulate(scaling):
    plain, x = nn.Linear(600, 32, dtype=torch.bfloat16), torch.randn(3, 600).bfloat16()
    want = convert_linears(copy.deepcopy(plain), scaling, preset="ada", split_k=1)(x)
    for native in (False, True):
        with mmaemu.emulate("ada", split_k=1):
            assert_bitwise_equal(convert_linears(copy.deepcopy(plain), scaling, native=native)(x), want)


def test_own_options_outrank_emulate():
    layer, x = Fp8Linear(256, 16, preset="hopper"), torch.randn(4, 256)
    want = layer(x)
    with mmaemu.emulate("blackwell", split_k=1):
        assert_bitwise_equal(layer(x), want)
    assert_bitwise_equal(pickle.loads(pickle.dumps(layer))(x), want)


@pytest.mark.parametrize("own", [{"split_k": 1}, {"backend": "cpu"}, {"recipe": "te"}])
def test_each_unset_option_is_inherited_and_the_set_ones_are_shown(own):
    layer, x = Fp8Linear(256, 16, **own), torch.randn(4, 256)
    whole = Fp8Linear(256, 16, **{"preset": "B200", "split_k": 1, **own})
    whole.load_state_dict(layer.state_dict())
    with mmaemu.emulate("B200", split_k=1):
        assert_bitwise_equal(layer(x), whole(x))
    assert not torch.equal(layer(x), whole(x))
    assert repr(layer).endswith("scaling='row', {}={!r})".format(*own, *own.values()))


def test_unset_accumulation_follows_the_recipe():
    plain, x = nn.Linear(512, 16), torch.randn(4, 512)
    unset, fast, slow = (convert_linears(copy.deepcopy(plain), use_fast_accum=flag) for flag in (None, True, False))
    assert_bitwise_equal(unset(x), slow(x))
    with mmaemu.emulate(recipe="te"):
        assert_bitwise_equal(unset(x), fast(x))
        assert not torch.equal(slow(x), fast(x))


@pytest.mark.gpu
@scalings
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(("m", "k", "n"), [(1, 640, 256), (70, 200, 140)])
@pytest.mark.parametrize("gradients", ["e4m3", "e5m2"])
def test_equals_a_real_hopper(scaling, dtype, m, k, n, gradients):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("torch's own matmul is the oracle only on a Hopper")
    if (scaling, gradients) == ("block", "e5m2"):
        pytest.skip("torch's own matmul takes no E5M2 with block scales")
    plain, x = nn.Linear(k, n, device="cuda", dtype=dtype), torch.randn(m, k, device="cuda", dtype=dtype)
    results = []
    for native in (True, False):
        layer = convert_linears(copy.deepcopy(plain), scaling, native=native, gradients=gradients)
        y = layer(x.requires_grad_())
        results.append([y, *torch.autograd.grad(y, [x, layer.weight], y.detach())])
    for want, got in zip(*results, strict=True):
        assert_bitwise_equal(got, want)


@pytest.mark.parametrize(
    ("device", "backend"), [("cpu", "aot_eager"), pytest.param("cuda", "inductor", marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize(("scaling", "native"), [("row", False), ("block", True)])
def test_compiles_with_its_backward(scaling, native, device, backend):
    layer = Fp8Linear(256, 128, bias=False, device=device, scaling=scaling, native=native)
    compiled = torch.compile(layer, fullgraph=True, backend=backend)
    with mmaemu.emulate("ada", split_k=1):
        for rows in (8, 12):
            x = torch.randn(rows, 256, device=device, requires_grad=True)
            got, want = compiled(x), layer(x)
            assert_bitwise_equal(got, want)
            gradients = (torch.autograd.grad(y, [x, layer.weight], want.detach()) for y in (got, want))
            torch.testing.assert_close(*gradients, rtol=0, atol=0)


@scalings
def test_zeros_empty_inputs_vectors_and_autocast(scaling):
    layer = Fp8Linear(16, 8, scaling=scaling)
    assert_bitwise_equal(layer(torch.zeros(16)), layer.bias)
    assert layer(torch.zeros(2, 0, 16)).shape == (2, 0, 8)
    assert layer(torch.full((1, 16), torch.inf)).isnan().all()
    with torch.autocast("cpu", torch.bfloat16):
        y = layer(torch.ones(2, 16))
    y.sum().backward()
    assert (y.dtype, layer.weight.grad.dtype) == (torch.bfloat16, torch.float32)


def test_frozen_layer_survives_casts_and_state_dicts():
    layer, x = Fp8Linear(32, 16, bias=False).freeze(), torch.randn(2, 32)
    other = Fp8Linear(32, 16, bias=False).freeze().bfloat16()
    other.load_state_dict(layer.state_dict())
    assert_bitwise_equal(other(x), layer(x))


@pytest.mark.parametrize("other", [{"preset": "cdna3"}, {"scaling": "block"}])
def test_a_frozen_weight_loads_only_into_its_own_kind_of_layer(other):
    safetensors = pytest.importorskip("safetensors.torch")
    state = safetensors.load(safetensors.save(Fp8Linear(128, 128, scaling="tensor").freeze().state_dict()))
    layer = Fp8Linear(128, 128, **{"scaling": "tensor", **other}).freeze()
    before = layer.weight_codes.clone()
    with pytest.raises(RuntimeError, match="frozen as float8_e4m3fn with tensor scaling"):
        layer.load_state_dict(state, strict=False)
    assert torch.equal(layer.weight_codes, before)
    state["weight_format"][0] = ord("3")
    with pytest.raises(RuntimeError, match="format version '3'"):
        layer.load_state_dict(state)


@pytest.mark.parametrize(("name", "own", "other"), [("e4m3fn", "hopper", "cdna3"), ("e4m3fnuz", "cdna3", "hopper")])
def test_version_1_state_dicts(name, own, other):
    """mmaemu 0.1.0 wrote the file: two frozen layers, an input, and their outputs."""
    saved = pytest.importorskip("safetensors.torch").load_file(Path(__file__).parent / "data/frozen_v1.safetensors")
    state = {key: value for key, value in saved.items() if key.startswith(f"{name}.")}
    right, wrong = (nn.ModuleDict({name: Fp8Linear(16, 8, preset=preset).freeze()}) for preset in (own, other))
    right.load_state_dict(state)
    assert_bitwise_equal(right[name](saved["x"]), saved[f"y.{name}"])
    with pytest.raises(RuntimeError, match=f"frozen as float8_{name} with"):
        wrong.load_state_dict(state)


def test_conversion_keeps_parameters_and_honours_skip():
    shared = nn.Linear(16, 16)
    model = nn.ModuleDict({"a": shared, "b": shared, "head": nn.Sequential(nn.Linear(16, 4)), "gate": nn.Linear(16, 2)})
    parameters, keys = list(model.parameters()), list(model.state_dict())
    assert convert_linears(model, "tensor", skip=["head", "g*"]) is model
    assert [type(layer) for layer in (model.a, model.b, model.head[0], model.gate)] == [Fp8Linear] * 2 + [nn.Linear] * 2
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert list(model.state_dict()) == keys
    assert "scaling='tensor'" in repr(model)


def test_torchs_encoder_really_calls_the_layers():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 1).eval()
    x, mask = torch.randn(1, 4, 16), torch.zeros(1, 4, dtype=torch.bool)
    with torch.no_grad():
        before = model(x)
        with pytest.warns(UserWarning, match=r"left 50% .*self_attn.in_proj_weight, .*self_attn.out_proj.weight"):
            convert_linears(model)
        assert (model(x, src_key_padding_mask=mask) - before).abs().max() > 1e-3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scaling": "rows"}, "unknown scaling"),
        ({"scaling": "block", "use_fast_accum": True}, "use_fast_accum"),
        ({"scaling": "block", "gradients": "e5m2", "native": True}, "no E5M2 with block scales"),
        ({"gradients": "bf16"}, "gradients must be"),
        ({"native": True, "preset": "ada"}, "takes no preset"),
        ({"preset": "h101"}, "unknown preset"),
        ({"preset": "cdna2", "freeze": True}, "cannot multiply e4m3"),
        ({"recipe": "deepgemm", "freeze": True}, "no scaling 'row'"),
        ({"preset": "ada", "backend": "ht"}, "serves only preset 'hopper'"),
        ({"skip": "lm_haed"}, "matches no module"),
        ({"skip": "*"}, "no nn.Linear"),
    ],
)
def test_a_refused_conversion_changes_nothing(options, message):
    model = nn.Sequential(nn.Linear(16, 16))
    with pytest.raises(ValueError, match=message):
        convert_linears(model, **options)
    assert type(model[0]) is nn.Linear


def test_bad_inputs():
    with pytest.raises(ValueError, match="last size must be 16"):
        Fp8Linear(16, 16)(torch.ones(2, 8))
    with pytest.raises(TypeError, match="cast it"):
        Fp8Linear(16, 16)(torch.ones(2, 16, dtype=torch.float64))


def test_the_preset_chooses_the_fp8_dtype():
    layer = Fp8Linear(16, 16, preset="cdna3")
    assert (layer.fp8_dtype, layer(torch.ones(2, 16)).shape) == (torch.float8_e4m3fnuz, (2, 16))
