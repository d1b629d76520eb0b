"""A matmul kernel as data: a method, an instruction's arithmetic and a tile. It knows its threads and shared memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from mmaemu.arithmetic.epilogue import Stage
from mmaemu.arithmetic.formats import E4M3, Format
from mmaemu.arithmetic.order import ceil_div
from mmaemu.arithmetic.steps import Arithmetic
from mmaemu.plans.matmul import FAMILIES

CHUNK_BYTES, SECTOR_BYTES = 16, 32  # what a thread loads at once, and what the memory system does
USUAL_FP8 = (("hopper", E4M3, E4M3), ("ada", E4M3, E4M3))


@dataclass(frozen=True)
class Tile:
    """How one thread block works: `m` x `n` outputs, `depth` values of K at a time.

    share           The rows and columns that one warp owns, or one thread: see `Method.threads_per_share`.
    buffers         Panels in shared memory, each with `depth` values of both operands. One costs a second barrier.
    resident        Thread blocks that must fit one multiprocessor's registers.
    unroll          Values of K that `fma` and `tensor` take at a time, or one block if that is more.
    hold_totals     Whether runs are promoted into registers, not into shared memory.
    producers       Extra threads that only fill the panels, on Hopper. The others are the workers.
    registers       Those that each worker and each producer then gets, if they trade.
    few_rows        Whether it skips the rows that a lacks, and reads a row-major b of one-byte codes in place.
    spread          In `native`, the slots of the instruction that each product takes.
    rate            Speed on a full H100, roughly in TMAC/s. Only its ratio to the family's other tiles is used.
    blocks_to_fill  How many thread blocks a multiprocessor needs to come near that speed.
    """

    m: int
    n: int
    depth: int
    share: tuple[int, int]
    buffers: int = 1
    resident: int = 1
    unroll: int = 0
    hold_totals: bool = False
    producers: int = 0
    registers: tuple[int, int] = (0, 0)
    few_rows: bool = False
    spread: int = 1
    rate: float = 1.0
    blocks_to_fill: float = 1.0


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Method:
    """All that the host knows of kernels/NAME.cu. No field has a default, so that a new method states each.

    family             The name of `backend` that runs it.
    scope              What it serves, in the words of an error message.
    serves, tiles      For an arithmetic and an architecture: whether it is offered, and its tiles, largest first.
    panel_bytes        Room for its Panel, which the compiler checks.
    threads_per_share  32 where a warp owns a tile's `share`, and 1 where a thread does.
    anchored           Whether it builds on anchor.cuh, and so swaps an extreme c for a stand-in.
    instructions       C++ for the instructions whose spelling depends on the kernel: "generated/instructions.h".
    exact_arch         Whether it uses instructions that only one architecture has.
    row_alignment      Bytes. An operand that is read often is first copied if its rows start elsewhere.
    prebuilt           The presets, with formats of a and b, for which the fatbins hold it wherever it serves them.
    """

    name: str
    family: str
    scope: str
    serves: Callable[[Arithmetic, int], bool]
    tiles: Callable[[Arithmetic, int], Sequence[Tile]]
    panel_bytes: Callable[["Kernel"], int]
    threads_per_share: int
    anchored: bool
    instructions: Callable[["Kernel"], str]
    exact_arch: Callable[[Arithmetic], bool]
    row_alignment: int
    prebuilt: tuple[tuple[str, Format, Format], ...]

    def __post_init__(self) -> None:
        if self.family not in FAMILIES:
            raise ValueError(f"the family {self.family!r} needs its rank in FAMILY_RANKS, in plans/matmul.py")

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Kernel:
    """`own_promotion`, if given, is compiled in, in place of the usual ones."""

    method: Method
    arithmetic: Arithmetic
    tile: Tile
    own_promotion: tuple[Stage, ...] | None = None

    def __str__(self) -> str:
        formats = f"{self.arithmetic.a} x {self.arithmetic.b} into {self.arithmetic.acc}"
        return f"{self.method} ({formats}, {self.tile.m} x {self.tile.n} tile)"

    @property
    def threads(self) -> int:
        return self.workers + self.tile.producers

    @property
    def workers(self) -> int:
        rows, columns = self.tile.share
        return self.tile.m * self.tile.n // (rows * columns) * self.method.threads_per_share

    @property
    def lines(self) -> int:
        """The rows of a and the columns of b in a panel."""
        return self.tile.m + self.tile.n

    @property
    def chunks(self) -> int:
        """Of each line, in a panel."""
        return ceil_div(self.tile.depth * self.arithmetic.a.size, CHUNK_BYTES)

    @property
    def lets_c_start_a_run(self) -> bool:
        """An anchored method must put an extreme c back after that run, which takes totals in shared memory."""
        return not (self.method.anchored and self.tile.hold_totals)

    @property
    def reads_across(self) -> bool:
        return self.tile.few_rows and self.arithmetic.b.size == 1

    @property
    def header_bytes(self) -> int:
        """Room for each line's addresses and scales and each panel's signals, aligned as wgmma wants a panel."""
        per_line = (24 if self.arithmetic.scale else 16) + 4 * self.tile.buffers
        return ceil_div(per_line * self.lines + 16 * self.tile.buffers + 64, 1024) * 1024

    def shared_bytes(self, promotes: bool) -> int:
        """The header, then the panels and the totals or else the outputs, laid out as in gemm.cuh."""
        tile = self.tile
        totals = 4 * tile.m * tile.n if promotes and not tile.hold_totals else 0
        return self.header_bytes + max(tile.buffers * self.method.panel_bytes(self) + totals, 4 * tile.m * (tile.n + 8))
