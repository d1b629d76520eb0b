"""A small product that every kernel must get right, in each process, before it is trusted."""

import numpy as np

from mmaemu.arithmetic.formats import Codes, Format
from mmaemu.arithmetic.order import Order, ceil_div
from mmaemu.arithmetic.steps import Arithmetic
from mmaemu.plans.matmul import Operands, Plan

ROWS, COLUMNS = 7, 24


def self_test_case(arithmetic: Arithmetic) -> tuple[Plan, Operands[Codes]]:
    """Two blocks of mixed signs and sizes, so that a processor that ignores the rounding mode is found out."""
    k = 2 * arithmetic.step.block
    plan = Plan(arithmetic, (), ROWS, COLUMNS, Order(k, k), arithmetic.acc)
    a, b = _codes(arithmetic.a, ROWS, k), _codes(arithmetic.b, COLUMNS, k).T
    if arithmetic.scale is None:
        return plan, Operands(a, b)
    scales = (_codes(arithmetic.scale, lines, ceil_div(k, arithmetic.scale_block)) for lines in (ROWS, COLUMNS))
    return plan, Operands(a, b, None, next(scales), next(scales).T)


def _codes(fmt: Format, rows: int, columns: int) -> Codes:
    """Scrambled codes of finite values below 16, most of them within 16 binades of it."""
    noise = (np.arange(rows * columns, dtype=np.uint64).reshape(rows, columns) + rows) ** 3 * 2654435761 >> 13
    top = min(fmt.bias + 4, (1 << fmt.exponent_bits) - 1) << fmt.fraction_bits
    magnitude = top - 1 - noise % min(top, 16 << fmt.fraction_bits)
    sign = (noise >> 16 & fmt.signed) * (magnitude > 0) << fmt.exponent_bits + fmt.fraction_bits
    return ((sign | magnitude) << fmt.ignored_bits).astype(fmt.code_dtype)
