import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import mmaemu
from mmaemu.testing import assert_bitwise_equal

torch = pytest.importorskip("torch")
import mmaemu.torch  # noqa: E402  # without this import, torch 2.11 cannot compile its own functional.scaled_mm

F = torch.nn.functional
Scale, Swizzle = F.ScalingType, F.SwizzleType

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
CUSTOM = mmaemu.Preset("coarse", [mmaemu.Unit(("e4m3",), mmaemu.Aligned(block=16, aligned_bits=9, result_bits=9))])
IMPORTED_EARLY = torch._scaled_mm, F.scaled_mm


def fp8(rows, columns, seed, device="cpu"):
    values = torch.randn(rows, columns, generator=torch.Generator().manual_seed(seed)) * 40
    return values.clamp(-448, 448).to(torch.float8_e4m3fn).to(device)


def scales(*shape, device="cpu"):
    return (torch.rand(shape, generator=torch.Generator().manual_seed(sum(shape))) + 0.5).to(device)


def operands(device="cpu", m=16, k=256, n=32):
    return fp8(m, k, 0, device), fp8(n, k, 1, device).t(), scales(1, device=device), scales(1, 1, device=device)[0] / 3


def expected(arrays, preset="hopper", **options):
    options = {"out_dtype": torch.float32, "split_k": 1, "backend": "reference", **options}
    return mmaemu.scaled_mm(*arrays, preset=preset, **options)


def product(a, b, sa, sb):
    return torch._scaled_mm(a, b, sa, sb, out_dtype=torch.float32)


def functional_product(a, b, sa, sb):
    return IMPORTED_EARLY[1](a, b, sa, Scale.TensorWise, sb, Scale.TensorWise, output_dtype=torch.float32)


def product_into(a, b, sa, sb):
    out = torch.empty(a.shape[0], b.shape[1], device=a.device)
    torch._scaled_mm(a, b, sa, sb, out=out)
    return out


@torch.library.custom_op("mmaemu_tests::hidden_product", mutates_args=())
def hidden_product(a: torch.Tensor, b: torch.Tensor, sa: torch.Tensor, sb: torch.Tensor) -> torch.Tensor:
    return product(a, b, sa, sb)


hidden_product.register_fake(lambda a, b, sa, sb: sa.new_empty(a.shape[0], b.shape[1]))

SPELLINGS = {
    "torch": product,
    "imported": lambda a, b, sa, sb: IMPORTED_EARLY[0](input=a, mat2=b, scale_a=sa, scale_b=sb, out_dtype=sa.dtype),
    "packet": lambda *arrays: torch.ops.aten._scaled_mm(*arrays, None, None, torch.float32),
    "overload": lambda *arrays: torch.ops.aten._scaled_mm.default(*arrays, out_dtype=torch.float32),
    "functional": functional_product,
    "out": product_into,
    "hidden": lambda *arrays: hidden_product(*arrays),
    "ours": lambda *arrays: torch.ops.mmaemu.scaled_mm(*arrays, out_dtype=torch.float32),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_is_rerouted(spelling, device):
    arrays = operands(device)
    with mmaemu.emulate(CUSTOM, split_k=1):
        assert_bitwise_equal(SPELLINGS[spelling](*arrays), expected(arrays, CUSTOM))


def test_blocks_nest_and_restore_after_an_exception():
    arrays = operands()
    native = product(*arrays)
    assert not torch.equal(native, expected(arrays))
    with mmaemu.emulate("H100"):
        with pytest.raises(KeyError), mmaemu.emulate("ada", split_k=1):  # noqa: PT012
            assert_bitwise_equal(product(*arrays), expected(arrays, "ada"))
            raise KeyError
        assert_bitwise_equal(product(*arrays), expected(arrays))
    assert_bitwise_equal(product(*arrays), native)


def test_decorates_a_function_and_leaves_other_operators_alone():
    @mmaemu.emulate("hopper")
    def run(arrays):
        assert not torch.overrides.has_torch_function(arrays)
        return product(*arrays)

    assert_bitwise_equal(run(operands()), expected(operands()))


def test_each_thread_has_its_own_setting():
    arrays, presets = operands(), ["hopper", "ada", CUSTOM]
    native, barrier = product(*arrays), threading.Barrier(len(presets) + 1, timeout=60)

    def between_barriers():
        barrier.wait()
        result = product(*arrays)
        barrier.wait()
        return result

    with ThreadPoolExecutor(len(presets)) as pool:
        futures = [pool.submit(mmaemu.emulate(preset, split_k=1)(between_barriers)) for preset in presets]
        assert_bitwise_equal(between_barriers(), native)
    for preset, future in zip(presets, futures, strict=True):
        assert_bitwise_equal(future.result(), expected(arrays, preset))


@pytest.mark.parametrize("device", DEVICES)
def test_reaches_a_backward_pass(device):
    arrays = operands(device)
    x = torch.zeros(16, 32, device=device, requires_grad=True)
    x.register_hook(lambda gradient: product(*arrays))
    with mmaemu.emulate(CUSTOM, split_k=1):
        x.sum().backward()
    assert_bitwise_equal(x.grad, expected(arrays, CUSTOM))


def test_all_arguments_arrive_and_refused_layouts_are_computed():
    a, b, bias = fp8(3, 200, 0), fp8(200, 5, 1), scales(5).bfloat16()
    for rest in (
        (scales(3, 1), scales(1, 5), bias, None, torch.bfloat16, True),
        (scales(1), scales(1), None, scales(1) / 999, None, False),
    ):
        with mmaemu.emulate(recipe="vllm"):
            got = torch._scaled_mm(a, b, *rest)
        assert_bitwise_equal(got, mmaemu.scaled_mm(a, b, *rest, recipe="vllm", backend="reference"))


@pytest.mark.parametrize("k", [128, 640])
@pytest.mark.parametrize("layout", ["1x128,128x128", "1x128,1x128", "128x128,1x128"])
def test_functional_block_scales(layout, k):
    a, b, runs = fp8(128, k, 0), fp8(256, k, 1).t(), k // 128
    held, plain = [], []
    for kind, lines in zip(layout.split(","), (128, 256), strict=True):
        scale = scales(lines, runs) if kind == "1x128" else scales(runs + -runs % 4, lines // 128)
        held += [scale, getattr(Scale, f"BlockWise{kind}")]
        plain.append(scale.t() if kind == "1x128" else scale[:runs])
    with mmaemu.emulate():
        got = F.scaled_mm(a, b, *held, output_dtype=torch.float32)
    assert_bitwise_equal(got, expected((a, b, plain[0].t(), plain[1]), scaling=layout, backend="auto"))


def swizzled(scale):
    """cuBLAS's tiles of 128 lines by 4 blocks, from the offset of each element."""
    lines, blocks = scale.shape
    across = -(-blocks // 4)
    line, block = torch.meshgrid(torch.arange(lines), torch.arange(blocks), indexing="ij")
    offset = (line // 128 * across + block // 4) * 512 + line % 32 * 16 + line % 128 // 32 * 4 + block % 4
    tiles = torch.zeros(-(-lines // 128) * across * 512, dtype=torch.uint8)
    tiles[offset] = scale.view(torch.uint8)
    return tiles.view(scale.dtype)


@pytest.mark.parametrize(("name", "block"), [("e4m3", 32), ("e2m1", 32), ("e2m1", 16)])
def test_mx_and_nvfp4_forms(name, block):
    torch.manual_seed(0)
    dtype, recipe = (torch.float8_e8m0fnu if block == 32 else torch.float8_e4m3fn), f"BlockWise1x{block}"
    recipe, tiles = getattr(Scale, recipe), [Swizzle.SWIZZLE_32_4_4] * 2
    codes = [torch.randint(16 if name == "e2m1" else 127, (lines, 192), dtype=torch.uint8) for lines in (130, 16)]
    sa, sb = (torch.rand(len(each), 192 // block).mul(4).exp2().to(dtype) for each in codes)
    want = mmaemu.matmul(codes[0], codes[1].t(), preset="b200", in_format=name, block_scales=(sa, sb.t()))
    a, b = (
        (each[:, ::2] | each[:, 1::2] << 4).view(torch.float4_e2m1fn_x2)
        if name == "e2m1"
        else each.view(torch.float8_e4m3fn)
        for each in codes
    )
    with mmaemu.emulate("b200", split_k=1):
        assert_bitwise_equal(product(a, b.t(), swizzled(sa), swizzled(sb)), want)
        assert_bitwise_equal(F.scaled_mm(a, b.t(), sa, recipe, sb, recipe, output_dtype=torch.float32), want)
        left, right = [swizzled(sa)], [swizzled(sb)]
        if block == 16:
            left, right = [*left, torch.tensor(0.25)], [*right, torch.tensor(8.0)]
            recipe, want = [recipe, Scale.TensorWise], want * 2 + 0.0

        def call():
            return F.scaled_mm(a, b.t(), left, recipe, right, recipe, *tiles, output_dtype=torch.float32)

        assert_bitwise_equal(call(), want)
        assert_bitwise_equal(torch.compile(call, fullgraph=True, backend="aot_eager")(), want)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"preset": "h101"}, ValueError, "unknown preset"),
        ({"recipe": "blas"}, ValueError, "recipe"),
        ({"backend": "gpu"}, ValueError, "unknown backend"),
        ({"split_k": 0}, ValueError, "split_k"),
        ({"split_k": "best"}, ValueError, "split_k"),
        ({"splitk": 2}, TypeError, "splitk"),
    ],
)
def test_bad_options_are_refused_on_entry(options, error, message):
    with pytest.raises(error, match=message), mmaemu.emulate(**options):
        pass


def test_bad_calls_name_the_cause():
    a, b, sa, sb = operands()
    with mmaemu.emulate():
        with pytest.raises(ValueError, match="do not go together"):
            F.scaled_mm(a, b, sa, Scale.TensorWise, sb, Scale.BlockWise1x128)
        with pytest.raises(ValueError, match=r"must have shape \(32, 2\)"):
            F.scaled_mm(a, b, scales(16, 2), Scale.BlockWise1x128, scales(2, 32), Scale.BlockWise1x128)
        with pytest.raises(ValueError, match="contraction_dim"):
            F.scaled_mm(a, b, sa, Scale.TensorWise, sb, Scale.TensorWise, contraction_dim=(0, 1))
        with pytest.raises(ValueError, match="takes matrices"):
            product(a[None], b, sa, sb)
    with pytest.raises(ValueError, match="encode_options"):
        torch.ops.mmaemu.scaled_mm(a, b, sa, sb, options='{"preset": {"object": "from another process"}}')


def test_operator_is_well_formed():
    options = mmaemu.torch.encode_options("ada", split_k=2)
    arrays, keywords = operands(), {"out_dtype": torch.float32, "options": options}
    assert_bitwise_equal(torch.ops.mmaemu.scaled_mm(*arrays, **keywords), expected(arrays, "ada", split_k=2))
    torch.library.opcheck(torch.ops.mmaemu.scaled_mm, arrays, keywords, test_utils=("test_faketensor",))


@pytest.mark.parametrize("spelling", sorted(SPELLINGS.keys() - {"hidden"}))
def test_compiled_graphs_hold_our_operator(spelling):
    arrays, targets = operands(), []

    def recording(graph, example):
        targets.extend(str(node.target) for node in graph.graph.nodes)
        return graph

    with mmaemu.emulate(CUSTOM, split_k=1):
        got = torch.compile(SPELLINGS[spelling], fullgraph=True, backend=recording)(*arrays)
    assert_bitwise_equal(got, expected(arrays, CUSTOM))
    assert any(target.startswith("mmaemu.scaled_mm") for target in targets)


@pytest.mark.parametrize(
    ("device", "mode", "spelling"),
    [
        ("cpu", None, "torch"),
        ("cpu", None, "hidden"),
        pytest.param("cuda", None, "functional", marks=pytest.mark.gpu),
        pytest.param("cuda", "reduce-overhead", "torch", marks=pytest.mark.gpu),
        pytest.param("cuda", "reduce-overhead", "hidden", marks=pytest.mark.gpu),
    ],
)
def test_one_compiled_function_follows_the_blocks_around_it(device, mode, spelling):
    arrays, compiled = operands(device), torch.compile(SPELLINGS[spelling], fullgraph=True, mode=mode)
    has_native = device == "cpu" or torch.cuda.get_device_capability() >= (8, 9)

    def check(want):
        for _ in range(3):  # "reduce-overhead" warms up, records and then replays
            assert_bitwise_equal(compiled(*arrays), want)

    for _ in range(2):
        if has_native:
            check(product(*arrays))
        with mmaemu.emulate(CUSTOM, split_k=1):
            check(expected(arrays, CUSTOM))
            with mmaemu.emulate("ada", split_k=1):
                check(expected(arrays, "ada"))
            check(expected(arrays, CUSTOM))


class Weight(torch.Tensor):
    """As in torchao, a tensor that turns `mm` into a scaled matmul below every function mode."""

    def __new__(cls, codes, scale):
        weight = torch.Tensor._make_wrapper_subclass(cls, codes.shape, codes.stride(), device=codes.device)
        weight.codes, weight.scale = codes, scale
        return weight

    def __repr__(self):
        return "Weight"

    def __tensor_flatten__(self):
        return ["codes", "scale"], None

    @staticmethod
    def __tensor_unflatten__(inner, context, size, stride):
        return Weight(inner["codes"], inner["scale"])

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        if func is torch.ops.aten.mm.default:
            return product(args[0], args[1].codes, args[1].scale, args[1].scale)
        return Weight(args[0].codes, args[0].scale)


@pytest.mark.parametrize("device", DEVICES)
def test_reaches_matmuls_that_a_tensor_subclass_issues(device):
    a, b, scale, _ = operands(device)
    compiled = torch.compile(lambda x, weight: x.mm(weight), fullgraph=True, mode="max-autotune-no-cudagraphs")
    with mmaemu.emulate(CUSTOM, split_k=1):
        for function in (torch.mm, compiled):
            assert_bitwise_equal(function(a, Weight(b, scale)), expected((a, b, scale, scale), CUSTOM))


@pytest.mark.parametrize("graph_break", [False, True])
def test_a_block_inside_a_compiled_function(graph_break):
    def function(*arrays):
        with mmaemu.emulate("ada", split_k=1):
            if graph_break:
                torch._dynamo.graph_break()
            inside = product(*arrays)
        return inside, product(*arrays)

    arrays = operands()
    inside, after = torch.compile(function, fullgraph=not graph_break, backend="aot_eager")(*arrays)
    assert_bitwise_equal(inside, expected(arrays, "ada"))
    assert_bitwise_equal(after, product(*arrays))


def test_compiled_calls_keep_the_users_modes_in_order():
    arrays = operands()
    with mmaemu.emulate(), torch.overrides.BaseTorchFunctionMode() as mine:
        with torch.device("cpu"):
            got = torch.compile(product, backend="eager")(*arrays)
        assert torch.overrides._get_current_function_mode() is mine
    assert_bitwise_equal(got, expected(arrays))


@pytest.mark.gpu
def test_cuda_graph_capture():
    arrays = operands("cuda")
    graph = torch.cuda.CUDAGraph()
    with mmaemu.emulate("ada", split_k=1):
        product(*arrays)
        with torch.cuda.graph(graph):
            result = product(*arrays)
    arrays[0].copy_(fp8(16, 256, 7, "cuda"))
    graph.replay()
    assert_bitwise_equal(result, expected(arrays, "ada"))


def test_torch_stays_optional():
    code = "import sys; sys.modules['torch'] = None; from mmaemu import *; scaled_mm, emulate, identify; "
    subprocess.run([sys.executable, "-c", code + "import mmaemu, pydoc; pydoc.render_doc(mmaemu)"], check=True)


def test_options_are_checked_before_the_block_is_entered():
    with pytest.raises(TypeError, match="unknown option promote_every; the options are"):
        mmaemu.emulate(promote_every=128)
    with pytest.raises(TypeError, match="preset must be a name"):
        mmaemu.emulate(product)  # as a decorator with no parentheses
