"""How an operator's emulation declines a call."""

from mmaemu.errors import NotReproducibleError

OUTSIDE = "compute it outside the block, from tensors whose bits you have fixed"


class Refusal(Exception):
    """Raised below the dispatch mode, which knows the operator's name."""

    def __init__(self, cause: str, remedy: str = OUTSIDE) -> None:
        super().__init__(f"{cause}; {remedy}")

    def of(self, operator: object) -> NotReproducibleError:
        return NotReproducibleError(f"ops='all' cannot reproduce {operator}: {self}")
