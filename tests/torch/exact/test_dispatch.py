"""What ops="all" refuses, and the ways in which a call can reach it."""

import pytest

import mmaemu
from mmaemu import NotReproducibleError

torch = pytest.importorskip("torch")

import torch.nn.functional as F  # noqa: E402

from mmaemu.torch import Fp8Linear  # noqa: E402
from mmaemu.torch.exact import as_steps  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:mmaemu.emulate rerouted nothing")

X = torch.randn(48, 2048, generator=torch.Generator().manual_seed(0))
TWICE = torch.tensor([1, 1])


def exact(preset="H100"):
    return mmaemu.emulate(preset, ops="all")


def same_bits(x, y):
    return x.dtype == y.dtype and torch.equal(*(each.detach().contiguous().view(torch.uint8) for each in (x, y)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: X.log1p(), "aten.log1p"),
        (lambda: X.var(), "aten.var"),
        (lambda: X.cumsum(1), "aten.cumsum.*integers"),
        (lambda: TWICE.cumsum(0, dtype=torch.float32), "aten.cumsum.*integers"),
        (lambda: X // 2, "aten.floor_divide.*integers"),
        (lambda: X.double() + 1, "aten.add.*float64"),
        (lambda: torch.rand(3), "aten.rand.*random"),
        (lambda: F.dropout(X), "model.eval"),
        (lambda: (X * 1e30).int(), "outside torch.int32"),
        (lambda: X.index_add(0, TWICE, X[:2]), "aten.index_add.*repeat"),
        (lambda: X.index_put((TWICE,), X[:2]), "aten.index_put.*one index"),
        (lambda: X.index_put((TWICE,), X[:2], accumulate=True), "no fixed order"),
        (lambda: X.scatter(1, TWICE[None], X), "aten.scatter.*one index"),
        (lambda: X.scatter_add(1, TWICE[None], X), "aten.scatter_add"),
        (lambda: torch.tensor([0.0, -0.0]).max(), "both zeros"),
        (lambda: X / torch.tensor(3.0), "no axes"),
        (lambda: X.histc(4, 0, 1), "whole numbers"),
        (lambda: F.layer_norm(X, [2048], None, X[0]), "weight of ones"),
        (lambda: F.conv1d(X[None], X[None]), "convolution"),
    ],
)
def test_refusals_name_the_operator_and_the_cause(call, message):
    with exact(), pytest.raises(NotReproducibleError, match=message):
        call()


@pytest.mark.parametrize("preset", ["A100", "blackwell", "H100 PCIe", "cdna3"])
def test_other_cards_are_refused(preset):
    with exact(preset), pytest.raises(NotReproducibleError, match="H200"):
        X.exp()


def test_a_custom_preset_gets_the_h100s_operators():
    with exact(mmaemu.PRESETS["hopper"].vary("bf16", name="mine", aligned_bits=20)):
        mine = X.exp()
    with exact():
        assert same_bits(mine, X.exp())


def test_a_cpus_autocast_is_refused_where_a_cards_differs():
    with exact(), torch.autocast("cpu"):
        assert X.softmax(1).dtype == torch.float32
        with pytest.raises(NotReproducibleError, match="autocast"):
            X.bfloat16().softmax(1)


def test_a_custom_operator_is_refused():
    @torch.library.custom_op("mmaemu_tests::double", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    with exact(), pytest.raises(NotReproducibleError, match=r"mmaemu_tests\.double"):
        double(X)


def test_a_tensor_with_no_axes_that_the_card_computed_is_divided_by():
    with exact():
        top = X.abs().max()
        by_tensor, by_number = X / top, X / top.item()
    assert same_bits(by_tensor, X / top)
    assert not same_bits(by_tensor, by_number)


CALLS = {
    "rms_norm": lambda x: F.rms_norm(x, [2048]),
    "layer_norm": lambda x: F.layer_norm(x, [2048]),
    "half softmax": lambda x: F.softmax(x.half(), -1, dtype=torch.float32),
    "half log_softmax": lambda x: x.half().log_softmax(-1, torch.float32),
    "softmax": lambda x: x.bfloat16().softmax(-1, torch.float32),
    "mean": lambda x: x.square().mean(-1).rsqrt(),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_every_grad_mode_gives_the_same_bits_and_leaves_none_behind(call):
    native = call(X)
    with exact():
        plain, tracked = call(X), call(X.clone().requires_grad_())
        with torch.inference_mode():
            inferred = call(X.clone())
    assert same_bits(plain, tracked)
    assert same_bits(plain, inferred)
    assert not same_bits(plain, native)
    assert same_bits(call(X), native)
    assert tracked.requires_grad
    call(X.clone().requires_grad_()).sum().backward()


def test_a_backward_pass_that_is_not_emulated_raises():
    with exact():
        loss = F.rms_norm(X.clone().requires_grad_(), [2048]).sum()
        with pytest.raises(NotReproducibleError, match="backward"):
            loss.backward()


@pytest.mark.parametrize("call", [torch.exp, lambda x: x + x[:1], lambda x: x.bfloat16(), lambda x: x.sum(1, True)])
def test_results_are_laid_out_as_torchs(call):
    for x in (X.view(6, 8, -1).transpose(0, 1), X[:, ::2], X.T, X[:0], X[:, :0], X[:1].expand(3, -1)):
        with exact():
            got = call(x)
            dense = call(x.contiguous())
        assert (got.shape, got.stride(), got.dtype) == (call(x).shape, call(x).stride(), call(x).dtype)
        torch.testing.assert_close(got, dense, atol=1e-3, rtol=1e-5)


@pytest.mark.parametrize(
    "call",
    [
        lambda: X + X.T,
        lambda: X.sum(2),
        lambda: X[0].clone().add_(X),
        lambda: TWICE.clone().mul_(0.5),
        lambda: X.softmax(2),
    ],
)
def test_torchs_own_errors_remain(call):
    with exact(), pytest.raises((RuntimeError, IndexError)):
        call()


def test_meta_tensors_pass():
    with exact():
        assert torch.randn(3, 4, device="meta").log1p().exp().softmax(1).shape == (3, 4)
        assert (2 ** torch.arange(3.0, device="meta")).is_meta


def test_calls_are_counted():
    with exact() as run:
        X.exp().add_(1).t().clone()
    assert run.calls == {"exp": 1, "add": 1}


def test_many_steps_at_once_have_the_arithmetic_of_each():
    with exact():
        alone, together = torch.cat([rows.mean(-1) for rows in X.split(2)]), X.mean(-1)
        with as_steps(24):
            assert same_bits(X.mean(-1), alone)
            with pytest.raises(NotReproducibleError, match="unaligned"):
                X[:, :2047].contiguous().mean(-1)
    assert not same_bits(together, alone)


@pytest.mark.parametrize("scaling", ["tensor", "row"])
def test_fp8_layers_work_inside(scaling):
    layer, x = Fp8Linear(2048, 64, dtype=torch.bfloat16, scaling=scaling), X.bfloat16()
    with torch.no_grad():
        outside = layer(x)
        with exact():
            assert same_bits(layer(x), outside)
