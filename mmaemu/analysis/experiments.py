"""The questions that `probe` puts to a black box, and the record of its answers."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from math import lcm
from typing import Any

import numpy as np

from mmaemu import generators
from mmaemu.analysis.blackbox import BlackBox, resized
from mmaemu.arithmetic.formats import Format, Values
from mmaemu.arithmetic.order import ceil_div
from mmaemu.arithmetic.rounding import saturate_to
from mmaemu.arrays.host import Array, differs
from mmaemu.generators.draw import lowest
from mmaemu.hardware.preset import Preset
from mmaemu.ops.product import Product

Dot = dict[int, tuple[int, int]]  # position along K -> the sign and exponent of a product that is a power of two

DOTS_A_CALL = 32
LONG_K = 2304
# NaN, Inf and overflow follow the same rules on all NVIDIA units; checking those is `conform`'s job.
FINITE = tuple(name for name in generators.NAMES if name not in ("overflow", "nan_inf", "any_byte"))


@dataclass
class Bench:
    """A black box with its formats. Every answer is kept, to judge models by."""

    box: BlackBox
    a: Format
    b: Format
    with_c: bool
    answers: list[tuple[Product, Array]] = field(default_factory=list)

    @property
    def acc(self) -> Format:
        return self.box.out

    @property
    def highest(self) -> int:
        """The exponent of the largest product that experiments use."""
        return min(self.a.max_exponent + self.b.max_exponent, self.acc.max_exponent, 60)

    @property
    def smallest(self) -> int:
        """The exponent of the smallest product."""
        return lowest(self.a) + lowest(self.b)

    def dots(self, dots: Sequence[Dot]) -> Values:
        """The black box's sums of a few powers of two each, read off the diagonals of its results."""
        if not dots:
            return np.empty(0)
        _, k, _ = self.box.rounded_up((1, 1 + max(max(dot) for dot in dots), 1))
        a, b = np.zeros((2, len(dots), k))
        for row, dot in enumerate(dots):
            for position, (sign, exponent) in dot.items():
                of_a = self._share_of_a(exponent)
                a[row, position], b[row, position] = sign * 2.0**of_a, 2.0 ** (exponent - of_a)
        rows, columns = _held(a, self.a), _held(b, self.b)
        calls = (slice(at, at + DOTS_A_CALL) for at in range(0, len(dots), DOTS_A_CALL))
        sums = np.concatenate([np.diag(self._ask(rows[call], columns[call].T)) for call in calls])
        self.answers.append((Product(rows[:, None], columns[..., None], in_format=self._formats), sums[:, None, None]))
        return sums.astype(np.float64)

    def cases(self, names: Iterable[str], side: int, block: int, aligned_bits: int, seed: int) -> None:
        """Ask for generated products of two blocks or more, and for some that fill the last one."""
        k = self._whole_blocks(max(2 * block, 8), block)
        options: dict[str, Any] = {"acc": self.acc, "seed": seed, "block": block, "aligned_bits": aligned_bits}
        made = [generators.make(name, side, k, side, self.a, self.b, **options) for name in names]
        made += [self._carrying(side, k, np.random.default_rng([seed, index])) for index in range(8)]
        a, b, c = map(np.stack, zip(*made, strict=True))
        results = np.stack([self._ask(*case) for case in made])
        self.answers.append((Product(a, b, c if self.with_c else None, in_format=self._formats), results))

    def lone_products(self) -> None:
        """Ask for single products of any significands, too large for an exponent floor to cut."""
        rng, of_a = np.random.default_rng(0), self._share_of_a(self.highest - 2)
        a = _held(np.ldexp(rng.uniform(1, 2, (DOTS_A_CALL, 1)), of_a), self.a)
        b = _held(np.ldexp(rng.uniform(1, 2, (1, DOTS_A_CALL)), self.highest - 2 - of_a), self.b)
        self.answers.append((Product(a, b, in_format=self._formats), self._ask(a, b)))

    def accumulators_alone(self) -> None:
        """Ask for a c of every size, with no products: an exponent floor below them all still cuts it."""
        exponents = np.resize(np.arange(lowest(self.acc), self.acc.max_exponent), (17, 17))
        c = _held(np.ldexp(2 - 2.0**-self.acc.fraction_bits, exponents), self.acc)
        k = self._whole_blocks(1, 1)
        a, b = np.zeros((17, k), self.a.dtype), np.zeros((k, 17), self.b.dtype)
        self.answers.append((Product(a, b, c, in_format=self._formats), self._ask(a, b, c)))

    def long_chain(self) -> None:
        """Ask for a K at which a kernel that promotes or splits shows it. It is judged last, being the slowest."""
        a, b, _ = generators.make("ramps", 4, self._whole_blocks(LONG_K, 1), 4, self.a, self.b, acc=self.acc)
        self.answers.insert(0, (Product(a, b, in_format=self._formats), self._ask(a, b)))

    def mistakes(self, model: Preset, answers: Iterable[tuple[Product, Array]]) -> int:
        """How many of these answers the model gets wrong."""
        count = 0
        for product, got in answers:
            want = product.compute(preset=model, acc_dtype=self.acc.dtype, backend="reference")
            count += int(differs(got, want).sum())
        return count

    def explains(self, model: Preset) -> bool:
        return not any(self.mistakes(model, [answer]) for answer in reversed(self.answers))

    @property
    def _formats(self) -> tuple[Format, Format]:
        return self.a, self.b

    def _ask(self, a: Array, b: Array, c: Array | None = None) -> Array:
        m, k, n = self.box.rounded_up((*a.shape, b.shape[1]))
        c = resized(np.zeros((0, 0), self.acc.dtype) if c is None else c, (m, n)) if self.with_c else None
        return self.box(Product(resized(a, (m, k)), resized(b, (k, n)), c))[: len(a), : b.shape[1]]

    def _whole_blocks(self, k: int, block: int) -> int:
        step = lcm(block, self.box.multiple_of[1])
        return ceil_div(k, step) * step

    def _share_of_a(self, exponent: int) -> int:
        """Factor a power of two into normal numbers where that can be done."""
        a, b = self._formats
        of_a = np.clip(exponent // 2, a.min_exponent, a.max_exponent)
        of_b = np.clip(exponent - of_a, b.min_exponent, b.max_exponent)
        return int(np.clip(exponent - of_b, lowest(a), a.max_exponent))

    def _carrying(self, side: int, k: int, rng: np.random.Generator) -> generators.Case:
        """Large products of one sign and one small one, at the end of K: the sum carries and needs every last bit."""
        top = (self.highest - 3 - k.bit_length()) // 2
        lines, small = [], rng.integers(-3, 0)
        for fmt in self._formats:
            lead = max(min(top, fmt.max_exponent - 1), lowest(fmt))
            exponents = np.full((side, k), lead)
            exponents[:, small] = lead - rng.integers(0, min(lead - lowest(fmt), 16) + 1, side)
            lines.append(np.ldexp(rng.uniform(1.6, 1.87, (side, k)), exponents))
        lines[0] *= np.arange(k, 0, -1) <= 2 ** rng.uniform(1, k.bit_length(), (side, 1))
        return generators.Case(
            _held(lines[0], self.a), _held(lines[1].T, self.b), np.zeros((side, side), self.acc.dtype)
        )


def _held(values: Values, fmt: Format) -> Array:
    return fmt.encode(saturate_to(values, fmt)).view(fmt.dtype)
