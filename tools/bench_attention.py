"""Time `mmaemu.attention` beside `mmaemu.matmul` on the same preset and backend. Runs from a plain checkout."""

import argparse
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import ml_dtypes
import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import mmaemu
from benchmark.calls import example_array, put
from benchmark.gpu import Gpu
from benchmark.timing import Stopwatch, wall_seconds

# Recipe, dim and whether causal; then recipe and keys.
PREFILLS = [(recipe, dim, causal) for recipe in ("cudnn", "flash") for dim in (64, 128) for causal in (False, True)]
PREFILLS += [("efficient", 128, True)]
DECODES = [("cudnn", 200), ("flash", 4000), ("efficient", 4000)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="cpu", help="as in mmaemu.attention (default cpu)")
    parser.add_argument("--preset", default="hopper")
    options = vars(parser.parse_args())
    gpu = None if options["backend"] in ("cpu", "reference") else Gpu()
    like, rng = example_array("device" if gpu else "numpy"), np.random.default_rng(0)
    pool = rng.standard_normal(1 << 20, np.float32).astype(ml_dtypes.bfloat16)

    def normal(*shape: int) -> Any:
        return put(np.resize(pool, shape), like)

    def attention(recipe: str, heads: int, queries: int, keys: int, dim: int, causal: bool = False) -> float:
        shared = 1, heads if recipe == "efficient" else heads // 4, keys, dim
        arrays = normal(1, heads, queries, dim), normal(*shared), normal(*shared)
        try:
            return seconds(partial(mmaemu.attention, *arrays, is_causal=causal, recipe=recipe, **options), gpu)
        except mmaemu.NotReproducibleError:
            return np.nan

    (m, k, n), heads, tokens = ((2048, 4096, 12288), 32, 4096) if gpu else ((512, 4096, 2048), 8, 2048)
    rate = m * k * n / seconds(partial(mmaemu.matmul, normal(m, k), normal(n, k).T, **options), gpu)
    print(f"matmul, {m} x {k} x {n}: {rate / 1e9:,.1f} GMAC/s")
    for recipe, dim, causal in PREFILLS:
        own = heads * tokens**2 * dim * (1 if causal else 2) / attention(recipe, heads, tokens, tokens, dim, causal)
        shape = f"{heads} heads, {tokens} tokens, dim {dim}{', causal' * causal}"
        print(f"{recipe}, {shape}: {own / 1e9:,.1f} GMAC/s, {own / rate:.2f} x matmul", flush=True)
    for recipe, keys in DECODES:
        print(
            f"{recipe}, 32 heads, one query, {keys} keys, dim 128: {attention(recipe, 32, 1, keys, 128) * 1e6:,.0f} us"
        )


def seconds(call: Callable[[], Any], gpu: Gpu | None) -> float:
    def repeat(count: int) -> None:
        for _ in range(count):
            call()

    call()
    watch = Stopwatch(lambda count: (gpu.seconds if gpu else wall_seconds)(partial(repeat, count)), True, gpu)
    watch.warm_up()
    for _ in range(watch.schedule.windows):
        watch.take_window()
    return median(watch.times)


if __name__ == "__main__":
    main()
