"""Check a Triton FP8 kernel against an H100's bits, with no tolerance.

With no GPU:       TRITON_INTERPRET=1 python examples/check_triton_kernel.py
On a Hopper GPU:   python examples/check_triton_kernel.py
"""

from contextlib import nullcontext
from functools import partial

import torch
import triton
import triton.language as tl

import mmaemu

TILE = 64
INTERPRETED = triton.knobs.runtime.interpret


@triton.jit
def fp8_kernel(a, w, out, m, n, k, TILE: tl.constexpr, PROMOTE_EVERY: tl.constexpr):
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, k, 128):
        along = start + tl.arange(0, 128)
        a_tile = tl.load(a + rows * k + along[None, :], (rows < m) & (along[None, :] < k), 0.0)
        b_tile = tl.load(w + columns * k + along[:, None], (columns < n) & (along[:, None] < k), 0.0)
        total = tl.dot(a_tile, b_tile, total, max_num_imprecise_acc=PROMOTE_EVERY)
    tl.store(out + rows * n + columns, total, (rows < m) & (columns < n))


def fp8_matmul(a, b, promote_every=None):
    (m, k), n = a.shape, b.shape[1]
    out = torch.empty(m, n, device=a.device)
    grid = (triton.cdiv(m, TILE), triton.cdiv(n, TILE))
    fp8_kernel[grid](a, b.T.contiguous(), out, m, n, k, TILE, promote_every)
    return out


def main():
    where = {"max_shape": (80, 512, 80)} if INTERPRETED else {"device": "cuda"}
    # Triton compiles a kernel for each kind of size; multiples of 16 are all of one kind.
    conform = partial(mmaemu.testing.conform, preset="hopper", kind="torch", multiple_of=16, **where)
    promoting = partial(fp8_matmul, promote_every=128)
    print("one chain:", conform(fp8_matmul))
    print("promoted every 128:", conform(promoting, promote_every=128))
    try:
        conform(promoting)
    except AssertionError as failure:
        print(f"promoted, but checked as one chain:\n{failure}")
    else:
        raise SystemExit("the promotion went unnoticed")


if __name__ == "__main__":
    with mmaemu.emulate("H100") if INTERPRETED else nullcontext():
        main()
