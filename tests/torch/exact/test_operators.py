"""Each operator of ops="all" against an H100's recorded results, and against the card itself."""

import json
from contextlib import suppress
from pathlib import Path

import pytest

import mmaemu.cpu

torch = pytest.importorskip("torch")

from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

from mmaemu.torch.exact import table  # noqa: E402
from tests.support.float_modes import flush_to_zero  # noqa: E402
from tests.support.operator_cases import CASES, digest, require_hopper, run  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:mmaemu.emulate rerouted nothing")

# The digest of each seed's results, from torch 2.11 on an H100.
RECORDED = json.loads((Path(__file__).parents[2] / "data" / "h100_operators.json").read_text())
MAY_REFUSE = {"amax", "max_dim", "max_wild", "layer_norm"}  # a few of their seeds


def differing_seeds(name, wanted, device="cpu", **options):
    got = {}
    for seed in wanted:
        with suppress(mmaemu.NotReproducibleError), mmaemu.emulate("H100", ops="all", **options):
            got[seed] = digest(run(name, seed, device))
    assert len(got) >= len(wanted) * (0.6 if name in MAY_REFUSE else 1)
    return [seed for seed in got if got[seed] != wanted[seed]]


def recorded(name, most=None):
    return dict(enumerate(RECORDED[name].split()[:most]))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", RECORDED)
def test_recorded_results(name, device):
    assert differing_seeds(name, recorded(name), device) == []


@pytest.mark.parametrize("name", ["gelu", "add_alpha", "sum", "mean_rows", "layer_norm", "log_softmax_vocabulary"])
def test_the_reference_gives_them_too(name):
    assert differing_seeds(name, recorded(name, 6), backend="reference") == []


@pytest.mark.parametrize("name", ["exp", "mul", "lt", "sum_rows", "softmax", "argmax"])
def test_neither_threads_nor_flush_to_zero_change_a_bit(name):
    mmaemu.cpu.set_num_threads(5)
    try:
        with flush_to_zero():
            assert differing_seeds(name, recorded(name, 6)) == []
    finally:
        mmaemu.cpu.set_num_threads(None)


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_other_seeds_against_the_card(name):
    require_hopper()
    native = {seed: digest(run(name, seed, "cuda")) for seed in range(1002, 1014)}
    assert differing_seeds(name, native, "cuda") == []
    assert differing_seeds(name, native, "cpu") == []


def test_the_cases_reach_every_operator_of_the_table():
    class Names(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.add(func._opname.removesuffix("_"))
            return func(*args, **(kwargs or {}))

    seen = set()
    for name in CASES:
        with mmaemu.emulate("H100", ops="all"), Names():
            run(name, 0)
    listed = {name.split(".")[0].removesuffix("_") for name in (*table.EMULATED, *table.AGREEING_ON_INTEGERS)}
    assert (listed | table.AGREEING) - seen == set()
