"""The measurements in docs/performance.md, and its chart, from the files in docs/results/."""

import re
from pathlib import Path

from benchmark import results
from benchmark.report import Record, cells, machine_name, summary
from mmaemu.runtime.files import written_whole

START, END = "<!-- From here on, written by `python tools/bench_kernels.py --page`. -->\n", "<!-- Up to here. -->\n"
COLUMNS = ("kernel", "preset", "MxKxN", "variant", "median", "a call", "against targets")
HEADLINES = (  # patterns for "group kernel preset shape variant"
    r"kernels (?!peer|v1|v4|vt:).*",
    r"rows (ht|native) hopper 1x.*",
    r"decode (ht|auto) .*",
    r"formats (auto ampere \S+ bf16|wide hopper \S+ fp16|auto blackwell 2048x\S+ (mx|e2m1, nvfp4) scales)",
    r"attention .*attention.*",
    r"cpu-shapes cpu hopper (\S+ NumPy|512x\S+ bf16.*)",
)


def publish(docs: Path, records: list[Record]) -> None:
    """Merge each record into its machine's file, then bring the page and its chart up to date."""
    for record in records:
        path = docs / "results" / results.file_name(record["machine"])
        results.write(path, results.merged(results.read(path), record) if path.exists() else record)
    text = page_text(docs)
    _draw_chart(docs)
    with written_whole(docs / "performance.md") as file:
        file.write(text.encode())


def page_text(docs: Path) -> str:
    before, started, rest = (docs / "performance.md").read_text(encoding="utf-8").partition(START)
    if not started or END not in rest:
        raise ValueError(f"{docs / 'performance.md'} has lost the comments around its measurements; restore them")
    return before + START + "".join(_section(*each) for each in _machines(docs)) + "\n" + END + rest.partition(END)[2]


def _machines(docs: Path) -> list[tuple[str, Record, list[Record]]]:
    """Each results file's name, record and headline rows, GPUs first."""
    found = []
    for path in sorted(docs.glob("results/*.json")):
        record = results.read(path)
        found.append((path.name, record, list(filter(_is_headline, record["rows"]))))
    return sorted(found, key=lambda each: "gpu" not in each[1]["machine"])


def _is_headline(row: Record) -> bool:
    text = "{group} {kernel} {preset} {shape} {variant}".format(**row)
    return "rate" in row and bool(re.fullmatch("|".join(HEADLINES), text))


def _section(file_name: str, record: Record, rows: list[Record]) -> str:
    machine = record["machine"]
    commits = " and ".join(dict.fromkeys(row["commit"] for row in rows or record["rows"]))
    sweeps = ", ".join(f"`--sweep {group}`" for group in dict.fromkeys(cells(row)["group"] for row in rows))
    facts = _plain(f"commit {commits}" + f", with driver {machine.get('driver')}" * ("gpu" in machine))
    body = [[_plain(cells(row)[name]).replace("MISSED", "**missed**") for name in COLUMNS] for row in rows]
    table = "".join(f"| {' | '.join(line)} |\n" for line in (COLUMNS, ["---"] * len(COLUMNS), *body))
    return (
        f"\n### {_plain(machine_name(machine))}\n\n{table}\n"
        f"From {sweeps or 'a sweep'} at {facts}.\n[All rows](results/{file_name}): {summary(record['rows'])}.\n"
    )


def _draw_chart(docs: Path) -> None:
    try:
        import matplotlib
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ValueError('the chart needs matplotlib; pip install ".[bench]", then run --page') from error
    gains = {
        f"{machine_name(record['machine'])}: {row['kernel']}, {row['shape']}": float(target["text"].split()[0])
        for _, record, rows in _machines(docs)
        for row in rows
        for target in row["targets"]
        if " x peer" in target["text"]
    }
    if not gains:
        return
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "mmaemu", "text.parse_math": False}):
        figure = Figure(figsize=(9, 0.9 + 0.28 * len(gains)), layout="constrained")
        axes = figure.subplots()
        bars = axes.barh(list(gains), [gain - 1 for gain in gains.values()], left=1, color="#1f6fb4")
        axes.bar_label(bars, [f"{gain:g}x" for gain in gains.values()], padding=3)
        axes.set(xscale="log", xlabel="mmaemu's speed over the peer's, on E4M3 (log scale)")
        axes.xaxis.set_major_formatter("{x:g}")
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
        with written_whole(docs / "results" / "chart.svg") as file:
            figure.savefig(file, format="svg", metadata={"Date": None})


def _plain(text: str) -> str:
    """Results files come from other people's machines, so their text must not act as Markdown."""
    return re.sub(r"[\\`*|\[\]&]|<(?!=)|\b_|_\b", r"\\\g<0>", " ".join(text.split()))
