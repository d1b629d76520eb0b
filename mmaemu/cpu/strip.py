"""One packed block of a few rows of a against one panel of b: what every step reads its products from."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from mmaemu.arithmetic.blocks import NO_FLOOR
from mmaemu.cpu.jit.function import Function, Variable
from mmaemu.cpu.jit.halves import joined
from mmaemu.cpu.jit.rounding import lane_format
from mmaemu.cpu.jit.values import U32, Operand, Type, Value, unsigned
from mmaemu.cpu.spec import KernelSpec

Rows = list[Value]  # one panel-wide vector for each row of a strip

UNROLL = 4


@dataclass(frozen=True)
class Strip:
    """Rows `row` onward of the packed panel at `a`, and the packed panel at `b`. Methods read the first set."""

    spec: KernelSpec
    a: Value
    b: Value
    row: Value
    rows: int
    lookahead: "Lookahead | None" = None

    @property
    def function(self) -> Function:
        return self.a.function

    def set(self, index: Value) -> "Strip":
        a, b = self.a + index * self.spec.a.set_size, self.b + index * self.spec.b.set_size
        return replace(self, a=a, b=b, lookahead=self.lookahead and self.lookahead.set(index))

    @property
    def groups(self) -> range:
        """The first of each of `rows_together`. Exponents, planes and counts have one vector for each such group."""
        return range(0, self.rows, self.spec.rows_together)

    @property
    def narrow_type(self) -> Type:
        return self.spec.exponent.times(self.spec.columns * self.spec.rows_together)

    def by_row(self, groups: list[Value]) -> Rows:
        """For the one-FMA method: a vector for each row, in the width and the order of its lanes' halves."""
        if self.spec.rows_together == 1:
            return [joined(group, 0) for group in groups]
        pairs, bits = [group.view(self.spec.b.exponent) for group in groups], self.spec.exponent.bits
        return [row for pair in pairs for row in (pair & (1 << bits) - 1, pair >> bits)][: self.rows]

    def zeros(self) -> Rows:
        return [self.function.constant(self.spec.b.value, 0.0)] * self.rows

    def factors(self, member: Operand) -> tuple[Rows, Value]:
        f, spec = self.function, self.spec
        member = f.integer(member)
        first = self.a + self.row * spec.lane.size + member * spec.a.value.size
        a = [f.load(spec.lane, first + row * spec.lane.size).repeat(spec.columns) for row in range(self.rows)]
        return a, f.load(spec.b.value, self.b + member * spec.b.value.size)

    def fold(self, initial: Rows, add: Callable[[int, Value, Value, Value], Value], start: Operand, count: int) -> Rows:
        """Replace each row's sum by add(row, sum, a, b), for `count` members from `start`."""
        sums = [Variable(value) for value in initial]
        search = self.lookahead and ExponentSearch(self.lookahead.strip)
        # The integer method's temporaries would not fit the registers if it were unrolled as far.
        for member in self.function.unrolled(count, 2 if self.spec.method == "integers" else UNROLL):
            a, b = self.factors(member + start)
            for row, total in enumerate(sums):
                total.value = add(row, total.value, a[row], b)
            if search:
                search.include(member + start)
        if search and self.lookahead:
            self.lookahead.keep(search.result())
        return [total.value for total in sums]

    def largest_exponents(self) -> Rows:
        """The largest sum of two packed exponents."""
        if self.lookahead:
            return self.lookahead.kept()
        search = ExponentSearch(self)
        for member in self.function.unrolled(self.spec.members, UNROLL):
            search.include(member)
        return search.result()

    def binades(self, largest: Value, floor: int | None) -> Value:
        lane = self.spec.lane
        return self.fields(largest, floor).to(unsigned(lane.bits)) << lane_format(lane).fraction_bits

    def fields(self, largest: Value, floor: int | None) -> Value:
        """Packed exponents of products as the lane's biased ones, none below `floor`, which stands for all zeros."""
        spec, fmt = self.spec, lane_format(self.spec.lane)
        lowest = max(NO_FLOOR if floor is None else floor, fmt.min_exponent)
        to_field = fmt.bias - spec.packed_product(0)
        if spec.product_range[0] <= lowest <= spec.product_range[1]:
            return largest.max(spec.packed_product(lowest)) + to_field
        if lowest > spec.product_range[1]:
            return largest.like(lowest + fmt.bias)
        return (largest >= 2 * spec.span).select(largest + to_field, lowest + fmt.bias)

    def negative_products(self) -> Rows:
        """How many products are below zero."""
        f, spec = self.function, self.spec
        counts = [Variable(f.constant(self.narrow_type, 0)) for _ in self.groups]
        for pair in f.unrolled(spec.b.plane_count, UNROLL):
            a_positive, b_positive = self.narrow(spec.a.planes_at, spec.b.planes_at, pair * 2)
            a_negative, b_negative = self.narrow(spec.a.planes_at, spec.b.planes_at, pair * 2 + 1)
            for row, count in enumerate(counts):
                count.value += (a_positive[row] & b_negative | a_negative[row] & b_positive).intrinsic("ctpop")
        return [count.value for count in counts]

    def narrow(self, a_at: int, b_at: int, index: Value) -> tuple[Rows, Value]:
        """As `factors`, for exponents or planes."""
        f, spec = self.function, self.spec
        first = self.a + self.row * U32.size + index * spec.a.exponent.size + a_at
        words = spec.b.exponent.size // U32.size
        a = [f.load(U32, first + row * U32.size).repeat(words).view(spec.exponent) for row in self.groups]
        return a, f.load(self.narrow_type, self.b + index * spec.b.exponent.size + b_at)


class ExponentSearch:
    def __init__(self, strip: Strip) -> None:
        self._strip = strip
        self._largest = [Variable(strip.function.constant(strip.narrow_type, 0)) for _ in strip.groups]

    def include(self, member: Value) -> None:
        spec = self._strip.spec
        a, b = self._strip.narrow(spec.a.exponents_at, spec.b.exponents_at, member)
        for row, top in enumerate(self._largest):
            top.value = top.value.max(a[row] + b)

    def result(self) -> Rows:
        return [top.value for top in self._largest]


@dataclass(frozen=True)
class Lookahead:
    """The next strip, whose largest exponents are found while this one multiplies, and kept at `address`.

    The search needs only integer units, which the multiplications leave idle.
    """

    strip: Strip
    address: Value

    @classmethod
    def starting_at(cls, strip: Strip) -> "Lookahead":
        f, spec = strip.function, strip.spec
        first = cls(strip, f.array(spec.b.exponent, len(strip.groups) * spec.needs.sets))
        for index in f.unrolled(spec.needs.sets, 1):
            first.set(index).keep(strip.set(index).largest_exponents())
        return first

    def set(self, index: Value) -> "Lookahead":
        size = len(self.strip.groups) * self.strip.spec.b.exponent.size
        return Lookahead(self.strip.set(index), self.address + index * size)

    def keep(self, largest: Rows) -> None:
        for row, top in enumerate(largest):
            top.function.store(top, self.address + row * top.type.size)

    def kept(self) -> Rows:
        f, type_ = self.strip.function, self.strip.narrow_type
        return [f.load(type_, self.address + index * type_.size) for index in range(len(self.strip.groups))]
