"""Every torch._scaled_mm call recorded on an H100 is reproduced to the bit."""

import pytest

import mmaemu
from mmaemu.arithmetic.formats import as_format
from tests.support.library_arrays import codes_of, held_in
from tests.support.library_calls import arguments, digest, recorded_calls

CALLS = recorded_calls()
every_call = pytest.mark.parametrize("call", CALLS, ids=[f"{call['group']}-{call['seed']}" for call in CALLS])


def replay(call, given, **options):
    try:
        result = mmaemu.scaled_mm(**given, **options)
    except mmaemu.UnknownSplitError:
        assert call["k"] > 5120
        assert call["group"] not in ("layer", "model"), "an ordinary layer must need no split_k"
        result = mmaemu.scaled_mm(**given, **options, split_k=call["split_k"])
    return digest(codes_of(result))


@every_call
def test_on_the_cpu(call):
    assert replay(call, arguments(call), backend="cpu") == call["sha256"]


@pytest.mark.parametrize("call", [call for call in CALLS if call["m"] * call["n"] * call["k"] < 2_000_000])
def test_on_the_reference(call):
    assert replay(call, arguments(call), backend="reference") == call["sha256"]


@pytest.mark.gpu
@every_call
def test_on_the_gpu(call):
    from mmaemu import cuda

    given = arguments(call)
    formats = (as_format(call[role]) for role in "ab")
    families = cuda.families(mmaemu.PRESETS["hopper"].arithmetic(*formats))
    on_device = {name: held_in("torch-cuda", value) for name, value in given.items()}
    got = {backend: replay(call, on_device, backend=backend) for backend in ("auto", *families)}
    assert got == dict.fromkeys(got, call["sha256"])
