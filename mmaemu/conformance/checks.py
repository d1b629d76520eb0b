"""One row of a pass table, and the running of many."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mmaemu import generators
from mmaemu.arithmetic.steps import Arithmetic
from mmaemu.arrays.host import Array, codes_of
from mmaemu.cuda.errors import CudaError
from mmaemu.ops.product import Product
from mmaemu.testing.bitwise import describe_difference


@dataclass
class Check:
    """`subject` compared with `against` on `outputs` outputs. `problem` describes the first difference or an error."""

    subject: str
    formats: str
    against: str
    inputs: str = "generators"
    outputs: int = 0
    differences: int = 0
    problem: str = ""
    kept: list[Any] = field(default_factory=list, repr=False)  # samples for a record

    @property
    def passed(self) -> bool:
        return self.outputs > 0 and not self.differences and not self.problem

    def count(self, outputs: int, differences: int, problem: str) -> None:
        self.outputs += outputs
        self.differences += differences
        self.problem = self.problem or problem

    def compare(self, got: Array, want: Array, names: Sequence[str] = ()) -> None:
        """Count one case, or a stack of them with the names of their generators."""
        differs = codes_of(got) != codes_of(want)
        problem = describe_difference(got, want, (self.subject, self.against)) or ""
        if problem and names:
            problem += f"\ngenerator: {names[np.argwhere(differs)[0, 0]]}"
        self.count(got.size, int(np.count_nonzero(differs)), problem)

    def to_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "kept"} | {"passed": self.passed}


Pending = tuple[Check, Callable[[Check], None]]


def run_jobs(jobs: Sequence[Pending], threads: int = 1, finished: Callable[[], object] = lambda: None) -> list[Check]:
    """Fill in every job's check. Threads overlap the compiling of kernels; a CUDA failure fails only its own row."""

    def run(check: Check, fill: Callable[[Check], None]) -> None:
        try:
            fill(check)
        except CudaError as error:
            check.count(0, 0, str(error))

    pool = ThreadPoolExecutor(threads)
    try:
        for future in as_completed([pool.submit(run, *job) for job in jobs]):
            future.result()
            finished()
    finally:
        pool.shutdown(cancel_futures=True)
    return [check for check, _ in jobs]


def formats_of(arithmetic: Arithmetic) -> str:
    scales = f", {arithmetic.scale}/{arithmetic.scale_block}" if arithmetic.scale else ""
    return f"{arithmetic.a} x {arithmetic.b} -> {arithmetic.acc}{scales}"


def stacked(
    arithmetic: Arithmetic, m: int, k: int, n: int, draws: Iterable[tuple[str, int]], sparse: bool = False
) -> Product:
    """One case for each (generator, seed), as one batch."""
    cases = [generators.for_arithmetic(name, arithmetic, m, k, n, seed, sparse) for name, seed in draws]
    a, b, c, *scales = map(np.stack, zip(*((*case[:3], *(case.block_scales or ())) for case in cases), strict=True))
    return Product(a, b, c, (scales[0], scales[1]) if scales else None, (arithmetic.a, arithmetic.b))
