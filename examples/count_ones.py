"""Ask three GPUs to add up 100,000 ones in FP8, with none of them at hand."""

import numpy as np

import mmaemu

ones = mmaemu.quantize(np.ones(100_000), "e4m3")
for card in ("A100", "H100", "B200"):
    print(f"{card}: 100,000 ones add up to {mmaemu.matmul(ones, ones, preset=card).item():,.0f}")
