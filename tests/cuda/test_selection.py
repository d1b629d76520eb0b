"""Which kernel a call gets on a real device, and what happens when one is wrong."""

import re
from dataclasses import replace

import pytest

import mmaemu
from mmaemu import generators
from mmaemu.cuda import SelfTestError, backend, call, program, selection, selftest
from mmaemu.cuda.source import kernel_source
from mmaemu.testing import assert_bitwise_equal
from tests.support.instructions import instruction

pytestmark = pytest.mark.gpu

A, B, _ = generators.make("finite_codes", 9, 96, 11)
WANT = mmaemu.matmul(A, B, backend="reference")


@pytest.fixture
def used(monkeypatch):
    """The method of each kernel that is given work, self-tests included, with nothing remembered before or after."""
    methods, matmul_program = [], call.matmul_program

    def spy(job, kernel, *others):
        methods.append(kernel.method.name)
        return matmul_program(job, kernel, *others)

    monkeypatch.setattr(call, "matmul_program", spy)
    monkeypatch.setattr(backend, "_programs", {})
    selftest.outcome.cache_clear()
    yield methods
    selftest.outcome.cache_clear()


@pytest.fixture
def no_native(monkeypatch):
    monkeypatch.setattr(selection, "families", lambda arithmetic, index: ("tensor", "fma", "plain"))


@pytest.fixture
def unlike_host(monkeypatch):
    """A GPU whose tensor cores are not what `tensor` expects: this one, fed another generation's count of copies."""

    def with_wrong_copies(kernel):
        source = kernel_source(kernel)
        return replace(source, text=re.sub(r"(kCopyBits = __CUDA_ARCH__) >=", r"\1 <", source.text))

    monkeypatch.setattr(program, "kernel_source", with_wrong_copies)


@pytest.mark.parametrize(("name", "method"), [("h1", "plain"), ("h4", "fma"), ("ht", "tensor_decode"), ("fma", "fma")])
def test_a_name_runs_its_own_kernel_and_tests_it_only_once(used, name, method):
    assert_bitwise_equal(mmaemu.matmul(A, B, backend=name), WANT)
    first = len(used)
    mmaemu.matmul(A[1:], B, backend=name)
    assert first > 1
    assert used == [method] * (first + 1)


def test_auto_takes_the_devices_own_instruction(used):
    if "native" not in mmaemu.cuda.families(instruction("hopper", "e4m3").arithmetic):
        pytest.skip("this GPU does not have Hopper's FP8 instruction")
    assert_bitwise_equal(mmaemu.matmul(A, B, backend="cuda"), WANT)
    assert set(used) == {"wgmma"}


@pytest.mark.usefixtures("no_native")
@pytest.mark.parametrize("faster", ["tensor", "fma"])
def test_auto_goes_by_the_times_measured_on_this_device(used, monkeypatch, faster):
    monkeypatch.setattr(selection, "_time_per_output", lambda kernel, gpu: 1 if kernel.method.family == faster else 9)
    assert_bitwise_equal(mmaemu.matmul(A, B, backend="cuda"), WANT)
    assert used[-1].startswith(faster)


@pytest.mark.usefixtures("no_native")
def test_the_times_are_measured_once_and_kept_on_disk(used, monkeypatch, tmp_path):
    monkeypatch.setenv("MMAEMU_CACHE_DIR", str(tmp_path))
    selection._time_per_output.cache_clear()
    assert_bitwise_equal(mmaemu.matmul(A, B, backend="cuda"), WANT)
    selection._time_per_output.cache_clear()
    monkeypatch.setattr(selection, "_measure", None)
    assert_bitwise_equal(mmaemu.matmul(A[1:], B, backend="cuda"), WANT[1:])
    assert used[-1] in ("tensor_decode", "fma")


@pytest.mark.usefixtures("used", "unlike_host")
def test_a_named_kernel_that_fails_its_self_test_raises_every_time():
    for _ in range(2):
        with pytest.raises(SelfTestError, match=r"tensor.* failed its self-test .* backend='auto'"):
            mmaemu.matmul(A, B, backend="ht")


@pytest.mark.usefixtures("no_native", "unlike_host")
def test_auto_passes_over_a_kernel_that_fails_its_self_test(used):
    with pytest.warns(RuntimeWarning, match="failed its self-test"):
        assert_bitwise_equal(mmaemu.matmul(A, B, backend="cuda"), WANT)
    assert used[-1] == "fma"


@pytest.mark.parametrize("family", ["tensor", "fma", "native"])
def test_a_family_that_cannot_serve_a_call_names_those_that_can(family):
    with pytest.raises(ValueError, match=f"{family}' serves only .*'plain'"):
        mmaemu.matmul(A, B, preset="volta", backend=family)
