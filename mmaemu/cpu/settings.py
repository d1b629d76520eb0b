"""The records through which Python describes a product to the compiled walk."""

from typing import Generic, NamedTuple

from mmaemu.cpu.jit.records import Word
from mmaemu.plans.matmul import Operands

ARRAYS = (*Operands._fields, "out")


class Access(NamedTuple, Generic[Word]):
    """How to read one of ARRAYS. Strides are in bytes, and zero along a broadcast axis."""

    source: Word  # which of the call's arrays it is
    copy: Word  # the kernel for its kind of code; zero for an absent array
    size: Word
    swapped: Word  # whether its bytes are in the other order
    row_stride: Word
    column_stride: Word


class Axis(NamedTuple, Generic[Word]):
    """One axis of the batch."""

    length: Word
    strides: Word  # the address of one for each of ARRAYS


class Staging(NamedTuple, Generic[Word]):
    """Codes as [k, row] or [k, column], and a block scale for each, with a line of `pitch` bytes for every k."""

    codes: Word
    scales: Word
    pitch: Word


class Scratch(NamedTuple, Generic[Word]):
    """Where things lie in a thread's memory, in bytes from its start."""

    a: Staging[Word]
    b: Staging[Word]
    row_scales: Word
    column_scales: Word
    work: Word
    chain: Word
    biases: Word
    result_scales: Word
    totals: Word  # the stack of sums that the Order's turns work on
    pitch: Word  # bytes from one row to the next of every rectangle of outputs


class Kernels(NamedTuple, Generic[Word]):
    """The addresses of the kernels that the walk calls; zero for those that the plan does not need."""

    advance: Word
    start: Word
    regrow: Word
    promote: Word
    add: Word
    finish: Word


class Settings(NamedTuple, Generic[Word]):
    """What calls with the same plan and strides share."""

    m: Word
    n: Word
    accesses: Word  # the address of an Access for each of ARRAYS
    axes: Word  # the address of an Axis for each of `batch_axes`, innermost first
    batch_axes: Word

    # The Order, with a run of zero for none.
    k: Word
    stretch: Word
    parts: Word
    run: Word
    turns: Word  # the address of a Turn for each part

    block: Word
    scale_block: Word
    promotion_reads_scales: Word
    ending_reads_scales: Word
    rows_per_scale: Word
    columns_per_scale: Word

    # A task is a rectangle of one member's outputs. It takes `depth` values of K at a time.
    task_rows: Word
    task_columns: Word
    depth: Word

    advance_mode: Word
    zeros: Word  # the address of more zeros than any line of a task holds
    kernels: Kernels[Word]
    scratch: Scratch[Word]
