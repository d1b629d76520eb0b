"""Calls on torch tensors run on torch's own OpenMP threads."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import mmaemu
from mmaemu import generators
from mmaemu.cpu import backend, tiling
from mmaemu.cpu.jit import openmp, threads
from mmaemu.testing import assert_bitwise_equal
from tests.cpu.test_process import interrupted, output_of, start

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="torch's threads are borrowed only on Linux")

A, B, _ = generators.make("gauss40", 40, 200, 300)
WANT = mmaemu.matmul(A, B, backend="reference")
TENSORS = [torch.from_numpy(x.view(np.uint8).copy()).view(torch.float8_e4m3fn) for x in (A, B)]


@pytest.fixture
def borrowings(monkeypatch):
    """The number of torch's threads that each call used, as if there were four cores."""
    seen, run, before = [], openmp.run, torch.get_num_threads()
    monkeypatch.setattr(openmp, "run", lambda *arguments: seen.append(arguments[-1]) or run(*arguments))
    monkeypatch.setattr(openmp, "usable_cores", lambda: 4)
    monkeypatch.setattr(threads, "_pool", threads.Pool())
    mmaemu.cpu.set_num_threads(1)
    check()  # with the kernel's self-test
    monkeypatch.setattr(tiling, "WORK_PER_THREAD", 1)
    backend._tasks.cache_clear()
    yield seen
    torch.set_num_threads(before)
    mmaemu.cpu.set_num_threads(None)
    backend._tasks.cache_clear()


def check():
    assert_bitwise_equal(mmaemu.matmul(*TENSORS, backend="cpu").numpy(), WANT)


@pytest.mark.parametrize(
    ("torchs", "ours", "borrowed", "helpers"),
    [(3, 3, [3], 0), (4, 2, [2], 0), (2, 4, [2], 2), (1, 3, [], 2), (5, 3, [], 2), (3, 1, [], 0)],
)
def test_helpers_only_make_up_for_what_torch_lacks(borrowings, torchs, ours, borrowed, helpers):
    torch.set_num_threads(torchs)
    mmaemu.cpu.set_num_threads(ours)
    check()
    assert (borrowings, threads._pool._size, torch.get_num_threads()) == (borrowed, helpers, torchs)


def test_numpy_arrays_leave_torchs_threads_asleep(borrowings):
    torch.set_num_threads(2)
    mmaemu.cpu.set_num_threads(2)
    assert_bitwise_equal(mmaemu.matmul(A, B, backend="cpu"), WANT)
    assert not borrowings


def test_several_callers_at_once(borrowings):
    torch.set_num_threads(2)
    mmaemu.cpu.set_num_threads(3)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: check(), range(30)))
    assert borrowings == [2] * 30


def test_ctrl_c_stops_a_long_call(borrowings):
    assert threading.current_thread() is threading.main_thread()
    torch.set_num_threads(2)
    mmaemu.cpu.set_num_threads(2)
    a = TENSORS[0][:1, :1].expand(4096, 1 << 20)
    interrupted(lambda: mmaemu.matmul(a, a.T, backend="cpu"), after=0.1)
    check()
    assert borrowings == [2]


def test_forks_before_and_after_a_call():
    """The first child inherits a runtime whose threads are gone. The second must not, since torch would hang."""
    script = """
        import os, signal, torch
        torch.set_num_threads(2)
        ones = torch.ones(128, 128, dtype=torch.bfloat16)
        def multiply():
            import mmaemu.cpu.jit.openmp as openmp, mmaemu
            openmp.usable_cores = lambda: 2
            assert mmaemu.matmul(ones, ones, backend="cpu")[-1, -1] == 128
            print(openmp.team_size([ones]), flush=True)
        def add():
            assert torch.ones(1 << 20).sum() == 1 << 20
        def in_child(*calls):
            if os.fork() == 0:
                signal.alarm(60)
                for call in calls:
                    call()
                os._exit(0)
            assert os.wait()[1] == 0
        add()
        in_child(multiply)
        multiply()
        in_child(add, multiply)
        add()
        multiply()
    """
    assert output_of(start(script, prelude="")).split() == ["1", "2", "1", "2"]
