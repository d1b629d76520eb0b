"""The command line of tools/bench_kernels.py."""

import argparse
import os
import sys
import time
from pathlib import Path

import mmaemu.cuda
from benchmark import ROOT, page, report, results, sweep
from benchmark.calls import DEVICE_LIBRARIES, UnavailableError
from benchmark.choice import RIVALS, chosen_rows, served
from benchmark.gpu import Gpu
from benchmark.operands import DATA_NAMES
from benchmark.problems import WITHOUT_WGMMA
from benchmark.runner import Runner
from mmaemu.dispatch import BACKENDS

DOCS = ROOT / "docs"


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="bench_kernels.py",
        description="Check kernels for bits, then time whole calls. Exits 1 if one of ours fails or gives wrong bits.",
    )
    job = parser.add_argument_group("what to do (by default, --kernels v1,v4,h1)").add_mutually_exclusive_group()
    job.add_argument("--kernels", default="v1,v4,h1", help=f"any of {', '.join((*BACKENDS, *WITHOUT_WGMMA, *RIVALS))}")
    job.add_argument("--sweep", metavar="GROUPS", help=f"any of {', '.join((*sweep.SETS, *sweep.GROUPS))}")
    job.add_argument("--page", action="store_true", help="update docs/performance.md from docs/results/")
    job.add_argument("--add", type=Path, nargs="+", metavar="FILE", help="merge into docs/results/, then --page")
    job.add_argument("--show", type=Path, nargs="*", metavar="FILE", help="print results (default: docs/results/)")

    call = parser.add_argument_group("the call, for --kernels")
    call.add_argument("--shape", help="1b, 7b, 40b or MxKxN, or several (default 7b; on the CPU, three small ones)")
    call.add_argument("--M", default="2048", help="rows of a for 1b, 7b and 40b, or several (default 2048)")
    call.add_argument("--data", default="gauss40", choices=DATA_NAMES, metavar="NAME", help="one of %(choices)s")
    call.add_argument("--preset", default="hopper", help="for kernels whose name implies none (default hopper)")
    call.add_argument("--format", default="e4m3", help="of both operands, or two: a's and b's (default e4m3)")
    call.add_argument("--acc", default="fp32", choices=("fp32", "fp16"))
    call.add_argument("--promote-every", type=int, metavar="N")
    call.add_argument("--split-k", type=int, default=1, metavar="S")
    call.add_argument("--batch", type=int, default=0, metavar="B")
    call.add_argument("--c", action="store_true", help="start the accumulator from a matrix")
    call.add_argument("--row-major-b", action="store_true", help="store b as [K, N], not [N, K]")
    call.add_argument("--cublas", action="store_true", help="time cuBLAS too, through torch")

    how = parser.add_argument_group("how")
    how.add_argument("--short", action="store_true", help="three brief windows, not 1.5 s of warm-up and five of 1 s")
    how.add_argument("--peer", type=Path, metavar="DIR", help="from pip install --no-deps --target DIR mmaemu==0.1.0")
    how.add_argument("--arrays", choices=DEVICE_LIBRARIES, help="on the GPU (default: torch, or else DeviceArray)")
    how.add_argument("--only", metavar="REGEX", help="only rows whose 'kernel preset shape variant' matches")
    how.add_argument(
        "--worst", type=int, metavar="N", help="print only the N rows furthest from their targets (a sweep: 40)"
    )
    how.add_argument("--out", type=Path, metavar="FILE", help="write JSON, updated as the rows finish")
    how.add_argument("--publish", action="store_true", help="--add the sweep's results, unless a row fails")
    how.add_argument("--commit", default=os.environ.get("MMAEMU_COMMIT"), help="default: $MMAEMU_COMMIT, or git's")
    return parser


def main(argv: list[str] | None = None) -> int:
    options = parser().parse_args(argv)
    try:
        if options.show is not None:
            for path in options.show or sorted(DOCS.glob("results/*.json")):
                print(report.text_report(results.read(path), options.worst), end="\n\n")
        elif options.page or options.add:
            page.publish(DOCS, [results.read(path) for path in options.add or ()])
        else:
            return _benchmark(options)
        return 0
    except (ValueError, UnavailableError, OSError) as error:
        print(f"bench_kernels.py: {error}", file=sys.stderr)
        return 2


def _benchmark(options: argparse.Namespace) -> int:
    started = time.perf_counter()
    rows = chosen_rows(options)
    gpu = _open_gpu() if any(row.run.needs_gpu for row in rows) else None
    rows = [row for row in rows if not options.sweep or served(row.run)]
    machine = results.describe_machine(gpu, options.commit)
    record = results.make_record(machine, options.short, rows, {})
    runner = Runner(gpu, options.peer, options.short, options.arrays)
    for measured in runner.measure([row.run for row in rows]):
        record = results.make_record(machine, options.short, rows, measured)
        if options.out:
            results.write(options.out, record)
    print(report.text_report(record, options.worst or (40 if options.sweep else None)))
    print(f"took {time.perf_counter() - started:.0f} s")
    if any(figures["status"] in report.BROKEN for run, figures in runner.figures.items() if not run.is_rival):
        return 1
    if options.publish:
        page.publish(DOCS, [record])
    return 0


def _open_gpu() -> Gpu:
    try:
        return Gpu()
    except mmaemu.cuda.CudaError as error:
        cause = str(error).partition(";")[0]
        raise UnavailableError(f"{cause}; without a GPU, use --kernels cpu,reference or --sweep cpu") from error
