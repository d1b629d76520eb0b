"""`mmaemu record-splits`."""

from argparse import Namespace
from dataclasses import asdict

from mmaemu.cli.hardware import usable_gpu
from mmaemu.cli.output import print_json
from mmaemu.library import recording
from mmaemu.runtime.files import require_writable


def record_splits(options: Namespace) -> int:
    require_writable(options.output)
    a, b = options.formats
    variants = [usual._replace(scaling=options.scaling, a=a, b=b) for usual in recording.USUAL_VARIANTS]
    table = recording.record_split_table(
        options.layer,
        workspace=options.workspace << 20,
        variants=variants,
        max_m=options.max_m,
        device=usable_gpu(options.device).index,
    )
    table.save(options.output)
    if options.json:
        print_json({"output": options.output, "layers": options.layer, "origin": asdict(table.origin)})
    else:
        print(f"wrote {options.output}: the splits of {table.origin.library} on {table.origin.device}")
        print(f"use it as scaled_mm(..., split_k=mmaemu.library.SplitTable.load({options.output!r}))")
    return 0
