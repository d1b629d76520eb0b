"""Break the reference, the epilogue and the CPU kernel in small ways, one at a time, and check that the tests notice.

Usage: python tools/mutate.py [WORD ...] runs the breakages whose file or description holds one of the words, or all.
It works on a scratch copy, which has only the recordings that ship in tests/. Exits 1 if any breakage survives.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]

Suite = tuple[str, ...]  # arguments of pytest
OF_REFERENCE = (
    *(f"tests/arithmetic/test_{name}.py" for name in ("corners", "rounding", "recordings")),
    *("tests/ops/test_quantize.py", "tests/reference/test_stages.py", "tests/reference/test_reference.py"),
    "tests/reference/test_process.py::test_tables_do_not_remember_the_mode_that_they_were_made_in",
    *("-k", "not cpu and not jax and not torch"),
)
OF_CPU = (
    *("tests/reference/test_stages.py", "tests/ops/test_stored_operands.py"),
    *("tests/cpu/test_kernels.py", "tests/cpu/test_plans.py", "tests/cpu/test_one_row.py", "-k", "not arm64"),
)


class Mutation(NamedTuple):
    path: str
    description: str
    old: str
    new: str

    @property
    def suite(self) -> Suite:
        return OF_CPU if self.path.startswith("mmaemu/cpu/") else OF_REFERENCE


def in_file(path: str, *changes: tuple[str, str, str]) -> list[Mutation]:
    return [Mutation(f"mmaemu/{path}", *change) for change in changes]


MUTATIONS = [
    *in_file(
        "arithmetic/blocks.py",
        ("alignment floors", "np.trunc(units, out=units)", "np.floor(units, out=units)"),
        ("c is not cut", "+ align(c, grid)", "+ np.ldexp(c, -grid)"),
        ("a subnormal c is normalised", "Terms.of(c, acc.min_exponent)", "Terms.of(c, NO_FLOOR)"),
        ("no exponent floor", "NO_FLOOR if step.floor is None else step.floor", "NO_FLOOR"),
        ("a zero result keeps its sign", "step.kept_bits(acc)) + 0.0", "step.kept_bits(acc))"),
        ("widening keeps subnormals", "arithmetic.min_exponent(fmt))", "fmt.min_exponent)"),
        ("subnormal scales are normalised", "arithmetic.scale.min_exponent)", "-200)"),
        ("an empty group sets the exponent", "np.where(value == 0, ABSENT, 0)", "np.where(value == 0, 0, 0)"),
        ("a late c is added in float32", "return add(chain, c, acc)", "return add(chain, c)"),
        ("CDNA1 returns -0", "*products.value]) + 0.0", "*products.value])"),
        ("CDNA1 rounds twice", "sticky_sum([c, *products.value])", "sum([c, *products.value])"),
        ("CDNA2 keeps a subnormal c", "level[0] + _flush_input(c, acc)", "level[0] + c"),
        ("CDNA2 flushes to +0", "rounded * 0.0, rounded)", "0.0, rounded)"),
        ("CDNA2 pairs halves", "level[0::2] + level[1::2]", "level[: len(level) // 2] + level[len(level) // 2 :]"),
        (
            "CDNA3 drops c a binade early",
            "c_exponent < top - step.drop_c_below",
            "c_exponent <= top - step.drop_c_below",
        ),
        ("CDNA3 drops an infinite c", "np.isfinite(c) & ", ""),
        (
            "CDNA3 cuts c toward zero",
            "snap(c, top - step.aligned_bits, np.floor)",
            "snap(c, top - step.aligned_bits, np.trunc)",
        ),
        ("CDNA3 normalises subnormal sums", "exponent_of(total, acc.min_exponent)", "exponent_of(total, NO_FLOOR)"),
        ("CDNA3 keeps a product of 2^128", ">= 2.0 ** (FP32.max_exponent + 1)", ">= 2.0 ** (FP32.max_exponent + 2)"),
    ),
    *in_file(
        "arithmetic/rounding.py",
        ("the largest number overflows", "np.abs(rounded) > fmt.largest", "np.abs(rounded) >= fmt.largest"),
        ("no subnormal grid", "exponent_of(x, fmt.min_exponent) -", "exponent_of(x, -900) -"),
        ("no sticky bit", "(error != 0) &", "(error != error) &"),
        ("the FMA is not fused", "sticky_sum([x * y, z])", "multiply(x, y) + z"),
        ("saturation loses -0", "np.copysign(clipped + anchor - anchor, clipped)", "clipped + anchor - anchor"),
    ),
    *in_file("arithmetic/steps.py", ("passes take single products", "k // 2 % self.passes", "k % self.passes")),
    *in_file(
        "arithmetic/formats.py",
        ("tf32 reads its low bits", "(1 << self.bits) - (1 << self.ignored_bits)", "(1 << self.bits) - 1"),
        ("NaN keeps its payload", "codes[np.isnan(values)] = self.nan_code", "pass"),
        ("E8M0's table keeps a flushed zero", "if not self.fraction_bits:", "if False:"),
    ),
    *in_file(
        "arithmetic/order.py",
        ("shares round down", "ceil_div(ceil_div(k, tile), split_k)", "ceil_div(k, tile) // split_k"),
        ("pairs are cut at the lower half", "ceil_div(parts, 2)", "max(parts // 2, 1)"),
        ("parts are added last to first", "Turn(part, additions(part))", "Turn(parts - 1 - part, additions(part))"),
        ("a short last group is left open", " and part < parts - 1:", ":"),
    ),
    *in_file(
        "arithmetic/epilogue.py",
        ("the scales' product is not rounded", "multiply(*map(read", "np.multiply(*map(read"),
        ("bias and output share a rounding", "add(y, value(addend))", "y + value(addend)"),
        ("a scaling is not rounded", "fma(y, value(factor), value(addend))", "y * value(factor) + value(addend)"),
        ("a scaled bias is not fused", 'fma(value("bias"), value("result"), y)', 'add(value("scaled bias"), y)'),
        ("the reduce kernel multiplies by zero", 'np.where(value("ab") == 0, 0.0, y)', "y"),
        ("a stored result is not rounded", "return round_to(y, fmt)", "return y"),
        ("FP8 outputs do not saturate", "if out.size == 1", "if out.size == 0"),
        ("fp16 outputs saturate", "if out.size == 1", "if out.size <= 2"),
    ),
    *in_file(
        "library/scaling.py",
        ("the scales swap", 'if scaling.order == "a_first"', 'if scaling.order == "b_first"'),
        ("every zero addend is +0", '"+0" if scaling.addend == "+0" else "-0"', '"+0"'),
        ("bias is always fused", 'scaling.addend == "bias" and has_bias', "has_bias"),
        ("the reduce kernel keeps -0", '[MultiplyAdd(addend="+0")] *', "[] *"),
    ),
    *in_file(
        "reference/matmul.py",
        ("c goes to every part", "self.operands.c if part == 0 else None", "self.operands.c"),
        ("parts are added without rounding", "add(lower, upper)", "lower + upper"),
        ("runs take scales by their place in the part", "int(order.positions(part, start, start + 1)[0])", "start"),
        ("padding is not zero", "lines, positions, fill=0)", "lines, positions, fill=1)"),
        ("K = 0 rewrites c", "if plan.keeps_c or", "if False or"),
        ("K = 0 never converts c", "if plan.keeps_c or", "if not plan.k or"),
    ),
    *in_file("ops/quantize.py", ("quantize has no sticky bit", "bits + ((1 << 48) - 1) >> 48", "bits >> 48")),
    *in_file(
        "cpu/nvidia_steps.py",
        ("a negative c is not counted", "negatives + (upper >> half - 1)", "negatives"),
        ("products near overflow count as tame", "HIGHEST_TAME = 94", "HIGHEST_TAME = 104"),
        ("subnormal sums count as tame", " + max(step.aligned_bits - FP32.fraction_bits, 0),", ","),
        ("a sum cut to nothing keeps its sign", "kept + 0.0 if", "kept if"),
        ("a zero c sets the exponent", "select(of_c.like(0), ", "select(of_c.like(binade(lowest, spec.lane)), "),
        ("integer sums round twice", "select(units.bits | 1, ", "select(units.bits, "),
        ("a lone c keeps -0", "select(total, each + 0.0)", "select(total, each)"),
        ("integer sums lose an infinite c", "top - lowest < special - lowest", "top >= lowest"),
        ("integer sums miss Inf times zero", ">= strip.spec.packed_special", "> strip.spec.packed_special"),
    ),
    *in_file(
        "cpu/spec.py",
        ("the nudge can cross the grid", "self.aligned.aligned_bits + 2,", "self.aligned.aligned_bits + 1,"),
        ("the sum can leave the anchor's binade", "step.block < 1 << 22", "step.block < 1 << 23"),
        ("the sum can leave 32 bits", "<= 1 << 31", "<= 1 << 32"),
    ),
    *in_file("cpu/strip.py", ("the smallest product counts as zero", "largest >= 2 *", "largest > 2 *")),
    *in_file("cpu/packing.py", ("a zero scale sets the exponent", "nonzero &= magnitude.differs(0)", "pass")),
    *in_file(
        "cpu/amd_steps.py",
        ("CDNA1 overlooks an inexact sum", " | (total - term).differs(plain)", ""),
        ("CDNA3 drops c too early", "c_top.view(F64) < unit", "c_top.view(F64) <= unit"),
        ("CDNA3's products never overflow", "product_range[1] >= FP32.max_exponent", "product_range[1] >= 999"),
    ),
    *in_file("cpu/jit/rounding.py", ("an inexact sum is not made odd", "(toward_zero | 1)", "toward_zero")),
    *in_file(
        "cpu/epilogue.py",
        ("c is too precise to nudge", "value.bits & ~1", "value.bits"),
        ("a c of 2^96 stays shrunk", "abs(outputs.read(visit.other)) >= HUGE", "abs(outputs.read(visit.other)) > HUGE"),
        (
            "scale and addend round apart",
            "fma(y, values[factor], values[addend])",
            "y * values[factor] + values[addend]",
        ),
        ("no addend is -0", "y *= values[factor]", "y = y * values[factor] + 0.0"),
        ("a stored result stays float32", "y = decode(encode(y, fmt), fmt)", "pass"),
    ),
    *in_file(
        "cpu/jit/codes.py",
        ("ties round away from zero", "(rebiased >> dropped & 1)", "1"),
        ("a fnuz zero keeps its sign", 'if fmt.specials == "fnuz" else signed', "if False else signed"),
    ),
    *in_file(
        "cpu/walk.py",
        ("tasks start at a new scale", "shared_by - first % shared_by", "shared_by"),
        ("each part reads the first scales", "self._position(part, start) // run", "start // run"),
        ("big-endian scales are not turned", 'swapped.select(code.intrinsic("bswap"), code)', "code"),
    ),
    *in_file(
        "cpu/problem.py",
        ("folding mixes up shared scales", "fits = member == row == 0", "fits = member == 0"),
        ("transposing keeps the scales' order", "plan.epilogue.mirrored()", "plan.epilogue"),
    ),
]


def first_failure(copy: Path, suite: Suite) -> str | None:
    command = [sys.executable, "-m", "pytest", "-xq", "--tb=no", "-m", "not gpu", *suite]
    environment = {
        **os.environ,
        "PYTHONDONTWRITEBYTECODE": "1",  # two breakages can share a size and a timestamp
        "MMAEMU_CACHE_DIR": str(copy / "kernels"),
    }
    run = subprocess.run(command, cwd=copy, env=environment, capture_output=True, text=True)
    if run.returncode not in (0, 1):
        sys.exit(f"pytest could not run:\n{run.stdout}{run.stderr}")
    return next((line.split()[1] for line in run.stdout.splitlines() if line.startswith("FAILED")), None)


def catcher(mutation: Mutation, copy: Path) -> str | None:
    """The first test that fails under the mutation."""
    path = copy / mutation.path
    source = path.read_text()
    if source.count(mutation.old) != 1:
        sys.exit(f"{mutation.path} no longer holds {mutation.old!r} exactly once; update this script")
    path.write_text(source.replace(mutation.old, mutation.new))
    try:
        return first_failure(copy, mutation.suite)
    finally:
        path.write_text(source)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    words = parser.parse_args().words or [""]
    chosen = [each for each in MUTATIONS if any(word in f"{each.path} {each.description}" for word in words)]
    survivors = 0
    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(scratch, "copy")
        for folder in ("mmaemu", "generators", "fatbins", "tests"):
            shutil.copytree(ROOT / folder, copy / folder, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
        shutil.copy(ROOT / "pyproject.toml", copy)
        for suite in {mutation.suite for mutation in chosen}:
            if failure := first_failure(copy, suite):
                sys.exit(f"{failure} fails before anything is broken")
        for mutation in chosen:
            failure = catcher(mutation, copy)
            survivors += failure is None
            print(f"{mutation.description:45} {failure or 'SURVIVED'}", flush=True)
    print(f"{len(chosen) - survivors} of {len(chosen)} breakages caught")
    return int(survivors > 0)


if __name__ == "__main__":
    sys.exit(main())
