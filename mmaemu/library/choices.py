"""What a library is asked (`Variant`, `Shape`), and what it answers (`Choice`)."""

from typing import NamedTuple

ALIGNED = 16  # bytes; no kernel asks for more
LAYOUTS = ("nt", "nn", "tn", "tt")


class Variant(NamedTuple):
    """All but the sizes that a library's choice depends on.

    scaling     The layout of FP8 scales, or "none" for `mm`.
    layout      A letter each for a and b: "n" if its rows are contiguous, "t" if its columns are. `F.linear` is "nt".
    alignment   In bytes, of a and of b, where an address or a stride is less aligned than in a new dense array.
    """

    scaling: str = "tensor"
    a: str = "e4m3"
    b: str = "e4m3"
    out: str = "bf16"
    fast: bool = False
    bias: bool = False
    layout: str = "nt"
    alignment: tuple[int, int] = (ALIGNED, ALIGNED)

    @classmethod
    def of_mm(cls, fmt: str, *, bias: bool = False, layout: str = "nt", out: str | None = None) -> "Variant":
        """A call of `mm` on "fp16", "bf16" or "tf32"."""
        return cls("none", fmt, fmt, out or ("fp32" if fmt == "tf32" else fmt), bias=bias, layout=layout)

    def __str__(self) -> str:
        words = [*self[1:4]] if self.scaling == "none" else [*self[:4], "fast" if self.fast else "slow"]
        words += ["bias"] * self.bias + [self.layout] * (self.layout != "nt")
        return " ".join(words + ["aligned to {} and {}".format(*self.alignment)] * (min(self.alignment) < ALIGNED))


class Shape(NamedTuple):
    """A call's sizes. In a table's key, those that are 0 run from 1 upward, together."""

    m: int
    n: int
    k: int
    batch: int = 1

    def at(self, size: int) -> "Shape":
        return Shape(self.m or size, self.n or size, self.k or size, self.batch)


class Choice(NamedTuple):
    """As much of a cuBLASLt algorithm's configuration as decides the bits.

    algorithm   cuBLASLt's number for a family of kernels; 0 where the recipe alone says what a count of parts means.
    option      For tensor cores, the kernel's tile of K, or 0 where it has no name; for CUDA cores, its custom option.
    reduction   How parts are added: one of the three names below, or 0 for an unsplit call.
    """

    parts: int
    algorithm: int = 0
    option: int = 0
    reduction: int = 0

    @property
    def code(self) -> int:
        """As one uint32, which is the count of parts itself where there is no more to say. 0 is "not recorded"."""
        return self.parts | self.reduction << 12 | self.option << 16 | self.algorithm << 24

    @classmethod
    def of(cls, code: int) -> "Choice":
        return cls(code & MAX_PARTS, code >> 24, code >> 16 & 0xFF, code >> 12 & 0xF)


MAX_PARTS = 0xFFF
IN_PLACE, FLOAT32_PARTS, ROUNDED_PARTS = 1, 2, 4  # as cublasLtReductionScheme_t numbers them
BY_SEGMENTS = 8  # the blocks share out all tiles of K evenly, so each output may be cut in a place of its own
ONE_OF_SEVERAL = (
    0xFF  # in place of an algorithm: all that can be chosen are one chain, but they scale in different ways
)
