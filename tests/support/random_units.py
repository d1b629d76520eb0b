"""Hypothesis strategies for custom units, one for each kind of step."""

from hypothesis import strategies as st

import mmaemu
from mmaemu.arithmetic.formats import INPUT_FORMATS
from mmaemu.arithmetic.steps import FmaChain


def aligned_steps(blocks, max_bits=40):
    return st.builds(
        mmaemu.Aligned,
        block=blocks,
        aligned_bits=st.integers(1, max_bits),
        result_bits=st.integers(1, 23),
        rounding=st.sampled_from(["toward_zero", "nearest_even"]),
        floor=st.none() | st.integers(-160, 20),
    )


@st.composite
def staged_steps(draw):
    lanes, bits = draw(st.integers(1, 4)), draw(st.integers(1, 40))
    sum_bits, drop = draw(st.integers(max(bits, 26), 40)), draw(st.none() | st.integers(0, 40))
    return mmaemu.Staged(lanes * draw(st.integers(1, 8)), bits, sum_bits, lanes, drop)


INPUTS = st.lists(st.sampled_from([fmt.name for fmt in INPUT_FORMATS]), min_size=1, max_size=2)
ACCUMULATOR = st.sampled_from(["fp32", "fp16"])
ALIGNED = aligned_steps(st.integers(1, 40) | st.just(256))
LATE_ADD = st.builds(mmaemu.LateAdd, aligned_steps(st.sampled_from([2, 4, 6, 16])), st.integers(1, 4))
GROUPED = st.builds(mmaemu.Grouped, aligned_steps(st.integers(1, 4), 36), st.sampled_from([1, 2, 4, 8, 16]))
SCALES = st.tuples(st.tuples(st.sampled_from(["e8m0", "ue4m3"]), st.sampled_from([16, 32])))
UNITS = {
    "aligned": st.builds(mmaemu.Unit, INPUTS, ALIGNED, ACCUMULATOR),
    "widened": st.builds(mmaemu.Unit, st.just(("e4m3", "e2m3", "e5m2")), ALIGNED, ACCUMULATOR, st.just("bf16")),
    "scaled": st.builds(mmaemu.Unit, INPUTS, ALIGNED, ACCUMULATOR, scales=st.just([("e8m0", 16), ("e8m0", 32)])),
    "late_add": st.builds(mmaemu.Unit, INPUTS, LATE_ADD, ACCUMULATOR),
    "grouped": st.builds(mmaemu.Unit, st.just("e2m1"), GROUPED, scales=SCALES),
    "exact": st.builds(mmaemu.Unit, INPUTS, st.builds(mmaemu.Exact, st.integers(1, 16))),
    "pairwise": st.builds(mmaemu.Unit, INPUTS, st.builds(mmaemu.Pairwise, st.sampled_from([1, 2, 4, 8, 32]))),
    "staged": st.builds(mmaemu.Unit, INPUTS, staged_steps()),
    "fma_chain": st.builds(mmaemu.Unit, INPUTS, st.builds(FmaChain, st.sampled_from([1, 3, 16]))),
}
SEED = st.integers(0, 1 << 16)
