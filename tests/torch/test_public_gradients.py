"""The gradients of `matmul` and `mm`."""

from functools import partial

import pytest

import mmaemu
from mmaemu.testing import assert_bitwise_equal

torch = pytest.importorskip("torch")

from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402

from tests.support.torch_blocks import DEVICES, A, values  # noqa: E402


def gradients(function, *tensors):
    tensors = [each.detach().requires_grad_() for each in tensors]
    y = function(*tensors)
    return torch.autograd.grad(y.mul_(1), tensors, values(*y.shape, dtype=y.dtype, device=y.device, seed=7))


def assert_all_equal(got, want):
    for pair in zip(got, want, strict=True):
        assert_bitwise_equal(*(each.float() for each in pair))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    "shapes",
    ["24,40 40,16", "3,8,40 40,16", "3,8,40 3,40,16", "2,1,8,40 3,40,16", "8,40 3,40,16", "40 40,16", "8,40 40"],
)
def test_mm_has_the_gradients_of_torchs_matmul_on_that_preset(shapes, transposed, device):
    a, b = (values(*map(int, shape.split(",")), device=device) for shape in shapes.split())
    if transposed:
        a, b = (x.mT.contiguous().mT if x.dim() > 1 else x for x in (a, b))
    with mmaemu.emulate(A, split_k=1):
        want = gradients(torch.matmul, a, b)
    assert_all_equal(gradients(partial(mmaemu.mm, preset=A, split_k=1), a, b), want)


@pytest.mark.parametrize("device", DEVICES)
def test_mm_takes_the_librarys_splits_backward(device):
    tensors = [values(*shape, device=device) for shape in ((7, 768), (3072, 768), (3072,))]
    with mmaemu.emulate("H100"):
        want = gradients(torch.nn.functional.linear, *tensors)
    got, unsplit = (
        gradients(lambda x, w, bias, k=k: mmaemu.mm(x, w.t(), bias, split_k=k), *tensors) for k in ("auto", 1)
    )
    assert_all_equal(got, want)
    assert not torch.equal(got[0], unsplit[0])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
@pytest.mark.parametrize("shape", [(2, 8, 32), (32,)])
def test_matmul_has_the_gradients_of_the_exact_product(dtype, shape):
    tensors = values(*shape, dtype=dtype), values(32, 16, dtype=dtype), values(16, dtype=torch.float32)
    got, want = gradients(mmaemu.matmul, *tensors), gradients(lambda a, b, c: a.float() @ b.float() + c, *tensors)
    assert_all_equal(got, want)


def test_a_float16_accumulator_runs_backward_too():
    a, b, g = values(8, 64).half(), values(64, 48).half(), values(8, 48, dtype=torch.float16, seed=7)
    matmul = partial(mmaemu.matmul, acc_dtype=torch.float16, preset="ampere")
    assert_all_equal(gradients(matmul, a, b), (matmul(g, b.t()), matmul(a.t(), g)))


def test_block_scales_and_raw_codes():
    (a, scale_a), (b, scale_b) = (mmaemu.quantize_blocks(values(rows, 64), "mxfp8") for rows in (8, 16))
    codes, scales = b.t().view(torch.uint8), (scale_a, scale_b.t())
    wide_a, wide_b = (scale.float().repeat_interleave(32, 1) for scale in (scale_a, scale_b))
    got = gradients(lambda a: mmaemu.matmul(a, codes, preset="b200", in_format="e4m3", block_scales=scales), a)
    assert_all_equal(got, gradients(lambda a: (a.float() * wide_a) @ (b.float() * wide_b).t(), a))


def network(x, w):
    return mmaemu.matmul(mmaemu.mm(x, w.t(), bias=w[:, 0], preset="ada", split_k=1), b=w)


class Network(torch.nn.Module):
    def forward(self, x, w):
        return network(x, w)


TRACERS = {
    "jit": lambda *example: torch.jit.trace(network, example),
    "make_fx": make_fx(network),
    "compile": lambda *example: torch.compile(network, fullgraph=True, backend="aot_eager", dynamic=True),
    "export": lambda *example: torch.export.export(Network(), example).module(),
}


@pytest.mark.parametrize("tracer", TRACERS)
def test_traced_calls_have_the_same_gradients(tracer):
    x, w = values(8, 40), values(16, 40)
    traced = TRACERS[tracer](x.clone().requires_grad_(), w.clone().requires_grad_())
    assert_all_equal(gradients(traced, x, w), gradients(network, x, w))


def test_torch_func_and_second_derivatives():
    x, w = values(3, 8, 40), values(16, 40)

    def loss(x, w):
        return network(x, w).sum()

    want = torch.stack([torch.autograd.grad(loss(each.requires_grad_(), w), each)[0] for each in x.unbind()])
    assert_bitwise_equal(torch.vmap(torch.func.grad(loss), (0, None))(x, w), want)
    assert_bitwise_equal(torch.func.grad(lambda x: torch.vmap(loss, (0, None))(x, w).sum())(x), want)
    torch.vmap(loss, (0, None))(x.requires_grad_(), w).sum().backward()
    assert_bitwise_equal(x.grad, want)
    (first,) = torch.autograd.grad(mmaemu.mm(x, w.requires_grad_().t()).sum(), x, create_graph=True)
    assert_bitwise_equal(torch.autograd.grad(first.sum(), w)[0], torch.full_like(w, 24))


def test_no_graph_without_grad_mode():
    with torch.no_grad():
        assert not mmaemu.mm(values(8, 8).requires_grad_(), values(8, 8)).requires_grad
