"""The results file: JSON that names the machine and holds every row's figures."""

import json
import os
import platform
import re
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from importlib import metadata
from operator import itemgetter
from pathlib import Path
from typing import Any

import mmaemu.cuda
from benchmark import ROOT
from benchmark.gpu import Gpu
from benchmark.problems import Run
from benchmark.rows import Row
from mmaemu.runtime.files import written_whole

FORMAT, VERSION = "mmaemu benchmark", 1
Record = dict[str, Any]


def describe_machine(gpu: Gpu | None, commit: str | None) -> Record:
    machine: Record = {
        "date": datetime.now(UTC).date().isoformat(),
        "commit": commit or _git_commit(),
        "cpu": _cpu_name(),
        "cores": len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count(),
        "versions": {"python": platform.python_version()},
    }
    for package in ("numpy", "llvmlite", "torch", "cuda-bindings"):
        with suppress(metadata.PackageNotFoundError):
            machine["versions"][package] = metadata.version(package)
    if gpu:
        machine |= {"gpu": gpu.info.name, "multiprocessors": gpu.info.multiprocessors, "driver": gpu.driver()}
        machine["kernel_hash"] = mmaemu.cuda.kernel_hash()
    return machine


def machine_name(machine: Record) -> str:
    return machine.get("gpu") or f"{machine['cpu']}, {machine['cores']} cores"


def file_name(machine: Record) -> str:
    return re.sub(r"[^a-z0-9]+", "-", machine_name(machine).lower()).strip("-") + ".json"


def make_record(machine: Record, short: bool, rows: Sequence[Row], measured: Mapping[Run, Record]) -> Record:
    origin = {"commit": machine["commit"], "short": short}  # in each row, since a machine's file merges several runs
    done = [_row_record(row, measured) | origin for row in rows if row.run in measured]
    return {"format": FORMAT, "version": VERSION, "machine": machine, "rows": done}


def merged(old: Record, new: Record) -> Record:
    """Both records' rows; one that was measured again keeps its place and takes the new figures."""
    identity = itemgetter("group", "kernel", "preset", "shape", "variant", "measure")
    return new | {"rows": list({identity(row): row for row in old["rows"] + new["rows"]}.values())}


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
    except ValueError as error:
        raise ValueError(f"{path} is not JSON ({error}); measure again or remove it") from error
    if not isinstance(record, dict) or (record.get("format"), record.get("version")) != (FORMAT, VERSION):
        raise ValueError(f"{path} is not a results file of version {VERSION}; measure again or remove it")
    return record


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
        "targets": [score for target in row.targets if (score := target.score(figures, measured))],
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
