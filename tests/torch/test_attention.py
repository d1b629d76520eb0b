"""torch's attention function under emulation: its choice of kernel, its strides, and many decoding steps at once."""

from contextlib import contextmanager

import pytest

import mmaemu
from mmaemu import attention
from tests.support.attention_calls import RECORDED, digest, tensors

torch = pytest.importorskip("torch")

from torch.nn.attention import SDPBackend, sdpa_kernel  # noqa: E402

from mmaemu.torch.attention import decoded_one_by_one, scaled_dot_product_attention  # noqa: E402

CALL = {"seed": 0, "dtype": "float16", "batch": 2, "heads": 4, "kv_heads": 4, "queries": 40, "keys": 200, "dim": 64}
MASKED = {"mask": "padded/bool", "mask_axes": "bk"}


def inputs(**changes):
    return tensors(CALL | {"spread": 1.5} | changes)


def same(x, y):
    return torch.equal(x.view(torch.int16), y.view(torch.int16))


@contextmanager
def deterministic(warn_only=False):
    torch.use_deterministic_algorithms(True, warn_only=warn_only)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize(
    ("setting", "changes", "recipe"),
    [
        (torch.no_grad, {}, "cudnn"),
        (torch.inference_mode, MASKED, "cudnn"),
        (deterministic, {}, "flash"),
        (deterministic, MASKED, "efficient"),
        (lambda: deterministic(warn_only=True), {}, "cudnn"),
        (lambda: sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION), {}, "efficient"),
        (lambda: sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION]), {}, "cudnn"),
        (lambda: sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION], set_priority=True), {}, "flash"),
    ],
)
def test_settings_choose_the_kernel(setting, changes, recipe):
    operands = inputs(**changes)
    with setting():
        result = scaled_dot_product_attention(*operands)
    recipes = ["cudnn", "efficient"] if changes else ["cudnn", "efficient", "flash"]
    assert [name for name in recipes if same(result, attention(*operands, recipe=name))] == [recipe]


def test_kernels_and_strides_are_the_recorded_ones():
    kernels = {"default": torch.no_grad, "deterministic": deterministic}
    for call in (call for call in RECORDED if "strides" in call and call["batch"] > 1 and "special" not in call):
        name = call["attention"]
        with kernels[name]() if name in kernels else sdpa_kernel(getattr(SDPBackend, f"{name.upper()}_ATTENTION")):
            options = {"is_causal": call["causal"], "scale": call.get("scale"), "enable_gqa": True}
            result = scaled_dot_product_attention(*tensors(call), **options)
        assert (list(result.stride()), digest(result.view(torch.int16).numpy())) == (call["strides"], call["sha256"])


def test_an_a100_takes_flash():
    operands = inputs()
    assert same(
        scaled_dot_product_attention(*operands, preset="A100"), attention(*operands, preset="A100", recipe="flash")
    )


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda f, q, k, v: f(q, k, v, dropout_p=0.1), "dropout"),
        (lambda f, q, k, v: f(q.float(), k.float(), v.float()), "float32"),
        (lambda f, q, k, v: f(q, k, v, torch.zeros(40, 200)), "float32 mask"),
        (lambda f, q, k, v: f(q[0], k[0], v[0]), "batch, heads"),
        (lambda f, q, k, v: f(q, k[:, :1], v[:, :1]), "enable_gqa"),
        (lambda f, q, k, v: f(q, k.mT.contiguous().mT, v), "contiguous"),
    ],
)
def test_what_no_emulated_kernel_takes_is_refused(call, cause):
    with pytest.raises(mmaemu.NotReproducibleError, match=cause):
        call(scaled_dot_product_attention, *inputs()[:3])


def test_the_unfused_fallback_is_refused():
    with sdpa_kernel(SDPBackend.MATH), pytest.raises(mmaemu.NotReproducibleError, match="unfused"):
        scaled_dot_product_attention(*inputs())
    with deterministic(), pytest.raises(mmaemu.NotReproducibleError, match="repeat those of k and v"):
        scaled_dot_product_attention(*inputs(kv_heads=2, **MASKED), enable_gqa=True)


def test_only_the_backward_pass_raises():
    q, k, v, _ = inputs()
    result = scaled_dot_product_attention(q.requires_grad_(), k, v)
    assert same(result, attention(q, k, v))
    with pytest.raises(mmaemu.NotReproducibleError, match="backward"):
        result.sum().backward()


def one_step(q, k, v, mask, grouping):
    group = q.shape[1] // k.shape[1]
    if grouping == "repeated":
        k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
    packed = q.reshape(len(q), -1, group, q.shape[-1]) if grouping == "packed" else q
    return scaled_dot_product_attention(packed, k, v, mask, enable_gqa=True).reshape(q.shape)


@pytest.mark.parametrize(
    ("setting", "changes", "grouping", "window"),
    [
        (torch.no_grad, {"keys": 150}, "shared", None),
        (torch.no_grad, {"keys": 40}, "shared", None),  # the first step has one key, which cuDNN does not take
        (torch.no_grad, {"keys": 150, "special": "v:inf", "queries": 100}, "shared", None),
        (torch.no_grad, {"keys": 400, **MASKED}, "packed", None),
        (torch.no_grad, {"keys": 150, **MASKED}, "repeated", 130),
        (deterministic, {"keys": 280}, "shared", None),  # past 256 keys, the steps are split
        (deterministic, {"keys": 530, "dim": 128}, "shared", None),
        (deterministic, {"keys": 270, "dim": 256, **MASKED}, "repeated", None),
    ],
)
def test_steps_at_once_equal_steps_in_turn(setting, changes, grouping, window):
    q, k, v, mask = inputs(kv_heads=2, **changes)
    steps = []
    with setting():
        for step, stop in enumerate(range(k.shape[2] - q.shape[2] + 1, k.shape[2] + 1)):
            keys = slice(max(stop - (window or stop), 0), stop)
            own_mask = None if mask is None else mask[..., keys]
            steps.append(one_step(q[:, :, step : step + 1], k[:, :, keys], v[:, :, keys], own_mask, grouping))
        assert same(decoded_one_by_one(q, k, v, mask, window=window, grouping=grouping), torch.cat(steps, 2))
