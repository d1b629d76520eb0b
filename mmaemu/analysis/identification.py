"""`mmaemu.identify`: its arguments, and the order in which it tries the kinds of call."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import product as combinations
from math import prod
from typing import Any, TypeVar

import numpy as np

from mmaemu.analysis import triton_order
from mmaemu.analysis.calls import Given
from mmaemu.analysis.inquiry import Inquiry
from mmaemu.analysis.matches import Match, Matches
from mmaemu.analysis.plain_calls import plain_trials
from mmaemu.analysis.scaled_calls import scaled_trials, usual_libraries
from mmaemu.arithmetic.formats import BY_DTYPE, FP32, Format, dtype_name
from mmaemu.arrays import kind_of
from mmaemu.arrays.host import Array, to_numpy
from mmaemu.dispatch import require_backend
from mmaemu.errors import NotReproducibleError
from mmaemu.hardware.chips import PRESETS, resolve_preset
from mmaemu.hardware.preset import Preset
from mmaemu.library import RECIPES, Recipe, mm, resolve_recipe
from mmaemu.library.planning import OUT_FORMATS, WIDE_FORMATS, bias_format
from mmaemu.ops import arguments
from mmaemu.ops.product import Product
from mmaemu.plans.matmul import Operands
from mmaemu.runtime.floatmode import ieee_defaults

Named = TypeVar("Named", Preset, Recipe)


def identify(
    a: Any,
    b: Any,
    observed: Any,
    c: Any = None,
    *,
    scale_a: Any = None,
    scale_b: Any = None,
    bias: Any = None,
    scale_result: Any = None,
    presets: str | Preset | Iterable[str | Preset] | None = None,
    recipes: str | Recipe | Iterable[str | Recipe] | None = None,
    in_format: Any = None,
    block_scales: tuple[Any, Any] | None = None,
    scale: Any = None,
    scale_format: Any = None,
    scaling: str | None = None,
    swizzled: bool | None = None,
    backend: str = "auto",
    budget: float | None = 1e11,
) -> Matches:
    """Every call that gives `observed`; or, if none does, the one that comes nearest.

    With scales it tries `scaled_mm`: every preset, recipe, accumulation and split (to 32). A `bias` alone does that
    too or, for wider operands, tries `mm`. Otherwise it tries `matmul`: every preset, promotion interval (32 to 1024)
    and split. tf32 operands are tried truncated, and rounded both ways. Other options are those functions' own.

    observed   float32; or float16, bfloat16 or FP8, rounded once from the sum. Any NaN counts as equal to any other.
    presets    Those to try, `mmaemu.Preset`s included; by default all the shipped ones that take these formats.
    recipes    Likewise, for `scaled_mm`.
    scale      A float32 factor on `matmul`'s sum, for a kernel that follows no recipe.
    budget     Inputs that never round fit hundreds of orders. After this many products, and eight full passes, the
               candidates that remain are reported as `undecided`. None confirms them all.

    If nothing matches, it goes on to the order of Triton's small FP8 tiles, and to `mm(split_k="auto")`.
    """
    require_backend(backend)
    in_format = arguments.hashable_formats(in_format)
    formats = arguments.operand_formats(arguments.describe(a, "a")[0], arguments.describe(b, "b")[0], in_format)
    if backend == "auto" and kind_of(a).cuda_index(kind_of(a).place(a)) is not None:
        backend = "cuda"
    outputs = _observed(observed)
    hardware = _chosen("preset", presets, PRESETS, resolve_preset)
    libraries = _chosen("recipe", recipes, RECIPES, resolve_recipe)
    arrays = _present(
        c=c, block_scales=block_scales, scale_a=scale_a, scale_b=scale_b, bias=bias, scale_result=scale_result
    )
    options = _present(
        in_format=_spelled(in_format, formats), scale_format=scale_format, scaling=scaling, swizzled=swizzled
    )
    scaled = _is_scaled({*arrays, *options, *_present(scale=scale, recipes=recipes)}, formats)
    if scaled and scale_a is None:
        scale_a = scale_b = options["scale_a"] = options["scale_b"] = 1.0
    custom: dict[tuple[str, str], Any] = {
        ("preset", each.name): each for each in hardware if each != PRESETS.get(each.name)
    }
    custom |= {("recipe", each.name): each for each in libraries if each != RECIPES.get(each.name)}
    out, is_torch = BY_DTYPE[outputs.dtype.name], kind_of(a).name == "torch"
    given = Given(tuple(arrays), options, out, _number(scale), scaled, torch=is_torch, custom=custom)

    if scaled:
        named = presets is not None or recipes is not None
        pairs = list(combinations(libraries, hardware) if named else usual_libraries(libraries, hardware))
        operands = Operands(a, b, scale_a=scale_a, scale_b=scale_b, bias=bias, scale_result=scale_result)
        trials = scaled_trials(operands, pairs, given)
        return Inquiry(outputs, trials, (True, True), backend, budget).result()

    product = Product.of(a, b, c, block_scales, in_format, scale_format)
    addend = None if bias is None else _bias(bias, outputs.shape, len(a.shape), len(b.shape))
    trials = list(plain_trials(product, addend, hardware, Match("", given=given)))
    inquiry = Inquiry(outputs, trials, (len(a.shape) > 1, len(b.shape) > 1), backend, budget)
    if not inquiry.matches and PRESETS["hopper"] in hardware and triton_order.widens(*formats) and not block_scales:
        widened = Product(*triton_order.triton_fp16(product.a, product.b, formats), product.c)
        inquiry.add(plain_trials(widened, None, [PRESETS["hopper"]], Match("", triton_fp16=True, given=given)))
    if not inquiry.matches and _suits_mm(formats, out) and c is None and scale is None:
        for match, output in _librarys_own(a, b, bias, hardware, given, backend):
            inquiry.add_output(match, output)
    return inquiry.result()


def _librarys_own(
    a: Any, b: Any, bias: Any, presets: list[Preset], given: Given, backend: str
) -> Iterator[tuple[Match, Array]]:
    """cuBLAS has kernels for odd shapes that no count of parts describes. `mm` knows them where it has a table."""
    formats = arguments.operand_formats(a.dtype, b.dtype, given.options.get("in_format"))
    for preset in (preset for preset in presets if preset.arithmetic(*formats)):
        match = Match(preset.name, split_k="auto", recipe="cublas", given=replace(given, loses_bits=False))
        with suppress(NotReproducibleError):
            yield match, to_numpy(mm(a, b, bias, **match.options, backend=backend), "the result")


def _suits_mm(formats: tuple[Format, Format], out: Format) -> bool:
    return formats[0] == formats[1] and formats[0].size in (2, 4) and formats[0] != FP32 and out in WIDE_FORMATS


def _is_scaled(passed: set[str], formats: tuple[Format, Format]) -> bool:
    """Whether these arguments belong to `scaled_mm`."""
    scales, of_matmul = passed & {"scale_a", "scale_b"}, sorted(passed & {"c", "block_scales", "scale"})
    of_library = sorted(scales) + sorted(passed & {"bias", "scale_result", "recipes", "scaling", "swizzled"})
    if of_matmul and of_library:
        raise ValueError(
            f"{of_matmul[0]} belongs to matmul and {of_library[0]} to a library's call, so no call takes both; "
            "pass all scales as scale_a and scale_b, and any addend as bias"
        )
    if len(scales) == 1:
        raise ValueError("a library takes both scale_a and scale_b; pass 1.0 for an operand that has no scale")
    if "scale_format" in passed and not (scales or "block_scales" in passed):
        raise ValueError("scale_format was given, but there are no block scales")
    if formats[0].size > 1 and (foreign := [name for name in of_library if name != "bias"]):
        raise ValueError(f"{foreign[0]} is for FP8, FP6 and FP4 operands, not {formats[0]}; leave it out")
    return formats[0].size == 1 and bool(of_library)


def _present(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _spelled(in_format: Any, formats: tuple[Format, Format]) -> str | tuple[str, str] | None:
    return (
        None if in_format is None else formats[0].name if len({*formats}) == 1 else (formats[0].name, formats[1].name)
    )


def _number(scale: Any) -> float | None:
    if scale is not None and prod(np.shape(scale)) != 1:
        raise TypeError("scale must be one number; pass scales for rows, columns or blocks as scale_a and scale_b")
    with ieee_defaults():
        return None if scale is None else float(scale.item() if hasattr(scale, "item") else scale)


def _bias(bias: Any, shape: tuple[int, ...], a_axes: int, b_axes: int) -> Array:
    """With the axes that a vector operand takes from the result."""
    addend = to_numpy(bias, "bias")
    bias_format(addend.dtype)
    arguments.require_broadcast(addend.shape, shape, "bias")
    addend = np.broadcast_to(addend, shape)
    addend = addend[..., None] if b_axes == 1 else addend
    return addend[..., None, :] if a_axes == 1 else addend


def _observed(observed: Any) -> Array:
    if BY_DTYPE.get(dtype_name(arguments.describe(observed, "observed")[0])) not in OUT_FORMATS:
        raise TypeError(
            f"observed has dtype {dtype_name(observed.dtype)}; pass the result in the dtype that the GPU gave it: "
            + ", ".join(fmt.dtype_name for fmt in OUT_FORMATS)
        )
    return to_numpy(observed, "observed")


def _chosen(what: str, named: Any, shipped: Mapping[str, Named], resolve: Callable[[Any], Named]) -> list[Named]:
    names = shipped if named is None else [named] if isinstance(named, str | Preset | Recipe) else named
    chosen = list(dict.fromkeys(map(resolve, names)))
    if not chosen:
        raise ValueError(f"{what}s is empty; leave it out to try every shipped {what}")
    return chosen
