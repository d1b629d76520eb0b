"""Drawing random calls: at the shapes of the covered models, and at any others."""

import math
import random
from collections.abc import Callable
from dataclasses import replace
from math import prod

from cublas import wanted
from cublas.calls import Call

_NS, _KS = (sorted(set(sizes)) for sizes in zip(*wanted.ALIGNED, strict=True))


class Drawing(random.Random):
    """Each public method draws one form of call."""

    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        fmt = self.choice(wanted.HALVES)
        extremes = self.choice([""] * 18 + ["tiny", "huge"])
        self.call = Call(seed, "mm", fmt, 1, 1, 1, cancels=self.random() < 0.6, extremes=extremes)

    def linear(self) -> Call:
        n, k = self.choice(wanted.ALIGNED)
        operator = self.choice(["linear"] * 7 + ["autocast"])
        return self._with(operator=operator, m=self._size(4096), n=n, k=k, addend=self._bias(), covered=True)

    def vocabulary(self) -> Call:
        if self.random() < 0.3:
            n, k = self.choice(wanted.VOCABULARIES), self.choice(wanted.HIDDEN)
            return self._with(operator="linear", m=self._size(1024), n=n, k=k, addend=self._bias())
        n, k = self.choice(wanted.ODD)
        return self._with(operator="linear", m=self._size(2048), n=n, k=k, addend=self._bias(), covered=True)

    def one_output(self) -> Call:
        k = self.choice(wanted.models())["hidden_size"]
        return self._with(operator="linear", m=self._size(8192), n=1, k=k, addend=self._bias(), covered=k <= 2560)

    def backward(self) -> Call:
        n, k = self.choice(wanted.WHOLE)
        if self.random() < 0.6:
            return self._with(m=self._size(4096), n=k, k=n, layout="nn", covered=True)
        return self._with(m=n, n=k, k=64 * self._size(64), layout="tn", covered=True)

    def attention(self) -> Call:
        (heads, dim), keys = self.choice(wanted.HEADS), self._size(1024)
        layout, n, k = self.choice([("nt", keys, dim), ("nn", keys, dim), ("nn", dim, keys)])
        m, batch = self.choice([1, keys]), heads * self.choice([1, 1, 2, 4, 8])
        if self.random() < 0.2:  # a gradient
            layout, m, n, k = self.choice([("tn", keys, dim, keys), ("nt", keys, dim, keys), ("tn", dim, keys, keys)])
        return self._with(m=m, n=n, k=k, batch=batch, layout=layout, covered=keys > 1)

    def experts(self) -> Call:
        n, k = self.choice(wanted.EXPERTS)
        return self._with(m=n, n=1, k=k, batch=self._size(64), layout="nn", covered=True)

    def fp8(self) -> Call:
        n, k = self.choice([(n, k) for n, k in wanted.ALIGNED if n % 16 == k % 16 == 0])
        wide = self.random() < 0.2
        options = {"addend": "" if wide else self._bias(), "float32_out": wide, "fast": self.random() < 0.5}
        options["by_rows"] = not wide and self.random() < 0.2
        return self._with(operator="scaled_mm", fmt="e4m3", m=self._size(1024), n=n, k=k, covered=True, **options)

    def tf32(self) -> Call:
        n, k = self.choice(wanted.WHOLE)
        return self._with(operator="linear", fmt="tf32", m=self._size(1024), n=n, k=k, addend=self._bias())

    def any_pair(self) -> Call:
        return replace(self.linear(), n=self.choice(_NS), k=self.choice(_KS), covered=False)

    def sums(self) -> Call:
        """addmm and baddbmm, at the shapes of another form."""
        call = self.choice([self.linear, self.aligned, self.aligned, self.vocabulary, self.attention, self.tf32])()
        addend = self.choice(["row", "1xN", "matrix", "matrix"])
        scales = {"alpha": self.choice([1, 1, 0.37, -1.7]), "beta": self.choice([1, 1, 1, 0, 0.61, -0.3])}
        wide = addend == "matrix" and call.fmt != "tf32" and self.random() < 0.2
        return replace(call, operator="mm", addend=addend, float32_out=wide, covered=False, **scales)  # type: ignore[arg-type]

    def aligned(self) -> Call:
        layout, batch = self.choice(["nt", "nn", "tn", "tt"]), self.choice([0, 0, self._size(32)])
        m = 8 * self._size(128) if layout[0] == "t" else self._size(1024)
        gaps = tuple(self.choice([0, 0, 8, 64]) for _ in range(4))
        operator = self.choice(["mm", "mm", "einsum"])
        options = {"gaps": gaps, "operator": operator, "float32_out": operator == "mm" and self.random() < 0.2}
        fmt = self.choice([self.call.fmt] * 5 + ["tf32"] * (not options["float32_out"]))
        return self._with(
            fmt=fmt, m=m, n=8 * self._size(512), k=8 * self._size(512), batch=batch, layout=layout, **options
        )

    def small(self) -> Call:
        m, n, k = (self.randint(1, wanted.SMALL) for _ in range(3))
        fmt, layout = self.choice([*wanted.HALVES, "tf32"]), self.choice(["nt", "nn"])
        return self._with(operator="linear", fmt=fmt, m=m, n=n, k=k, layout=layout, addend=self._bias())

    def unaligned(self) -> Call:
        """Nearly all of these are refused; none may be wrong."""
        call = self.choice([self.linear, self.aligned, self.attention])()
        change = self.choice(
            [{"gaps": tuple(self.choice([0, 0, 1, 2, 4]) for _ in range(4))}, {"n": call.n + 1}, {"k": call.k + 2}]
        )
        vector = {"operator": "mv", "batch": 0, "addend": ""} if self.random() < 0.2 else {}
        return replace(call, covered=False, **change, **vector)  # type: ignore[arg-type]

    def grouped(self) -> Call:
        fmt, operator = (
            self.choice(["bf16", "e4m3"]),
            self.choice(["grouped", "grouped_rows", "grouped_rows", "grouped_depth"]),
        )
        sizes = {"m": 16 * self._size(16), "n": 16 * self._size(128), "k": 16 * self._size(512), "batch": self._size(8)}
        return self._with(operator=operator, fmt=fmt, fast=self.random() < 0.5, covered=True, **sizes)

    def _with(self, **fields: object) -> Call:
        return replace(self.call, **fields)  # type: ignore[arg-type]

    def _size(self, largest: int) -> int:
        return int(math.exp(self.uniform(0, math.log(largest + 1))))

    def _bias(self) -> str:
        return self.choice(["", "", "row"])


FORMS: dict[str, Callable[[Drawing], Call]] = {
    name: getattr(Drawing, name) for name in vars(Drawing) if not name.startswith("_")
}


def draw(form: str, seed: int, max_products: float) -> Call:
    """The first call of this form, from this seed on, that is small enough. Sizes count as 64 or more, for memory."""
    drawing = Drawing(seed)
    while True:
        call = FORMS[form](drawing)
        if max(call.batch, 1) * prod(max(size, 64) for size in (call.m, call.n, call.k)) <= max_products:
            return call
