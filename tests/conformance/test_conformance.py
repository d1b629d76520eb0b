import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mmaemu
from mmaemu import cuda, generators
from mmaemu.arithmetic.formats import E4M3, FP16, FP64
from mmaemu.cli import main
from mmaemu.conformance import Record, instruction_jobs, kernels, run_jobs
from mmaemu.cuda import memory, nvrtc, oracle
from mmaemu.cuda.instructions import every_instruction
from mmaemu.cuda.kernels.bare import bare
from mmaemu.cuda.kernels.vary import vary_program
from mmaemu.cuda.modules import Gpu
from tests.support import DATA
from tests.support.stand_in import StandIn

H100_RECORD = DATA / "records" / "h100-v1.npz"


def report(capsys, *argv):
    status = main([*map(str, argv), "--json"])
    printed = capsys.readouterr()
    assert not printed.err
    return status, json.loads(printed.out)


def e4m3_or_tf32(instruction):
    return instruction.a == instruction.b and instruction.a.name in ("e4m3", "tf32")


def wgmma_e4m3(instruction):
    return (instruction.name, instruction.a.name, instruction.b.name, instruction.acc.name) == (
        ("wgmma", "e4m3", "e4m3", "fp32")
    )


@pytest.fixture
def no_gpu(monkeypatch):
    def refuse(index=0):
        raise cuda.CudaError("no NVIDIA driver was found; install one")

    monkeypatch.setattr(cuda, "device_info", refuse)


def test_a_true_gpu_passes_with_at_least_the_outputs_asked_for(monkeypatch, capsys):
    StandIn(monkeypatch, e4m3_or_tf32)
    status, found = report(capsys, "conform", "--only", "instructions", "--outputs", "1e5")
    assert (status, found["differences"], found["hardware_checked"]) == (0, 0, True)
    assert 100_000 <= found["outputs"] < 150_000
    assert {check["against"] for check in found["checks"]} == {"hopper", "hopper-mma-sync", "hopper-wmma"}


def test_exhaustive_puts_every_pair_of_codes_at_every_place(monkeypatch, capsys):
    gpu = StandIn(monkeypatch, wgmma_e4m3)
    status, found = report(capsys, "conform", "--only", "instructions", "--outputs", 1, "--exhaustive")
    assert status == 0
    assert [check["inputs"] for check in found["checks"]] == ["generators", "every c", "every pair"]
    sweeps = [(a.view(np.uint8), b.view(np.uint8)) for a, b in gpu.compared if a.shape == (32, 256, 32)]
    assert len(sweeps) > 20
    for a, b in sweeps:
        assert all(a[k, :, k].tolist() == b[k, k].tolist() == list(range(256)) for k in range(32))


def test_a_gpu_with_other_arithmetic_fails_and_its_record_names_the_right_preset(monkeypatch, capsys, tmp_path):
    gpu = StandIn(monkeypatch, wgmma_e4m3)
    gpu.fault = lambda instruction, a, b, c, d: mmaemu.matmul(a, b, c, preset="ada", backend="reference")
    assert main(["record", str(tmp_path / "r.npz"), "--side", "4", "--outputs", "3000"]) == 1
    printed = capsys.readouterr().out
    assert "FAIL" in printed
    assert "got 0x" in printed
    assert report(capsys, "conform", tmp_path / "r.npz")[0] == 1
    assert report(capsys, "conform", tmp_path / "r.npz", "--preset", "L4")[0] == 0


def test_a_rare_difference_outside_the_sample_is_kept_in_the_record(monkeypatch, capsys, tmp_path):
    gpu = StandIn(monkeypatch, wgmma_e4m3)
    gpu.fault = lambda instruction, a, b, c, d: np.where(c.view(np.uint32) == 12345, np.float32(7), d)
    status, found = report(capsys, "record", tmp_path / "r.npz", "--side", 2, "--outputs", 1, "--exhaustive")
    assert (status, found["differences"]) == (1, 1)
    assert Record.load(tmp_path / "r.npz").samples[-1].c.view(np.uint32).item() == 12345
    assert report(capsys, "conform", tmp_path / "r.npz")[1]["differences"] == 1


def test_a_cuda_failure_fails_its_own_row_only(monkeypatch, capsys):
    def fault(instruction, a, b, c, d):
        if instruction.a.name == "tf32":
            raise cuda.CudaError("it broke")
        return d

    StandIn(monkeypatch, e4m3_or_tf32).fault = fault
    status, found = report(capsys, "conform", "--only", "instructions", "--outputs", 1)
    assert status == 1
    assert all(check["passed"] != check["formats"].startswith("tf32") for check in found["checks"])


def test_probe_names_the_device_and_prints_python(monkeypatch, capsys):
    StandIn(monkeypatch, lambda instruction: instruction.a.size == 1 and instruction.acc.name == "fp32")
    status, found = report(capsys, "probe")
    assert (status, found["same_as"]) == (0, ["hopper"])
    exec(found["python"], names := {})
    assert names["preset"].units == tuple(u for u in mmaemu.PRESETS["hopper"].units if u.inputs[0] == "e4m3")[:1]
    assert main(["probe", "--format", "bf16"]) == 2
    assert "those that it has are: wgmma e4m3" in capsys.readouterr().err


def test_info_lists_the_instructions(monkeypatch, capsys):
    StandIn(monkeypatch)
    assert main(["info"]) == 0
    assert "hopper-mma-sync" in capsys.readouterr().out


@pytest.mark.usefixtures("no_gpu")
def test_without_a_gpu_conform_checks_the_cpu_and_says_so(capsys):
    status, found = report(capsys, "conform", "--preset", "cdna1")
    assert (status, found["hardware_checked"]) == (0, False)
    assert "No hardware was checked" in found["notes"][0]
    assert {check["subject"] for check in found["checks"]} == {"cpu kernel"}


@pytest.mark.usefixtures("no_gpu")
def test_a_wrong_cpu_kernel_fails(monkeypatch, capsys):
    def compute(self, backend, real=kernels.Product.compute, **options):
        return real(self, backend="reference", **options | ({"preset": "cdna2"} if backend == "cpu" else {}))

    monkeypatch.setattr(kernels.Product, "compute", compute)
    assert main(["conform", "--preset", "cdna1"]) == 1
    assert "cpu kernel differs from cdna1 reference" in capsys.readouterr().out


@pytest.mark.usefixtures("no_gpu")
@pytest.mark.parametrize(
    "argv",
    ["conform --only instructions", "conform --exhaustive", "probe", "record r.npz", "record-splits s.npz --layer 8x8"],
)
def test_what_needs_a_gpu_refuses_without_one(argv, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(argv.split()) == 2
    assert "No GPU can be used: no NVIDIA driver" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_the_h100_record_replays(capsys):
    status, found = report(capsys, "conform", H100_RECORD)
    assert (status, len(found["checks"]), found["differences"]) == (0, 24, 0)
    assert "H100" in found["replayed"][0]["device"]
    assert report(capsys, "conform", H100_RECORD, "--preset", "blackwell")[0] == 1


def test_the_record_of_every_instruction_replays_and_tells_them_apart(capsys):
    path = DATA / "records" / "h200-every-instruction.npz"
    status, found = report(capsys, "conform", path)
    assert (status, len(found["checks"]), found["differences"]) == (0, len(every_instruction(90)), 0)
    _, found = report(capsys, "conform", path, "--preset", "hopper-wmma")
    assert "left out" in found["notes"][-1]
    assert {(each["subject"], each["formats"][:4]) for each in found["checks"] if not each["passed"]} == {
        ("wgmma", "tf32"),
        ("mma.sync", "tf32"),
    }
    assert main(["conform", str(H100_RECORD), "--preset", "mi100"]) == 1


@pytest.mark.parametrize("arch", [75, 80, 120])
def test_the_instructions_of_other_gpus_compile(arch):
    try:
        compiler = nvrtc.compiler(arch, 13000)
    except cuda.NoCompilerError as error:
        pytest.skip(str(error))
    for each in {(each.name, each.a, each.acc): each for each in every_instruction(arch)}.values():
        assert compiler.image(bare(each).source, arch, 13000)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 2}, "upgrade mmaemu"),
        ({"samples": []}, "no samples"),
        ({"about": {"device": "\x1b[2J"}}, "control characters"),
        ({"samples": [{"formats": 3}]}, "damaged"),
    ],
)
def test_a_record_that_cannot_be_trusted_is_refused(change, message, tmp_path):
    arrays = dict(np.load(H100_RECORD))
    manifest = json.loads(arrays["manifest"].tobytes()) | change
    np.savez(tmp_path / "r.npz", **arrays | {"manifest": np.frombuffer(json.dumps(manifest).encode(), np.uint8)})
    with pytest.raises(ValueError, match=message):
        Record.load(tmp_path / "r.npz")


@settings(max_examples=25)
@given(st.randoms(use_true_random=False), st.booleans())
def test_a_damaged_record_is_refused_or_unchanged(tmp_path_factory, random, cut):
    data = bytearray(H100_RECORD.read_bytes())
    at = random.randrange(len(data))
    data[at:] = b"" if cut else bytes([data[at] ^ 0x55]) + data[at + 1 :]
    path = tmp_path_factory.mktemp("record") / "r.npz"
    path.write_bytes(data)
    try:
        record = Record.load(path)
    except ValueError:
        return
    assert all(check.passed for check in record.replay())


@pytest.mark.gpu
def test_this_gpu_conforms_and_probes_as_its_preset(capsys):
    status, found = report(capsys, "conform", "--only", "instructions", "--outputs", "1e6")
    assert (status, found["hardware_checked"]) == (0, True)
    assert found["checks"][0]["against"] in report(capsys, "probe", "--format", "fp16")[1]["same_as"]


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["wgmma.sp", "wmma"])
def test_a_difference_among_the_varied_cases_comes_back(name):
    real = next((each for each in oracle.instructions() if each.name == name), None)
    if real is None:
        pytest.skip(f"this GPU has no {name} that mmaemu knows")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(
            mmaemu.PRESETS, "narrow", mmaemu.PRESETS[real.preset].vary("fp16", name="narrow", aligned_bits=24)
        )
        patch.setattr(oracle, "instructions", lambda index: (replace(real, preset="narrow"),))
        (check,) = run_jobs(instruction_jobs(0, outputs=1e7, side=1))
        assert not any(Record({}, [sample], []).replay()[0].passed for sample in check.kept[1:])
    assert (check.differences > 10_000, len(check.kept) > 5) == (True, True)
    assert Record({}, check.kept, []).replay(real.preset)[0].passed


@pytest.mark.gpu
@pytest.mark.parametrize("fmt", [E4M3, FP16, FP64], ids=str)
def test_varied_lines_are_new_and_keep_their_edges(fmt):
    lines = generators.make("nan_inf", 50, 32, 1, fmt).a
    lines[:, 1] = -lines[:, 0]
    given, shape = cuda.DeviceArray.from_numpy(lines), (20, *lines.shape)
    program = vary_program((given.shape, given.strides), shape, fmt, Gpu.of(0))
    varied = np.vstack([program((given, seed), shape, fmt, memory.KIND, memory.Place(), 0).numpy() for seed in (0, 1)])
    assert len({line.tobytes() for line in varied.reshape(-1, 32)}) > 1200
    with np.errstate(all="ignore"):
        old, new = np.broadcast_arrays(lines.astype(np.float64), varied.astype(np.float64))
    np.testing.assert_array_equal(new[..., 1], -new[..., 0])
    assert (np.isnan(new) == np.isnan(old)).all()
    assert (np.frexp(new)[1] == np.frexp(old)[1])[abs(old) >= 2.0**fmt.min_exponent].all()


@pytest.mark.gpu
def test_the_comparison_on_the_device_notices_a_wrong_preset(monkeypatch):
    """Zero differences mean something only if there can be more."""
    real = next(each for each in oracle.instructions() if (each.a.name, each.acc.name) == ("fp16", "fp16"))
    monkeypatch.setattr(oracle, "instructions", lambda index: (replace(real, preset="volta"),))
    generated, every_c = run_jobs(instruction_jobs(0, outputs=1e6, exhaustive=True, side=2))
    assert generated.differences > 1000
    assert every_c.differences > 1000
    for sample in (generated.kept[-1], every_c.kept[-1]):
        record = Record({}, [sample], [])
        assert (record.replay()[0].passed, record.replay(real.preset)[0].passed) == (False, True)
