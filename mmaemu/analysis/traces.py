"""What `trace` returns, and how it is drawn."""

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Literal

import numpy as np

from mmaemu.arithmetic.formats import Format
from mmaemu.runtime.floatmode import ieee_defaults

Action = Literal["block", "pass", "products", "add c", "promote", "add part", "scale", "add bias", "round", "output"]

BELOW_WINDOW = 24  # columns of dropped bits that a picture shows


@dataclass(frozen=True)
class Term:
    """One addend of a stage. `kept` is what alignment leaves of it."""

    name: str
    value: float
    kept: float


@dataclass(frozen=True)
class Stage:
    """One sum with one result. If it aligns its terms, `exponent` is their largest and 2^`grid` the cut."""

    action: Action
    start: int
    stop: int
    terms: tuple[Term, ...]
    result: float
    exponent: int | None = None
    grid: int | None = None

    @property
    def cut(self) -> float:
        """How much alignment changed the sum."""
        return exact_sum([x for term in self.terms for x in (term.kept, -term.value)])

    @property
    def rounded(self) -> float:
        """How much rounding then changed it."""
        return exact_sum([self.result, *(-term.kept for term in self.terms)])

    @property
    def bits_dropped(self) -> int:
        """How many of the terms' one bits alignment dropped."""
        cut = (term for term in self.terms if term.kept != term.value and math.isfinite(term.value))
        return sum(len(_ones(term.value) - _ones(term.kept)) for term in cut)

    def window(self) -> str:
        """Each nonzero term in binary, on a common scale. `|` is the end of the window and `x` a one that is lost."""
        rows = [(term.name, term.value, term.kept) for term in self.terms if term.value]
        rows.append(("sum", exact_sum([term.kept for term in self.terms]), self.result))
        rows.append(("result", self.result, self.result))
        places = {place for _, value, _ in rows for place in _ones(value)} or {0}
        top = max(places | {self.exponent} if self.exponent is not None else places)
        grid = max(min(places), top - 23) if self.grid is None else self.grid
        bottom = max(min(*places, grid), grid - BELOW_WINDOW)
        width = max(len(name) for name, _, _ in rows)
        lines = [f"{self.action} k={self.start}..{self.stop - 1}: from 2^{top}, the bar after 2^{grid}"]
        for name, value, kept in rows:
            ones, kept_ones = _ones(value), _ones(kept)
            digits = ["." if p not in ones else "1" if p in kept_ones else "x" for p in range(top, bottom - 1, -1)]
            digits.insert(top - grid + 1, "|")
            digits.append(">" if any(place < bottom for place in ones) else " ")
            lines.append(f"{name:<{width}} {'-' if value < 0 else '+'} {''.join(digits)} {value!r}")
        return "\n".join(lines)


@dataclass(frozen=True, repr=False)
class Trace:
    """One output's stages in order. `value` is what `matmul` returns there, and `exact` the sum with no loss."""

    title: str
    stages: tuple[Stage, ...]
    value: float
    exact: float
    out: Format

    @property
    def bits(self) -> int:
        with ieee_defaults():
            return int(self.out.encode(np.array([self.value]))[0])

    @property
    def error(self) -> float:
        return self.value - self.exact

    def window(self, stage: int | None = None) -> str:
        """The picture of one stage; by default the one that lost the most."""
        if not self.stages:
            return "no products were added"
        if stage is None:
            return max(self.stages, key=lambda each: np.nan_to_num(abs(each.cut) + abs(each.rounded))).window()
        if not -len(self.stages) <= stage < len(self.stages):
            raise ValueError(f"there is no stage {stage}; this trace has stages 0 to {len(self.stages) - 1}")
        return self.stages[stage].window()

    def __repr__(self) -> str:
        rows = [("#", "stage", "k", "exponent", "bits dropped", "cut", "rounded", "running sum")]
        for index, stage in enumerate(self.stages):
            aligned = ("", "") if stage.exponent is None else (str(stage.exponent), str(stage.bits_dropped))
            losses = (f"{stage.cut + 0.0:.3g}", f"{stage.rounded + 0.0:.3g}")
            span = f"{stage.start}..{stage.stop - 1}"
            rows.append((str(index), stage.action, span, *aligned, *losses, repr(stage.result)))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = ["  ".join(map(str.rjust, row, widths)) for row in rows]
        total = f"result {self.value!r} ({self._hex()}), exact {self.exact!r}, error {self.error:.3g}"
        return "\n".join([self.title, *table, total])

    def to_dict(self) -> dict[str, Any]:
        stages = [
            {**vars(stage), "terms": [vars(term) for term in stage.terms]}
            | {"cut": stage.cut, "rounded": stage.rounded, "bits_dropped": stage.bits_dropped}
            for stage in self.stages
        ]
        return {"title": self.title, "value": self.value, "bits": self._hex(), "exact": self.exact, "stages": stages}

    def _hex(self) -> str:
        return f"{self.bits:#0{2 + 2 * self.out.size}x}"


def exact_sum(values: list[float]) -> float:
    """Rounded once to float64; with NaN or Inf among the values, what IEEE addition gives."""
    with ieee_defaults():
        return math.fsum(values) if all(map(math.isfinite, values)) else sum(values)


def _ones(value: float) -> set[int]:
    """The exponents of the one bits of a magnitude."""
    if not math.isfinite(value):
        return set()
    magnitude = Fraction(abs(value))
    digits, shift = f"{magnitude.numerator:b}"[::-1], magnitude.denominator.bit_length() - 1
    return {place - shift for place, digit in enumerate(digits) if digit == "1"}
