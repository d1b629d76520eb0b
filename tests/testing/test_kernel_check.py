from functools import partial

import ml_dtypes
import numpy as np
import pytest
from hypothesis import find, given, settings

import mmaemu
from mmaemu.testing import assert_bitwise_equal, conform, strategies

right = partial(mmaemu.matmul, backend="reference")
SMALL = {"max_shape": (8, 128, 8)}


def flushed(x):
    return np.where(np.abs(x.astype(np.float32)) < 2**-6, np.zeros((), x.dtype), x)


def other_nans(a, b, **options):
    y = right(a, b, **options)
    return np.where(np.isnan(y), np.float32("nan"), y)


def wrong_in_the_second_tile(a, b):
    y = right(a, b)
    y[64:] = right(a[64:], b, preset="ada")
    return y


WRONG = {
    "float32 matmul": lambda a, b: a.astype(np.float32) @ b.astype(np.float32),
    "another preset": partial(right, preset="ada"),
    "promotion": partial(right, promote_every=128),
    "rare promotion": partial(right, promote_every=1024),
    "split": partial(right, split_k=2),
    "flushed subnormals": lambda a, b: right(flushed(a), flushed(b)),
    "swallowed NaN": lambda a, b: np.nan_to_num(right(a, b)),
    "other NaN": other_nans,
    "dropped tail": lambda a, b: right(a[:, : len(b) // 32 * 32], b[: len(b) // 32 * 32]),
    "second tile": wrong_in_the_second_tile,
}


def test_a_right_kernel_passes():
    report = conform(right)
    assert report.outputs > 100_000
    assert str(report).startswith("conforms to hopper")


@pytest.mark.parametrize("mistake", WRONG)
def test_a_wrong_kernel_fails_with_a_small_case_that_reproduces(mistake):
    with pytest.raises(AssertionError, match=r"shrunk to [0-6] product") as raised:
        conform(WRONG[mistake])
    case = raised.value
    assert np.count_nonzero(case.a[case.index[0]]) <= 6
    assert_bitwise_equal(WRONG[mistake](case.a, case.b), case.got)
    assert_bitwise_equal(right(case.a, case.b), case.want)
    assert case.got[case.index].tobytes() != case.want[case.index].tobytes()


def test_a_failure_says_what_the_kernel_computes_instead():
    with pytest.raises(AssertionError, match="bits of hopper with promote_every=128"):
        conform(WRONG["promotion"])


@pytest.mark.parametrize(
    ("fn", "options"),
    [
        (partial(right, promote_every=32, split_k=2), {"promote_every": 32, "split_k": 2}),
        (partial(right, acc_dtype=np.float16), {"acc_dtype": np.float16, "with_c": True}),
        (partial(right, in_format="tf32", preset="A100"), {"in_format": "tf32", "preset": "ampere"}),
        (right, {"in_format": ("e5m2", ml_dtypes.float8_e4m3fn), "rounds": 2, "seed": 5}),
        (lambda a, b: right(a, b).astype(ml_dtypes.bfloat16), {"out_dtype": "bf16"}),
        (WRONG["swallowed NaN"], {"specials": False}),
        (partial(other_nans, preset="cdna3"), {"preset": "MI300X", "in_format": "e4m3fnuz"}),
        (
            lambda a, b, *scales: right(a, b, preset="B200", block_scales=scales),
            {"preset": "B200", "in_format": "fp4", "block_scales": ("e4m3", 16)},
        ),
    ],
)
def test_options_describe_other_right_kernels(fn, options):
    assert conform(fn, **options, **SMALL).cases > 20


def test_ignored_block_scales_and_c_are_noticed():
    with pytest.raises(AssertionError, match="block_scales"):
        conform(lambda a, b, *scales: right(a, b, preset="B200"), "B200", block_scales=("e8m0", 32))
    with pytest.raises(AssertionError, match="c: "):
        conform(lambda a, b, c: right(a, b) + c, with_c=True)


@pytest.mark.parametrize(
    ("options", "allowed"),
    [
        (
            {"multiple_of": (16, 64, 8), "max_shape": (40, 200, 8)},
            {(m, k, 8) for m in (16, 32) for k in (64, 128, 192)},
        ),
        ({"shapes": [(5, 96, 7)]}, {(5, 96, 7)}),
    ],
)
def test_shape_limits_hold_while_shrinking_too(options, allowed):
    def kernel(a, b, preset):
        assert (*a.shape, b.shape[1]) in allowed
        return right(a, b, preset=preset)

    conform(partial(kernel, preset="hopper"), **options)
    with pytest.raises(AssertionError, match=r"shrunk to \d product"):
        conform(partial(kernel, preset="ada"), **options)


@pytest.mark.parametrize("kind", ["torch", "jax"])
def test_array_kinds(kind):
    pytest.importorskip(kind)

    def kernel(a, b):
        assert kind in type(a).__module__
        return right(a, b)

    conform(kernel, kind=kind, **SMALL)


def test_a_kernel_may_spoil_its_inputs_and_its_own_errors_are_passed_on():
    def spoiling(a, b):
        y = right(a, b)
        a[:] = 0
        return y

    conform(spoiling, **SMALL)
    with pytest.raises(ZeroDivisionError, match="M, K, N = 16, 32, 16"):
        conform(lambda a, b: 1 / 0)


@pytest.mark.parametrize(
    ("fn", "options", "error", "message"),
    [
        (lambda a, b: right(a, b).astype(np.float64), {}, AssertionError, "returned float64"),
        (lambda a, b: right(a, b)[1:], {}, AssertionError, "of shape"),
        (lambda a, b: None, {}, TypeError, "kernel's result must be"),
        (None, {}, TypeError, "function"),
        (right, {"kind": "tensorflow"}, ValueError, "kind must be"),
        (right, {"device": "cuda"}, ValueError, "pass kind"),
        (right, {"preset": "cdna1"}, ValueError, "these presets can"),
        (right, {"in_format": "float32"}, ValueError, "these presets can: cdna1"),
        (right, {"multiple_of": 64, "max_shape": 32}, ValueError, "raise max_shape"),
        (right, {"shapes": []}, ValueError, "empty"),
        (right, {"rounds": 0}, ValueError, "rounds"),
        (right, {"block_scales": "e8m0"}, TypeError, "block size"),
    ],
)
def test_bad_arguments(fn, options, error, message):
    with pytest.raises(error, match=message):
        conform(fn, **options)


@settings(max_examples=20)
@given(strategies.operands(("e5m2", "e4m3"), max_shape=8, multiple_of=4, specials=False), strategies.presets())
def test_operands_keep_to_their_formats_and_shapes(pair, preset):
    a, b = pair
    assert (a.dtype, b.dtype) == (ml_dtypes.float8_e5m2, ml_dtypes.float8_e4m3fn)
    assert {*a.shape, *b.shape} <= {4, 8}
    assert np.isfinite(right(a, b, preset=preset)).all()


@pytest.mark.parametrize("strategy", [strategies.operands(), strategies.cases()])
def test_the_strategies_tell_hopper_from_blackwell(strategy):
    case = find(strategy, lambda case: right(*case).tobytes() != right(*case, preset="blackwell").tobytes())
    assert case[0].size * case[1].shape[1] <= 64


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "device"), [("torch", "cuda"), ("cupy", None)])
def test_arrays_on_a_gpu(kind, device):
    pytest.importorskip(kind)
    seen = []

    def kernel(a, b):
        seen.append((a, b, mmaemu.matmul(a, b, in_format="e4m3", backend="cuda")))
        return seen[-1][-1]

    conform(kernel, kind=kind, device=device, shapes=[(16, 96, 16)])
    assert mmaemu.identify(*seen[0], in_format="e4m3")[0].preset == "hopper"
    assert mmaemu.trace(*seen[0][:2], 1, 2, in_format="e4m3").value == seen[0][2][1, 2].item()


def test_a_nan_from_the_kernels_own_addition_may_have_any_bits():
    conform(partial(other_nans, promote_every=32), promote_every=32, **SMALL)
    with pytest.raises(AssertionError, match="nan_payloads=False"):
        conform(partial(other_nans, promote_every=32), promote_every=32, nan_payloads=True, **SMALL)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"shapes": (16, 32, 8)}, "list of"), ({"in_format": ()}, "pair"), ({"seed": None}, "seed")],
)
def test_options_that_could_be_misread_are_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        conform(right, **options)


@pytest.mark.parametrize(("above", "multiple_of"), [(8192, 1), (8192, 8), (8192, 16), (30_000, 1), (65_536, 32)])
def test_a_tail_that_is_dropped_only_from_a_long_k_is_noticed(above, multiple_of):
    def kernel(a, b):
        k = len(b) // 64 * 64 if len(b) > above else len(b)
        return mmaemu.matmul(a[:, :k], b[:k])

    with pytest.raises(AssertionError, match="shrunk to 1 product") as failure:
        conform(kernel, multiple_of=(1, multiple_of, 1))
    assert len(failure.value.b) > above


@settings(max_examples=10)
@given(strategies.operands("fp64", specials=False))
def test_operands_may_be_float64(pair):
    assert all(each.dtype == np.float64 and np.isfinite(each).all() for each in pair)


def scaled(**options):
    return partial(mmaemu.scaled_mm, **{"out_dtype": np.float32, "split_k": 1} | options)


def late_bias(a, b, scale_a, scale_b, bias):
    return scaled(out_dtype="bf16")(a, b, scale_a, scale_b) + bias


@pytest.mark.parametrize(
    ("options", "right", "wrong"),
    [
        ({"recipe": "cublas"}, scaled(), scaled(recipe="vllm")),
        ({"scaling": "row", "use_fast_accum": True}, scaled(use_fast_accum=True), scaled()),
        (
            {"recipe": "deepgemm", "scaling": "1x128,1x128"},
            scaled(recipe="deepgemm", scaling="1x128,1x128"),
            scaled(scaling="1x128,1x128"),
        ),
        ({"bias": "bf16", "out_dtype": "bf16"}, scaled(out_dtype="bf16"), late_bias),
        (
            {"in_format": "fp16", "bias": "fp16", "out_dtype": "fp16"},
            partial(mmaemu.mm, split_k=1),
            lambda a, b, bias: mmaemu.mm(a, b, split_k=1) + bias,
        ),
        (
            {"preset": "B200", "block_scales": ("e8m0", 32), "bias": "bf16", "out_dtype": "bf16"},
            scaled(preset="B200", out_dtype="bf16", swizzled=False),
            lambda a, b, *rest: scaled(preset="B200", out_dtype="bf16", swizzled=False)(a, b, *rest[:2]),
        ),
        ({"sparse": True}, partial(mmaemu.matmul, sparse=True), mmaemu.matmul),
        (
            {"in_format": "fp64", "acc_dtype": np.float64, "nan_payloads": True},
            partial(mmaemu.matmul, in_format="fp64", acc_dtype=np.float64),
            lambda a, b: (a[:, :, None] * b).sum(1),
        ),
    ],
)
def test_library_calls_and_other_instructions(options, right, wrong):
    assert conform(right, max_shape=(20, 288, 20), **options).cases > 20
    with np.errstate(all="ignore"), pytest.raises(AssertionError, match="shrunk to") as failure:
        conform(wrong, max_shape=(20, 288, 20), **options)
    assert (failure.value.bias is not None) == ("bias" in options)


def test_shapes_with_an_unknown_split_are_counted_and_never_pass_alone():
    known, unknown, options = (16, 32, 16), (16, 20_016, 48), {"recipe": "te", "preset": "ada", "split_k": "auto"}
    kernel = scaled(recipe="te", preset="ada")
    assert "21 cases; 21 left out" in repr(conform(kernel, shapes=[known, unknown], **options))
    with pytest.raises(mmaemu.UnknownSplitError):
        conform(kernel, shapes=[unknown], **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"recipe": "cublas", "promote_every": 128}, "takes none of"),
        ({"bias": True}, "names the dtype"),
        ({"scaling": "rows"}, "has no scaling"),
        ({"scaling": "row", "in_format": "bf16"}, "for FP8"),
    ],
)
def test_library_options_that_do_not_fit_are_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        conform(mmaemu.matmul, **options)
