"""Computing several of the card's calls at once, each with the arithmetic that it had alone."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from mmaemu.plans.formulas import RowOrder
from mmaemu.torch.exact.refusal import Refusal

_steps = ContextVar("steps", default=1)


@contextmanager
def as_steps(count: int) -> Iterator[None]:
    """Within the block, each `sum` and `mean` stands for `count` calls of equal shape, whose results it holds.

    Their order of additions depends on the number of results. That of every other operator in the table does not.
    """
    token = _steps.set(count)
    try:
        yield
    finally:
        _steps.reset(token)


def results_on_the_card(results: int) -> int:
    if results % _steps.get():
        raise Refusal(f"its {results} results do not divide between {_steps.get()} steps", "run the steps one by one")
    return results // _steps.get()


def alike_in_each_step(order: RowOrder) -> RowOrder:
    if len(order.picks) > 1 and _steps.get() > 1:
        raise Refusal("its rows are unaligned, so their order depends on their addresses", "run the steps one by one")
    return order
