"""`mmaemu conform`, `record` and `probe`."""

import pkgutil
import re
import sys
from argparse import Namespace
from datetime import UTC, datetime
from typing import Any

from mmaemu import __version__, analysis, cuda
from mmaemu.cli.about import spelled, units_report
from mmaemu.cli.output import print_json, print_table, progress
from mmaemu.conformance import Check, Record, function_jobs, instruction_jobs, kernel_jobs, run_jobs
from mmaemu.conformance.checks import Pending
from mmaemu.cpu import get_num_threads
from mmaemu.hardware.chips import PRESETS, resolve_preset
from mmaemu.runtime.files import require_writable

MOST_THREADS = 16
HOPPER = 90


def conform(options: Namespace) -> int:
    if options.records:
        return _replay(options)
    presets = list(map(resolve_preset, options.preset or PRESETS))
    checks: list[Check] = []
    of_hardware: list[Pending] = []
    notes: list[str] = []
    if options.only != "cpu":
        try:
            device = usable_gpu(options.device)
        except cuda.CudaError as error:
            if options.only or options.exhaustive or options.device:
                raise
            notes.append(f"{error} `mmaemu conform RECORD` replays a run from a machine that has one.")
        else:
            of_hardware = _instruction_jobs(options) if options.only in (None, "instructions") else []
            # The formulas are Hopper's, so on another chip a difference is a finding and no failure.
            if options.only == "functions" or (options.only is None and device.arch == HOPPER):
                of_hardware += function_jobs(options.device)
            of_kernels = kernel_jobs(presets, options.device, options.seed) if options.only in (None, "cuda") else []
            checks += _run(device.name, of_hardware + of_kernels)
            notes.append(f"Ran on {device.name}.")
    if options.only in (None, "cpu"):
        checks += _run("cpu kernels", kernel_jobs(presets, None, options.seed), most_threads=1)
    if not of_hardware:
        notes.insert(0, "No hardware was checked against a preset: only mmaemu's kernels against its reference.")
    elif options.only != "functions" and not all(check.passed for check, _ in of_hardware):
        notes.append("`mmaemu record FILE`, with the same options, saves the cases that differ.")
    return _report(options, checks, notes, hardware_checked=bool(of_hardware))


def record(options: Namespace) -> int:
    require_writable(options.output)
    device = usable_gpu(options.device)
    checks = _run(device.name, _instruction_jobs(options, options.side))
    samples = [sample for check in checks for sample in check.kept]
    if not samples:
        raise cuda.CudaError(f"no instruction ran, so there is nothing to save: {checks[0].problem}")
    about = {
        "device": device.name,
        "architecture": f"sm_{device.arch}",
        "driver": str(device.driver_version),
        "mmaemu": __version__,
        "kernels": cuda.kernel_hash(),
        "date": datetime.now(UTC).date().isoformat(),
    }
    Record(about, samples, [check.to_dict() for check in checks]).save(options.output)
    saved = f"Saved {sum(sample.d.size for sample in samples):,} outputs of {device.name} to {options.output}."
    return _report(options, checks, [saved], hardware_checked=True, about=about)


def probe(options: Namespace) -> int:
    chosen: dict[str, Any] = {"in_format": options.format, "acc_dtype": options.acc}
    if options.function:
        chosen |= {"fn": _imported(options.function), "with_c": options.with_c, "multiple_of": options.multiple_of}
    else:
        chosen |= {"device": usable_gpu(options.device).index, "instruction": options.instruction}
    try:
        preset = analysis.probe(**chosen)
    except analysis.ProbeError as error:
        if options.json:
            print_json({"name": None, "problem": str(error)})
        else:
            print(error)
        return 1
    units = "".join(f"    {spelled(unit)},\n" for unit in preset.units)
    names = sorted({"Preset", *re.findall(r"(\w+)\(", units)})
    source = f"from mmaemu import {', '.join(names)}\n\n"
    source += f"preset = Preset({preset.name!r}, [\n{units}])"
    shipped = [name for name in preset.name.split(" or ") if name in PRESETS]
    if options.json:
        print_json({"name": preset.name, "same_as": shipped, "python": source, "units": units_report(preset)})
    else:
        print(f"# Same bits as: {', '.join(shipped) or 'no shipped preset'}\n{source}")
    return 0


def _replay(options: Namespace) -> int:
    if options.only or options.exhaustive or len(options.preset or ()) > 1:
        raise ValueError("a replay takes at most one --preset, and neither --only nor --exhaustive")
    records = [Record.load(path) for path in options.records]
    checks = [check for each in records for check in each.replay(options.preset and options.preset[0])]
    notes = [f"Replayed: {', '.join(f'{key} {value}' for key, value in each.about.items())}." for each in records]
    if not checks:
        raise ValueError(f"preset {options.preset[0]!r} has none of the recorded instructions; name another")
    if left_out := sum(sample.d.size for each in records for sample in each.samples) - sum(c.outputs for c in checks):
        notes.append(f"{left_out:,} outputs are left out: that preset has no such instruction.")
    if failed := sum(not check.get("passed") for each in records for check in each.checks):
        notes.append(f"{failed} checks failed when this was recorded.")
    return _report(options, checks, notes, hardware_checked=False, replayed=[each.about for each in records])


def usable_gpu(index: int) -> cuda.DeviceInfo:
    try:
        return cuda.device_info(index)
    except cuda.CudaError as error:
        raise cuda.CudaError(f"No GPU can be used: {str(error).partition(';')[0]}.") from error


def _instruction_jobs(options: Namespace, side: int = 16) -> list[Pending]:
    if jobs := instruction_jobs(options.device, options.outputs, options.exhaustive, side, options.seed):
        return jobs
    raise ValueError("mmaemu drives none of this GPU's tensor-core instructions; `conform --only cuda` checks kernels")


def _run(description: str, jobs: list[Pending], most_threads: int = MOST_THREADS) -> list[Check]:
    with progress(description, len(jobs)) as advance:
        return run_jobs(jobs, min(get_num_threads(), most_threads), advance)


def _report(options: Namespace, checks: list[Check], notes: list[str], **facts: Any) -> int:
    failed = [check for check in checks if not check.passed]
    outputs, differences = sum(check.outputs for check in checks), sum(check.differences for check in checks)
    if options.json:
        totals = {"passed": not failed, "outputs": outputs, "differences": differences, **facts}
        print_json({**totals, "notes": notes, "checks": [check.to_dict() for check in checks]})
        return int(bool(failed))
    header = ("checked", "formats", "against", "inputs", "outputs", "differ", "")
    print_table(header, list(map(_row, checks)), numeric=("outputs", "differ"))
    for check in failed:
        print(f"\n{check.subject}, {check.formats}, {check.inputs}: {check.problem}")
    passed = len(checks) - len(failed)
    print(f"\n{passed} of {len(checks)} checks passed; {differences:,} of {outputs:,} outputs differ.")
    print("\n".join(notes))
    return int(bool(failed))


def _row(check: Check) -> tuple[str, ...]:
    counts = (f"{check.outputs:,}", f"{check.differences:,}", "pass" if check.passed else "FAIL")
    return check.subject, check.formats, check.against, check.inputs, *counts


def _imported(name: str) -> Any:
    sys.path.insert(0, "")  # as `python -m` would have it
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, SyntaxError, ValueError) as error:
        raise ValueError(f"cannot load {name!r} ({error}); name it as module:function, without .py") from error
