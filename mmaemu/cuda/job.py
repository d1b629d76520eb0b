"""A matmul's work: where its arrays lie and what to do with them. A matmul kernel takes it as its one argument."""

from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any

from mmaemu.arithmetic.epilogue import Epilogue, Stage, reads_scales
from mmaemu.arithmetic.formats import FP32, Format
from mmaemu.arithmetic.order import Order
from mmaemu.cuda.kernels.epilogue import ENDING, PROMOTION, USUAL_PROMOTIONS, in_rounds
from mmaemu.cuda.structs import FORMAT, I64, INT, Repeated, Struct
from mmaemu.cuda.views import AXES, RESULT, STRIDED, Layout, View, Work
from mmaemu.plans.matmul import Shape


class Slot(IntEnum):
    """The fields of `Operands`, and the output."""

    A = 0
    B = 1
    C = 2
    BLOCK_A = 3
    BLOCK_B = 4
    SCALE_A = 5
    SCALE_B = 6
    BIAS = 7
    SCALE_RESULT = 8
    OUT = RESULT


OF_A = (Slot.A, Slot.BLOCK_A, Slot.SCALE_A)
OF_B = (Slot.B, Slot.BLOCK_B, Slot.SCALE_B)


def view_of(slot: Slot, layout: Layout, size: int, batch_axes: int) -> View:
    """An array as `Operands` describes it, with strides along the batch axes, M, N and K."""
    *batch, row, column = View.of(slot, layout, size, batch_axes + 2).strides
    mnk = (row, 0, column) if slot in OF_A else (0, column, row) if slot in OF_B else (row, column, 0)
    return View(int(slot), (*batch, *mnk))


@dataclass(frozen=True)
class Job(Work):
    """Work on an output of `shape`: batch axes, M and N. Batch axes that share b are merged into M."""

    order: Order = field(default=Order(0, 1))
    epilogue: Epilogue = field(default=Epilogue())
    code_size: int = 1
    bias: Format = FP32
    out: Format = FP32
    c_starts_chain: bool = False
    whole_chunks: bool = False
    b_across: bool = False
    part_stride: int = 0
    whole: int = field(default=1, kw_only=True)  # N is never merged, though it may be cut

    @property
    def promotion(self) -> tuple[Stage, ...]:
        return self.epilogue.promotion if self.order.run else Epilogue().promotion

    @property
    def scale_shifts(self) -> tuple[int, int]:
        return self.epilogue.rows.bit_length() - 1, self.epilogue.columns.bit_length() - 1

    def per_output(self, slot: Slot) -> View | None:
        """With strides along the batch axes, M and N."""
        view = self.views.get(slot)
        return view and replace(view, strides=view.strides[:-1])

    def per_line(self, slot: Slot) -> View | None:
        """With strides along the batch axes, from one row of a or column of b to the next, and along K."""
        if slot not in self.views:
            return None
        *batch, along_m, along_n, along_k = self.views[slot].strides
        return replace(self.views[slot], strides=(*batch, along_m + along_n, along_k))

    def ending_fields(self) -> dict[str, Any]:
        arrays = {"bias": self.per_output(Slot.BIAS), "scale_result": self.per_output(Slot.SCALE_RESULT)}
        rounds = in_rounds(self.epilogue.ending)
        return arrays | {"bias_format": self.bias, "count": len(rounds), "rounds": rounds}

    def _may_join(self, axis: int) -> bool:
        shares_b = not any(self.views[slot].strides[axis] for slot in OF_B if slot in self.views)
        return axis < len(self.shape) - 3 or (self.epilogue.rows == 1 and shares_b)

    def _granules(self) -> Shape:
        return (*[1] * (len(self.shape) - 2), self.epilogue.rows, self.epilogue.columns)

    def _index_in(self, key: Slot, axis: int, start: int) -> int:
        return start // self._granules()[axis] if key in (Slot.SCALE_A, Slot.SCALE_B) else start


def _job_fields(job: Job) -> dict[str, Any]:
    *batch, m, n = job.shape
    order = job.order
    return {
        "codes": (job.per_line(Slot.A), job.per_line(Slot.B)),
        "block_scales": (job.per_line(Slot.BLOCK_A), job.per_line(Slot.BLOCK_B)),
        "scales": (job.per_line(Slot.SCALE_A), job.per_line(Slot.SCALE_B)),
        "c": job.per_output(Slot.C),
        "out": job.per_output(Slot.OUT),
        "part_stride": job.part_stride,
        "batch": (*[1] * (AXES - len(job.shape)), *batch),
        "m": m,
        "n": n,
        "k": order.k,
        "stretch": min(order.stretch, order.k),
        "parts": order.parts,
        "run": order.run or 0,
        "c_starts_chain": job.c_starts_chain,
        "whole_chunks": job.whole_chunks,
        "b_across": job.b_across,
        "promotion": job.promotion if job.promotion in USUAL_PROMOTIONS else "own",
        "scales_each_run": reads_scales(job.promotion),
        "scales_at_end": reads_scales(job.epilogue.ending),
        "scale_shifts": job.scale_shifts,
        "out_format": job.out,
        "ending": job.ending_fields(),
    }


JOB = Struct(
    "Job",
    _job_fields,
    codes=Repeated(STRIDED, 2),  # each such pair is of a, then of b
    block_scales=Repeated(STRIDED, 2),
    scales=Repeated(STRIDED, 2),
    c=STRIDED,
    out=STRIDED,
    part_stride=I64,  # from one part's results to the next's
    batch=Repeated(INT, AXES - 2),
    m=INT,
    n=INT,
    k=INT,
    stretch=INT,
    parts=INT,
    run=INT,  # 0 for none
    c_starts_chain=INT,  # c goes into the first run, not into the total
    whole_chunks=INT,  # both operands can be read in aligned 16-byte chunks
    b_across=INT,  # b is read instead in aligned words that run across its columns
    promotion=PROMOTION,
    scales_each_run=INT,
    scales_at_end=INT,
    scale_shifts=Repeated(INT, 2),  # 2^shift neighbouring lines share a scale
    out_format=FORMAT,
    ending=ENDING,
)
