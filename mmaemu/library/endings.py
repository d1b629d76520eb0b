"""How each of cuBLASLt's kernels turns its sum y into alpha * y + beta * c."""

from enum import Enum
from typing import Literal, NamedTuple

from mmaemu.arithmetic.epilogue import ADD_BIAS, ADD_TOTAL, AddScaledBias, Epilogue, MultiplyAdd, RoundTo, Stage
from mmaemu.arithmetic.formats import FP16, FP32, Format
from mmaemu.library.choices import IN_PLACE, ROUNDED_PARTS, Choice
from mmaemu.library.core_walks import DOT, FEW_ROWS, GEMV, ONE_PRODUCT
from mmaemu.library.walks import NVJET

Addend = Literal["none", "bias", "matrix"]  # a bias is cuBLASLt's own; anything else is copied into the result first


class Sum(NamedTuple):
    """What is asked beyond a @ b. alpha is read as the scale of a, and beta as that of the result."""

    addend: Addend = "none"
    has_alpha: bool = False
    has_beta: bool = False  # other than 1


class Form(Enum):
    """Where the float32 roundings fall. Where alpha and beta are 1, all of these are one addition."""

    SCALE = "fma(beta, c, rn(alpha * y))"
    SCALE_0 = "fma(beta, c, fma(alpha, y, +0))"
    ADDEND = "fma(alpha, y, rn(beta * c))"
    ADDEND_0 = "fma(alpha, y, fma(beta, c, +0))"
    BETA_ONLY = "fma(beta, c, y); alpha multiplies an operand instead"
    UNKNOWN = ""


_SCALE, _SCALE_0, _ADDEND, _ADDEND_0, _BETA_ONLY, _UNKNOWN = Form
_FORMS = {  # by algorithm: with no addend, with a bias, and with a matrix
    NVJET: (_SCALE_0, _SCALE_0, _ADDEND),
    FEW_ROWS: (_BETA_ONLY,) * 3,
    GEMV: (_SCALE_0, _SCALE_0, _ADDEND_0),
    DOT: (_SCALE_0, _UNKNOWN, _ADDEND_0),
    20: (_SCALE,) * 3,
    21: (_SCALE, _ADDEND, _ADDEND),
    23: (_SCALE, _ADDEND, _ADDEND),
    24: (_SCALE, _ADDEND, _ADDEND),
    43: (_SCALE_0, _ADDEND, _ADDEND_0),
    55: (_SCALE_0, _UNKNOWN, _ADDEND_0),
    63: (_SCALE_0, _ADDEND, _ADDEND_0),
}


def epilogue_for(choice: Choice, wanted: Sum, out: Format) -> Epilogue | None:
    """None where the kernel's way with these is not known."""
    stored: tuple[Stage, ...] = () if out is FP32 else (RoundTo(out),)
    if choice.reduction == IN_PLACE:  # each part adds to the stored result, which starts as the addend: the plan's c
        return None if wanted.has_alpha or wanted.has_beta else Epilogue(promotion=(ADD_TOTAL, *stored))
    if choice.algorithm == ONE_PRODUCT and wanted != Sum():
        return None
    form = _form(choice, wanted, out)
    if (wanted.has_alpha and form in (_BETA_ONLY, _UNKNOWN)) or (wanted.has_beta and form is _UNKNOWN):
        return None
    ending: tuple[Stage, ...] = (MultiplyAdd("a", "+0" if form is _SCALE_0 else "-0"),) * wanted.has_alpha
    if _stores_before_adding(choice, wanted):
        ending += (*stored, ADD_BIAS)
    elif wanted.addend != "none" and form in (_ADDEND, _ADDEND_0):
        ending = (MultiplyAdd("a" if wanted.has_alpha else "1", "scaled bias" if wanted.has_beta else "bias"),)
        ending += (MultiplyAdd(addend="+0"),) * (form is _ADDEND_0 and wanted.has_alpha)
    elif wanted.addend != "none":
        ending += (AddScaledBias() if wanted.has_beta else ADD_BIAS,)
    return Epilogue((*stored, ADD_TOTAL) if choice.reduction == ROUNDED_PARTS else (ADD_TOTAL,), ending)


def _form(choice: Choice, wanted: Sum, out: Format) -> Form:
    algorithm = choice.algorithm
    if algorithm == GEMV and choice.option < 34 and choice.option != 10:
        return _BETA_ONLY
    if choice.parts > 1 and algorithm != DOT:  # one kernel adds the parts of all the others
        return _SCALE
    if (algorithm in (23, 24) and out is FP32) or (algorithm == 24 and out is FP16):
        return _SCALE
    if _stores_before_adding(choice, wanted):
        return _SCALE_0
    return _FORMS.get(algorithm, (_UNKNOWN,) * 3)[("none", "bias", "matrix").index(wanted.addend)]


def _stores_before_adding(choice: Choice, wanted: Sum) -> bool:
    """Whether the addend meets a result that has already been rounded to the output's format."""
    if wanted.addend == "bias":
        return choice.parts > 1 and choice.algorithm not in (NVJET, DOT)
    return wanted.addend == "matrix" and not wanted.has_beta and choice == Choice(1)
