"""What the CUDA backend works out on the host: pieces, tiles and families. No GPU is needed."""

from itertools import product
from math import prod

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mmaemu
from mmaemu.arithmetic.epilogue import Epilogue
from mmaemu.arithmetic.order import Order
from mmaemu.cuda import DeviceInfo, program
from mmaemu.cuda.instructions import instructions_of, native_form
from mmaemu.cuda.job import Job, Slot, view_of
from mmaemu.cuda.methods import MAX_BLOCK, kernels_of
from mmaemu.cuda.selection import best_tile, require_family
from mmaemu.cuda.views import AXES, View, row_major
from mmaemu.plans.matmul import FAMILIES
from tests.support.instructions import DISTINCT_INSTRUCTIONS, instruction
from tests.support.launches import NO_GPU, without_a_driver

CARDS = [
    DeviceInfo(0, name, arch, multiprocessors, shared_kb << 10, 13000, True)
    for name, arch, multiprocessors, shared_kb in [
        ("T4", 75, 40, 64),
        ("A100", 80, 108, 163),
        ("RTX 3090", 86, 82, 99),
        ("RTX 4090", 89, 128, 99),
        ("H100", 90, 132, 227),
        ("B200", 100, 148, 227),
        ("RTX 5090", 120, 170, 99),
    ]
]
H100 = CARDS[4]
HOPPER_FP8 = instruction("hopper", "e4m3").arithmetic


def custom_arithmetic(name, block):
    return instruction(mmaemu.Preset("custom", mmaemu.Unit(name, mmaemu.Aligned(block, 13))), name).arithmetic


def addresses(job):
    """For each output, by its own address, where its other arrays are read."""
    groups = {Slot.SCALE_A: (job.epilogue.rows, 1), Slot.SCALE_B: (1, job.epilogue.columns)}
    found = {}
    for *batch, row, column in np.ndindex(job.shape):
        places = {}
        for slot, view in job.views.items():
            rows, columns = groups.get(slot, (1, 1))
            places[slot] = view.offset + np.dot((*batch, row // rows, column // columns), view.strides[:-1])
        assert places[Slot.OUT] not in found
        found[places[Slot.OUT]] = places
    return found


@st.composite
def jobs(draw):
    batch = draw(st.lists(st.integers(1, 2), max_size=5))
    m, n, rows, columns = (draw(st.integers(1, most)) for most in (5, 5, 2, 2))
    ends = {Slot.A: (m, 3), Slot.B: (3, n), Slot.C: (m, n)}
    ends |= {Slot.SCALE_A: (-(-m // rows), 1), Slot.SCALE_B: (1, -(-n // columns))}
    shapes = {slot: (*(draw(st.sampled_from([1, size])) for size in batch), *end) for slot, end in ends.items()}
    shapes[Slot.OUT] = (*batch, m, n)
    views = {slot: view_of(slot, (shape, row_major(shape)), 4, len(batch)) for slot, shape in shapes.items()}
    return Job(shapes[Slot.OUT], views, epilogue=Epilogue(rows=rows, columns=columns))


@given(jobs(), st.integers(4, 200))
def test_pieces_cover_each_output_once_and_read_the_same_places(job, most):
    pieces = list(job.pieces(lambda piece: prod(piece.shape) <= most))
    assert all(prod(piece.shape) <= most and len(piece.shape) <= AXES for piece in pieces)
    assert sum(prod(piece.shape) for piece in pieces) == prod(job.shape)
    assert {out: places for piece in pieces for out, places in addresses(piece).items()} == addresses(job)


def plain_job(a, b, order=None):
    shape = (*a[:-1], b[-1])
    arrays = {Slot.A: (a, 1), Slot.B: (b, 1), Slot.OUT: (shape, 4)}
    views = {slot: view_of(slot, (each, row_major(each)), size, len(a) - 2) for slot, (each, size) in arrays.items()}
    return Job(shape, views, order or Order(a[-1], a[-1]))


def test_a_batch_that_shares_b_becomes_one_matrix():
    assert plain_job((7, 3, 1, 64), (64, 50)).merged().shape == (21, 50)


@pytest.mark.parametrize(
    ("m", "k", "n", "split_k"), [(32768, 8192, 24576, 1), (32768, 8192, 24576, 8), (9, 2**17, 2**16, 1)]
)
def test_scratch_memory_stays_under_its_limit(monkeypatch, m, k, n, split_k):
    without_a_driver(monkeypatch)
    job = plain_job((m, k), (k, n), Order.contiguous(k, 128, split_k))
    planned = program.matmul_program(job, kernels_of("plain", HOPPER_FP8, 90)[0], (False, False), NO_GPU)
    assert 0 < planned.scratch_bytes <= program.MOST_SCRATCH < 1 << 30


@pytest.mark.parametrize("family", ["tensor", "native"])
@pytest.mark.parametrize(("m", "n", "run", "in_place"), [(1, 12288, None, True), (16, 12288, 128, True),
                         (2048, 12288, None, False), (1, 12286, None, False), (1, 12288, 32, False)])  # fmt: skip
def test_few_rows_read_a_row_major_b_in_place_if_it_lies_in_words(monkeypatch, family, m, n, run, in_place):
    without_a_driver(monkeypatch)
    job = plain_job((m, 4096), (4096, n), Order(4096, 4096, run=run))
    planned = program.matmul_program(
        job, best_tile(kernels_of(family, HOPPER_FP8, 90), job, H100), (True, True), NO_GPU
    )
    assert [launch.function for launch in planned.launches] == (["matmul"] if in_place else ["align_rows", "matmul"])


@pytest.mark.parametrize(("family", "m", "k", "copies"), [("native", 2048, 4112, 2), ("native", 512, 4112, 1),
                         ("native", 1, 4112, 0), ("native", 2048, 4128, 0), ("tensor", 2048, 4112, 0)])  # fmt: skip
def test_rows_that_start_mid_sector_are_copied_only_where_wgmma_reads_them_often(monkeypatch, family, m, k, copies):
    without_a_driver(monkeypatch)
    job = plain_job((m, k), (k, 12288))
    job.views[Slot.B] = View(Slot.B, (0, k, 1))
    planned = program.matmul_program(
        job, best_tile(kernels_of(family, HOPPER_FP8, 90), job, H100), (True, True), NO_GPU
    )
    assert [launch.function for launch in planned.launches] == ["align_rows"] * copies + ["matmul"]


@pytest.mark.parametrize("card", CARDS, ids=lambda card: card.name)
def test_every_instruction_has_a_tile_that_fits_every_card(card):
    shapes = [plain_job((m, 256), (256, 8192), Order(256, 256, run=run)) for m in (1, 8192) for run in (None, 128)]
    for each, family, job in product(DISTINCT_INSTRUCTIONS, FAMILIES, shapes):
        kernels = kernels_of(family, each.arithmetic, card.arch)
        assert kernels or family != "plain"
        if kernels:
            assert best_tile(kernels, job, card).shared_bytes(bool(job.order.run)) <= card.shared_memory


@pytest.mark.parametrize("name", ["e4m3", "fp16", "tf32"])
def test_every_block_up_to_the_limit_has_tiles_of_whole_warps_that_fit_the_smallest_card(name):
    """A barrier over part of a warp is an illegal instruction."""
    for block in range(1, MAX_BLOCK + 1):
        kernels = kernels_of("plain", custom_arithmetic(name, block), 75)
        assert kernels
        assert all(kernel.threads % 32 == 0 for kernel in kernels)
        assert all(kernel.shared_bytes(promotes=True) <= CARDS[0].shared_memory for kernel in kernels)


@pytest.mark.parametrize("name", ["e4m3", "fp16", "tf32"])
def test_wide_has_a_tile_for_blocks_of_any_length_that_fits_an_rtx_4090(name):
    for block in range(1, 113):
        smallest = kernels_of("wide", custom_arithmetic(name, block), 89)[-1]
        assert smallest.tile.depth % block == 0
        assert smallest.shared_bytes(promotes=True) <= CARDS[3].shared_memory


@pytest.mark.parametrize("backend", ["auto", "plain"])
def test_a_longer_block_is_refused(backend):
    with pytest.raises(ValueError, match=r"at most 128 products; pass backend='cpu'"):
        require_family(backend, custom_arithmetic("e4m3", MAX_BLOCK + 1), 0)


@pytest.mark.parametrize("family", FAMILIES)
def test_few_rows_get_a_smaller_tile_than_many(family):
    kernels = kernels_of(family, instruction("hopper", "bf16").arithmetic if family == "wide" else HOPPER_FP8, 90)
    few, many = (best_tile(kernels, plain_job((m, 4096), (4096, 12288)), H100) for m in (1, 2048))
    assert few.tile.m < many.tile.m
    assert many == kernels[0]


@pytest.mark.parametrize(
    ("arch", "preset", "formats", "form"),
    [
        (90, "hopper", ("e4m3", "e5m2"), ("wgmma", 1)),
        (90, "ada", ("e4m3",), ("wgmma", 2)),
        (90, "hopper-mma-sync", ("e4m3",), ("mma.sync", 1)),
        (90, "ampere", ("fp16",), None),
        (89, "ada", ("e4m3",), ("mma.sync", 1)),
        (89, "hopper", ("e4m3",), None),
        (80, "ampere", ("e4m3",), None),
        (80, "ada", ("bf16",), ("mma.sync", 1)),
        (100, "blackwell", ("e4m3",), None),
        (120, "rtx-blackwell", ("e2m1", "e3m2"), ("mma.sync", 1)),
    ],
)
def test_native_serves_only_what_the_device_itself_computes(arch, preset, formats, form):
    assert native_form(instruction(preset, *formats).arithmetic, arch) == form


def test_an_unknown_architecture_has_no_native_instruction():
    assert instructions_of(130) == ()
