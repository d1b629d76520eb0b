import copy
import pickle

import pytest

import mmaemu
from mmaemu.testing import assert_bitwise_equal

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from mmaemu.torch import Fp8Experts, Fp8Linear, convert_linears  # noqa: E402
from tests.support.small_models import TOKENS, small_model  # noqa: E402
from tests.support.torch_blocks import DEVICES, values  # noqa: E402

ROUTES = torch.tensor([[0, 3], [3, 1], [1, 0], [0, 1], [3, 0]])  # expert 2 gets no token


def is_near(got, want):
    return 0 < (got - want).norm() < 0.12 * want.norm()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("family", "scaling"),
    [
        ("qwen2_moe", "tensor"),
        ("qwen3_moe", "row"),
        ("mixtral", "channel"),
        ("deepseek_v3", "block"),
        ("gpt_oss", "row"),
    ],
)
def test_experts_compute_and_learn_what_the_models_own_do(family, scaling, device):
    model = small_model(family, torch.float32).to(device)
    model.set_experts_implementation("eager")
    plain = model.model.layers[0].mlp.experts
    experts = convert_linears(copy.deepcopy(plain), scaling)
    assert list(experts.state_dict()) == list(plain.state_dict())
    x, shares, gradient = (values(5, size, dtype=torch.float32, device=device) for size in (160, 2, 160))
    call = x.requires_grad_(), ROUTES.to(device), shares.requires_grad_()
    got, want = experts(*call), plain(*call)
    assert is_near(got, want)
    stacks = ([x, shares, each.gate_up_proj, each.down_proj] for each in (experts, plain))
    gradients = (torch.autograd.grad(y, inputs, gradient) for y, inputs in zip((got, want), stacks, strict=True))
    assert all(map(is_near, *gradients))
    frozen = pickle.loads(pickle.dumps(experts.freeze()))
    assert_bitwise_equal(frozen(*call), got)
    assert all(weight.dim() == 1 for weight in frozen.parameters())


def test_a_token_gets_its_experts_linear_layers():
    experts, x = small_model("qwen3_moe").model.layers[0].mlp.experts, values(1, 160)

    def linear(weight, x):
        layer = Fp8Linear(*weight.shape[::-1], bias=False, dtype=x.dtype, preset="ada", split_k=1)
        layer.weight.data = weight
        return layer(x)

    gate, up = (linear(half, x) for half in experts.gate_up_proj.data[2].chunk(2))
    want = linear(experts.down_proj.data[2], torch.nn.functional.silu(gate) * up) * 0.5
    convert_linears(experts, preset="ada", split_k=1)
    assert_bitwise_equal(experts(x, torch.tensor([[2]]), torch.tensor([[0.5]])), want)


def test_a_training_step_needs_no_operator_whose_bits_are_unknown():
    experts, x = convert_linears(small_model("qwen3_moe").model.layers[0].mlp.experts), values(5, 160).requires_grad_()
    shares = values(5, 2)
    with mmaemu.emulate("H100", ops="all") as run:
        experts(x, ROUTES, shares).backward(x.detach())
    assert run.calls["_scaled_mm"] == 3 * 3 * 3  # experts, projections and calls


@pytest.mark.filterwarnings("error:convert_linears")
def test_routers_are_left_with_a_word_unless_skipped():
    with pytest.warns(
        UserWarning, match=r"0\.\d+% of the matmul weights as they are: model.layers.\*.mlp.gate.weight\."
    ):
        model = convert_linears(small_model("qwen3_moe"), freeze=True)
    assert isinstance(model.model.layers[0].mlp.experts, Fp8Experts)
    assert model.generate(TOKENS, max_new_tokens=2).shape == (1, 8)
    model = convert_linears(small_model("qwen3_moe"), skip=["*.gate", "*.experts"])
    assert not isinstance(model.model.layers[0].mlp.experts, Fp8Experts)


def test_gpt2s_conv1d_is_a_linear_layer():
    layer, x = transformers.Conv1D(24, 40), values(3, 40, dtype=torch.float32)
    linear = Fp8Linear(40, 24)
    linear.load_state_dict({"weight": layer.weight.t(), "bias": layer.bias})
    got, want = convert_linears(layer)(x), linear(x)
    assert_bitwise_equal(got, want)
    (got + want).sum().backward()
    assert_bitwise_equal(layer.weight.grad, linear.weight.grad.t())
    assert_bitwise_equal(layer.freeze()(x), want)
