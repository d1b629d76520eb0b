"""Compiled, exported and traced code."""

import io

import pytest

import mmaemu
from mmaemu.testing import assert_bitwise_equal

torch = pytest.importorskip("torch")

from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402

from mmaemu.torch import Fp8Linear  # noqa: E402
from tests.support.torch_blocks import DEVICES, A, B, block, product, values  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error:mmaemu.emulate rerouted nothing")


@pytest.mark.parametrize("device", DEVICES)
def test_inductor_rewrites_no_matmul_and_reuses_no_native_graph(device):
    """On a CPU it would turn a product this small into a sum, and with frozen weights any other into mkldnn's."""
    x, w, bias = values(1, 16, device=device), values(16, 16, device=device), values(16, device=device)
    compiled = torch.compile(lambda x: torch.nn.functional.linear(x, w, bias), fullgraph=True)
    with torch.inference_mode():
        for preset in (A, B):
            with block(preset) as run:
                assert_bitwise_equal(compiled(x), product(x, w.t(), bias, preset))
            assert run.calls == {"addmm": 1}


def test_a_compiled_backward_pass_after_the_block():
    compiled, gradient = torch.compile(lambda x, w: x @ w, fullgraph=True, backend="aot_eager"), values(8, 16)
    x, w = values(8, 32).requires_grad_(), values(32, 16)
    for preset in (A, B):
        with block(preset):
            y = compiled(x, w)
        assert_bitwise_equal(y, product(x, w, preset=preset))
        assert_bitwise_equal(torch.autograd.grad(y, x, gradient)[0], product(gradient, w.t(), preset=preset))
    assert_bitwise_equal(compiled(x, w), x @ w)


@pytest.mark.parametrize(("backend", "graph_break"), [("eager", False), ("aot_eager", False), ("aot_eager", True)])
def test_a_block_inside_a_compiled_function(backend, graph_break):
    def function(x, w):
        with mmaemu.emulate("volta", split_k=1):
            if graph_break:
                torch._dynamo.graph_break()
            inside = x @ w
        return inside, x @ w

    x, w, gradient = (values(*shape, dtype=torch.float16) for shape in ((64, 256), (256, 64), (64, 64)))
    inside, after = torch.compile(function, fullgraph=not graph_break, backend=backend)(x.requires_grad_(), w)
    assert not torch.equal(inside, after)
    assert_bitwise_equal(inside, product(x, w, preset="volta"))
    assert_bitwise_equal(after, x @ w)
    assert_bitwise_equal(torch.autograd.grad(inside, x, gradient)[0], product(gradient, w.t(), preset="volta"))


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.plain, self.fp8 = torch.nn.Linear(32, 32), Fp8Linear(32, 32)
        self.native = Fp8Linear(32, 32, scaling="tensor", native=True)
        self.requires_grad_(False).bfloat16()

    def forward(self, x):
        y = self.native(self.fp8(self.plain(x)))
        return torch.einsum("bik,bjk->bij", y, x)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_keeps_its_arithmetic(strict):
    model, x = Model(), values(2, 8, 32)
    with block(A):
        want = model(x)
    with block(A):
        program = torch.export.export(model, (x,), strict=strict)
    assert not torch.equal(model(x), want)
    torch.export.save(program, file := io.BytesIO())
    file.seek(0)
    for each in (torch.export.load(file), program.run_decompositions()):
        assert_bitwise_equal(each.module()(x), want)
    with block(B):
        assert_bitwise_equal(program.module()(x), want)


def test_make_fx_keeps_it_too():
    x, w = values(8, 32), values(32, 8)
    with block(A):
        graph = make_fx(lambda x, w: torch.mm(x, w, out=x.new_empty(8, 8)) + x @ w)(x * 0, w)
    assert_bitwise_equal(graph(x, w), product(x, w) * 2)
