"""The sweep's rows, by group. Absolute GPU targets are for an H100 SXM."""

import random
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any

from benchmark.problems import LAYERS, Goal, Problem, Row, Run, against_numpy, against_peer, run_of
from cublas.wanted import models
from mmaemu.library.model_layers import layers_of
from mmaemu.plans.matmul import FAMILIES

Entries = Iterator[tuple[Run, list[Goal]]]

TERA, MEGABYTE = 1e12, 1e6
SEVEN_B = Problem(2048, *LAYERS["7b"])
KERNEL_TARGETS = {"ht": 60, "vt": 48, "ht:mma.sync": 42, "h4": 13.3, "v4": 12, "h1": 3.0, "v1": 2.7, "native": 300}
DECODED_LAYERS, DECODED_WEIGHTS = 3, range(40_000_000, 250_000_000)  # larger ones take long to make and check

# M x K x N, with the least share of NumPy's float32 matmul for 8-bit and for wider formats.
CPU_TARGETS = {(64, 1920, 256): (0.4, 0.2), (512, 4096, 2048): (0.5, 0.22), (1, 4096, 4096): (0.22, 0.12)}
ON_CPU = Problem(256, 2048, 1024, arrays="numpy")

OPTIONS: list[dict[str, Any]] = [
    {"formats": ("e5m2", "e5m2")},
    {"formats": ("e4m3", "e5m2")},
    {"promote_every": 128},
    {"split_k": 4},
    {"c": True},
    {"row_major_b": True},
]
WIDE_FORMATS = {"fp16": "volta ampere hopper", "bf16": "ampere blackwell", "tf32": "ampere hopper"}
BLACKWELL_TARGETS: list[tuple[dict[str, Any], float]] = [
    ({"preset": "blackwell"}, 12),
    ({"preset": "blackwell", "scales": "mx"}, 12),
    ({"preset": "blackwell", "formats": ("e2m1", "e2m1"), "scales": "mx"}, 20),
    ({"preset": "blackwell", "formats": ("e2m1", "e2m1"), "scales": "nvfp4"}, 20),
]
OTHER_FORMATS: list[dict[str, Any]] = [
    {"preset": "ampere"},
    {"preset": "hopper-mma-sync"},
    {"preset": "ada", "acc": "fp16"},
    {"preset": "ampere", "formats": ("fp16", "fp16"), "acc": "fp16"},
    {"preset": "cdna1", "formats": ("fp16", "fp16")},
    {"preset": "cdna2", "formats": ("bf16", "bf16")},
    {"preset": "cdna3", "formats": ("fp16", "fp16")},
    {"preset": "cdna3", "formats": ("e4m3fnuz", "e4m3fnuz")},
]
INTERFACES: list[dict[str, Any]] = [
    {"interface": "scaled_mm", "scales": "tensor"},
    {"interface": "scaled_mm", "scales": "row"},
    {"interface": "scaled_mm", "scales": "block", "promote_every": 128},
    {"interface": "emulate", "scales": "tensor"},
]


def _like_plain_case(problem: Problem, plain: Problem, kernel: str, share: float) -> tuple[Run, list[Goal]]:
    return run_of(problem, kernel), [Goal("rate", share, (run_of(plain, kernel),), "plain case")]


def _mm_beside_matmul(size: Problem, *kernels: str) -> Entries:
    for name, kernel in product(WIDE_FORMATS, kernels):
        plain = replace(size, formats=(name, name))
        yield Run(replace(plain, interface="mm"), kernel), [Goal("rate", 1 / 1.05, (Run(plain, kernel),), "matmul")]


def _attention_beside_matmul(size: Problem, matmul: Problem, kernel: str) -> tuple[Run, list[Goal]]:
    own, other = (replace(problem, formats=("bf16", "bf16")) for problem in (size, matmul))
    return Run(replace(own, interface="attention"), kernel), [Goal("rate", 0.5, (Run(other, kernel),), "matmul")]


def kernels() -> Entries:
    for kernel, rate in KERNEL_TARGETS.items():
        run = run_of(SEVEN_B, kernel)
        yield run, [Goal("rate", rate * TERA), *against_peer(run, 1 if kernel.endswith("1") else 2)]
    yield run_of(SEVEN_B, "vt:mma.sync"), []
    yield run_of(SEVEN_B, "peer:v9"), []
    yield Run(SEVEN_B, "cublas"), []


def rows() -> Entries:
    counts = [1, 2, 4, 8, 16, 17, 32, 64, 128, 256, 512, 1024, 2048, 8192]
    for m, more in zip(counts, [*counts[1:], None], strict=True):
        run = run_of(replace(SEVEN_B, m=m), "ht")
        larger = []
        if more:
            larger = [Goal("seconds", 1.05, (run_of(replace(SEVEN_B, m=more), "ht"),), f"the time at M = {more}")]
        yield run, [*against_peer(run, 3), *larger]
        if m in (1, 16):
            yield run_of(replace(SEVEN_B, m=m), "native"), []


def decode() -> Entries:
    """Drawn at each run, so that no kernel can be tuned to them."""
    layers = sorted({(n, k) for model in models() for n, k in layers_of(model) if n * k in DECODED_WEIGHTS})
    for n, k in random.sample([(n, k) for n, k in layers if n % 16 == k % 16 == 0], DECODED_LAYERS):
        fp8 = Problem(random.choice((1, random.randint(2, 16))), k, n)
        bf16 = replace(fp8, preset="ampere", formats=("bf16", "bf16"))
        for problem, kernel, factor in (fp8, "ht", 2.8), (fp8, "vt", 2.8), (bf16, "auto", 4):
            yield run_of(problem, kernel), [Goal("seconds", factor, (Run(problem, "cublas"),), "cuBLAS's time")]


def shapes() -> Entries:
    untuned = [(3000, 5120, 7000), (777, 11008, 4096), (8192, 512, 8192), (256, 65536, 256), (16384, 4096, 128)]
    for m, k, n in [(2048, *LAYERS["1b"]), (2048, *LAYERS["40b"]), *untuned]:
        for kernel in ("ht", "native"):
            run = run_of(Problem(m, k, n), kernel)
            yield run, against_peer(run, 3)


def options() -> Entries:
    others: list[dict[str, Any]] = [
        {"m": 2047, "k": 4099, "n": 12285},
        {"k": 4112},
        {"batch": 32, "m": 512, "k": 4096, "n": 1536},
        {"data": "nan_rows"},
        {"split_k": 4, "c": True},
    ]
    for changes in [*OPTIONS, *others]:
        for kernel in ("ht", "vt", "v4", "native"):
            yield _like_plain_case(replace(SEVEN_B, **changes), SEVEN_B, kernel, 0.7)
    for preset, kernel in [("hopper", "ht"), ("ada", "vt"), ("hopper", "native"), ("ada", "native")]:
        decode = replace(SEVEN_B, m=1, preset=preset)
        yield _like_plain_case(replace(decode, row_major_b=True), decode, kernel, 0.7)
    yield Run(Problem(64, 128, 64, "ada", batch=4096), "auto"), []


def formats() -> Entries:
    for name, presets in WIDE_FORMATS.items():
        for preset in presets.split():
            kernel = "wide" if preset == "hopper" else "auto"  # an H100's `auto` would not emulate
            rate = 2.5 if name == "tf32" or preset == "volta" else 10 if preset == "ampere" else 13
            yield Run(replace(SEVEN_B, preset=preset, formats=(name, name)), kernel), [Goal("rate", rate * TERA)]
    for changes, rate in BLACKWELL_TARGETS:
        yield Run(replace(SEVEN_B, **changes), "auto"), [Goal("rate", rate * TERA)]
    for changes in OTHER_FORMATS:
        yield Run(Problem(1024, 2048, 4096, **changes), "auto"), []


def attention() -> Entries:
    for kernel in ("native", "wide"):
        yield _attention_beside_matmul(Problem(4096, 128, 4096, batch=32), SEVEN_B, kernel)


def selection() -> Entries:
    sizes = [(2048, 4096, 12288), (1, 4096, 12288), (48, 4096, 12288), (256, 256, 256), (300, 8192, 520)]
    for problem in [*(Problem(*size, "ada") for size in sizes), *(Problem(*size) for size in sizes[:2])]:
        valid = tuple(Run(problem, family) for family in FAMILIES)
        yield Run(problem, "auto"), [Goal("rate", 0.95, valid, "fastest kernel")]


def interfaces() -> Entries:
    for changes in INTERFACES:
        scaled = replace(SEVEN_B, **changes)
        unscaled = replace(SEVEN_B, promote_every=scaled.promote_every)
        share = 1 / (1.25 if scaled.scales == "block" else 1.1)
        for kernel in ("ht", "native"):
            yield run_of(scaled, kernel), [Goal("rate", share, (run_of(unscaled, kernel),), "matmul, summed alike")]
    yield run_of(replace(SEVEN_B, arrays="numpy"), "ht"), []
    row_major = replace(SEVEN_B, row_major_b=True)
    for kernel in ("ht", "native"):
        yield _like_plain_case(replace(row_major, interface="jax.jit"), row_major, kernel, 0.5)
    yield from _mm_beside_matmul(SEVEN_B, "auto", "plain")


def overhead() -> Entries:
    tiny = Problem(16, 64, 16)
    for problem, kernel in [(tiny, "auto"), (tiny, "vt"), *((replace(tiny, **INTERFACES[i]), "auto") for i in (0, 3))]:
        yield run_of(problem, kernel, "host time"), [Goal("seconds", 25e-6)] if problem is tiny else []
    yield Run(replace(tiny, interface="mm", formats=("bf16", "bf16")), "auto", "host time"), []
    yield Run(replace(tiny, preset="ada"), "auto", "first call"), [Goal("seconds", 1)]


def memory() -> Entries:
    limits = [Goal("gpu_bytes", 1000 * MEGABYTE), Goal("host_bytes", 16 * MEGABYTE)]
    for kernel in ("ht", "h4"):
        yield Run(Problem(32768, *LAYERS["40b"]), kernel, "memory"), limits


def cpu_shapes() -> Entries:
    for (m, k, n), (narrow, wide) in CPU_TARGETS.items():
        for name, share in (("e4m3", narrow), ("fp16", wide), ("bf16", wide)):
            run = Run(Problem(m, k, n, formats=(name, name), arrays="numpy"), "cpu")
            yield run, [*against_numpy(run.problem, share), *against_peer(run, 2)]
    yield Run(Problem(64, 1920, 256, arrays="numpy"), "reference"), []


def cpu_options() -> Entries:
    yield Run(ON_CPU, "cpu"), against_numpy(ON_CPU, 0.25)
    for changes in [*OPTIONS, {"m": 251, "k": 2039, "n": 1021}, {"batch": 8, "n": 128}, {"preset": "ada"}]:
        yield _like_plain_case(replace(ON_CPU, **changes), ON_CPU, "cpu", 0.5)
    yield _like_plain_case(replace(ON_CPU, data="nan_rows"), ON_CPU, "cpu", 0.33)
    bf16 = replace(ON_CPU, formats=("bf16", "bf16"))
    yield _like_plain_case(replace(bf16, data="wide"), bf16, "cpu", 0.33)
    tiny_matrices = Problem(16, 64, 16, batch=4096, arrays="numpy")
    yield Run(tiny_matrices, "cpu"), against_numpy(tiny_matrices, 0.1)


def cpu_formats() -> Entries:
    for name, presets in WIDE_FORMATS.items():
        for preset in presets.split():
            yield Run(replace(ON_CPU, preset=preset, formats=(name, name)), "cpu"), against_numpy(ON_CPU, 0.11)
    for preset in ("volta", "ampere", "hopper-mma-sync", "blackwell"):
        yield Run(replace(ON_CPU, preset=preset), "cpu"), against_numpy(ON_CPU, 0.25)
    for changes in [*OTHER_FORMATS, *(changes for changes, _ in BLACKWELL_TARGETS)]:
        if len(changes) > 1:  # E4M3 on another preset stands above
            yield Run(replace(ON_CPU, m=64, **changes), "auto"), []


def cpu_interfaces() -> Entries:
    for changes in [{}, *INTERFACES]:
        yield _like_plain_case(replace(ON_CPU, arrays="torch", **changes), ON_CPU, "cpu", 0.5)
    yield _like_plain_case(replace(ON_CPU, **INTERFACES[0]), ON_CPU, "cpu", 0.5)
    row_major = replace(ON_CPU, row_major_b=True)
    yield _like_plain_case(replace(row_major, interface="jax.jit"), row_major, "cpu", 0.5)
    yield from _mm_beside_matmul(replace(ON_CPU, m=1024), "cpu")
    yield _attention_beside_matmul(Problem(1024, 128, 1024, batch=8, arrays="numpy"), ON_CPU, "cpu")
    tiny = Problem(16, 64, 16, arrays="numpy")
    for problem in tiny, replace(tiny, interface="mm", formats=("bf16", "bf16")), replace(tiny, interface="jax.jit"):
        yield Run(problem, "auto", "host time"), []
    yield Run(tiny, "auto", "first call"), [Goal("seconds", 0.5)]


def cpu_memory() -> Entries:
    yield Run(Problem(2048, *LAYERS["40b"], arrays="numpy"), "cpu", "memory"), [Goal("host_bytes", 256 * MEGABYTE)]


GPU_GROUPS = {
    f.__name__: f
    for f in (kernels, rows, decode, shapes, options, formats, attention, selection, interfaces, overhead, memory)
}
CPU_GROUPS = {
    f.__name__.replace("_", "-"): f for f in (cpu_shapes, cpu_options, cpu_formats, cpu_interfaces, cpu_memory)
}
GROUPS = GPU_GROUPS | CPU_GROUPS
SETS = {"gpu": list(GPU_GROUPS), "cpu": list(CPU_GROUPS), "all": list(GROUPS)}


def sweep_rows(names: list[str]) -> list[Row]:
    groups = dict.fromkeys(group for name in names for group in SETS.get(name, [name]))
    return [Row(group, run, tuple(targets)) for group in groups for run, targets in GROUPS[group]()]


def with_baselines(chosen: list[Row]) -> list[Row]:
    """The rows, followed by one for each run that their targets need and that they lack."""
    present = {row.run for row in chosen}
    needed = {run: row.group for row in chosen[::-1] for target in row.targets for run in target.against}
    return chosen + [Row(group, run) for run, group in needed.items() if run not in present]
