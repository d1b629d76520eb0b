"""The tables of 64-bit integers through which Python describes a job to the compiled walk."""

from typing import Generic, NamedTuple, TypeVar

from mmaemu.plans.matmul import Operands

Word = TypeVar("Word")

ARRAYS = (*Operands._fields, "out")

# A call's own table: the address of each of ARRAYS, then these counters, which its threads share.
CLAIMED, FINISHED, CANCELLED = range(len(ARRAYS), len(ARRAYS) + 3)
CALL_WORDS = CANCELLED + 1


class Access(NamedTuple, Generic[Word]):
    """How to read one of ARRAYS. Strides are in bytes, and zero along a broadcast axis."""

    copy: Word  # the kernel for its size of code; zero for an absent array
    size: Word
    row_stride: Word
    column_stride: Word


class Settings(NamedTuple, Generic[Word]):
    """What calls with the same plan and strides share.

    In memory an Access for each of ARRAYS follows. Then come the batch axes, innermost first: each is its length and
    a stride for each of ARRAYS.
    """

    m: Word
    n: Word
    batch_axes: Word

    # The Order, with a run of zero for none.
    k: Word
    stretch: Word
    parts: Word
    run: Word
    turns: Word  # the address of a Turn for each part

    block: Word
    scale_block: Word
    scales_per_run: Word
    rows_per_scale: Word
    columns_per_scale: Word

    # A task is a rectangle of one member's outputs. It takes `depth` values of K at a time.
    tasks: Word
    task_rows: Word
    task_columns: Word
    depth: Word

    advance: Word
    advance_mode: Word
    start: Word
    regrow: Word
    promote: Word
    add: Word
    finish: Word

    # Bytes from one line to the next of staged a, of staged b, and of every rectangle of outputs.
    a_pitch: Word
    b_pitch: Word
    pitch: Word

    # Places in a thread's scratch memory, but for `zeros`, which is an address.
    zeros: Word
    staged_a: Word
    staged_block_a: Word
    staged_b: Word
    staged_block_b: Word
    row_scales: Word
    column_scales: Word
    work: Word
    chain: Word
    biases: Word
    result_scales: Word
    totals: Word  # up to three rectangles: the total, and a group of two parts
