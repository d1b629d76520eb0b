"""One torch call that multiplies matrices, described by plain data, with operands made from its seed."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "tf32": torch.float32, "e4m3": torch.float8_e4m3fn}


@dataclass(frozen=True)
class Call:
    """[batch, M, K] times [batch, K, N], where a batch of 0 means plain matrices.

    layout      A letter each for a and b: "n" if held by rows, "t" if by columns.
    addend      "", "row" for N elements, "1xN", or "matrix".
    by_rows     Whether FP8 has a scale for each row of a and column of b.
    cancels     Whether the exact product is zero, so that every output shows the order of additions.
    extremes    ""; "tiny", for sums that underflow; or "huge", for Inf, NaN and sums that overflow.
    gaps        Elements before a's first and after each of its lines, and then the same for b.
    covered     Whether the shipped tables promise to know this call.
    """

    seed: int
    operator: str
    fmt: str
    m: int
    n: int
    k: int
    batch: int = 0
    layout: str = "nt"
    addend: str = ""
    alpha: float = 1
    beta: float = 1
    float32_out: bool = False
    fast: bool = False
    by_rows: bool = False
    cancels: bool = True
    extremes: str = ""
    gaps: tuple[int, int, int, int] = (0, 0, 0, 0)
    covered: bool = False

    def prepare(self, device: str) -> Callable[[], Tensor]:
        """The call as a function of no arguments. Each device has random numbers of its own."""
        generator = torch.Generator(device).manual_seed(self.seed)
        normal = partial(torch.randn, generator=generator, device=device)
        stack = (self.batch,) if self.batch else ()
        x, w = normal(*stack, self.m, self.k), normal(*stack, self.n, self.k)
        x *= 2.0 ** (torch.rand(self.k, generator=generator, device=device) * 8 - 5).floor()
        if self.cancels:
            half, order = self.k // 2, torch.randperm(self.k, generator=generator, device=device)
            x[..., half : 2 * half], w[..., half : 2 * half] = x[..., :half], -w[..., :half]
            x[..., 2 * half :] *= 2.0**-10
            x, w = x[..., order], w[..., order]
        x[..., 2:3, :] = w[..., 5:6, :] = 0  # these show the signs of zeros
        dtype = DTYPES[self.fmt]
        if self.extremes and self.fmt != "e4m3":
            limits = torch.finfo(dtype)
            x *= limits.smallest_normal / 64 if self.extremes == "tiny" else limits.max / 64
            w[..., 1:2, :1], w[..., 3:4, -1:] = (0, 0) if self.extremes == "tiny" else (torch.inf, torch.nan)
        a, b = (
            _placed(x.to(dtype), self.layout[0], *self.gaps[:2]),
            _placed(w.to(dtype).mT, self.layout[1], *self.gaps[2:]),
        )
        out = torch.float32 if self.float32_out else torch.bfloat16 if self.fmt == "e4m3" else dtype
        shape = {"row": (self.n,), "1xN": (1, self.n), "matrix": (*stack, self.m, self.n)}.get(self.addend)
        c = (
            None
            if shape is None
            else (normal(shape) * (1e-4 if self.cancels else self.k**0.5) * (normal(shape) > -1)).to(out)
        )
        return self._bound(a, b, c, out, normal)

    def _bound(self, a: Tensor, b: Tensor, c: Tensor | None, out: torch.dtype, normal: Any) -> Callable[[], Tensor]:
        wide: dict[str, Any] = {"out_dtype": out} if self.float32_out else {}
        match self.operator:
            case "linear":
                return partial(F.linear, a, b.T, c)
            case "autocast":
                return torch.autocast(a.device.type, a.dtype)(partial(F.linear, a.float(), b.T.float(), c))
            case "einsum":
                return partial(torch.einsum, "...mk,...kn->...mn", a, b)
            case "mv":
                return partial(torch.mv, b.T, a[0])
            case "mm" if c is None:
                return partial(torch.bmm if self.batch else torch.mm, a, b, **wide)
            case "mm":
                add = torch.baddbmm if self.batch else torch.addmm
                return partial(add, c, a, b, alpha=self.alpha, beta=self.beta, **wide)
            case "scaled_mm":
                scales = [normal(shape).exp() for shape in (((self.m, 1), (1, self.n)) if self.by_rows else ((), ()))]
                return partial(
                    torch._scaled_mm, a, b, scales[0], scales[1], bias=c, out_dtype=out, use_fast_accum=self.fast
                )
        return self._grouped(a, b, normal)

    def _grouped(self, a: Tensor, b: Tensor, normal: Any) -> Callable[[], Tensor]:
        """`batch` groups: of whole matrices, or of uneven shares of the rows or of K."""
        cut = self.operator.removeprefix("grouped").strip("_")
        scale_a, scale_b = normal(self.batch, self.m).exp(), normal(self.batch, self.n).exp()
        offsets = None
        if cut:
            length = self.batch * self.m if cut == "rows" else self.k
            shares = normal(self.batch).abs().cumsum(0)
            offsets = (shares / shares[-1] * length).int() // 16 * 16
            offsets[-1] = length
            a, b = (a.flatten(0, 1), b) if cut == "rows" else (a[0], b[0])
            scale_a, scale_b = scale_a.flatten(), scale_b if cut == "rows" else scale_b.flatten()
        if self.fmt != "e4m3":
            return partial(torch._grouped_mm, a, b, offsets)
        options: dict[str, Any] = {"out_dtype": torch.bfloat16, "use_fast_accum": self.fast}
        return partial(torch._scaled_grouped_mm, a, b, scale_a, scale_b, offsets, **options)


def _placed(x: Tensor, letter: str, offset: int, padding: int) -> Tensor:
    lines = x if letter == "n" else x.mT
    *outer, length = lines.shape
    storage = x.new_empty(offset + lines[..., 0].numel() * (length + padding))
    placed = storage[offset:].view(*outer, length + padding)[..., :length].copy_(lines)
    return placed if letter == "n" else placed.mT
