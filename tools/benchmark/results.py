"""The results file: JSON that names the machine and holds every row's figures."""

import json
import platform
import re
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from importlib import metadata
from operator import itemgetter
from pathlib import Path

import mmaemu.cuda
from benchmark import ROOT
from benchmark.gpu import Gpu
from benchmark.problems import Goal, Row, Run
from benchmark.report import Record, figure, machine_name, text_report
from mmaemu.cpu import get_num_threads
from mmaemu.runtime.files import written_whole

FORMAT, VERSION = "mmaemu benchmark", 1


def describe_machine(gpu: Gpu | None, commit: str | None) -> Record:
    machine: Record = {
        "date": datetime.now(UTC).date().isoformat(),
        "commit": commit or _git_commit(),
        "cpu": _cpu_name(),
        "cores": get_num_threads(),
        "versions": {"python": platform.python_version()},
    }
    for package in ("numpy", "llvmlite", "torch", "cuda-bindings"):
        with suppress(metadata.PackageNotFoundError):
            machine["versions"][package] = metadata.version(package)
    if gpu:
        machine |= {"gpu": gpu.info.name, "multiprocessors": gpu.info.multiprocessors, "driver": gpu.driver()}
        machine["kernel_hash"] = mmaemu.cuda.kernel_hash()
    return machine


def file_name(machine: Record) -> str:
    return re.sub(r"[^a-z0-9]+", "-", machine_name(machine).lower()).strip("-") + ".json"


def make_record(machine: Record, short: bool, rows: Sequence[Row], measured: Mapping[Run, Record]) -> Record:
    origin = {"commit": machine["commit"], "short": short}  # in each row, since a machine's file merges several runs
    done = [_row_record(row, measured) | origin for row in rows if row.run in measured]
    return {"format": FORMAT, "version": VERSION, "machine": machine, "rows": done}


def merged(old: Record, new: Record) -> Record:
    """Both records' rows; one that was measured again keeps its place and takes the new figures.

    Decode shapes are drawn afresh at each run, so new ones replace all the old.
    """
    redrawn = {"decode"} & {row["group"] for row in new["rows"]}
    kept = [row for row in old["rows"] if row["group"] not in redrawn]
    identity = itemgetter("group", "kernel", "preset", "shape", "variant", "measure")
    return new | {"rows": list({identity(row): row for row in kept + new["rows"]}.values())}


def write(path: Path, record: Record) -> None:
    """Whole or not at all, and one row a line, so that a new measurement makes a readable diff."""
    head = json.dumps({key: value for key, value in record.items() if key != "rows"}, indent=1).removesuffix("\n}")
    rows = ",\n".join(f"  {json.dumps(row)}" for row in record["rows"])
    path.parent.mkdir(parents=True, exist_ok=True)
    with written_whole(path) as file:
        file.write(f'{head},\n "rows": [\n{rows}\n ]\n}}\n'.encode())


def read(path: Path) -> Record:
    try:
        record = json.loads(path.read_bytes())
        if (record["format"], record["version"]) != (FORMAT, VERSION):
            raise ValueError("it has another format or version")
        text_report(record)  # which needs every field
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        cause = f"{type(error).__name__}: {error}"
        raise ValueError(f"{path} is not a results file of version {VERSION} ({cause}); measure again") from error
    return record


def score_of(target: Goal, own: Record, measured: Mapping[Run, Record]) -> Record | None:
    """The comparison as text, with a score of 1 or more if the target is met."""
    quantity, bound, against, name = target
    others = [measured[run][quantity] for run in against if quantity in measured.get(run, ())]
    if quantity not in own or (against and not others):
        return None
    sign, best = (">=", max) if quantity == "rate" else ("<=", min)
    value = own[quantity] / best(others, default=1)
    if bound is None:
        return {"text": f"{value:.3g} x {name}"}
    text = f"{value:.3g} x {name} ({sign} {bound:.3g})" if against else f"{sign} {figure(quantity, bound)}"
    return {"text": text, "score": value / bound if quantity == "rate" else bound / max(value, bound / 1000)}


def _row_record(row: Row, measured: Mapping[Run, Record]) -> Record:
    run, figures = row.run, measured[row.run]
    record = {
        "group": row.group,
        "kernel": run.kernel,
        "preset": run.problem.preset,
        "shape": run.problem.shape,
        "variant": run.problem.variant,
        "measure": run.measure,
        **figures,
        "targets": [score for target in row.targets if (score := score_of(target, figures, measured))],
    }
    return json.loads(json.dumps(record), parse_float=lambda text: float(f"{float(text):.5g}"))


def _git_commit() -> str:
    with suppress(OSError, subprocess.CalledProcessError):
        command = ["git", "describe", "--always", "--dirty", "--abbrev=10", "--exclude=*"]
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout.strip()
    return "unknown"


def _cpu_name() -> str:
    with suppress(OSError):
        if found := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            return found[1].strip()
    return platform.processor() or platform.machine()
