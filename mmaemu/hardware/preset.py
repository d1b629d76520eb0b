"""`Preset` and `Unit`: the records with which hardware, ours or a user's, is described."""

from collections.abc import Iterable
from dataclasses import dataclass, field, fields, replace
from numbers import Integral
from typing import Any, Literal

from mmaemu.arithmetic.formats import (
    ACCUMULATORS,
    E2M1,
    E4M3,
    FORMATS,
    FP16,
    FP32,
    FP64,
    INPUT_FORMATS,
    SCALE_FORMATS,
    UE4M3,
    UNIT_INPUTS,
    Format,
    as_format,
)
from mmaemu.arithmetic.sparsity import MAX_KEPT, SPARSE_FORMATS
from mmaemu.arithmetic.steps import MAX_BLOCK, Aligned, Arithmetic, FmaChain, Grouped, LateAdd, Pairwise, Step


@dataclass(frozen=True)
class Evidence:
    """Why a unit is believed: bits "recorded" on hardware, a "published" model, or a "custom" description."""

    kind: Literal["recorded", "published", "custom"] = "custom"
    source: str = ""


@dataclass(frozen=True)
class Unit:
    """One family of instructions: any two of `inputs`, added by `step` into an accumulator of format `acc`.

    `widen_to` names a format that the operands are converted to first. `scales` lists the (format, block) pairs of
    block scales that the unit takes; a unit without any takes unscaled operands. `nan_code` is the bits of every
    NaN that it returns, unless those are NVIDIA's: all ones without the sign. A `sparse` unit serves
    `sparse=True` alone, and its step sees only the kept products. One with `half_c` also takes a float16 c.
    """

    inputs: tuple[str, ...]
    step: Step
    acc: str = "fp32"
    widen_to: str | None = None
    scales: tuple[tuple[str, int], ...] = ()
    evidence: Evidence = field(default=Evidence(), compare=False, repr=False)
    nan_code: int | None = None
    sparse: bool = False
    half_c: bool = False

    def __post_init__(self) -> None:
        given: Any = sorted(self.inputs, key=str) if isinstance(self.inputs, set | frozenset) else self.inputs
        inputs, scales = given if isinstance(given, tuple | list) else (given,), self.scales or ()
        if not inputs:
            raise ValueError("a Unit needs at least one input format, such as inputs=('e4m3', 'e5m2')")
        if not isinstance(scales, tuple | list) or not all(isinstance(s, tuple | list) and len(s) == 2 for s in scales):
            raise TypeError(f"scales lists (format, block) pairs, such as [('e8m0', 32)]; got {self.scales!r}")
        spelled = {
            "inputs": tuple(_name_among(name, UNIT_INPUTS, "inputs") for name in inputs),
            "acc": _name_among(self.acc, ACCUMULATORS, "acc"),
            "widen_to": self.widen_to and _name_among(self.widen_to, INPUT_FORMATS, "widen_to"),
            "scales": tuple((_scale_name(name), _scale_block(block)) for name, block in scales),
            "nan_code": None if self.nan_code is None else _nan_code(self.nan_code, as_format(self.acc)),
        }
        for name, value in spelled.items():
            object.__setattr__(self, name, value)
        self._check_step()
        self._check_form()
        if self.widen_to and not all(_holds(FORMATS[self.widen_to], FORMATS[name]) for name in self.inputs):
            raise ValueError(f"widen_to={self.widen_to!r} cannot hold every value of {', '.join(self.inputs)}")

    def __str__(self) -> str:
        widened = f" as {self.widen_to}" if self.widen_to else ""
        scaled = " or".join(f" {name} scales per {block}" for name, block in self.scales)
        nan = "" if self.nan_code is None else f", NaN as 0x{self.nan_code:X}"
        inputs = f"{'sparse ' * self.sparse}{', '.join(self.inputs)}{widened}{scaled and ' with' + scaled}"
        return f"{inputs} into {self.acc}: {self.step}{nan}{', c may be fp16' * self.half_c}"

    def _check_step(self) -> None:
        if not isinstance(self.step, Step):
            raise TypeError(f"step must be a block step such as mmaemu.Aligned(...), not {type(self.step).__name__}")
        if FP64.name in (*self.inputs, self.acc):
            if {*self.inputs, self.acc} != {FP64.name} or not isinstance(self.step, FmaChain) or self.nan_code:
                raise ValueError("an fp64 unit is Unit('fp64', FmaChain(block), acc='fp64'), and has no nan_code")
        elif FP32.name in self.inputs and not isinstance(self.step, FmaChain):
            raise ValueError("fp32 inputs need an FmaChain step; use 'tf32' for a unit that drops their low bits")
        elif self.acc != FP32.name and not isinstance(self.step, Aligned | LateAdd):
            raise ValueError(f"a {type(self.step).__name__} step accumulates in fp32 only")
        if isinstance(self.step, Grouped) and (self.inputs != (E2M1.name,) or not self.scales):
            raise ValueError("a Grouped step takes e2m1 inputs with block scales")
        if isinstance(self.step, Pairwise) and self.widen_to:
            raise ValueError("a Pairwise step flushes its operands' own subnormals; leave widen_to out")
        for name, _ in self.scales:
            if not isinstance(self.step, Grouped) and not (isinstance(self.step, Aligned) and name == "e8m0"):
                raise ValueError("block scales need a Grouped step, or an Aligned step with e8m0 scales")

    def _check_form(self) -> None:
        step, formats = self.step, {FORMATS[name] for name in self.inputs}
        if self.sparse and (self.scales or not isinstance(step, Aligned | LateAdd) or step.block > MAX_KEPT):
            raise ValueError(f"a sparse unit has no scales, and an Aligned or LateAdd step of at most {MAX_KEPT}")
        if self.sparse and not (formats <= set(SPARSE_FORMATS) and len({fmt.size for fmt in formats}) == 1):
            raise ValueError(f"a sparse unit takes formats of one width among {SPARSE_FORMATS}")
        usual = formats == {FP16} and self.acc == FP32.name and not (self.scales or self.sparse or self.widen_to)
        if self.half_c and not (usual and isinstance(step, Aligned) and step.block < MAX_BLOCK):
            raise ValueError(f"half_c is for a dense fp16 unit into fp32, with an Aligned block below {MAX_BLOCK}")


@dataclass(frozen=True)
class Preset:
    """A chip's matrix units. The first unit that takes a call's formats serves it.

    >>> mine = Preset("mine", [Unit(("e4m3", "e5m2"), Aligned(block=32, aligned_bits=13, result_bits=13))])
    """

    name: str
    units: tuple[Unit, ...] = field(hash=False)

    def __post_init__(self) -> None:
        units = tuple(self.units) if isinstance(self.units, Iterable) else (self.units,)
        if not isinstance(self.name, str) or not units or not all(isinstance(unit, Unit) for unit in units):
            raise TypeError(
                "a Preset takes a name and at least one mmaemu.Unit, as in "
                "Preset('mine', [Unit('e4m3', Aligned(block=32, aligned_bits=13))])"
            )
        object.__setattr__(self, "units", units)

    def __str__(self) -> str:
        return "\n  ".join([self.name, *map(str, self.units)])

    def vary(self, in_format: Any, *, name: str | None = None, **changes: Any) -> "Preset":
        """A copy with these fields changed in the step of every unit that takes `in_format`.

        A field that a step lacks is looked for in its `inner` step.
        """
        fmt = as_format(in_format).name
        if not any(fmt in unit.inputs for unit in self.units):
            raise ValueError(f"preset {self.name!r} has no unit for {fmt}; print it to see its formats")
        units = (
            replace(unit, step=_varied(unit.step, changes), evidence=Evidence()) if fmt in unit.inputs else unit
            for unit in self.units
        )
        spelled = ", ".join([fmt, *(f"{key}={value}" for key, value in changes.items())])
        return Preset(name or f"{self.name}({spelled})", tuple(units))

    def arithmetic(
        self,
        a: Format,
        b: Format,
        acc: Format = FP32,
        scale: Format | None = None,
        scale_block: int = 0,
        *,
        sparse: bool = False,
        half_c: bool = False,
    ) -> Arithmetic | None:
        """The instruction that multiplies these formats, or None if this hardware has none."""
        for unit in self.units:
            if unit.sparse != sparse or (half_c and not unit.half_c):
                continue
            takes_scales = (scale.name, scale_block) in unit.scales if scale else not unit.scales
            if a.name in unit.inputs and b.name in unit.inputs and acc.name == unit.acc and takes_scales:
                widen_to = FORMATS[unit.widen_to] if unit.widen_to else None
                return Arithmetic(unit.step, a, b, acc, widen_to, scale, scale_block, unit.nan_code)
        return None


def _varied(step: Step, changes: dict[str, Any]) -> Step:
    names = [each.name for each in fields(step)]
    own = {key: value for key, value in changes.items() if key in names}
    others = {key: value for key, value in changes.items() if key not in names}
    if others and isinstance(step, LateAdd | Grouped):
        own["inner"] = _varied(own.get("inner", step.inner), others)
    elif others:
        raise TypeError(f"{type(step).__name__} has no {', '.join(others)}; its fields are {', '.join(names)}")
    return replace(step, **own)


def _name_among(spec: object, allowed: tuple[Format, ...], role: str) -> str:
    fmt = as_format(spec)
    if fmt not in allowed:
        raise ValueError(f"{role} cannot be {fmt.name}; choose from {', '.join(each.name for each in allowed)}")
    return fmt.name


def _scale_name(spec: object) -> str:
    """E4M3 scales are read without their sign, whichever way they are spelled."""
    return _name_among(UE4M3 if as_format(spec) == E4M3 else spec, SCALE_FORMATS, "scales")


def _scale_block(block: int) -> int:
    if block not in (16, 32):
        raise ValueError(f"a scale covers 16 or 32 values; got {block!r}")
    return int(block)


def _nan_code(code: object, acc: Format) -> int:
    infinity, sign = (1 << acc.exponent_bits) - 1 << acc.fraction_bits, 1 << acc.bits - 1
    if not (isinstance(code, Integral) and 0 <= int(code) < 2 * sign and int(code) % sign > infinity):
        raise ValueError(f"nan_code must be the bits of a NaN in {acc}, such as 0x{sign - 1:X}; got {code!r}")
    return int(code)


def _holds(wide: Format, narrow: Format) -> bool:
    finer = wide.fraction_bits >= narrow.fraction_bits and wide.min_exponent <= narrow.min_exponent
    return finer and wide.largest >= narrow.largest
