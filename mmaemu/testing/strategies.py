"""Hypothesis strategies for tensor-core inputs. They shrink toward small shapes and +0."""

from typing import Any

import numpy as np
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_st

from mmaemu import generators
from mmaemu.analysis.blackbox import Sizes, as_sizes, input_formats
from mmaemu.arithmetic.formats import FP32, Format, as_format
from mmaemu.arrays.host import Array
from mmaemu.generators import Case
from mmaemu.hardware.chips import PRESETS, resolve_preset
from mmaemu.ops import arguments

__all__ = ["arrays", "cases", "operands", "presets", "shapes"]

MAX_SHAPE = (8, 96, 8)
DISTINCT_LINES = 4


def arrays(fmt: Any, shape: Any, *, specials: bool = True) -> st.SearchStrategy[Array]:
    """NumPy arrays of any codes of a format; without NaN and Inf unless `specials`. `shape` may be a strategy."""
    known = as_format(fmt)
    codes = numpy_st.arrays(known.code_dtype, shape, elements=_codes(known, specials))
    return codes.map(lambda drawn: drawn.view(known.dtype))


def shapes(max_shape: int | Sizes = MAX_SHAPE, multiple_of: int | Sizes = 1) -> st.SearchStrategy[Sizes]:
    """(M, K, N), none of them empty."""
    limits, steps = as_sizes(max_shape, "max_shape"), as_sizes(multiple_of, "multiple_of")
    if any(limit < step for limit, step in zip(limits, steps, strict=True)):
        raise ValueError(f"max_shape {limits} leaves no room for a multiple of {steps}; raise it")
    m, k, n = (st.integers(1, limit // step).map(step.__mul__) for limit, step in zip(limits, steps, strict=True))
    return st.tuples(m, k, n)


@st.composite
def operands(
    draw: st.DrawFn,
    in_format: Any = "e4m3",
    *,
    max_shape: int | Sizes = MAX_SHAPE,
    multiple_of: int | Sizes = 1,
    specials: bool = True,
) -> tuple[Array, Array]:
    """Pairs (a [M, K], b [K, N]) of any codes, which shrink product by product.

    Outputs are independent, so four distinct rows and columns are repeated to fill M and N.
    """
    formats = input_formats(in_format)
    (_, most, _), (_, step, _) = as_sizes(max_shape, "max_shape"), as_sizes(multiple_of, "multiple_of")
    m, _, n = draw(shapes(max_shape, multiple_of))
    word = max(formats[0].size, formats[1].size, 4)
    size = DISTINCT_LINES * 2 * word
    places = draw(st.lists(st.binary(min_size=size, max_size=size), min_size=1, max_size=most // step * step))
    padded = b"".join(places) + bytes(size * (-len(places) % step))
    words = np.frombuffer(padded, f"<u{word}").reshape(-1, 2, DISTINCT_LINES)

    def lines(side: int, count: int) -> Array:
        fmt = formats[side]
        codes = (words[:, side, np.arange(count) % DISTINCT_LINES] & (1 << fmt.bits) - 1).astype(fmt.code_dtype)
        with np.errstate(invalid="ignore"):
            return (codes * (specials | np.isfinite(codes.view(fmt.dtype)))).view(fmt.dtype)

    return np.ascontiguousarray(lines(0, m).T), np.ascontiguousarray(lines(1, n))


def cases(
    in_format: Any = "e4m3",
    *,
    preset: Any = "hopper",
    acc_dtype: Any = np.float32,
    max_shape: int | Sizes = MAX_SHAPE,
    multiple_of: int | Sizes = 1,
) -> st.SearchStrategy[Case]:
    """(a, b, c) from the conformance generators, aimed at the edges of `preset`. Only shape and seed shrink."""
    acc = arguments.accumulator_format(acc_dtype)
    arithmetic = arguments.instruction(resolve_preset(preset), *input_formats(in_format), acc)

    def case(name: str, sizes: Sizes, seed: int) -> Case:
        return Case(*generators.for_arithmetic(name, arithmetic, *sizes, seed)[:3])

    seeds = st.integers(0, (1 << 32) - 1)
    return st.builds(case, st.sampled_from(generators.NAMES), shapes(max_shape, multiple_of), seeds)


def presets(in_format: Any = "e4m3", acc_dtype: Any = FP32.name) -> st.SearchStrategy[str]:
    """The names of the shipped presets that multiply these formats."""
    formats = (*input_formats(in_format), arguments.accumulator_format(acc_dtype))
    return st.sampled_from([name for name, preset in PRESETS.items() if preset.arithmetic(*formats)])


def _codes(fmt: Format, specials: bool) -> st.SearchStrategy[int]:
    """Drawn field by field: one integer for the whole code would nearly always be a tiny positive number."""
    fraction_bits = fmt.fraction_bits + fmt.ignored_bits
    fields = (st.integers(0, (1 << bits) - 1) for bits in (fmt.signed, fmt.exponent_bits, fraction_bits))
    codes = st.tuples(*fields).map(lambda f: (f[0] << fmt.exponent_bits | f[1]) << fraction_bits | f[2])
    return codes if specials else codes.filter(lambda code: np.isfinite(fmt.decode(np.array(code, fmt.code_dtype))))
