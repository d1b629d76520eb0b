"""Library calls, `diff` and `torch.save` files on the command line."""

import sys
from fractions import Fraction
from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import mmaemu
from mmaemu import generators
from mmaemu.cli import containers
from mmaemu.testing import assert_bitwise_equal
from tests.support import library_calls
from tests.support.memory import peak_bytes

A, B, C = generators.make("gauss40", 8, 384, 16)
RNG = np.random.default_rng(0)
ROWS = {"scale_a": RNG.random((8, 1), np.float32), "scale_b": RNG.random((1, 16), np.float32), "bias": C[0]}
CASE = "x.npz x.npz --format e4m3 --scale-a x.npz --scale-b x.npz --bias x.npz --backend reference"
scaled_mm = partial(mmaemu.scaled_mm, backend="reference")


@pytest.fixture(autouse=True)
def in_a_folder_with_a_case(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("x.npz", a=A, b=B, **ROWS)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def product(run):
    def product(arguments):
        run(f"matmul {arguments} -o d.safetensors")
        return containers.read("d.safetensors", "observed").array

    return product


def as_tensor(x):
    torch = sys.modules["torch"]
    return torch.from_numpy(x.view(f"i{x.itemsize}").copy()).view(getattr(torch, x.dtype.name))


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("", {}),
        ("--out-format fp32 --recipe vllm", {"out_dtype": "fp32", "recipe": "vllm"}),
        ("--out-dtype fp32 --fast-accum --split-k 2", {"out_dtype": "fp32", "use_fast_accum": True, "split_k": 2}),
        ("--out-dtype fp32 --recipe te --no-fast-accum --workspace 32", {"out_dtype": "fp32"}),
        ("--out-format fp32 --recipe vllm --rows 100", {"out_dtype": "fp32", "recipe": "vllm", "rows": 100}),
        ("--scale-result 1e-3 --preset L4 --split-k 1", {"scale_result": 1e-3, "preset": "L4", "split_k": 1}),
    ],
)
def test_scaled_mm(flags, options, product):
    assert_bitwise_equal(product(f"{CASE} {flags}"), scaled_mm(A, B, **ROWS, **options))


def test_a_recording_of_an_h100_is_made_again_and_named(run):
    calls = [
        call for call in library_calls.recorded_calls() if call["group"] == "cancel_bias" and call["scaling"] == "row"
    ]
    call = min(calls, key=lambda call: call["m"] * call["n"] * call["k"])
    np.savez("x.npz", **{name: x for name, x in library_calls.arguments(call).items() if isinstance(x, np.ndarray)})
    case = f"{CASE} --a-format {call['a']} --b-format {call['b']} --out-format {call['out']}"
    made = run(f"matmul {case} --{'' if call['fast'] else 'no-'}fast-accum -o y.npy --json")
    assert made["sha256"] == call["sha256"]
    assert "recipe=cublas,te" in run(f"identify {case} y.npy")


def test_two_libraries_are_told_apart(run):
    for recipe in ("cublas", "vllm"):
        run(f"matmul {CASE} --recipe {recipe} --out-format fp32 -o {recipe}.npy")
        report = run(f"identify {CASE} {recipe}.npy --json")
        assert (report["matches"][0]["recipe"], report["nearest"]) == (recipe, None)
        assert f"recipe={recipe!r}" in report["call"]
    assert "differs from" in run("diff cublas.npy vllm.npy", 1)
    y = np.load("vllm.npy")
    y[3, 4] = np.inf
    np.save("y.npy", y)
    near = run(f"identify {CASE} y.npy --recipe vllm --recipe te --json", 1)["nearest"]
    assert (near["differing"], near["first"], near["observed"]) == (1, [3, 4], "inf")


def test_scales_as_numbers_and_as_checkpoints_hold_them(product):
    weight_scale = RNG.random((16, 1)).astype(ml_dtypes.bfloat16)
    np.savez("m.npz", w=B.T, s=weight_scale, one=0.1, blocks=RNG.random((16, 3), np.float32))
    start = "x.npz:a m.npz:w --transpose-b --format e4m3 --out-format fp32"
    want = partial(scaled_mm, A, B, out_dtype="fp32")
    assert_bitwise_equal(product(f"{start} --scale-a 0.1 --scale-b m.npz:one"), want(0.1, 0.1))
    assert_bitwise_equal(product(f"{start} --scale-a -2 --scale-b m.npz:s"), want(-2, weight_scale.T.astype("f4")))
    assert_bitwise_equal(product(f"{start} --recipe cublas"), want(1, 1))
    blocks = np.load("m.npz")["blocks"]
    np.save("s.npy", blocks[:8])
    assert_bitwise_equal(product(f"{start} --scale-a s.npy --scale-b m.npz:blocks"), want(blocks[:8], blocks.T))


def test_block_scales_with_and_without_tensor_scales(run, product):
    of_a, of_b = (RNG.integers(120, 130, shape, np.uint8) for shape in ((8, 12), (12, 16)))
    np.savez("s.npz", a=of_a, b=of_b)
    start = "x.npz:a x.npz:b --format e4m3 --scale-format e8m0 --preset B200 --out-format fp32"
    want = partial(scaled_mm, A, B, out_dtype="fp32", preset="B200", scale_format="e8m0", split_k=1)
    for flags in ("--recipe cublas --block-scales s.npz:a s.npz:b", "--scale-a s.npz:a --scale-b s.npz:b"):
        assert_bitwise_equal(product(f"{start} --split-k 1 {flags}"), want(of_a, of_b))
    both = f"{start} --block-scales s.npz:a s.npz:b --scale-a 0.3 --scale-b 7"
    assert_bitwise_equal(product(f"{both} --split-k 1"), want([of_a, 0.3], [of_b, 7]))
    assert "blackwell" in run(f"identify {both} d.safetensors")


@pytest.mark.parametrize(
    ("fmt", "flags", "options"),
    [
        ("bf16", "", {}),
        ("bf16", "--layout nn --rows 64", {"layout": "nn", "rows": 64}),
        ("tf32", "--split-k 2", {"split_k": 2}),
    ],
)
def test_mm(fmt, flags, options, run, product):
    a, w = (RNG.standard_normal(shape, np.float32) for shape in ((8, 64), (16, 64)))
    a, w = (x.astype(ml_dtypes.bfloat16) if fmt == "bf16" else x for x in (a, w))
    np.savez("x.npz", a=a, b=w, bias=a[0, :16])
    case = f"x.npz x.npz --transpose-b --format {fmt} --bias x.npz"
    assert_bitwise_equal(product(f"{case} {flags}"), mmaemu.mm(a, w.T, a[0, :16], in_format=fmt, **options))
    assert "mmaemu.mm(" in run(f"identify {case} d.safetensors --recipe cublas --preset H100")


def test_a_split_table_is_read_and_never_replaced(run):
    table = library_calls.LIBRARY_DATA / "split_table_v1.npz"
    Path("t.npz").write_bytes(table.read_bytes())
    assert "not for preset 'L4'" in run(f"matmul {CASE} --split-table t.npz --preset L4 -o d.npy", 2)
    assert "would replace the input" in run(f"matmul {CASE} --split-table t.npz -o t.npz", 2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("x.npz x.npz --scale-a x.npz --scale-b x.npz", "pass it with --bias"),
        ("x.npz:a x.npz:b --scale-a 2", "both --scale-a and --scale-b"),
        ("x.npz:a x.npz:b --out-format bf16", "--recipe cublas"),
        ("x.npz:a x.npz:b --split-k auto", "--recipe cublas"),
        ("x.npz:a x.npz:b --recipe te --promote-every 64", "has no --promote-every"),
        ("x.npz:a x.npz:b --recipe te --split-k 2 --split-table x.npz", "both say"),
        ("x.npz:a x.npz:b --recipe te --split-table x.npz", "table"),
        ("x.npz:a x.npz:b --bias o.npz:integers", "floating-point dtype"),
        ("x.npz:a x.npz:b --scale-a o.npz:wide --scale-b 1", "values that fp32 does not"),
        ("x.npz:a x.npz:b --scale-a 0,5 --scale-b 1", "No such file"),
        ("o.npz:half o.npz:half --format fp16 --scale-a 1 --scale-b 1", "is for FP8"),
    ],
)
def test_a_call_with_two_readings_or_none_is_refused(arguments, message, run):
    np.savez("o.npz", integers=np.arange(16), wide=np.full(8, 0.1), half=np.eye(8, dtype="f2"))
    assert message in run(f"matmul -o d.npy --format e4m3 {arguments}", 2)


def test_torch_files(torch, run, product):
    spread = as_tensor(np.repeat(A, 2, axis=1))[:, ::2]
    layer = {"weight": as_tensor(B).T, "bias": torch.nn.Parameter(as_tensor(C[0]))}
    torch.save({"x": [spread], "model": {"up": layer}, "scale_a": 0.25, "epoch": 3, "note": "text"}, "m.pth")
    case = "m.pth:x.0 m.pth:model.up.weight --transpose-b --bias m.pth:model.up.bias --scale-a m.pth --scale-b 2"
    want = scaled_mm(A, B, 0.25, 2, C[0], out_dtype="bf16")
    assert_bitwise_equal(product(f"{case} --out-format bf16"), want)
    for saved, zipped in ((as_tensor(want), True), ({"out": as_tensor(want), "step": 7}, False)):
        torch.save(saved, "y.bin", _use_new_zipfile_serialization=zipped)
        assert "the same bits" in run("diff y.bin d.safetensors")


def test_packed_fp4_from_torch_is_unpacked_along_its_bytes(torch):
    packed = torch.arange(6, dtype=torch.uint8).reshape(2, 3).view(torch.float4_e2m1fn_x2)
    torch.save({"w": packed, "b": packed.T}, "m.pt")
    w, b = (containers.read(f"m.pt:{name}", "b").array for name in "wb")
    assert w.view(np.uint8).tolist() == b.T.view(np.uint8).tolist() == [[0, 0, 1, 0, 2, 0], [3, 0, 4, 0, 5, 0]]


def test_what_a_torch_file_cannot_give(torch, run, monkeypatch):
    x, loop = torch.eye(2), {}
    loop["self"] = loop
    cases = {
        "restricted loader": {"x": x, "other": Fraction(1, 3)},
        "dense tensor": x.to_sparse(),
        "as bool": x.bool(),
        "no arrays": loop,
        "2 things called 'a.b'": {"a.b": x, "a": {"b": x}},
        "from 'p', 'q'": {"p": x, "q": x},
    }
    for message, saved in cases.items():
        torch.save(saved, "m.pt")
        assert message in run("diff m.pt m.pt", 2)
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.5.1"))
    assert "upgrade torch" in run("diff m.pt m.pt", 2)
    monkeypatch.setitem(sys.modules, "torch", None)
    assert "pip install torch" in run("diff m.pt m.pt", 2)


def test_diff_sees_through_every_way_of_saving(run):
    y = mmaemu.quantize(C, "bf16")
    y[0, 0] = np.nan
    containers.write("y.safetensors", y)
    swapped = y.view(np.uint16).astype(">u2").view(y.dtype.newbyteorder(">"))
    np.savez_compressed("y.npz", f=np.asfortranarray(y), big=swapped, wide=y.astype(">f4"), codes=y.view(np.int16))
    np.save("y.npy", swapped)
    for other in ("y.npy", "y.npz:f", "y.npz:big", "y.npz:wide --format bf16", "y.npz:codes --format bf16"):
        assert run(f"diff y.safetensors {other}") == "the same bits in all 128 outputs: bfloat16 [8, 16]\n"
    assert "add --format bf16" in run("diff y.npz:wide y.npy", 1)
    assert "name the format" in run("diff y.npy y.npz:codes", 2)
    assert "does not" in run("diff y.npy y.npz:wide --format e4m3", 2)
    assert "has shape [8, 384] but" in run("diff x.npz:a x.npz:b", 1)
    assert "No such file" in run("diff y.npy nothing.npy", 2)


def test_diff_says_how_two_outputs_differ_and_holds_neither(run):
    x = np.zeros((2048, 1024), np.uint32)
    y = x.copy()
    places = [100, 700, 1500, 2047], [5, 6, 7, 1023]
    x[places], y[places] = [0x3F800000, 0, 0x7FC00000, 9], [0x3F800003, 1 << 31, 0x7FFFFFFF, 8]
    np.save("x.npy", x.view(np.float32))
    np.savez_compressed("y.npz", np.asfortranarray(y.view(np.float32)))
    assert run("diff x.npy y.npz", 1).splitlines() == [
        "x.npy differs from y.npz in 4 of 2097152 outputs; first at [100, 5]: 0x3f800000, against 0x3f800003 "
        "(1.0 against 1.0000003576278687)",
        "kinds: 2 in value, by at most 3 ulp, 1 in the sign of zero, 1 in NaN payload",
    ]
    report = run("diff x.npy y.npz --json", 1)
    assert (report["same"], report["difference"]["first"], report["difference"]["ulps"]) == (False, [100, 5], 3)
    assert peak_bytes(lambda: run("diff x.npy y.npz", 1))[1] < x.nbytes // 2
