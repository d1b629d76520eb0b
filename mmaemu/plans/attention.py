"""An attention call reduced to what a backend needs: the instruction, the sizes and the walk over the keys."""

from dataclasses import dataclass
from functools import cached_property
from typing import Generic, Literal, NamedTuple

from mmaemu.arithmetic.formats import Format
from mmaemu.arithmetic.order import ceil_div
from mmaemu.arithmetic.softmax import Softmax
from mmaemu.arithmetic.steps import Arithmetic
from mmaemu.hardware.preset import Preset
from mmaemu.plans.matmul import Array, Shape

UNLIMITED = 1 << 30

MaskKind = Literal["boolean", "additive"] | None


class AttentionOperands(NamedTuple, Generic[Array]):
    q: Array  # [batch, heads, queries, dim]
    k: Array  # [batch, kv_heads, keys, dim]
    v: Array  # [batch, kv_heads, keys, value_dim]
    mask: Array | None = None  # broadcasts to [batch, heads, queries, keys]


class Sizes(NamedTuple):
    batch: int
    heads: int
    kv_heads: int
    queries: int
    keys: int
    dim: int
    value_dim: int

    @property
    def group(self) -> int:
        """How many neighbouring heads share one head of k and v."""
        return self.heads // self.kv_heads


@dataclass(frozen=True)
class Walk:
    """How one of a library's kernels goes over a row's keys.

    tile        Keys taken at a time.
    reach       A causal row visits keys up to the next multiple of this. Those past its own have weight zero, which
                shows only where v is not finite.
    backward    Whether a part's last tile comes first.
    share       Keys in each part. The parts are computed apart, and then combined.
    combiners   Threads among which the parts are dealt, to add up their weights.
    guarded     How many of a part's first tiles allow for a row of nothing but -Inf.
    excluded    The bias that stands for False in a boolean mask.
    """

    softmax: Softmax
    tile: int
    reach: int
    backward: bool = False
    share: int = UNLIMITED
    combiners: int = 1
    guarded: int = UNLIMITED
    excluded: float = -float("inf")

    @property
    def stretch(self) -> int:
        return self.softmax.stretch(self.tile)


@dataclass(frozen=True, eq=False)
class AttentionPlan:
    """Everything about a call but its data. Query i sees the keys up to i + `diagonal`."""

    arithmetic: Arithmetic
    sizes: Sizes
    walk: Walk
    scale: float
    factor: float  # the softmax's, for this scale
    diagonal: int = UNLIMITED
    mask: MaskKind = None
    preset: Preset | None = None  # the caller's, which a backend's short name must match; no backend reads it

    @property
    def out(self) -> Format:
        return self.arithmetic.a

    @cached_property
    def shape(self) -> Shape:
        return self.sizes.batch, self.sizes.heads, self.sizes.queries, self.sizes.value_dim

    @property
    def parts(self) -> int:
        return ceil_div(self.sizes.keys, self.walk.share)

    @cached_property
    def products(self) -> int:
        """Of both matrix products, without those that a causal mask leaves out."""
        batch, heads, _, queries, keys, dim, value_dim = self.sizes
        cut = min(max(keys - self.diagonal, 0), queries)
        scores = cut * self.diagonal + cut * (cut + 1) // 2 + (queries - cut) * keys
        return batch * heads * scores * (dim + value_dim)

    def visited(self, query: int) -> int:
        """How many keys the kernel reads for this query."""
        return min(ceil_div(query + self.diagonal + 1, self.walk.reach) * self.walk.reach, self.sizes.keys)

    def tiles(self, part: int, visited: int) -> list[range]:
        """The keys of each tile of a part, in the kernel's order."""
        walk = self.walk
        stop = min((part + 1) * walk.share, visited)
        tiles = [range(key, min(key + walk.tile, stop)) for key in range(part * walk.share, stop, walk.tile)]
        return tiles[::-1] if walk.backward else tiles
