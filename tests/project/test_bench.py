"""The benchmark's logic, on a pretend GPU and a pretend peer. No test here depends on how long anything takes."""

import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from importlib.util import find_spec

import numpy as np
import pytest

from benchmark import ROOT, cli, page, results, runner, sweep, timing
from benchmark.calls import make_repeat
from benchmark.operands import make_operands
from benchmark.problems import WITHOUT_WGMMA, Goal, Problem, Run
from benchmark.results import score_of
from benchmark.samples import reference_sample
from tests.conftest import why_no_gpu
from tests.support import DATA
from tests.support.bench_fakes import pretend_gpu

VERSION_1 = DATA / "benchmark" / "results_v1.json"

PRETEND_PEER = """
import torch

def accumulate(a, weight, *, use_fast_accum, profile, splitk, backend):
    assert (profile, backend) == ("hopper", "reference")
    return a.float() @ weight.float().T
"""


@pytest.fixture(autouse=True)
def brief_windows(monkeypatch):
    for name in ("FULL", "SHORT", "SHORT_ON_CPU"):
        monkeypatch.setattr(timing, name, timing.Schedule(1e-4, 2, 1e-4))
    monkeypatch.setattr(timing, "BLAS_SPIN_SECONDS", 0)


@pytest.fixture
def faults(monkeypatch, request):
    monkeypatch.setattr(runner, "new_processes", lambda *_: ThreadPoolExecutor(1))
    return pretend_gpu(monkeypatch, getattr(request, "param", "numpy"))


@pytest.fixture
def bench(tmp_path):
    def run(arguments):
        status = cli.main([*arguments.split(), "--out", str(tmp_path / "out.json")])
        return status, results.read(tmp_path / "out.json")

    return run


def by_kernel(record):
    return {row["kernel"]: row for row in record["rows"] if row["measure"] == "time"}


def test_kernels_are_timed_on_their_own_presets(faults, bench, capsys):
    status, record = bench("--kernels v1,v4,h1 --shape 20x48x24 --commit abc123")
    rows = by_kernel(record)
    assert status == 0
    assert {kernel: row["preset"] for kernel, row in rows.items()} == {"v1": "ada", "v4": "ada", "h1": "hopper"}
    assert {"gpu": "Pretend GPU", "commit": "abc123", "driver": "1.2.3 (CUDA 12.8)"}.items() < record["machine"].items()
    row = rows["v4"]
    assert (row["clock_mhz"], row["throttle"], len(row["windows"])) == (1500, ["power cap"], 2)
    assert row["rate"] == pytest.approx(20 * 48 * 24 / row["seconds"], rel=1e-3)
    assert row["mac_per_clock_per_sm"] == pytest.approx(row["rate"] / 1.5e9 / 100, rel=1e-3)
    assert "MAC/clk/SM" in capsys.readouterr().out


@pytest.mark.parametrize("faults", ["numpy", *["torch"] * bool(find_spec("torch"))], indirect=True)
@pytest.mark.parametrize(("sampled", "checker"), [(True, "reference"), (False, "plain kernel")])
def test_one_wrong_bit_is_never_timed(faults, bench, sampled, checker):
    rows_sampled = reference_sample(Problem(150, 16, 150)).where[0].ravel()
    spoiled = next(row for row in range(150) if (row in rows_sampled) == sampled)

    def flip(result):
        result[spoiled, 0] ^= 1

    faults["fma"] = flip
    status, record = bench("--kernels h4,ht --shape 150x16x150")
    rows = by_kernel(record)
    assert (status, rows["h4"]["status"], rows["ht"]["status"]) == (1, "mismatch", "ok")
    assert f"differs from the {checker} in 1 " in rows["h4"]["reason"]
    assert "seconds" not in rows["h4"]


def test_a_failing_kernel_does_not_stop_the_others(faults, bench):
    faults["tensor"] = lambda result: 1 / 0
    status, record = bench("--kernels ht,h4 --shape 8x32x8")
    assert (status, [row["status"] for row in record["rows"]]) == (1, ["failed", "ok"])


def small(run):
    problem = run.problem
    sizes = {"m": problem.m % 5 + 1, "k": 256, "n": 128 if problem.scales else 3, "batch": min(problem.batch, 3)}
    return replace(run, problem=replace(problem, **sizes), kernel="reference" if run.kernel == "cpu" else run.kernel)


def test_every_row_of_the_sweep_runs(faults):
    runs = [small(row.run) for row in sweep.with_baselines(sweep.sweep_rows(["all"]))]
    runs = [run for run in runs if run.measure != "first call"]
    *_, measured = runner.Runner(cli.Gpu(), None, True, None).measure(runs)
    assert measured.keys() == set(runs)
    for run, figures in measured.items():
        may_skip = (
            run.is_peer or run.kernel in ("cublas", *WITHOUT_WGMMA) or run.problem.interface in ("emulate", "jax.jit")
        )
        allowed = ("ok", "skipped") if may_skip or run.problem.arrays == "torch" else ("ok",)
        assert figures["status"] in allowed, (run, figures)


def test_a_first_call_is_made_in_a_new_process(bench):
    status, record = bench("--sweep cpu-interfaces --only ^auto.*x16.NumPy")
    assert status == 0
    assert [(row["measure"], row["same_bits"]) for row in record["rows"]] == [("host time", True), ("first call", True)]


def test_the_peer_runs_in_its_own_process_beside_numpy(bench, tmp_path):
    pytest.importorskip("torch")
    (tmp_path / "mmaemu").mkdir()
    (tmp_path / "mmaemu" / "api.py").write_text(PRETEND_PEER)
    (tmp_path / "mmaemu" / "__init__.py").write_text("from mmaemu.api import accumulate")
    status, record = bench(f"--kernels reference --shape 8x64x8,4x64x8 --peer {tmp_path}")
    rows = by_kernel(record)
    assert (status, rows["peer:reference"]["status"], rows["peer:reference"]["same_bits"]) == (0, "ok", False)
    assert [target["text"].split(" x ")[1] for target in rows["reference"]["targets"]] == ["peer", "NumPy"]
    assert any(row.get("host_bytes") for row in record["rows"])


@pytest.mark.parametrize(
    "options",
    [
        {"c": True, "batch": 5},
        {"row_major_b": True, "data": "finite_codes"},
        *sweep.INTERFACES[:3],
        {"interface": "mm", "formats": ("tf32", "tf32")},
    ],
    ids=str,
)
def test_a_sample_is_part_of_the_whole_result(options):
    problem = Problem(130, 256, 256, **options)
    whole = make_repeat(problem, "reference", make_operands(problem))(1)
    sample = reference_sample(problem)
    assert sample.want.size >= 16384
    assert np.array_equal(whole.view(sample.want.dtype)[sample.where], sample.want)


def test_a_sample_of_attention_is_part_of_the_whole_result():
    problem = Problem(200, 64, 300, formats=("bf16", "bf16"), batch=3, interface="attention")
    whole = make_repeat(problem, "reference", make_operands(problem))(1)
    sample = reference_sample(problem)
    assert np.array_equal(whole.view(sample.want.dtype)[sample.where], sample.want)


def test_decode_shapes_are_drawn_afresh_and_replace_those_published():
    draws = [[row.run.problem for row in sweep.sweep_rows(["decode"])] for _ in range(5)]
    assert len({problem.shape for draw in draws for problem in draw}) > sweep.DECODED_LAYERS
    assert all(problem.m <= 16 and problem.k * problem.n >= 40e6 for draw in draws for problem in draw)
    row = results.read(VERSION_1)["rows"][0]
    old, new = ({"rows": [row | {"group": group, "shape": shape} for group in ("decode", "rows")]} for shape in "ab")
    kept = [(row["group"], row["shape"]) for row in results.merged(old, new)["rows"]]
    assert kept == [("rows", "a"), ("decode", "b"), ("rows", "b")]


def test_every_contestant_leads_a_round():
    assert timing.rotation(3, 3) == [0, 1, 2, 1, 2, 0, 2, 0, 1]


def test_targets_score_one_when_just_met():
    slow, fast = Run(Problem(1, 1, 1), "plain"), Run(Problem(1, 1, 1), "fma")
    measured = {slow: {"rate": 1.0}, fast: {"rate": 4.0}}
    assert score_of(Goal("rate", 0.5, (slow, fast)), {"rate": 2.0}, measured)["score"] == 1
    assert score_of(Goal("seconds", 1.0), {"seconds": 4.0}, measured)["score"] == 0.25
    assert score_of(Goal("rate", 2, (slow,)), {"rate": 2.0}, {slow: {"status": "failed"}}) is None


@pytest.mark.parametrize("arguments", ["--kernels h9", "--shape 3x4", "--shape 0x4x4", "--sweep x", "--peer nowhere"])
def test_bad_arguments_get_one_line(arguments, capsys):
    assert cli.main(arguments.split()) == 2
    assert len(capsys.readouterr().err.splitlines()) == 1


def test_without_a_gpu_one_line_names_the_cpu_kernels(tmp_path):
    if not why_no_gpu():
        pytest.skip("this machine has a GPU")
    command = [sys.executable, ROOT / "tools" / "bench_kernels.py", "--kernels", "v1,v4,h1", "--shape", "7b"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (2, "", 1)
    assert "--kernels cpu,reference" in done.stderr


def test_version_1_is_shown_and_other_versions_are_refused(tmp_path, capsys):
    assert cli.main(["--show", str(VERSION_1)]) == 0
    assert "GMAC/s" in capsys.readouterr().out
    (tmp_path / "later.json").write_text(json.dumps(results.read(VERSION_1) | {"version": 2}))
    with pytest.raises(ValueError, match="not a results file of version 1"):
        results.read(tmp_path / "later.json")


def test_publishing_merges_rows_and_keeps_text_as_text(faults, bench, tmp_path, monkeypatch):
    pytest.importorskip("matplotlib")
    monkeypatch.setattr(cli, "DOCS", tmp_path)
    (tmp_path / "performance.md").write_text(f"before\n{page.START}stale\n{page.END}after\n")
    monkeypatch.setattr(sweep, "SEVEN_B", Problem(4, 32, 8))
    for arguments in "--only ^(h4|vt)\\s --commit first", "--only ^h.\\s --commit <b>|second":
        assert bench(f"--sweep kernels {arguments} --publish")[0] == 0
    rows = results.read(tmp_path / "results" / "pretend-gpu.json")["rows"]
    assert {row["kernel"]: row["commit"][-5:] for row in rows} == {"vt": "first"} | dict.fromkeys(
        ("h4", "ht", "h1"), "econd"
    )
    text = (tmp_path / "performance.md").read_text()
    assert r"first and \<b>\|second" in text
    assert [word in text for word in ("before", "stale", "after")] == [True, False, True]


def test_the_page_matches_the_results():
    text = (cli.DOCS / "performance.md").read_text()
    assert text == page.page_text(cli.DOCS), "run python tools/bench_kernels.py --page"


def test_the_chart_shows_each_gain_over_the_peer(tmp_path):
    pytest.importorskip("matplotlib")
    (tmp_path / "performance.md").write_text(page.START + page.END)
    record = results.read(VERSION_1)
    record["rows"][0] |= {"group": "kernels", "targets": [{"text": "7.25 x peer (>= 2)", "score": 3.6}]}
    page.publish(tmp_path, [record])
    assert ">7.25x<" in (tmp_path / "results" / "chart.svg").read_text()


def test_one_command_prints_every_published_row(capsys):
    assert cli.main(["--show"]) == 0
    rows = [row for path in cli.DOCS.glob("results/*.json") for row in results.read(path)["rows"]]
    assert len(re.findall(r" \d+x\d+x\d+", capsys.readouterr().out)) == len(rows)


@pytest.mark.parametrize("damage", [{"rows": [{}]}, {"machine": {}}, {"rows": None}], ids=str)
def test_a_damaged_results_file_is_refused_before_anything_is_published(damage, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(cli, "DOCS", tmp_path)
    (tmp_path / "bad.json").write_text(json.dumps(results.read(VERSION_1) | damage))
    assert cli.main(["--add", str(VERSION_1), str(tmp_path / "bad.json")]) == 2
    assert "bad.json" in capsys.readouterr().err
    assert not (tmp_path / "results").exists()


@pytest.mark.gpu
def test_on_a_real_gpu(bench):
    status, record = bench("--kernels v1,v4,h1,ht:mma.sync --shape 200x320x264")
    assert (status, [row["status"] for row in record["rows"]]) == (0, ["ok"] * 4)
