"""A backward pass and a recomputation take their forward's arithmetic."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from mmaemu.testing import assert_bitwise_equal

torch = pytest.importorskip("torch")

from torch.utils.checkpoint import checkpoint  # noqa: E402

from tests.support.torch_blocks import DEVICES, A, B, block, in_force, product, values  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:mmaemu.emulate rerouted nothing")


def within(preset):
    return contextlib.nullcontext() if preset is None else block(preset)


def leaves(device="cpu"):
    return values(16, 32, device=device).requires_grad_(), values(32, 24, device=device).requires_grad_()


def into_a_view(x, w):
    whole = x.new_zeros(2, 16, 24)
    whole[0].addmm_(x, w, beta=0)
    return whole[0]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("forward", "backward"), [(A, None), (A, B), (None, A)])
@pytest.mark.parametrize("multiply", [torch.mm, lambda x, w: torch.einsum("ik,kj->ij", x, w), into_a_view])
def test_torchs_own_operators(multiply, forward, backward, device):
    (x, w), gradient = leaves(device), values(16, 24, device=device)
    with within(forward):
        y = multiply(x, w)
    with within(backward):
        y.backward(gradient)
    assert_bitwise_equal(x.grad, product(gradient, w.t()))
    assert_bitwise_equal(w.grad, product(x.t(), gradient))


def test_passes_from_several_threads_are_told_apart():
    def forward(preset):
        x, w = leaves()
        with within(preset):
            return x, x @ w

    def on_a_new_thread(preset):  # each numbers its nodes from zero
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(forward, preset).result()

    (inputs, outputs), gradient, w = zip(*map(on_a_new_thread, (A, None, B)), strict=True), values(16, 24), leaves()[1]
    got = torch.autograd.grad(outputs, inputs, [gradient] * 3)
    for each, want in zip(
        got, (product(gradient, w.t()), gradient @ w.t(), product(gradient, w.t(), preset=B)), strict=True
    ):
        assert_bitwise_equal(each, want)


@pytest.mark.parametrize("device", DEVICES)
def test_a_function_whose_only_matmul_is_in_its_backward(device):
    seen = []

    class Probe(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            seen.extend([in_force(device), block(B)(in_force)(device)])
            return gradient

    with block(A):
        y = Probe.apply(leaves(device)[0])
    Probe.apply(y).sum().backward()
    assert seen == [None, B, A, B]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(("forward", "backward"), [(A, None), (A, B), (None, A)])
def test_checkpoints(forward, backward, reentrant, device):
    def gradients(call):
        x, w = leaves(device)
        with within(forward):
            y = call(lambda x, w: (x @ w).tanh(), x, w)
        with within(backward):
            return torch.autograd.backward(y, torch.ones_like(y)) or torch.cat([x.grad, w.grad.t()])

    assert_bitwise_equal(
        gradients(lambda *call: checkpoint(*call, use_reentrant=reentrant)), gradients(lambda f, x, w: f(x, w))
    )


def test_torchaos_fp8_training():
    float8 = pytest.importorskip("torchao.float8")

    def gradient(backward):
        torch.manual_seed(0)
        model = float8.convert_to_float8_training(torch.nn.Sequential(torch.nn.Linear(32, 32, bias=False)))
        with block("ada", ops="fp8") as run:
            y = model(values(256, 32, dtype=torch.float32))
        with within(backward):
            y.backward(values(256, 32, dtype=torch.float32, seed=1))
        assert run.calls == {"_scaled_mm": 3}
        return model[0].weight.grad

    assert_bitwise_equal(gradient(None), gradient("hopper"))
