"""Every spelling of a 16-bit, tf32 or grouped matmul."""

import pytest

import mmaemu
from mmaemu.testing import assert_bitwise_equal

torch = pytest.importorskip("torch")
F = torch.nn.functional

from mmaemu.torch import encode_options, settings  # noqa: E402
from mmaemu.torch.blocks import Run  # noqa: E402
from mmaemu.torch.operators import with_workspace  # noqa: E402
from tests.support.torch_blocks import DEVICES, A, block, product, values  # noqa: E402

SPELLINGS = {
    "mm": torch.mm,
    "matmul": lambda a, b: a @ b,
    "linear": lambda a, b: F.linear(a.view(2, 4, -1), b.t()).flatten(0, 1),
    "bmm": lambda a, b: torch.bmm(a.view(2, 4, -1), b.expand(2, -1, -1)).flatten(0, 1),
    "einsum": lambda a, b: torch.einsum("ik,kj->ij", a, b),
    "tensordot": lambda a, b: torch.tensordot(a, b, 1),
    "out": lambda a, b: torch.mm(a, b, out=a.new_empty(0)),
    "out_by_columns": lambda a, b: torch.mm(a, b, out=a.new_empty(16, 8).t()),
    "addmm_": lambda a, b: a.new_full((8, 16), torch.nan).addmm_(a, b, beta=0),
    "baddbmm": lambda a, b: torch.baddbmm(a[0, 0], a[None], b[None], beta=0)[0],
    "addbmm": lambda a, b: torch.addbmm(a[0, 0], a[None], b[None], beta=0),
    "mv": lambda a, b: torch.stack([a @ column for column in b.t()], 1),
    "grouped": lambda a, b: torch._grouped_mm(a[None], b[None])[0],
}


@pytest.fixture
def matmul_settings():
    yield torch.backends.cuda.matmul
    torch.backends.cuda.matmul.fp32_precision, torch.backends.cuda.matmul.allow_fp16_accumulation = "none", False


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize(
    ("dtype", "mode"), [(torch.bfloat16, torch.enable_grad), (torch.float16, torch.inference_mode)]
)
def test_every_spelling_is_rerouted(spelling, dtype, mode, device):
    a, b = values(8, 32, dtype=dtype, device=device), values(32, 16, dtype=dtype, device=device)
    with block(A), mode():
        assert_bitwise_equal(SPELLINGS[spelling](a, b), product(a, b))


@pytest.mark.parametrize("device", DEVICES)
def test_a_bias_is_fused_only_where_torch_fuses_it(device):
    x, w, bias = values(4, 6, 32, device=device), values(16, 32, device=device), values(16, device=device)
    with block(A):
        assert_bitwise_equal(F.linear(x, w, bias), product(x, w.t(), bias))
        assert_bitwise_equal(F.linear(x.transpose(0, 1), w, bias), product(x.transpose(0, 1), w.t()) + bias)
        assert_bitwise_equal(torch.addmm(bias[None], x[0], w.t()), product(x[0], w.t(), bias))


@pytest.mark.parametrize("device", DEVICES)
def test_autocast_and_float32_results(device):
    a, b = values(8, 32, device=device), values(32, 16, device=device)
    with block(A):
        with torch.autocast(device, torch.bfloat16):
            assert_bitwise_equal(a.float() @ b.float(), product(a, b))
        want = product(a, b, out_dtype=torch.float32)
        assert_bitwise_equal(torch.mm(a, b, torch.float32), want)
        assert_bitwise_equal(torch.bmm(a[None], b[None], torch.float32, out=want.new_empty(0))[0], want)


@pytest.mark.parametrize("device", DEVICES)
def test_float32_follows_torchs_setting(matmul_settings, device):
    a, b = values(8, 32, dtype=torch.float32, device=device), values(32, 16, dtype=torch.float32, device=device)
    native = a @ b
    with block(A) as run:
        assert_bitwise_equal(a @ b, native)
        matmul_settings.fp32_precision = "tf32"
        assert_bitwise_equal(a @ b, product(a, b, in_format="tf32"))
        a.double() @ b.double(), a.to_sparse() @ b, a.to("meta") @ b.to("meta")
    assert run.calls == {"mm": 1}


def test_empty_products():
    a, c = values(4, 0), values(4)
    with block(A):
        assert_bitwise_equal(torch.addmm(c, a, a.t(), beta=2), (2 * c).expand(4, 4))
        assert_bitwise_equal(a @ a.t(), a.new_zeros(4, 4))
        assert ((a.t() @ a).shape, (a[0] @ a[0]).item()) == ((0, 0), 0)


def test_unknown_bits_are_refused_by_name(matmul_settings):
    x = values(8, 8, dtype=torch.float16)
    with mmaemu.emulate("H100"):
        with pytest.raises(mmaemu.NotReproducibleError, match=r"torch's dot: .* ops='fp8'"):
            x[0] @ x[0]
        with pytest.raises(mmaemu.NotReproducibleError, match="set_fastpath_enabled"):
            torch._addmm_activation(x[0], x, x, use_gelu=True)
        matmul_settings.allow_fp16_accumulation = True
        with pytest.raises(mmaemu.NotReproducibleError, match="allow_fp16_accumulation"):
            x @ x
    with mmaemu.emulate("V100"), pytest.raises(mmaemu.NotReproducibleError, match=r"cannot multiply torch\.bfloat16"):
        values(8, 8) @ values(8, 8)
    with mmaemu.emulate("A100"), pytest.raises(mmaemu.UnknownSplitError, match="torch's mm"):
        values(8, 4096) @ values(4096, 8)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x.mm(x[:4]),
        lambda x: x.mm(x.half()),
        lambda x: x.mm(x[None]),
        lambda x: x[0, :3].addmm(x, x),
        lambda x: x[0].clone().addmm_(x, x),
        lambda x: x[None].bmm(x.expand(2, 8, 8)),
        lambda x: torch._grouped_mm(x, x[None], torch.tensor([9], dtype=torch.int32)),
    ],
)
def test_bad_calls_raise_torchs_type_of_error(call):
    with pytest.raises(RuntimeError), block(A):
        call(values(8, 8))


def groups_of(ranks, a, b):
    """A grouped call's operands, and each group's indices into them and into the result. The second group is empty."""
    everything, shares = slice(None), [slice(0, 16), slice(16, 16), slice(16, 48)]
    places = {
        (2, 3): lambda g, share: ((share,), (g,), (share,)),
        (3, 2): lambda g, share: ((g,), (everything, share), (everything, share)),
        (2, 2): lambda g, share: ((everything, share), (share,), (g,)),
        (3, 3): lambda g, share: ((g,), (g,), (g,)),
    }
    offs = None if ranks == (3, 3) else torch.tensor([16, 16, 48], dtype=torch.int32, device=a.device)
    return a if ranks[0] == 3 else a[0], b if ranks[1] == 3 else b[0], offs, list(map(places[ranks], range(3), shares))


RANKS = pytest.mark.parametrize("ranks", [(2, 3), (3, 2), (2, 2), (3, 3)])


@pytest.mark.parametrize("device", DEVICES)
@RANKS
def test_grouped(ranks, device):
    a, b, offs, places = groups_of(ranks, values(3, 48, 48, device=device), values(3, 48, 48, device=device, seed=1).mT)
    with mmaemu.emulate(A) as run:
        got = torch._grouped_mm(a, b, offs)
    assert run.calls == {"_grouped_mm": 1}
    for left, right, result in places:
        assert_bitwise_equal(got[result], product(a[left], b[right]))


@pytest.mark.parametrize("device", DEVICES)
@RANKS
def test_scaled_grouped(ranks, device):
    a, b = (values(3, 48, 48, device=device, seed=seed).to(torch.float8_e4m3fn) for seed in (0, 1))
    a, b, offs, places = groups_of(ranks, a, b.mT)
    shapes = [(3, 48) if rank == 3 else (144,) if ranks == (2, 2) else (48,) for rank in ranks]
    sa, sb = (values(*shape, dtype=torch.float32, device=device, seed=seed).abs() for seed, shape in enumerate(shapes))
    row_wise = F.ScalingType.RowWise
    with mmaemu.emulate("H100"):
        got = torch._scaled_grouped_mm(a, b, sa, sb, offs, out_dtype=torch.bfloat16)
        assert_bitwise_equal(F.scaled_grouped_mm(a, b, sa, row_wise, sb, row_wise, offs=offs), got)
    for group, (left, right, result) in enumerate(places):
        rows = sa[left] if ranks == (2, 3) else sa.view(3, 48)[group]
        columns = sb[right[1]] if ranks == (3, 2) else sb.view(3, 48)[group]
        assert_bitwise_equal(got[result], (mmaemu.matmul(a[left], b[right]) * rows[:, None] * columns).bfloat16())
    if device == "cuda" and torch.cuda.get_device_capability() == (9, 0) and ranks != (2, 2):
        assert_bitwise_equal(torch._scaled_grouped_mm(a, b, sa, sb, offs, out_dtype=torch.bfloat16), got)


@pytest.mark.parametrize(
    ("variables", "version", "sizes"),
    [
        ({}, "2.11.0", (None, None)),
        ({}, "2.12.1+cpu", (None, 32 << 20)),
        ({"TORCH_CUBLASLT_UNIFIED_WORKSPACE": "0"}, "2.12.0", (None, None)),
        ({"CUBLASLT_WORKSPACE_SIZE": "4096"}, "2.13.0", (None, 4 << 20)),
        ({"CUBLAS_WORKSPACE_CONFIG": ":4096:8"}, "2.13.0", (32 << 20, None)),
        ({"CUBLAS_WORKSPACE_CONFIG": ":16:8"}, "2.13.0", (128 << 10, 128 << 10)),
        ({"CUBLAS_WORKSPACE_CONFIG": ":4096:2:16:8"}, "2.12.0", (8320 << 10, 8320 << 10)),
    ],
)
def test_the_workspaces_that_torch_would_choose(variables, version, sizes):
    environment = settings.Environment(*map(variables.get, settings.Environment._fields[:-1]), version)
    changed = [settings.changed_workspace(environment, through_lt) for through_lt in (False, True)]
    assert tuple(each and each.size for each in changed) == sizes


def test_a_changed_workspace_must_be_stated_where_it_matters(monkeypatch):
    monkeypatch.setenv("CUBLASLT_WORKSPACE_SIZE", "32768")
    a, b = torch.ones(32, 14336).to(torch.float8_e4m3fn), torch.zeros(4096, 14336, dtype=torch.float8_e4m3fn).t()
    one = torch.tensor(1.0)
    with mmaemu.emulate("H100"):
        assert not torch._scaled_mm(a[:, :256], b[:256], one, one, out_dtype=torch.bfloat16).any()
        with pytest.raises(mmaemu.NotReproducibleError, match=r"CUBLASLT_WORKSPACE_SIZE .* workspace=33554432"):
            torch._scaled_mm(a, b, one, one, out_dtype=torch.bfloat16)
    with mmaemu.emulate("H100", workspace=32 << 20):
        assert not torch._scaled_mm(a, b, one, one, out_dtype=torch.bfloat16).any()


def test_a_stated_workspace_does_not_hide_a_change_to_plain_cublass(monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":16:8")
    run = Run(encode_options(workspace=128 << 10), "matmul")
    plain, lt = (with_workspace(run, run.options, through_lt) for through_lt in (False, True))
    assert plain["plain_workspace"] == lt["workspace"] == 128 << 10


@pytest.mark.gpu
def test_a_cpu_makes_the_calls_that_cuda_makes():
    class Calls(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args, kwargs=None):
            if "mm" in func.name() or "mv" in func.name():
                self.seen.append((func, [(each.shape, each.stride()) for each in args]))
            return func(*args, **(kwargs or {}))

    def calls(device):
        x, w = values(4, 6, 32, device=device).requires_grad_(), values(16, 32, device=device).requires_grad_()
        with Calls() as mode:
            mode.seen = []
            for each in (x, x[0], x[0, 0], x[None], x.transpose(0, 1), x[:, -1:], x[:, ::2], x.mT.contiguous().mT):
                for weight in (w, w.detach()):
                    results = F.linear(each, weight), F.linear(each, weight, w[:, 0].clone()), weight @ each[..., None]
                    sum(map(torch.sum, (*results, torch.einsum("...k,nk->n...", each, weight)))).backward()
        return mode.seen

    assert calls("cpu") == calls("cuda")


SUMS = {
    "matrix": lambda c, a, b: torch.addmm(c, a, b),
    "scaled": lambda c, a, b: torch.addmm(c, a, b, beta=0.5, alpha=2),
    "scaled_bias": lambda c, a, b: torch.addmm(c[0], a, b, alpha=2),
    "in_place": lambda c, a, b: c.clone().addmm_(a, b),
    "by_columns": lambda c, a, b: torch.addmm(c[0], a, b, out=c.t().contiguous().t()),
    "baddbmm": lambda c, a, b: torch.baddbmm(c, a.expand(2, -1, -1), b.expand(2, -1, -1), alpha=0.5),
    "addbmm": lambda c, a, b: torch.addbmm(c, a.expand(3, -1, -1), b.expand(3, -1, -1), beta=0.5),
}


@pytest.mark.parametrize("form", SUMS)
def test_addends_alpha_and_beta(form):
    """On small integers every order of sums is exact."""
    c, a, b = (values(*shape, dtype=torch.float16).round() for shape in ((64, 128), (64, 256), (256, 128)))
    with mmaemu.emulate("H100") as run:
        got = SUMS[form](c, a, b)
    assert run.calls.total() == 1
    assert_bitwise_equal(got + 0, SUMS[form](c.double(), a.double(), b.double()).half() + 0)


@pytest.mark.gpu
@pytest.mark.parametrize("form", SUMS)
def test_addends_alpha_and_beta_equal_a_real_hopper(form):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("torch's own matmul is the oracle only on a Hopper card")
    arrays = [values(*shape) for shape in ((64, 128), (64, 256), (256, 128))]
    want = SUMS[form](*(each.cuda() for each in arrays)).cpu()
    with mmaemu.emulate(torch.cuda.get_device_name()):
        assert_bitwise_equal(SUMS[form](*arrays), want)
