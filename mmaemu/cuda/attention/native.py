"""Attention in one kernel, where the device's own instruction is the preset's."""

from collections.abc import Sequence
from math import prod

from mmaemu.arithmetic.formats import FP32
from mmaemu.arithmetic.order import ceil_div
from mmaemu.cuda.attention.pieces import CODE_SIZE, HEAD, KV_HEAD, PART, TOKEN, chain_bytes, cut
from mmaemu.cuda.driver import DeviceInfo
from mmaemu.cuda.instructions import native_form
from mmaemu.cuda.kernel import CHUNK_BYTES
from mmaemu.cuda.kernels.attention import NATIVE_ROWS, STATE_BYTES, NativeShape, native_kernel, walk_fields
from mmaemu.cuda.launch import Program
from mmaemu.cuda.modules import Gpu
from mmaemu.cuda.views import Layout, View
from mmaemu.plans.attention import AttentionPlan

MOST_DIM = 256  # a wider output does not fit the registers


def native_shape(plan: AttentionPlan, device: DeviceInfo) -> NativeShape | None:
    """The kernel that serves this plan here, if any does."""
    form = device.arch >= 80 and native_form(plan.arithmetic, device.arch)
    if not form or plan.sizes.value_dim > MOST_DIM:
        return None
    shape = NativeShape.of(plan, "half" if form[1] == 2 else form[0])
    return shape if shape.shared_bytes <= device.shared_memory else None


def native_program(
    plan: AttentionPlan, layouts: Sequence[Layout | None], aligned: Sequence[bool], shape: NativeShape, gpu: Gpu
) -> Program:
    parts = {"states": (STATE_BYTES, 0), "chains": (chain_bytes(plan), FP32.size)} if plan.parts > 1 else {}
    pieces, scratch_bytes = cut(plan, layouts, parts)
    whole_chunks = all(aligned) and not (plan.sizes.dim | plan.sizes.value_dim) * CODE_SIZE % CHUNK_BYTES
    launches = []
    for piece in pieces:
        blocks = prod(piece.shape[:HEAD]) * ceil_div(prod(piece.shape[HEAD:]), NATIVE_ROWS)
        launch = native_kernel(plan, shape).launch(
            gpu,
            blocks,
            2 * NATIVE_ROWS,
            shape.shared_bytes,
            walk=walk_fields(plan, piece.seen),
            kv_heads=piece.shape[KV_HEAD],
            parts=plan.parts,
            group=plan.sizes.group,
            queries=piece.shape[TOKEN],
            dim=plan.sizes.dim,
            in_chunks=whole_chunks and all(_in_chunks(piece.views[name]) for name in "qkv"),
            **(piece.part_fields if parts else {"rows_a_part": 0, "pitch": 0}),
            **piece.without(PART, "q", "k", "v", "mask", "states", "chains", "out"),
        )
        launches += [launch, piece.finish(gpu)] if parts else [launch]
    return Program(tuple(launches), scratch_bytes)


def _in_chunks(view: View) -> bool:
    *others, column = view.strides
    return column == CODE_SIZE and not any(stride % CHUNK_BYTES for stride in others)
