"""`mmaemu info` and `mmaemu presets`."""

import platform
from argparse import Namespace
from dataclasses import MISSING, asdict, fields, is_dataclass
from importlib import metadata
from typing import Any

from mmaemu import __version__
from mmaemu.cli.output import print_json, print_table
from mmaemu.cpu import get_num_threads
from mmaemu.hardware.chips import PRESETS, resolve_preset
from mmaemu.hardware.preset import Preset, Unit
from mmaemu.runtime.cache import cache_folder

_PACKAGES = ("numpy", "ml_dtypes", "llvmlite", "cuda-bindings", "torch", "jax", "triton")
_EVIDENCE = "recorded: reproduces bits from real GPUs. published: rests on a published model."


def info(options: Namespace) -> int:
    report: dict[str, Any] = {
        "mmaemu": __version__,
        "python": platform.python_version(),
        "packages": {name: found.version for name in _PACKAGES for found in metadata.distributions(name=name)},
        "cpu": {"machine": platform.machine(), "cores": get_num_threads()},
        "cache": str(cache_folder()),
        "gpu": _gpu(options.device),
    }
    if options.json:
        print_json(report)
        return 0
    gpu = report["gpu"]
    print(f"mmaemu {__version__} on Python {report['python']}")
    print("packages:", ", ".join(f"{name} {version}" for name, version in report["packages"].items()))
    print(f"cpu: {platform.machine()}, {get_num_threads()} cores\ncache: {report['cache']}")
    if "unavailable" in gpu:
        print(f"gpu: none ({gpu['unavailable']})")
        return 0
    driver = f"{gpu['driver_version'] // 1000}.{gpu['driver_version'] % 1000 // 10}"
    print(f"gpu: {gpu['name']}, sm_{gpu['arch']}, CUDA {driver} driver, kernels {gpu['kernel_hash']}\n")
    print_table(("instruction", "a", "b", "acc", "preset"), [list(each.values()) for each in gpu["instructions"]])
    return 0


def presets(options: Namespace) -> int:
    chosen = list(dict.fromkeys(map(resolve_preset, options.names or PRESETS)))
    if options.json:
        print_json([{"name": preset.name, "units": units_report(preset)} for preset in chosen])
        return 0
    rows = [
        (preset.name, _inputs(unit), unit.acc, spelled(unit.step), f"{unit.evidence.kind}: {unit.evidence.source}")
        for preset in chosen
        for unit in preset.units
    ]
    print_table(("preset", "inputs", "acc", "step", "evidence"), rows)
    print(f"\n{_EVIDENCE}")
    return 0


def spelled(value: Any) -> str:
    """Python that rebuilds a step or a unit, without the fields that have their defaults."""
    if not is_dataclass(value):
        return repr(value)
    given = [f for f in fields(value) if f.repr and (f.default is MISSING or getattr(value, f.name) != f.default)]
    return f"{type(value).__name__}({', '.join(f'{f.name}={spelled(getattr(value, f.name))}' for f in given)})"


def units_report(preset: Preset) -> list[dict[str, Any]]:
    return [asdict(unit) | {"step": {"type": type(unit.step).__name__, **asdict(unit.step)}} for unit in preset.units]


def _inputs(unit: Unit) -> str:
    scales = " ".join(f"{name}/{block}" for name, block in unit.scales)
    inputs = "sparse " * unit.sparse + " ".join(unit.inputs) + (f" as {unit.widen_to}" if unit.widen_to else "")
    return inputs + (scales and f", scales {scales}")


def _gpu(index: int) -> dict[str, Any]:
    from mmaemu import cuda

    try:
        device = cuda.device_info(index)
    except cuda.CudaError as error:
        return {"unavailable": str(error).partition(";")[0]}
    from mmaemu.cuda import oracle

    keys = ("name", "a", "b", "acc", "preset")
    instructions = [{key: str(getattr(each, key)) for key in keys} for each in oracle.instructions(index)]
    return asdict(device) | {"kernel_hash": cuda.kernel_hash(), "instructions": instructions}
