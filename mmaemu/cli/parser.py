"""The verbs and their flags."""

import math
from argparse import ArgumentParser, ArgumentTypeError, BooleanOptionalAction, _ArgumentGroup
from collections.abc import Callable

from mmaemu import __version__

_FILES = "Arrays are .npy, .npz, .safetensors or torch.save files; FILE:NAME picks one of several."


def build_parser() -> ArgumentParser:
    parser = ArgumentParser("mmaemu", description="The exact bits that a GPU's tensor cores return for a matmul.")
    parser.add_argument("--version", action="version", version=f"mmaemu {__version__}")
    verbs = parser.add_subparsers(dest="verb", required=True, metavar="VERB")

    def verb(name: str, handler: str, summary: str, epilog: str | None = None) -> ArgumentParser:
        sub = verbs.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.", epilog=epilog)
        sub.set_defaults(handler=handler)
        sub.add_argument("--json", action="store_true", help="print the report as JSON")
        return sub

    _device(verb("info", "about:info", "show versions, the CPU, and the GPU with its instructions"))
    presets = verb("presets", "about:presets", "list the presets, each unit with its evidence")
    presets.add_argument("names", nargs="*", metavar="NAME", help="only these presets or cards")

    matmul = verb("matmul", "products:matmul", "multiply two arrays as a preset or a library does", _FILES)
    _operands(matmul)
    matmul.add_argument("-o", "--output", required=True, help="the .npy, .npz or .safetensors file to write")
    _order(matmul, _parts)
    matmul.add_argument("--sparse", action="store_const", const=True, help="use the 2:4 sparse instruction")
    library = _library(matmul, "--recipe, a scale or a bias makes it a call of scaled_mm or, for wider operands, mm")
    library.add_argument("--recipe", help="cublas (the default), te, deepgemm, vllm, rtx4060 or rtx4060-pairwise")
    library.add_argument("--out-format", "--out-dtype", metavar="FORMAT", help="the result's (default: that of a)")
    library.add_argument("--fast-accum", action=BooleanOptionalAction, help="one chain (default: as the recipe says)")
    library.add_argument("--workspace", type=_count(0, 1 << 16), metavar="MIB", help="cuBLASLt's, in MiB")
    library.add_argument("--layout", help="for mm: nt, nn, tn or tt, if the real call's was not the files'")
    library.add_argument("--rows", type=int, metavar="M", help="the real call's M, if a holds only some of its rows")
    library.add_argument("--split-table", metavar="FILE", help="from record-splits, in place of --split-k auto")
    _backend(matmul)

    identify = verb("identify", "products:identify", "name the presets, recipes and orders that give an output", _FILES)
    _operands(identify)
    identify.add_argument("observed", help="the output to explain")
    identify.add_argument(
        "--out-format", "--out-dtype", metavar="FORMAT", help="the format that the GPU gave the output in"
    )
    identify.add_argument("--preset", action="append", help="try only this one; may be repeated")
    identify.add_argument("--scale", type=float, help="the float32 factor that was applied to the sum")
    identify.add_argument("--no-budget", action="store_true", help="confirm every candidate, however many agree")
    library = _library(identify, "with any of these, a library's calls are tried")
    library.add_argument("--recipe", action="append", help="try only this one; may be repeated")
    _backend(identify)

    diff = verb("diff", "diff:diff", "compare two saved outputs bit for bit", _FILES)
    diff.add_argument("x", help="one output")
    diff.add_argument("y", help="the other")
    diff.add_argument("--format", help="compare them in this format, where one holds raw codes or was widened")

    trace = verb("trace", "products:trace", "show where one output's bits went", _FILES)
    _operands(trace)
    trace.add_argument("i", type=int, help="the output's row")
    trace.add_argument("j", type=int, help="the output's column")
    trace.add_argument("--batch", type=int, nargs="+", default=(), metavar="INDEX", help="its place in the batch")
    trace.add_argument("--stage", type=int, help="the stage to draw (default: the one that lost the most)")
    _order(trace, int)

    conform = verb("conform", "hardware:conform", "check this GPU against its preset, and every kernel")
    conform.add_argument("records", nargs="*", metavar="RECORD", help="replay these records instead; needs no GPU")
    conform.add_argument("--only", choices=("instructions", "functions", "cuda", "cpu"), help="one part of the run")
    conform.add_argument(
        "--preset", action="append", help="check only this preset's kernels (repeatable); or replay against it"
    )
    _run(conform)

    record = verb("record", "hardware:record", "check this GPU's instructions, and save evidence for replay elsewhere")
    record.add_argument("output", help="the .npz file to write")
    record.add_argument("--side", type=_count(1, 64), default=16, help="keep SIDE x SIDE outputs a generator (16)")
    _run(record)

    probe = verb("probe", "hardware:probe", "infer a Preset from this GPU's answers, or from a function's")
    probe.add_argument("function", nargs="?", metavar="MODULE:FUNCTION", help="probe function(a, b) instead")
    probe.add_argument("--instruction", choices=("wgmma", "mma.sync", "wmma"), help="default: wgmma where there is one")
    probe.add_argument("--format", help="only this input format (for a function, default e4m3)")
    probe.add_argument("--acc", help="only this accumulator, fp32 or fp16 (for a function, default fp32)")
    probe.add_argument("--with-c", action="store_true", help="call function(a, b, c)")
    probe.add_argument("--multiple-of", type=int, nargs=3, default=1, metavar=("M", "K", "N"), help="its sizes")
    _device(probe)

    splits = verb("record-splits", "splits:record_splits", "save how this GPU's cuBLASLt splits K")
    splits.add_argument("output", help="the .npz file to write")
    splits.add_argument("configs", nargs="*", metavar="CONFIG", help="a model's config.json, or its folder")
    splits.add_argument("--config", action="append", default=[], metavar="FILE", help="the same")
    splits.add_argument("--layer", type=_layer, action="append", default=[], metavar="NxK", help="a weight's shape")
    splits.add_argument("--shards", type=_count(1, 1024), default=1, metavar="GPUS", help="of tensor parallelism")
    splits.add_argument("--calls", nargs="+", choices=("fp8", "bf16", "fp16", "tf32"), help="default: all but tf32")
    splits.add_argument("--backward", action="store_true", help="also the unscaled calls of the backward pass")
    splits.add_argument("--workspace", type=_count(1, 1 << 20), default=1, metavar="MIB", help="1 for torch, 32 for TE")
    splits.add_argument("--max-m", type=int, metavar="M", help="the largest M (default: 4096; FP8: all that split)")
    splits.add_argument("--scaling", default="tensor", help="the layout of FP8 scales (default: tensor)")
    splits.add_argument("--formats", nargs=2, default=("e4m3", "e4m3"), metavar=("A", "B"), help="default: e4m3 e4m3")
    _device(splits)
    return parser


def _operands(parser: ArgumentParser) -> None:
    parser.add_argument("a", help="[..., M, K]")
    parser.add_argument("b", help="[..., K, N]")
    parser.add_argument("--c", metavar="FILE", help="the accumulator's starting values")
    parser.add_argument("--format", "--in-format", help="of a and b, where their files do not say: e4m3, bf16, tf32...")
    parser.add_argument("--a-format", metavar="FORMAT", help="the same for a alone")
    parser.add_argument("--b-format", metavar="FORMAT", help="the same for b alone")
    parser.add_argument("--quantize", action="store_true", help="round values that the format does not hold")
    for flag, meaning in ("--values", "numbers"), ("--codes", "bit patterns"):
        about = f"the integers in these arrays are {meaning}"
        parser.add_argument(flag, type=_roles, action="extend", default=[], metavar="a,b,c", help=about)
    parser.add_argument("--transpose-b", action=BooleanOptionalAction, help="b is a weight stored as [N, K]")
    parser.add_argument("--block-scales", nargs=2, metavar=("A", "B"), help="MX or NVFP4 scales, laid out as a and b")
    parser.add_argument("--scale-format", choices=("e8m0", "e4m3"), help="their format, where the files do not say")


def _library(parser: ArgumentParser, description: str) -> _ArgumentGroup:
    group = parser.add_argument_group("library calls", description)
    group.add_argument("--scale-a", metavar="SCALE", help="a number or a file: one scale, or one a row or a block")
    group.add_argument("--scale-b", metavar="SCALE", help="the same for b, and laid out as b is")
    group.add_argument("--scale-result", metavar="SCALE", help="multiplies the result before an FP8 output")
    group.add_argument("--bias", metavar="FILE", help="added to the scaled sum")
    group.add_argument("--scaling", metavar="LAYOUT", help="such as 1x128,1x128, where the scales' shapes fit several")
    group.add_argument("--swizzled", action="store_const", const=True, help="block scales are in cuBLAS's tiles")
    return group


def _order(parser: ArgumentParser, parts: Callable[[str], int | str]) -> None:
    parser.add_argument("--preset", default="hopper", help="a preset or a card (default: hopper)")
    parser.add_argument("--acc", "--acc-dtype", help="the accumulator: fp32 (the default), fp16 or fp64")
    parser.add_argument("--promote-every", type=int, metavar="N", help="add each N of K to a float32 total")
    parser.add_argument(
        "--split-k", type=parts, metavar="PARTS", help="cut K into parts (default: 1; for a library, auto)"
    )


def _backend(parser: ArgumentParser) -> None:
    parser.add_argument("--backend", default="auto", help="auto, reference, cpu, cuda or one kernel")


def _device(parser: ArgumentParser) -> None:
    parser.add_argument("--device", type=_count(0, 1023), default=0, help="the CUDA device's index (default: 0)")


def _run(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--outputs", type=_count(1, 10**15), default=10**8, help="generated outputs of real instructions (default: 1e8)"
    )
    parser.add_argument("--exhaustive", action="store_true", help="add every pair of FP8 codes, and every code of c")
    parser.add_argument("--seed", type=_count(0, 2**32), default=0, help="draw other inputs")
    _device(parser)


def _parts(text: str) -> int | str:
    if text != "auto" and not text.isdecimal():
        raise ArgumentTypeError("write a number of parts, or auto")
    return text if text == "auto" else int(text)


def _roles(text: str) -> list[str]:
    roles = [role.strip() for role in text.split(",")]
    if not {*roles} <= {"a", "b", "c"}:
        raise ArgumentTypeError("list any of a, b and c, such as a,b")
    return roles


def _layer(text: str) -> tuple[int, int]:
    n, _, k = text.lower().partition("x")
    if not (n.isdecimal() and k.isdecimal()):
        raise ArgumentTypeError("write a layer as NxK, such as 4096x14336")
    return int(n), int(k)


def _count(low: int, high: int) -> Callable[[str], int]:
    def count(text: str) -> int:
        if not low <= float(text) <= high:
            raise ArgumentTypeError(f"must lie between {low} and {high:.10g}")
        return math.ceil(float(text))

    return count
