"""The rows that a command line asks for."""

import argparse
import re
from dataclasses import replace

import mmaemu.cuda
from benchmark import sweep
from benchmark.problems import (
    CPU_KERNELS,
    LAYERS,
    WITHOUT_WGMMA,
    Problem,
    Row,
    Run,
    against_numpy,
    against_peer,
    run_of,
)
from mmaemu.arithmetic.formats import FORMATS, INPUT_FORMATS
from mmaemu.dispatch import BACKENDS, SHORT_NAMES
from mmaemu.plans.matmul import FAMILIES

RIVALS = ("cublas", "numpy", "peer:reference", "peer:h1", "peer:h4", "peer:v1", "peer:v4", "peer:v9")


def chosen_rows(options: argparse.Namespace) -> list[Row]:
    if options.peer and not (options.peer / "mmaemu" / "api.py").is_file():
        raise ValueError(f"{options.peer} does not hold the peer; pip install --no-deps --target DIR mmaemu==0.1.0")
    if options.publish and not options.sweep:
        raise ValueError("--publish needs --sweep; use --out for other results")
    if options.sweep:
        rows = sweep.sweep_rows(_listed(options.sweep, [*sweep.SETS, *sweep.GROUPS], "group"))
    else:
        rows = _kernel_rows(options)
    if options.only:
        rows = [row for row in rows if re.search(options.only, _searched_text(row.run))]
    rows = [row for row in sweep.with_baselines(rows) if options.peer or not row.run.is_peer]
    if not rows:
        raise ValueError("no rows are left to measure; check --only, and give --peer for the peer's kernels")
    return rows


def served(run: Run) -> bool:
    """Whether this GPU has the kernel family that the run names; a sweep leaves out those that it lacks."""
    family = SHORT_NAMES[run.kernel][1] if run.kernel in SHORT_NAMES else run.kernel
    if family not in FAMILIES or family == "plain":
        return True
    a, b, acc = (FORMATS[name] for name in (*run.problem.formats, run.problem.acc))
    arithmetic = mmaemu.PRESETS[run.problem.preset].arithmetic(a, b, acc)
    return arithmetic is not None and family in mmaemu.cuda.families(arithmetic)


def _searched_text(run: Run) -> str:
    return f"{run.kernel} {run.problem.preset} {run.problem.shape} {run.problem.variant}"


def _kernel_rows(options: argparse.Namespace) -> list[Row]:
    kernels = _listed(options.kernels, [*BACKENDS, *WITHOUT_WGMMA, *RIVALS], "kernel") + ["cublas"] * options.cublas
    formats = _listed(options.format, [fmt.name for fmt in INPUT_FORMATS], "format")
    names = ("acc", "data", "batch", "row_major_b", "c", "promote_every", "split_k")
    stated, rows = {name: getattr(options, name) for name in names}, []
    for m, k, n in _shapes(options, on_cpu=all(kernel in CPU_KERNELS for kernel in kernels)):
        problem = Problem(m, k, n, mmaemu.resolve_preset(options.preset).name, (formats[0], formats[-1]), **stated)
        for kernel in kernels:
            run = run_of(replace(problem, arrays="numpy") if kernel in CPU_KERNELS else problem, kernel)
            rivals = against_peer(run, None) + ([] if run.needs_gpu else against_numpy(problem, None))
            rows.append(Row("kernels", run, () if run.is_rival else tuple(rivals)))
            if kernel in ("cpu", "reference"):
                rows.append(Row("kernels", replace(run, measure="memory")))
    return rows


def _shapes(options: argparse.Namespace, on_cpu: bool) -> list[tuple[int, ...]]:
    if on_cpu and not options.shape:
        return list(sweep.CPU_TARGETS)
    shapes: list[tuple[int, ...]] = []
    for name in (options.shape or "7b").lower().split(","):
        texts = ["x".join(map(str, (m, *LAYERS[name]))) for m in options.M.split(",")] if name in LAYERS else [name]
        for text in texts:
            if not re.fullmatch(r"[1-9]\d*x[1-9]\d*x[1-9]\d*", text):
                raise ValueError(f"a shape is {', '.join(LAYERS)} or MxKxN with positive sizes; got {text!r}")
            shapes.append(tuple(map(int, text.split("x"))))
    return shapes


def _listed(text: str, known: list[str], noun: str) -> list[str]:
    names = [name.strip() for name in text.split(",")]
    for name in names:
        if name not in known:
            raise ValueError(f"unknown {noun} {name!r}; choose from {', '.join(known)}")
    return names
