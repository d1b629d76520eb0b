"""Attention's GPU programs against the CPU's, and on a Hopper card against torch's own kernels."""

import os
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest

import mmaemu
from mmaemu.cuda import device_info, nvrtc
from mmaemu.cuda.attention import native, pieces
from mmaemu.cuda.kernels.attention import NativeShape, finish_kernel, native_kernel, weigh_kernel
from mmaemu.testing import assert_bitwise_equal
from tests.support.attention_calls import emulated, operands, planned, random_call, tensors

SETTINGS = ("default", "flash", "efficient")
SEEDS = range(first := int(os.environ.get("MMAEMU_TEST_SEED", "0")), first + 6)
BACKENDS = ("cuda", "plain")

pytestmark = pytest.mark.filterwarnings("error:attention")  # a failed self-test falls back with a warning


@pytest.mark.parametrize(
    ("setting", "instruction", "arch"),
    [("default", "wgmma", 90), ("flash", "mma.sync", 80), ("efficient", "half", 120)],
)
def test_the_kernels_compile(setting, instruction, arch):
    call = random_call(0, setting, [32], 100)
    plan = planned(call, operands(call), tile=64)[1]
    for kernel in (weigh_kernel(plan), finish_kernel(plan), native_kernel(plan, NativeShape.of(plan, instruction))):
        assert nvrtc.compile_cubin(kernel.source, arch)[0].startswith(b"\x7fELF")


@pytest.mark.gpu
@pytest.mark.parametrize("preset", ["hopper", "ampere"])
@pytest.mark.parametrize("setting", SETTINGS[1:])
@pytest.mark.parametrize("seed", SEEDS[:2])
def test_the_gpu_equals_the_cpu(seed, setting, preset):
    call = random_call(seed, setting, [20, 51, 64, 200] if setting == "flash" else [40, 64, 136], 900)
    want = emulated(call, "cpu", preset)
    for backend in BACKENDS:
        assert_bitwise_equal(emulated(call, backend, preset), want)


@pytest.mark.gpu
@pytest.mark.parametrize("setting", SETTINGS)
def test_pieces_give_the_bits_of_the_whole(setting, monkeypatch):
    monkeypatch.setattr(pieces, "MOST_SCRATCH", 40_000)
    call = {"seed": 1, "attention": setting, "dtype": "float16", "spread": 1, "causal": True, "special": "v:inf"}
    call |= {"batch": 2, "heads": 2, "kv_heads": 2, "queries": 300, "keys": 300, "dim": 64}
    for backend in BACKENDS:
        assert_bitwise_equal(emulated(call, backend), emulated(call, "cpu"))


@pytest.mark.gpu
@pytest.mark.parametrize("setting", SETTINGS[:2])
def test_hopper_can_run_the_other_cards_kernel(setting, monkeypatch):
    if device_info().arch != 90:
        pytest.skip("other cards run it in every test")
    monkeypatch.setattr(native, "native_form", lambda arithmetic, arch: ("mma.sync", 1))
    call = random_call(2, setting, [80], 900)
    assert_bitwise_equal(emulated(call, "native"), emulated(call, "cpu"))


@pytest.mark.gpu
def test_a_custom_instruction_runs_on_the_gpu():
    preset = replace(mmaemu.PRESETS["cdna2"], name="mine")
    call = random_call(3, "default", [64], 300)
    assert_bitwise_equal(emulated(call, "cuda", preset), emulated(call, "cpu", preset))


@pytest.mark.gpu
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("library", ["torch", "cupy", "jax"])
def test_device_arrays_are_read_in_place_whatever_their_strides(library, backend):
    module = pytest.importorskip(library)
    send = {"torch": lambda x: module.from_numpy(x).cuda(), "cupy": module.__dict__.get("asarray")}
    rng = np.random.default_rng(0)
    arrays = [*rng.standard_normal((3, 2, 70, 2, 130)).astype(np.float16), rng.random((70, 140)) < 0.8]

    def call(q, k, v, mask, backend):
        qkv = q.swapaxes(1, 2)[..., 1:65], k.swapaxes(1, 2)[..., :128:2], v.swapaxes(1, 2)[..., :64]
        return mmaemu.attention(*qkv, mask[:, ::2], backend=backend)

    sent = list(map(send.get(library) or module.device_put, arrays))
    result = call(*sent, backend)
    assert type(result) is type(sent[0])
    assert_bitwise_equal(result, call(*arrays, "cpu"))


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    if not (torch.cuda.is_available() and device_info().arch == 90 and device_info().multiprocessors == 132):
        pytest.skip("needs a CUDA torch on an H100 SXM or an H200")
    if not torch.__version__.startswith("2.11"):
        pytest.skip("attention's kernels are recorded with torch 2.11")
    return torch


def under(torch, setting):
    kernels = torch.nn.attention
    return (
        nullcontext()
        if setting == "default"
        else kernels.sdpa_kernel(getattr(kernels.SDPBackend, f"{setting.upper()}_ATTENTION"))
    )


@pytest.mark.gpu
@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("seed", SEEDS)
def test_random_calls_equal_the_cards_own(seed, setting, torch):
    from mmaemu.torch.attention import scaled_dot_product_attention

    call = random_call(seed, setting, [32, 64, 80, 96, 128, 256], 3000)
    arrays = tensors(call, "cuda")
    arrays[0].requires_grad_(seed % 3 == 0)
    options = {"is_causal": call["causal"], "scale": call.get("scale"), "enable_gqa": True}
    with under(torch, setting):
        want = torch.nn.functional.scaled_dot_product_attention(*arrays, **options)
        for backend in (*BACKENDS, "cpu"):
            got = scaled_dot_product_attention(*arrays, **options, backend=backend)
            assert torch.equal(got.view(torch.int16), want.view(torch.int16)), f"{backend} differs on {call}"
            assert got.stride() == want.stride()


@pytest.mark.gpu
@pytest.mark.parametrize("axes", [2, 3])
def test_masks_with_fewer_axes_equal_the_cards_own(axes, torch):
    call = {"seed": SEEDS[0], "dtype": "float16", "spread": 1, "batch": 2, "heads": 4, "kv_heads": 4, "dim": 64}
    *qkv, mask = tensors(call | {"queries": 70, "keys": 203, "mask": "random/bias", "mask_axes": "hqk"}, "cuda")
    mask = mask[(0,) * (4 - axes)]
    assert_bitwise_equal(mmaemu.attention(*qkv, mask), torch.nn.functional.scaled_dot_product_attention(*qkv, mask))


@pytest.mark.gpu
@pytest.mark.parametrize(("setting", "keys"), [("default", 200), ("flash", 600), ("efficient", 300)])
def test_steps_at_once_equal_the_cards_steps(setting, keys, torch):
    from mmaemu.torch.attention import decoded_one_by_one

    steps, kv_heads = 10 if setting == "default" else 150, 4 if setting == "efficient" else 2
    call = {"seed": SEEDS[0], "dtype": "float16", "spread": 1, "batch": 2, "heads": 4, "kv_heads": kv_heads}
    q, k, v, _ = tensors(call | {"queries": steps, "keys": keys, "dim": 64}, "cuda")
    attend = torch.nn.functional.scaled_dot_product_attention
    with under(torch, setting):
        stops = enumerate(range(keys - steps + 1, keys + 1))
        want = [attend(q[:, :, at : at + 1], k[:, :, :stop], v[:, :, :stop], enable_gqa=True) for at, stop in stops]
        for backend in BACKENDS:
            assert_bitwise_equal(decoded_one_by_one(q, k, v, backend=backend), torch.cat(want, 2))


@pytest.mark.gpu
@pytest.mark.parametrize("backend", BACKENDS)
def test_32768_tokens_need_little_scratch_memory(backend, torch):
    generator = torch.Generator("cuda").manual_seed(SEEDS[0])
    q, k, v = torch.randn(3, 1, 4, 32768, 128, dtype=torch.bfloat16, device="cuda", generator=generator)
    torch.cuda.reset_peak_memory_stats()
    result = mmaemu.attention(q, k, v, is_causal=True, backend=backend)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 256e6
    assert_bitwise_equal(result, torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True))
