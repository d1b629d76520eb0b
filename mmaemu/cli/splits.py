"""`mmaemu record-splits`."""

import json
from argparse import Namespace
from dataclasses import asdict
from itertools import product
from pathlib import Path
from typing import Any

from mmaemu.cli.hardware import usable_gpu
from mmaemu.cli.output import print_json
from mmaemu.library import Shape, Variant, layers_of, recording
from mmaemu.library.model_layers import holds_weights_by_rows
from mmaemu.runtime.files import require_writable


def record_splits(options: Namespace) -> int:
    paths = [path / "config.json" if path.is_dir() else path for path in map(Path, options.configs + options.config)]
    if not (paths or options.layer):
        raise ValueError("name what to record: a model's config.json, or --layer NxK")
    require_writable(options.output, inputs=paths)
    configs = [_read_config(path) for path in paths]
    layers = sorted({*options.layer, *(layer for config in configs for layer in layers_of(config, options.shards))})
    layouts = ("nt", "nn") if any(map(holds_weights_by_rows, configs)) else ("nt",)
    calls = _calls(options, recording.checked_shapes(layers), layouts)
    table = recording.record_calls(calls, options.workspace << 20, options.max_m, usable_gpu(options.device).index)
    table.save(options.output)
    if options.json:
        print_json({"output": options.output, "layers": layers, "origin": asdict(table.origin)})
    else:
        print(f"wrote {options.output}: the splits of {table.origin.library} on {table.origin.device}")
        print(f"use it as split_k=mmaemu.library.SplitTable.load({options.output!r}) in mm, scaled_mm or emulate")
    return 0


def _read_config(path: Path) -> Any:
    try:
        config = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not a model's config.json: {error}") from None
    if not isinstance(config, dict):
        raise ValueError(f"{path} is not a model's config.json: it holds no object")
    return config


def _calls(options: Namespace, layers: list[Shape], layouts: tuple[str, ...]) -> list[tuple[Variant, Shape]]:
    kinds, (a, b) = options.calls or ("fp8", "bf16", "fp16"), options.formats
    formats = [kind for kind in kinds if kind != "fp8"]
    variants = [
        Variant.of_mm(fmt, bias=bias, layout=layout) for fmt, bias, layout in product(formats, (False, True), layouts)
    ]
    if "fp8" in kinds:
        variants += [usual._replace(scaling=options.scaling, a=a, b=b) for usual in recording.USUAL_VARIANTS]
    calls = [*product(variants, layers)]
    for fmt, (_, n, k, _), forward in product(formats, layers, layouts) if options.backward else ():
        to_inputs, to_weights = ("nn", Shape(n, k, 0)) if forward == "nt" else ("nt", Shape(k, n, 0))
        calls += [(Variant.of_mm(fmt, layout=to_inputs), Shape(0, k, n)), (Variant.of_mm(fmt, layout="tn"), to_weights)]
    return calls
