"""`mmaemu.testing.conform`: someone's kernel against a preset, on inputs made to expose each likely mistake."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mmaemu import generators
from mmaemu.analysis.blackbox import BlackBox, Sizes, WrongOutputError, as_sizes, input_formats
from mmaemu.arithmetic.formats import FP32, SCALE_FORMATS, Format, as_format
from mmaemu.arithmetic.steps import Aligned, Arithmetic, Grouped, LateAdd
from mmaemu.arrays.host import Array
from mmaemu.hardware.chips import resolve_preset
from mmaemu.hardware.preset import Preset
from mmaemu.library.recipes import Recipe, resolve_recipe
from mmaemu.library.split_table import SplitTable
from mmaemu.library.splits import UnknownSplitError
from mmaemu.ops import arguments
from mmaemu.ops.product import Product
from mmaemu.testing.failures import Comparison, explain
from mmaemu.testing.library_call import LibraryCall

# One block; ragged edges; tiles of several kinds; and a K past twice the longest promotion interval in use.
SHAPES = ((16, 32, 16), (19, 77, 13), (67, 288, 35), (5, 2336, 6))
EXTRA_SHAPES = ((1, 1, 1), (1, 160, 9), (9, 160, 1), (131, 96, 259), (4, 8320, 4))  # for ORDINARY generators only
# Libraries take other paths for a long K. These leave an odd tail, one of 8 and one of 24 after whole tiles.
LONG_SHAPES = ((3, 8269, 5), (8, 11528, 8), (2, 32280, 3), (2, 65613, 2))
TELLING_K = 8448  # the most on which a wrong kernel is likened to other presets, which takes longer with K
ORDINARY = ("gauss40", "finite_codes")


@dataclass(frozen=True)
class Report:
    """What a kernel that passed was checked on."""

    preset: str
    cases: int
    outputs: int
    left_out: int = 0  # cases for which the library's split is not known

    def __repr__(self) -> str:
        unknown = f"; {self.left_out} left out, for which the library's split is not known" * bool(self.left_out)
        return f"conforms to {self.preset}: {self.outputs} outputs in {self.cases} cases{unknown}"


def conform(
    fn: Callable[..., Any],
    preset: str | Preset = "hopper",
    *,
    in_format: Any = "e4m3",
    acc_dtype: Any = np.float32,
    out_dtype: Any = None,
    promote_every: int | None = None,
    split_k: int | str | SplitTable = 1,
    triton_fp16: bool = False,
    with_c: bool = False,
    block_scales: tuple[Any, int] | None = None,
    kind: str = "numpy",
    device: Any = None,
    multiple_of: int | Sizes = 1,
    max_shape: int | Sizes | None = None,
    shapes: Iterable[Sizes] | None = None,
    specials: bool = True,
    nan_payloads: bool | None = None,
    rounds: int = 1,
    seed: int = 0,
    sparse: bool = False,
    recipe: str | Recipe | None = None,
    scaling: str | None = None,
    bias: Any = None,
    use_fast_accum: bool | None = None,
) -> Report:
    """Raise AssertionError, with a case shrunk to a few products, unless `fn(a, b)` gives `matmul`'s bits.

    a [M, K] and b [K, N] are row-major arrays of `in_format` (one, or a pair), of library `kind`, on `device`.

    out_dtype      What the kernel rounds its sum to; `acc_dtype` unless given.
    triton_fp16    Expect the order of Triton's FP8 tl.dot with small tiles: see `analysis.triton_fp16`.
    with_c         Call fn(a, b, c).
    block_scales   A scale format and block, such as ("e8m0", 32): both scale arrays follow the other arguments.
    multiple_of    (M, K, N) are multiples of these; `max_shape` bounds them; `shapes` lists them outright.
    specials       False keeps NaN and Inf out of the inputs, and ignores outputs that should overflow.
    nan_payloads   Whether a NaN must have the hardware's bits: by default only if it comes straight from an NVIDIA
                   instruction, with no promotion, split or conversion after it.
    rounds         How many times to go through every generator and shape, with new inputs each time.
    sparse         a is 2:4 sparse, and the kernel runs the sparse instruction.

    With any of the last four options the model is `scaled_mm`, or `mm` for 16-bit and tf32 inputs, and `split_k` may
    be "auto". The kernel is then called as fn(a, b, scale_a, scale_b, bias), without those that it does not take.

    recipe         The library whose steps the kernel follows; "cublas" unless given.
    scaling        The layout of the float32 scales, such as "row" or "1x128,128x128"; "tensor" unless given.
    bias           The dtype of a bias of shape [N].
    """
    __tracebackhide__ = True
    hardware, formats = resolve_preset(preset), input_formats(in_format)
    acc = arguments.accumulator_format(acc_dtype)
    if sparse:
        arithmetic = arguments.sparse_instruction(hardware, *formats, acc, scaled=block_scales is not None)
    else:
        arithmetic = arguments.instruction(hardware, *formats, acc, *_scale_layout(block_scales))
    out = acc if out_dtype is None else as_format(out_dtype)
    box = BlackBox(fn, out, kind, device, as_sizes(multiple_of, "multiple_of"))
    options = {"preset": hardware, "acc_dtype": acc.dtype, "promote_every": promote_every, "split_k": split_k}
    options["sparse"], library = sparse, None
    if any(option is not None for option in (recipe, scaling, bias, use_fast_accum)):
        if with_c or sparse or triton_fp16 or promote_every is not None or acc != FP32:
            raise ValueError(
                "a library call takes none of with_c, sparse, triton_fp16, promote_every and acc_dtype; "
                "its recipe and use_fast_accum set the order along K"
            )
        chosen = {"preset": hardware, "split_k": split_k, "out_dtype": out.dtype}
        library = _library_call(arithmetic, resolve_recipe(recipe or "cublas"), scaling, bias, use_fast_accum, chosen)
    if nan_payloads is None:  # a NaN from the kernel's own addition or conversion has its processor's bits
        straight = out == acc and promote_every is None and split_k == 1 and not library
        nan_payloads = straight and isinstance(arithmetic.step, Aligned | LateAdd | Grouped)
    comparison = Comparison(box, arithmetic, options, specials, nan_payloads, triton_fp16, library)
    plan = list(_schedule(box, max_shape, shapes))
    if library and shapes is None:
        plan = [(name, sizes) for name, sizes in plan if not library.is_ambiguous(*sizes)] or plan

    def case(name: str, sizes: Sizes, seed: int) -> Product:
        a, b, c, scales = generators.for_arithmetic(name, arithmetic, *sizes, seed, sparse)
        if not specials:
            a, b, c = map(_finite, (a, b, c))
            scales = scales and (_finite(scales[0]), _finite(scales[1]))
        return Product(a, b, c if with_c else None, scales, formats)

    cases = outputs = left_out = 0
    seed = arguments.whole_number(seed, "seed")
    for round_seed in range(seed, seed + arguments.positive_int(rounds, "rounds", 1 << 20)):
        for turn, (name, sizes) in enumerate(plan):
            comparison = replace(comparison, library=library and replace(library, seed=round_seed * len(plan) + turn))
            try:
                outcome = comparison.run(case(name, sizes, round_seed))
            except UnknownSplitError:
                if (left_out := left_out + 1) == len(plan) and not cases:
                    raise
                continue
            except WrongOutputError as error:
                raise AssertionError(f"{error}; if that dtype is meant, say so with acc_dtype or out_dtype") from None
            if outcome.wrong.any():
                origin = f"generator {name!r}, M, K, N = {', '.join(map(str, sizes))}, seed {round_seed}"
                if shapes is not None:  # the kernel may take no others
                    comparison = replace(comparison, box=replace(box, multiple_of=sizes))
                longest = max(
                    (each for _, each in plan), key=lambda each: each[1] * (1 if each[1] <= TELLING_K else -1)
                )
                raise explain(comparison, outcome, origin, case("finite_codes", longest, seed))
            cases, outputs = cases + 1, outputs + outcome.wrong.size
    return Report(hardware.name, cases, outputs, left_out)


def _library_call(arithmetic: Arithmetic, recipe: Recipe, scaling: str | None, bias: Any, use_fast_accum: bool | None,
                  options: dict[str, Any]) -> LibraryCall:  # fmt: skip
    if isinstance(bias, bool):
        raise TypeError("bias names the dtype of the kernel's bias, such as 'bf16' or np.float16")
    if arithmetic.a.size == 1:
        options = options | {"use_fast_accum": use_fast_accum}
    elif scaling is not None or use_fast_accum is not None:
        raise ValueError(f"scaling and use_fast_accum are for FP8 and narrower inputs, not {arithmetic.a}")
    if arithmetic.scale and scaling is not None:
        raise ValueError("pass either block_scales or scaling, not both")
    if arithmetic.a.size == 1 and not arithmetic.scale:
        recipe.require_layout(scaling := scaling or "tensor")
    return LibraryCall(scaling, None if bias is None else as_format(bias), options | {"recipe": recipe})


def _schedule(box: BlackBox, max_shape: Any, shapes: Iterable[Sizes] | None) -> Iterator[tuple[str, Sizes]]:
    limits = as_sizes(1 << 20 if max_shape is None else max_shape, "max_shape")
    if any(limit < step for limit, step in zip(limits, box.multiple_of, strict=True)):
        raise ValueError(f"no shape is a multiple of {box.multiple_of} and at most {limits}; raise max_shape")
    m_limit, k_limit, n_limit = (limit // step * step for limit, step in zip(limits, box.multiple_of, strict=True))

    def fitted(wanted: Iterable[Sizes]) -> dict[Sizes, None]:
        return {(min(m, m_limit), min(k, k_limit), min(n, n_limit)): None for m, k, n in map(box.rounded_up, wanted)}

    every = list(fitted(SHAPES)) if shapes is None else _listed(shapes)
    yield from ((name, sizes) for sizes in every for name in generators.NAMES)
    if shapes is None:
        extra = (sizes for sizes in fitted(EXTRA_SHAPES + LONG_SHAPES) if sizes not in every)
        yield from ((name, sizes) for sizes in extra for name in ORDINARY)


def _listed(shapes: Iterable[Sizes]) -> list[Sizes]:
    listed = list(shapes)
    if not listed:
        raise ValueError("shapes is empty; list at least one (M, K, N), or leave it out")
    if not all(isinstance(shape, tuple | list) for shape in listed):
        raise TypeError("shapes is a list of (M, K, N); write a single one as [(M, K, N)]")
    return [as_sizes(shape, "each of shapes") for shape in listed]


def _scale_layout(block_scales: tuple[Any, int] | None) -> tuple[Format | None, int]:
    if block_scales is None:
        return None, 0
    if not (isinstance(block_scales, tuple | list) and len(block_scales) == 2 and type(block_scales[1]) is int):
        raise TypeError("block_scales names a scale format and a block size, as in ('e8m0', 32) or ('e4m3', 16)")
    named = as_format(block_scales[0])
    return next((fmt for fmt in SCALE_FORMATS if fmt.dtype == named.dtype), named), block_scales[1]


def _finite(array: Array) -> Array:
    with np.errstate(invalid="ignore"):
        return np.where(np.isfinite(array), array, np.ones((), array.dtype))
