"""docs/performance.md, generated from the files in docs/results/."""

import re
from pathlib import Path
from string import Template

from benchmark import report, results, timing, units
from benchmark.results import Record
from benchmark.sweep import GROUPS
from mmaemu.runtime.files import written_whole

COLUMNS = ("kernel", "preset", "MxKxN", "variant", "median", "a call", "against targets")
KERNEL_COLUMNS = (*COLUMNS[:-1], "spread", "MAC/clk/SM", "MHz", "throttle", COLUMNS[-1])


def add_results(docs: Path, record: Record) -> None:
    """Merge a record into its machine's file."""
    path = docs / "results" / results.file_name(record["machine"])
    results.write(path, results.merged(results.read(path), record) if path.exists() else record)


def write_page(docs: Path) -> None:
    try:
        from benchmark.chart import write_chart
    except ImportError as error:
        raise ValueError('the chart needs matplotlib; pip install ".[bench]", then run --page') from error
    for path in docs.glob("results/*.json"):
        write_chart(results.read(path), path.with_suffix(".svg"))
    with written_whole(docs / "performance.md") as file:
        file.write(page_text(docs).encode())


def page_text(docs: Path) -> str:
    records = {path: results.read(path) for path in sorted(docs.glob("results/*.json"))}
    gpus_first = sorted(records, key=lambda path: "gpu" not in records[path]["machine"])
    names = [_plain(results.machine_name(records[path]["machine"])) for path in gpus_first]
    return Template(Path(__file__).with_name("page_template.txt").read_text()).substitute(
        measured_on="; ".join(names) or "no machine yet",
        machines="".join(_machine(path, records[path]) for path in gpus_first),
        full=_schedule(timing.FULL),
        short=_schedule(timing.SHORT),
        short_on_cpu=_schedule(timing.SHORT_ON_CPU),
    )


def _schedule(schedule: timing.Schedule) -> str:
    warm_up, window = units.duration(schedule.warm_up), units.duration(schedule.window)
    return f"{warm_up} of warm-up, then {schedule.windows} windows of {window}"


def _machine(path: Path, record: Record) -> str:
    machine = record["machine"]
    facts = [f"{machine['multiprocessors']} SMs, driver {machine['driver']}"] if "gpu" in machine else []
    facts += [f"{machine['cpu']}, {machine['cores']} cores"]
    facts += [", ".join(f"{package} {version}" for package, version in machine["versions"].items())]
    parts = [
        f"## {_plain(results.machine_name(machine))}",
        f"{_plain('; '.join(facts))}. Every window is in [the results file](results/{path.name}).",
    ]
    if (chart := path.with_suffix(".svg")).exists():
        parts.append(f"![mmaemu against the peer](results/{chart.name})")
    for name, group in GROUPS.items():
        if rows := [row for row in record["rows"] if row["group"] == name and row["status"] != "skipped"]:
            parts += [f"### {(group.__doc__ or name).removesuffix('.')}", _provenance(name, rows), _table(name, rows)]
    return "\n\n".join(parts) + "\n\n"


def _provenance(group: str, rows: list[Record]) -> str:
    runs: dict[str, list[str]] = {}
    for row in rows:
        command = f"`--sweep {group}{' --short' * row['short']}` at commit {_plain(row['commit'])}"
        runs.setdefault(command, []).append(_plain(row["kernel"]))
    named = [f"{command} ({', '.join(dict.fromkeys(kernels))})" for command, kernels in runs.items()]
    return f"From {' and '.join(named if len(runs) > 1 else runs)}."


def _table(group: str, rows: list[Record]) -> str:
    """A rival has a line of its own among the kernels; elsewhere it shows in our rows' ratios."""
    is_headline = group == "kernels"
    lines = [report.cells(row) for row in rows if is_headline or not row["kernel"].startswith(("peer:", "numpy"))]
    columns = [name for name in (KERNEL_COLUMNS if is_headline else COLUMNS) if any(line[name] for line in lines)]
    body = [[_plain(line[name]).replace("MISSED", "**missed**") for name in columns] for line in lines]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (columns, ["---"] * len(columns), *body))


def _plain(text: str) -> str:
    """Results files come from other people's machines, so their text must not act as Markdown."""
    return re.sub(r"[\\`*|\[\]&]|<(?!=)|\b_|_\b", r"\\\g<0>", " ".join(text.split()))
