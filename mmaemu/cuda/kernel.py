"""A kernel as data: a method, an instruction's arithmetic and a tile. It knows its threads and shared memory."""

from dataclasses import dataclass

from mmaemu.arithmetic.order import ceil_div
from mmaemu.arithmetic.steps import Arithmetic

CHUNK_BYTES = 16


@dataclass(frozen=True)
class Tile:
    """How one thread block works: `m` x `n` outputs, `depth` values of K at a time.

    share         The rows and columns that one warp owns; in `plain`, one thread.
    buffers       Panels in shared memory: with one, each step takes a second barrier.
    resident      Thread blocks that must fit one multiprocessor's registers.
    unroll        Values of K that `fma` and `tensor` take at a time, or one block if that is more.
    hold_totals   Whether runs are promoted into registers, not into shared memory.
    stagers       Extra threads that only stage the operands, with wgmma.
    registers     Those that each worker and each stager then gets, if they trade.
    few_rows      Whether it skips the rows that a lacks, and reads a row-major b of one-byte codes in place.
    rate          Speed on a full H100, roughly in TMAC/s. Only its ratio to the family's other tiles is used.
    crowd         How many thread blocks a multiprocessor needs to come near that speed.
    """

    m: int
    n: int
    depth: int
    share: tuple[int, int]
    buffers: int = 1
    resident: int = 1
    unroll: int = 0
    hold_totals: bool = False
    stagers: int = 0
    registers: tuple[int, int] = (0, 0)
    few_rows: bool = False
    rate: float = 1.0
    crowd: float = 1.0


@dataclass(frozen=True)
class Kernel:
    """`method` names a source file. In `native`, each product takes `spread` slots of the instruction."""

    method: str
    arithmetic: Arithmetic
    tile: Tile
    spread: int = 1

    def __str__(self) -> str:
        formats = f"{self.arithmetic.a} x {self.arithmetic.b} into {self.arithmetic.acc}"
        return f"{self.method} ({formats}, {self.tile.m} x {self.tile.n} tile)"

    @property
    def threads(self) -> int:
        return self.workers + self.tile.stagers

    @property
    def workers(self) -> int:
        rows, columns = self.tile.share
        return self.tile.m * self.tile.n // (rows * columns) * (1 if self.method == "plain" else 32)

    @property
    def holds_any_c(self) -> bool:
        """The anchored methods swap an extreme c for a stand-in, and restore it in shared memory."""
        return self.method in ("plain", "mma_sync", "wgmma")

    @property
    def restores_totals(self) -> bool:
        """Whether it can undo that swap after the first run, which takes totals in shared memory."""
        return not (self.holds_any_c or self.tile.hold_totals)

    @property
    def reads_across(self) -> bool:
        return self.tile.few_rows and self.arithmetic.b.size == 1

    @property
    def header_bytes(self) -> int:
        """Room for each line's addresses and scales and each panel's signals, aligned as wgmma wants a panel."""
        per_line = (24 if self.arithmetic.scale else 16) + 4 * self.tile.buffers
        return ceil_div(per_line * (self.tile.m + self.tile.n) + 16 * self.tile.buffers + 64, 1024) * 1024

    @property
    def panel_bytes(self) -> int:
        """Room for the method's Panel, which the compiler checks."""
        lines, size = self.tile.m + self.tile.n, self.arithmetic.a.size
        chunks = ceil_div(self.tile.depth * size, CHUNK_BYTES)
        if self.method == "plain":
            return 8 * chunks * (CHUNK_BYTES // size * ceil_div(lines, 4) * 4 + 16)
        if self.method == "tensor":
            return chunks * (64 * lines + 640)
        if self.method == "tensor_wgmma":
            return chunks * (96 * lines + 128)
        if self.method == "fma":
            return chunks * (100 * lines + 384)
        return chunks * self.spread * CHUNK_BYTES * lines

    def shared_bytes(self, promotes: bool) -> int:
        """The header, then the panels and the totals or else the outputs, laid out as in gemm.cuh."""
        tile = self.tile
        totals = 4 * tile.m * tile.n if promotes and not tile.hold_totals else 0
        return self.header_bytes + max(tile.buffers * self.panel_bytes + totals, 4 * tile.m * (tile.n + 8))
