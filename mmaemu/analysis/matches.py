"""What `identify` returns."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from itertools import groupby
from typing import Any

from mmaemu.analysis.calls import Given, options_of, source_of

_ALWAYS_SHOWN = ("preset", "promote_every", "split_k", "acc_dtype", "triton_fp16")


@dataclass(frozen=True, repr=False)
class Match:
    """A call that gives every observed output: of `scaled_mm` or `mm` if it has a recipe, and otherwise of `matmul`."""

    preset: str
    promote_every: int | None = None
    split_k: int | str = 1
    acc_dtype: str = "float32"
    triton_fp16: bool = False  # the operands first pass through `mmaemu.analysis.triton_fp16`
    recipe: str | None = None
    use_fast_accum: bool | None = None  # None where the call has no such choice
    rounding: str | None = None  # of float32 operands to tf32; with None, the instruction truncates them
    given: Given = field(default=Given(), compare=False)

    @property
    def options(self) -> dict[str, Any]:
        """The keyword arguments of the function that `call` names, other than arrays."""
        return options_of(self)

    @property
    def call(self) -> str:
        """Python that gives the output again, from arrays named as `identify`'s arguments are."""
        return source_of(self)

    def to_dict(self) -> dict[str, Any]:
        values = {each.name: getattr(self, each.name) for each in fields(self) if each.compare}
        return {name: value for name, value in values.items() if name in _ALWAYS_SHOWN or value is not None}

    def __repr__(self) -> str:
        return f"Match({', '.join(f'{name}={value!r}' for name, value in self.to_dict().items())})"


@dataclass(frozen=True)
class Nearest:
    """The calls that come nearest to an output that none gives. All give the same bits, `differing` of them wrong."""

    matches: list[Match]
    differing: int
    first: tuple[int, ...]
    observed: float  # the value at `first`
    computed: float

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"matches": [match.to_dict() for match in self.matches], "call": self.matches[0].call}


class Matches(list[Match]):
    """Every match, the simplest first. Printing it groups them, or says that there is none and what comes `nearest`.

    `undecided` holds candidates that agree on all the outputs tried, but were left when the budget ran out.
    """

    def __init__(self, matches: Iterable[Match], outputs: int, tried: int, undecided: Iterable[Match]) -> None:
        super().__init__(matches)
        self.outputs, self.tried, self.undecided, self.advice = outputs, tried, list(undecided), ""
        self.nearest: Nearest | None = None

    def __repr__(self) -> str:
        if self:
            count = "1 candidate gives" if len(self) == 1 else f"{len(self)} candidates give"
            lines = [f"{count} all {self.outputs} outputs, of {self.tried} tried:", *_grouped(self)]
        else:
            lines = [f"No match: none of {self.tried} candidates gives all {self.outputs} outputs."]
        if (near := self.nearest) and near.differing == self.outputs > 1:
            lines.append("Even the nearest differs in all of them.")
        elif near:
            far = "Nothing comes near, so the following says little. " * is_far(near.differing, self.outputs)
            lines.append(
                f"{far}The nearest differs in {near.differing}, first at {list(near.first)} "
                f"(observed {near.observed!r}, computed {near.computed!r}):"
            )
            lines += _grouped(near.matches)
        if self.undecided:
            lines.append(
                f"{len(self.undecided)} more agree on a sample but were not run on every output: these inputs round "
                "too little to tell orders apart. Use inputs with a wider range, or lift the budget."
            )
        return "\n".join([*lines, self.advice] if self.advice else lines)

    def to_dict(self) -> dict[str, Any]:
        return {
            "matches": [match.to_dict() for match in self],
            "undecided": [match.to_dict() for match in self.undecided],
            "outputs": self.outputs,
            "tried": self.tried,
            "advice": self.advice,
            "call": self[0].call if self else None,
            "nearest": self.nearest and self.nearest.to_dict(),
        }


def is_far(differing: int, outputs: int) -> bool:
    """Whether so many outputs differ that the candidate explains nothing."""
    return differing > max(outputs * 3 // 4, 1)


def simplest_first(match: Match) -> tuple[bool, int, int]:
    """Real kernels promote at powers of two, so another interval is more likely a split in disguise."""
    run = match.promote_every or 0
    return run.bit_count() > 1, match.split_k if isinstance(match.split_k, int) else 0, 0 if match.recipe else run


def _grouped(matches: Sequence[Match]) -> list[str]:
    """Lines that each stand for every combination of the values on them."""
    rows = [_columns(match) for match in matches]
    for name in ("split_k", "promote_every", "use_fast_accum", "tf32", "recipe", "preset"):
        merged: dict[object, list[dict[str, Any]]] = {}
        for row in rows:
            merged.setdefault(tuple(item for item in row.items() if item[0] != name), []).append(row)
        rows = [
            alike[0] | {name: _listed(name, [row[name] for row in alike])} if name in alike[0] else alike[0]
            for alike in merged.values()
        ]
    lines = [_line(row) for row in rows]
    if matches[0].triton_fp16:
        lines.append("  with FP8 widened to fp16 in the order of Triton's small tiles (analysis.triton_fp16)")
    return lines


def _columns(match: Match) -> dict[str, Any]:
    columns = {
        "preset": match.preset,
        "recipe": match.recipe,
        "use_fast_accum": match.use_fast_accum,
        "promote_every": match.promote_every,
        "split_k": match.split_k,
        "acc_dtype": None if match.acc_dtype == "float32" else match.acc_dtype,
        "tf32": match.rounding or ("truncated" if match.given.loses_bits else None),
    }
    interval_counts = match.recipe is None
    return {
        name: value
        for name, value in columns.items()
        if (interval_counts if name == "promote_every" else value is not None)
    }


def _line(row: Mapping[str, Any]) -> str:
    return "".join(f"  {value}" if name == "preset" else f"  {name}={value}" for name, value in row.items())


def _listed(name: str, values: Sequence[Any]) -> str:
    step = {"split_k": 1, "promote_every": 32}.get(name)
    numbers = sorted(value for value in values if step and isinstance(value, int))
    spans = [str(value) for value in values if value not in numbers]
    for _, neighbours in groupby(enumerate(numbers), lambda pair: pair[1] - (step or 0) * pair[0]):
        first, *rest = (number for _, number in neighbours)
        spans.append(f"{first}..{rest[-1]}" if rest else str(first))
    return (", " if name == "preset" else ",").join(spans)
