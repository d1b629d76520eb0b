"""Comparing a kernel with the model on one case, and shrinking a case on which they differ."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmaemu.analysis import identify, triton_fp16
from mmaemu.analysis.blackbox import BlackBox, Sizes, resized
from mmaemu.arithmetic.epilogue import output_codes
from mmaemu.arithmetic.formats import FP64
from mmaemu.arithmetic.order import ceil_div
from mmaemu.arithmetic.steps import Arithmetic
from mmaemu.arrays.host import Array, codes_of, differs
from mmaemu.errors import NotReproducibleError
from mmaemu.ops.product import Product
from mmaemu.runtime.floatmode import ieee_defaults
from mmaemu.testing.bitwise import describe_difference
from mmaemu.testing.library_call import LibraryCall

MAX_TRIALS = 600  # calls of the kernel while shrinking
LISTED = 12  # products that a message lists


class ConformanceError(AssertionError):
    """Carries the shrunk case: `a`, `b`, `c`, `block_scales`, `got`, `want`, and the `index` that differs.

    `scale_a`, `scale_b` and `bias` are None unless the kernel was given them.
    """

    def __init__(self, message: str, outcome: "Outcome | None" = None) -> None:
        super().__init__(message)
        if outcome:  # unpickling passes the message alone
            product = outcome.product
            self.a, self.b, self.c, self.block_scales = product.a, product.b, product.c, product.block_scales
            self.got, self.want, self.index = outcome.got, outcome.want, outcome.first
            self.scale_a, self.scale_b, self.bias = map(outcome.extras.get, ("scale_a", "scale_b", "bias"))


@dataclass(frozen=True)
class Outcome:
    product: Product
    got: Array
    want: Array
    wrong: NDArray[np.bool_]
    extras: dict[str, Array]

    @property
    def first(self) -> tuple[int, int]:
        row, column = np.argwhere(self.wrong)[0].tolist()
        return row, column


@dataclass(frozen=True)
class Comparison:
    box: BlackBox
    arithmetic: Arithmetic
    options: dict[str, Any]
    specials: bool
    nan_payloads: bool
    widened: bool
    library: LibraryCall | None = None

    def run(self, product: Product) -> Outcome:
        model = Product(*triton_fp16(product.a, product.b), product.c) if self.widened else product
        want = self.library.compute(model) if self.library else model.compute(**self.options)
        extras = self.library.arrays(product) if self.library else {}
        got, out = self.box(product, *extras.values()), self.arithmetic.output_format(self.box.out)
        with ieee_defaults(), np.errstate(all="ignore"):
            if want.dtype != out.dtype:
                want = output_codes(want.astype(np.float64), out).view(out.dtype)
            wrong = codes_of(got) != codes_of(want) if self.nan_payloads else differs(got, want)
            return Outcome(product, got, want, wrong if self.specials else wrong & np.isfinite(want), extras)


def explain(comparison: Comparison, outcome: Outcome, origin: str, telling: Product) -> ConformanceError:
    """`telling` is a case on which different arithmetics rarely agree."""
    counted = np.where(outcome.wrong, outcome.got, outcome.want)
    names = ("the kernel", comparison.options["preset"].name)
    lines = [describe_difference(counted, outcome.want, names) or "", f"case: {origin}"]
    small = _Shrinker(comparison, outcome).shrunk()
    lines += _listing(small)
    if not (comparison.library or comparison.options["sparse"] or comparison.arithmetic.acc == FP64):
        lines += _lookalikes(comparison.run(telling))
    if not differs(outcome.got, outcome.want).any():
        lines.append("only the bits of NaNs differ; nan_payloads=False allows that")
    return ConformanceError("\n".join(lines), small)


class _Shrinker:
    """Keeps each simplification under which the kernel is still wrong."""

    def __init__(self, comparison: Comparison, outcome: Outcome) -> None:
        self.comparison, self.best, self.trials = comparison, outcome, 0

    def shrunk(self) -> Outcome:
        self._isolate()
        product = self.best.product
        if product.c is not None:
            self._keeps_failing(replace(product, c=np.zeros_like(product.c)))
        size = product.a.shape[1]
        while self.trials < MAX_TRIALS and size:
            live = _live(self.best.product)
            size = min(size, ceil_div(len(live), 2))
            dropped = [self._drop(live[at : at + size]) for at in range(0, len(live), size or 1)]
            size = size if size == 1 and any(dropped) else size // 2
            self._shorten()
        return self.best

    def _isolate(self) -> None:
        """Move the first wrong output to the corner of the smallest shape; failing that, clear the other lines."""
        product, (row, column) = self.best.product, self.best.first
        shape, k = self.best.want.shape, product.a.shape[1]
        single = product.window(shape, (slice(row, row + 1), slice(column, column + 1)))
        if not self._keeps_failing(self._sized(single, (1, k, 1))):
            a, b = np.zeros_like(product.a), np.zeros_like(product.b)
            a[row], b[:, column] = product.a[row], product.b[:, column]
            self._keeps_failing(replace(product, a=a, b=b))

    def _drop(self, positions: NDArray[np.intp]) -> bool:
        a, b = self.best.product.a.copy(), self.best.product.b.copy()
        a[:, positions] = b[positions] = 0
        return self._keeps_failing(replace(self.best.product, a=a, b=b))

    def _shorten(self) -> None:
        product = self.best.product
        (m, k), n = product.a.shape, product.b.shape[1]
        shorter = self._sized(product, (m, int(_live(product).max(initial=0)) + 1, n))
        if shorter.a.shape[1] < k:
            self._keeps_failing(shorter)

    def _sized(self, product: Product, sizes: Sizes) -> Product:
        m, k, n = self.comparison.box.rounded_up(sizes)
        c, scales = product.c, product.block_scales
        if scales:
            blocks = ceil_div(k, self.comparison.arithmetic.scale_block)
            scales = resized(scales[0], (m, blocks)), resized(scales[1], (blocks, n))
        a, b = resized(product.a, (m, k)), resized(product.b, (k, n))
        return Product(a, b, None if c is None else resized(c, (m, n)), scales, product.in_format)

    def _keeps_failing(self, product: Product) -> bool:
        self.trials += 1
        library, (m, k), n = self.comparison.library, product.a.shape, product.b.shape[1]
        if self.trials > MAX_TRIALS or (library and library.is_ambiguous(m, k, n)):
            return False
        try:
            outcome = self.comparison.run(product)
        except NotReproducibleError:  # how the library splits this shape is not known
            return False
        if outcome.wrong.any():
            self.best = outcome
        return self.best is outcome


def _live(product: Product) -> NDArray[np.intp]:
    """The positions along K that hold anything but +0."""
    return np.flatnonzero(codes_of(product.a).any(axis=0) | codes_of(product.b).any(axis=1))


def _listing(outcome: Outcome) -> Iterator[str]:
    product, (row, column) = outcome.product, outcome.first
    live = _live(product)
    shape = ", ".join(map(str, (*product.a.shape, product.b.shape[1])))
    count = "1 product" if len(live) == 1 else f"{len(live)} products"
    yield f"shrunk to {count} of output [{row}, {column}], with M, K, N = {shape} and zeros for the rest of K:"
    for k in live[:LISTED]:
        yield f"  k={k}: {_shown(product.a, row, k)} * {_shown(product.b, k, column)}"
    if len(live) > LISTED:
        yield "  and more: see this exception's a and b"
    if product.c is not None:
        yield f"  c: {_shown(product.c, row, column)}"
    if product.block_scales:
        yield "  under this exception's block_scales"
    if outcome.extras:
        yield f"  with this exception's {', '.join(outcome.extras)}"
    yield f"  got {_shown(outcome.got, row, column)}, want {_shown(outcome.want, row, column)}"


def _shown(array: Array, row: int, column: int) -> str:
    return f"{float(array[row, column])!r} ({int(codes_of(array)[row, column]):#0{2 + 2 * array.itemsize}x})"


def _lookalikes(outcome: Outcome) -> Iterator[str]:
    product = outcome.product
    if not outcome.wrong.any():
        return
    options: dict[str, Any] = {"block_scales": product.block_scales, "in_format": product.in_format, "budget": 0}
    try:
        matches = identify(product.a, product.b, outcome.got, product.c, backend="reference", **options)
    except (ValueError, TypeError):  # no shipped preset takes these formats, or gives this one
        return
    if matches:
        first = matches[0]
        presets = ", ".join(match.preset for match in matches if replace(match, preset=first.preset) == first)
        order = f"promote_every={first.promote_every}, split_k={first.split_k}"
        widened = ", triton_fp16=True" if first.triton_fp16 else ""
        yield f"on random inputs the kernel gives the bits of {presets} with {order}{widened}"
