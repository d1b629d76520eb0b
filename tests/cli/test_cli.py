import io
import json
import os
import subprocess
import sys
import zipfile
from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mmaemu
from mmaemu import generators
from mmaemu.cli import containers
from mmaemu.testing import assert_bitwise_equal, strategies
from tests.support import ROOT
from tests.support.limits import file_size_limit

reference = partial(mmaemu.matmul, backend="reference")
A, B, C = generators.make("gauss40", 5, 256, 7)
WANT = reference(A, B)


@pytest.fixture(autouse=True)
def in_a_folder_with_operands(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("a.npy", A)
    np.save("b.npy", B)


@pytest.fixture
def product(run):
    def product(arguments):
        run(f"matmul {arguments} -o d.npy --backend reference")
        return np.load("d.npy")

    return product


def save_with_torch(path, **arrays):
    torch, safetensors = pytest.importorskip("torch"), pytest.importorskip("safetensors.torch")
    tensors = {
        name: torch.from_numpy(np.ascontiguousarray(x).view(f"i{x.itemsize}")).view(getattr(torch, x.dtype.name))
        for name, x in arrays.items()
    }
    safetensors.save_file(tensors, path, {"format": "pt"})


SAVED_FORMS = {
    "void": lambda x: x,
    "fortran": np.asfortranarray,
    "uint8": lambda x: x.view(np.uint8),
    "int8": lambda x: x.view(np.int8),
    "float16": lambda x: x.astype(np.float16),
    "float32": lambda x: x.astype(np.float32),
    "big-endian float64": lambda x: x.astype(">f8"),
}


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_every_way_of_saving_gives_the_same_product(form, product):
    a, b = map(SAVED_FORMS[form], (A, B))
    np.save("a.npy", a)
    np.savez_compressed("all.npz", b=b, w=b.T)
    assert_bitwise_equal(product("a.npy all.npz --format e4m3"), WANT)
    assert_bitwise_equal(product("a.npy all.npz:w --format float8_e4m3fn --transpose-b"), WANT)


@pytest.mark.parametrize("fmt", ["e5m2", "bf16", "fp16"])
def test_formats_that_a_npy_file_gives_away_need_no_flag(fmt, product):
    a, b, c = generators.make("any_byte", 5, 40, 7, fmt)
    np.savez("all.npz", a=a, b=b, c=c)
    assert_bitwise_equal(product("all.npz all.npz --c all.npz"), reference(a, b, c))


@pytest.mark.parametrize("fmt", ["e4m3", "e5m2", "bf16", "e4m3fnuz"])
def test_checkpoints_from_torch(fmt, product):
    a, b, _ = generators.make("any_byte", 5, 40, 7, fmt)
    preset = "cdna3" if "fnuz" in fmt else "ada"
    save_with_torch("m:1.safetensors", **{"x": a, "layers.0:up.weight": b.T})
    got = product(f"m:1.safetensors:x m:1.safetensors:layers.0:up.weight --transpose-b --preset {preset}")
    assert_bitwise_equal(got, reference(a, b, preset=preset))


def test_packed_fp4_with_block_scales(product):
    torch, safetensors = pytest.importorskip("torch"), pytest.importorskip("safetensors.torch")
    a, b, _ = generators.make("gauss40", 5, 64, 7, "fp4")
    scales = [np.arange(120, 120 + 2 * n, dtype=np.uint8).reshape(n, 2).view(ml_dtypes.float8_e8m0fnu) for n in (5, 7)]
    packed = {name: np.ascontiguousarray(x).view(np.uint8) for name, x in (("a", a), ("b", b.T))}
    packed = {name: torch.from_numpy(x[:, ::2] | x[:, 1::2] << 4) for name, x in packed.items()}
    safetensors.save_file({name: x.view(torch.float4_e2m1fn_x2) for name, x in packed.items()}, "m.st")
    save_with_torch("s.st", scale_a=scales[0], scale_b=scales[1])
    got = product("m.st m.st --transpose-b --block-scales s.st s.st --preset B200")
    assert_bitwise_equal(got, reference(a, b, preset="B200", block_scales=(scales[0], scales[1].T)))


def test_quantize_rounds_only_when_asked(run, product):
    np.save("x.npy", A.astype(np.float32) * 1.01)
    assert "--quantize" in run("matmul x.npy b.npy --format e4m3 -o d.npy", 2)
    assert_bitwise_equal(product("x.npy b.npy --format e4m3 --quantize"), WANT)


def test_float32_that_tf32_reads_is_passed_as_it_is(product):
    a, b = (np.random.default_rng(0).standard_normal(shape, np.float32) for shape in ((3, 9), (9,)))
    np.savez("x.npz", a=a, b=b)
    assert_bitwise_equal(product("x.npz x.npz --format tf32"), reference(a, b, in_format="tf32"))
    rounded = (mmaemu.quantize(x, "tf32") for x in (a, b))
    assert_bitwise_equal(product("x.npz x.npz --format tf32 --quantize"), reference(*rounded, in_format="tf32"))


@pytest.mark.parametrize("suffix", containers.SUFFIXES)
def test_outputs_are_read_by_the_formats_own_libraries(suffix, run):
    found = run(f"matmul a.npy b.npy --format e4m3 --acc fp16 --promote-every 64 --split-k 2 -o d{suffix} --json")
    load = pytest.importorskip("safetensors.numpy").load_file if suffix == ".safetensors" else np.load
    got = load(f"d{suffix}") if suffix == ".npy" else load(f"d{suffix}")["d"]
    assert_bitwise_equal(got, reference(A, B, acc_dtype=np.float16, promote_every=64, split_k=2))
    assert found["shape"] == [5, 7]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("a.npy b.npy", "--format or --a-format"),
        ("a.npy b.npy --a-format e4m3", "--b-format"),
        ("a.npy b.npy --format bf16", "1-byte codes"),
        ("a.npy b.npy --format e5m2 --quantize", "--codes a"),
        ("a.npy b.npy --format e2m1 --quantize", "e2m1"),
        ("a.npy b.npy --format e4m3 --values b", "raw bytes"),
        ("a.npy b.npy --format e4m3 --values a --codes a", "only one"),
        ("x.npz:wide b.npy --format e4m3 --codes a", "not raw codes"),
        ("a.npy b.npy --format e4m3 -o d.npy/", "not a regular file"),
        ("a.npy b.npy --format fp8", "use one of"),
        ("x.npz:wide b.npy", "--quantize"),
        ("a.npy x.npz:w --format e4m3", "add --transpose-b"),
        ("a.npy b.npy --format e4m3 --transpose-b", "drop --transpose-b"),
        ("a.npy x.npz:square.weight --format e4m3", "--no-transpose-b"),
        ("x.npz b.npy", "FILE:NAME, from 'w', 'wide'"),
        ("x.npz:nope b.npy", "no array 'nope'"),
        ("a.npy:a b.npy", "leave the name out"),
        ("x.npz:objects b.npy", "pickles are never loaded"),
        ("model.pt b.npy", "torch.save"),
        ("text.npy b.npy", "is not a .npy"),
        ("empty.npy b.npy", "is empty"),
        ("huge.npy b.npy", "cut short"),
        ("missing.npy b.npy", "missing.npy: No such file"),
        (". b.npy", "directory"),
        ("a.npy b.npy --format e4m3 --preset tpu", "unknown preset"),
        ("a.npy b.npy --format e4m3 --split-k 0", "between 1"),
        ("a.npy b.npy --format e4m3 -o d.txt", "end its name"),
        ("a.npy b.npy --format e4m3 -o no/d.npy", "no folder"),
    ],
)
def test_what_is_ambiguous_or_wrong_gets_one_line_and_loses_nothing(arguments, message, run):
    others = {"wide": A.astype(np.float32), "square.weight": np.tile(A[0], (256, 1)), "objects": np.array([{}])}
    np.savez("x.npz", w=B.T, **others)
    with zipfile.ZipFile("model.pt", "w") as archive:
        archive.writestr("model/data.pkl", "")
    with open("huge.npy", "wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f2", "fortran_order": False, "shape": (1 << 40, 256)})
    for name, text in {"text.npy": "1,2,3\n4,5,6\n", "empty.npy": "", "d.npy": "mine"}.items():
        Path(name).write_text(text)
    assert message in run(f"matmul -o d.npy {arguments}", 2)
    assert Path("d.npy").read_text() == "mine"


@pytest.mark.parametrize("suffix", containers.SUFFIXES)
@pytest.mark.parametrize("rows", [40, 4000])  # within a write buffer, and past it
def test_a_write_that_fails_leaves_the_old_file(rows, suffix, run):
    np.save("a.npy", np.resize(A, (rows, 32)))
    np.save("b.npy", B[:32])
    Path(f"d{suffix}").write_text("mine")
    with file_size_limit(1024):
        message = run(f"matmul a.npy b.npy --format e4m3 --backend reference -o d{suffix}", 2)
    assert f"d{suffix}: File too large; nothing was written" in message
    assert Path(f"d{suffix}").read_text() == "mine"
    assert len(list(Path().iterdir())) == 3


@pytest.mark.parametrize("link", [None, os.symlink, os.link])
@pytest.mark.parametrize(
    "inputs", ["m.npz:a b.npy", "a.npy m.npz:b", "a.npy b.npy --c m.npz", "a.npy b.npy --block-scales a.npy ./m.npz:a"]
)
def test_an_output_never_replaces_an_input(inputs, link, run):
    np.savez("m.npz", a=A, b=B, c=C)
    before, output = Path("m.npz").read_bytes(), "other.npz" if link else "m.npz"
    if link:
        link("m.npz", output)
    assert "would replace the input" in run(f"matmul {inputs} --format e4m3 -o {output}", 2)
    assert Path("m.npz").read_bytes() == before


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, ">i2", np.int32])
def test_integers_that_could_be_numbers_or_codes_need_a_word(dtype, run, product):
    np.save("x.npy", np.array([1, 2, 3], dtype))
    np.save("w.npy", np.ones(3))
    assert "--values a if" in run("matmul x.npy w.npy --format e4m3 --quantize -o d.npy", 2)
    assert product("x.npy w.npy --format e4m3 --quantize --values a") == 6
    assert product("x.npy x.npy --format bf16 --values a,b") == 14
    assert "--values c if" in run("matmul w.npy w.npy --format e4m3 --c x.npy -o d.npy", 2)


def test_codes_stay_codes_beside_values_that_are_rounded(product):
    np.save("x.npy", A.astype(np.float32) * 1.01)
    np.save("w.npy", B.view(np.uint8))
    np.save("c.npy", C.view(np.uint32))
    assert_bitwise_equal(product("x.npy w.npy --c c.npy --format e4m3 --quantize --codes b,c"), reference(A, B, C))


def test_int64_can_only_be_numbers(run, product):
    np.savez("x.npz", a=[[1, 2, 17]], b=[[1], [1], [1]], c=[[100]], d=np.float32([[119]]))
    assert product("x.npz x.npz --c x.npz --format e4m3 --quantize") == 119
    assert "hopper" in run("identify x.npz x.npz x.npz --c x.npz --format e4m3 --quantize --preset H100")


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("options", ["", "--format fp16", "--format fp16 --quantize", "--format e4m3 --quantize"])
def test_saved_bf16_is_read_as_its_values(order, options, product):
    codes = np.array([[1, 2, 3]], ml_dtypes.bfloat16).view(np.uint16).astype(f"{order}u2")
    np.save("x.npy", codes.view(np.dtype(ml_dtypes.bfloat16).newbyteorder(order)))
    np.savez("c.npz", c=codes[:, :1].view(np.dtype(ml_dtypes.bfloat16).newbyteorder(order)))
    assert product(f"x.npy x.npy --transpose-b --c c.npz --acc fp16 {options or '--acc fp32'}") == 15


@pytest.mark.parametrize("name", ["c", "scale_a", "scale_b", "bias"])
@pytest.mark.parametrize("verb", ["matmul x.npz x.npz -o d.npy", "identify a.npy b.npy x.npz", "trace x.npz b.npy 0 0"])
def test_an_array_that_would_change_the_result_is_not_overlooked(verb, name, run, product):
    np.savez("x.npz", a=A, b=B, d=WANT, **{name: C})
    assert f"also holds {name!r}" in run(f"{verb} --format e4m3", 2)
    assert_bitwise_equal(product("x.npz:a x.npz:b --format e4m3"), WANT)


def test_an_output_saved_as_c_can_be_named(run):
    np.savez("x.npz", a=A, b=B, c=WANT)
    assert "hopper" in run("identify x.npz x.npz x.npz:c --format e4m3 --preset H100")


def test_a_lone_array_serves_only_the_role_that_it_is_named_for(run, product):
    np.savez("x.npz", a=A[:, :5])
    assert "holds only 'a', and no 'b'" in run("matmul x.npz x.npz --format e4m3 -o d.npy", 2)
    assert_bitwise_equal(product("x.npz x.npz:a --format e4m3"), reference(A[:, :5], A[:, :5]))


def saved(suffix, array):
    file = io.BytesIO()
    if suffix == ".safetensors":
        return pytest.importorskip("safetensors.numpy").save({"a": array})
    np.save(file, array) if suffix == ".npy" else np.savez_compressed(file, a=array)
    return file.getvalue()


@pytest.mark.parametrize("suffix", containers.SUFFIXES)
@settings(max_examples=150)
@given(st.integers(0, 1 << 16), st.integers(0, 3), st.binary(max_size=3), st.booleans())
def test_damage_gives_a_value_error_or_the_same_bytes(suffix, at, removed, inserted, cut):
    array = np.arange(12, dtype=np.float16).reshape(3, 4)
    data = saved(suffix, array)
    at %= len(data) - (0 if suffix == ".npz" or cut else array.nbytes + 3)  # only .npz has a checksum over its values
    Path("f").write_bytes(data[:at] if cut else data[:at] + inserted + data[at + removed :])
    try:
        got = containers.read("f", "a").array
    except ValueError:
        return
    assert got.tobytes() == array.tobytes()


@settings(max_examples=40)
@given(st.sampled_from(["e4m3", "e5m2", "bf16", "e2m1", "fp16"]), st.lists(st.integers(0, 3), max_size=3), st.data())
def test_whatever_numpy_saves_is_read_back(fmt, shape, data):
    array = data.draw(strategies.arrays(fmt, tuple(shape))).T
    np.save("f.npy", array)
    assert_bitwise_equal(containers.read("f.npy", "a")[0].view(array.dtype), array)


def test_identify(run):
    np.save("y.npy", reference(A, B, preset="ada", promote_every=64))
    np.save("widened.npy", WANT.astype(ml_dtypes.bfloat16).astype(np.float32))
    first = run("identify a.npy b.npy y.npy --format e4m3 --json")["matches"][0]
    assert first == {"preset": "ada", "promote_every": 64, "split_k": 1, "acc_dtype": "float32", "triton_fp16": False}
    assert run("identify a.npy b.npy y.npy --format e4m3 --preset H100", 1).startswith("No match")
    assert "hopper" in run("identify a.npy b.npy widened.npy --format e4m3 --out-format bf16")


def test_trace(run):
    assert run("trace a.npy b.npy 4 -1 --format e4m3 --json")["value"] == WANT[4, -1]
    assert "block k=32..63" in run("trace a.npy b.npy 0 0 --format e4m3 --stage 1")
    np.save("nan.npy", np.full((1, 256), np.nan))
    assert run("trace nan.npy b.npy 0 0 --format e4m3 --json")["bits"] == "0x7fffffff"


def test_presets_show_each_rows_evidence(run):
    found = {preset["name"]: preset["units"] for preset in run("presets --json")}
    assert list(found) == list(mmaemu.PRESETS)
    assert {unit["evidence"]["kind"] for unit in found["cdna3"]} == {"published"}
    rows = run("presets H100 mi300x").splitlines()
    assert all(("recorded:" in row) == row.startswith("hopper") for row in rows if row.startswith(("hopper", "cdna3")))


def test_probe_a_function(run, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    Path("my_kernels.py").write_text(
        "import mmaemu\n"
        "ada = lambda a, b: mmaemu.matmul(a, b, preset='ada', backend='reference')\n"
        "zero = lambda a, b: 0 * ada(a, b)\n"
    )
    exec(run("probe my_kernels:ada"), names := {})
    assert_bitwise_equal(reference(A, B, preset=names["preset"]), reference(A, B, preset="ada"))
    assert run("probe my_kernels:zero --json", 1)["name"] is None
    assert "module:function" in run("probe my_kernels.py:ada", 2)


def test_the_module_runs_and_loads_no_framework():
    code = "import runpy, sys, atexit; atexit.register(lambda: print({'torch', 'llvmlite', 'rich'} & {*sys.modules}));"
    command = [sys.executable, "-c", code + "runpy.run_module('mmaemu', run_name='__main__')", "info", "--json"]
    printed = subprocess.check_output(command, text=True, cwd=ROOT)
    report, loaded = printed.rsplit("\n", 2)[:2]
    assert (json.loads(report)["mmaemu"], loaded) == (mmaemu.__version__, "set()")


def test_options_take_the_spellings_of_the_python_interface(product):
    assert_bitwise_equal(product("a.npy b.npy --in-format e4m3 --acc-dtype float16"), reference(A, B, acc_dtype="fp16"))


def test_identify_finds_a_result_under_the_name_that_matmul_gives_it(run):
    np.savez("case.npz", a=A, b=B, d=WANT)
    assert "hopper" in run("identify case.npz case.npz case.npz --format e4m3")


@pytest.mark.parametrize(("saved_as", "status"), [(np.float32, 1), (np.float64, 2)])
def test_a_widened_output_gets_the_flag_that_settles_it(run, saved_as, status):
    np.save("y.npy", WANT.astype(ml_dtypes.bfloat16).astype(saved_as))
    assert "--out-format" in run("identify a.npy b.npy y.npy --format e4m3", status)
    assert "hopper" in run("identify a.npy b.npy y.npy --format e4m3 --out-format bf16")


@pytest.mark.parametrize(
    ("fmt", "flags", "options"),
    [("fp16", "--sparse", {"sparse": True}), ("fp64", "--acc fp64 --quantize", {"acc_dtype": "fp64"})],
)
def test_the_sparse_and_float64_instructions(product, fmt, flags, options):
    a, b, _ = generators.make("ramps", 5, 70, 7, fmt, acc=options.get("acc_dtype", "fp32"), sparse=True)
    np.savez("x.npz", a=a, b=b)
    assert_bitwise_equal(product(f"x.npz:a x.npz:b --format {fmt} {flags}"), reference(a, b, in_format=fmt, **options))
