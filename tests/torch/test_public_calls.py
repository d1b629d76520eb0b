"""The public calls under torch's tracers."""

import numpy as np
import pytest

import mmaemu
from mmaemu.testing import assert_bitwise_equal

torch = pytest.importorskip("torch")

from torch._subclasses import FakeTensorMode  # noqa: E402
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402

from tests.support.torch_blocks import DEVICES, values  # noqa: E402


def public_calls(x, w):
    a, b = mmaemu.quantize(x, "e4m3", 2.5), mmaemu.quantize(w.t(), torch.float8_e4m3fn, scale=x[0, 0])
    blocks, scales = mmaemu.quantize_blocks(x, "mxfp8")
    return (
        mmaemu.matmul(a, b, preset="ada"),
        mmaemu.matmul(x[0], w.t(), acc_dtype=np.float32, promote_every=16),
        mmaemu.matmul(blocks, blocks.t(), block_scales=(scales, scales.t()), preset="b200"),
        mmaemu.scaled_mm(a, b, 0.5, x[0, 1].float(), out_dtype=torch.bfloat16, split_k=1),
        mmaemu.mm(a=x[None], b=w.t(), bias=w[:, 0], split_k=2),
        mmaemu.library.gemm(x, w.t(), w[:, 0], 0.5, 2, split_k=1),
        mmaemu.attention(x[None, None], w[None, None], w[None, None], scale=0.25, recipe="flash"),
        mmaemu.attention(x[None, None], x[None, None], x[None, None], x[:, :8] > 0),
        b,
        scales,
    )


class PublicCalls(torch.nn.Module):
    def forward(self, x, w):
        return public_calls(x, w)


TRACERS = {
    "functionalize": lambda *example: torch.func.functionalize(public_calls),
    "make_fx": make_fx(public_calls),
    "symbolic": make_fx(public_calls, tracing_mode="symbolic"),
    "compile": lambda *example: torch.compile(public_calls, fullgraph=True, backend="aot_eager", dynamic=True),
    "export": lambda *example: torch.export.export(PublicCalls(), example).module(),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("tracer", TRACERS)
def test_the_public_calls_trace_as_operators(tracer, device):
    x, w = values(8, 40, device=device), values(16, 40, device=device)
    traced = TRACERS[tracer](torch.ones_like(x), torch.ones_like(w))
    for got, want in zip(traced(x, w), public_calls(x, w), strict=True):
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        assert torch.equal(got.contiguous().view(torch.uint8), want.contiguous().view(torch.uint8))


def test_the_public_calls_take_fake_tensors():
    real = values(8, 40), values(16, 40)
    fakes = public_calls(*map(FakeTensorMode().from_tensor, real))
    assert [(each.dtype, each.shape) for each in fakes] == [(each.dtype, each.shape) for each in public_calls(*real)]


def test_vmap_makes_a_call_for_each_member():
    a, b = values(3, 8, 40), values(40, 16)
    assert_bitwise_equal(torch.vmap(mmaemu.matmul, (0, None))(a, b), mmaemu.matmul(a, b))


def test_numpy_arrays_pass_through_a_compiled_function():
    a = np.array([[16, 2**-14]], np.float16)
    compiled = torch.compile(lambda x: x + torch.from_numpy(mmaemu.matmul(a, a.T)), backend="eager")
    assert_bitwise_equal(compiled(torch.zeros(1, 1)).numpy(), mmaemu.matmul(a, a.T))
