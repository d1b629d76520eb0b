"""The CPU backend as a guest in someone's process: threads, forks, signals, float modes, memory and the cache."""

import gc
import os
import signal
import subprocess
import sys
import textwrap
import threading
import time
import tracemalloc
import weakref
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import mmaemu
from mmaemu import generators, reference
from mmaemu.cpu import CpuError, auto, backend, preparation, tiling
from mmaemu.cpu.jit import compiler, target, threads
from mmaemu.ops.matmul import plan_matmul
from mmaemu.runtime import cores, floatmode
from mmaemu.testing import assert_bitwise_equal
from tests.support.float_modes import flush_to_zero, rounding_upward
from tests.support.instructions import instruction

FP8 = instruction("hopper", "e4m3")
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX processes and signals")

# Scripts start with `check()`, which multiplies on the CPU, on several threads, and compares with the reference.
PRELUDE = """
import os, sys, mmaemu
from mmaemu import generators
from mmaemu.testing import assert_bitwise_equal
a, b, _ = generators.make("gauss40", 64, 512, 256)
want = mmaemu.matmul(a[:2], b, backend="reference")
def check():
    assert_bitwise_equal(mmaemu.matmul(a, b, backend="cpu")[:2], want)
"""


def start(script, prelude=PRELUDE, **environment):
    environment = {**os.environ, "MMAEMU_NUM_THREADS": "3", **{key: str(value) for key, value in environment.items()}}
    command = [sys.executable, "-c", prelude + textwrap.dedent(script)]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def output_of(process):
    try:
        output, errors = process.communicate(timeout=120)
    finally:
        process.kill()
    assert process.returncode == 0, errors
    return output.strip()


@pytest.fixture
def fresh(monkeypatch):
    """Forget what has passed its self-test or been prepared, before and after a test that changes the rules."""

    def forget():
        backend._tasks.cache_clear()
        backend._passes_self_test.cache_clear()
        mmaemu.cpu.set_num_threads(None)

    forget()
    monkeypatch.setattr(auto, "_spent", defaultdict(float))
    yield monkeypatch
    forget()


@pytest.fixture
def shared_out(fresh):
    """Even small products go to four threads."""
    fresh.setattr(tiling, "WORK_PER_THREAD", 1)
    mmaemu.cpu.set_num_threads(4)
    return fresh


def assert_right(each=FP8, name="gauss40", shape=(40, 100, 200), backend="cpu", **options):
    case = generators.for_arithmetic(name, each.arithmetic, *shape)
    assert_bitwise_equal(each.multiply(*case, backend=backend, **options), each.multiply(*case, **options))


@pytest.mark.parametrize("long_work", [0, threads.LONG_WORK], ids=["caller waits", "caller computes"])
@pytest.mark.parametrize("patience", [0, threads.PATIENCE])
def test_calls_from_several_threads_at_once(shared_out, long_work, patience):
    shared_out.setattr(threads, "LONG_WORK", long_work)
    shared_out.setattr(threads, "PATIENCE", patience)
    cases = [generators.make("finite_codes", 20 + 9 * seed, 70, 150, seed=seed) for seed in range(4)]
    wants = [mmaemu.matmul(*case, backend="reference") for case in cases]

    def repeat(index):
        for _ in range(50):
            assert_bitwise_equal(mmaemu.matmul(*cases[index], backend="cpu"), wants[index])

    with ThreadPoolExecutor(3) as pool:
        others = pool.map(repeat, range(1, 4))
        repeat(0)
        list(others)


def test_the_caller_computes_when_no_thread_can_start(shared_out):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    shared_out.setattr(threads, "_pool", threads.Pool())
    shared_out.setattr(threads, "LONG_WORK", 0)
    shared_out.setattr(threading.Thread, "start", refuse)
    assert_right()


def test_a_helper_that_comes_late_holds_no_arrays(shared_out):
    waiting = []
    shared_out.setattr(threads._pool, "offer", lambda call, wanted: waiting.append(call) or wanted)
    result = mmaemu.matmul(*generators.make("gauss40", 40, 64, 200), backend="cpu")
    memory = weakref.ref(result.base)
    del result
    gc.collect()
    assert memory() is None
    assert waiting[0].take_part(0)


def test_the_thread_limit_is_kept(shared_out):
    shared_out.setattr(threads, "_pool", threads.Pool())
    for limit in (1, 3):
        mmaemu.cpu.set_num_threads(limit)
        assert_right()
        assert (mmaemu.cpu.get_num_threads(), threads._pool._size) == (limit, limit - 1)


@pytest.mark.parametrize(
    ("own", "openmp", "quota", "expected"),
    [
        ("", "", "max 100000", 8),
        ("12", "2", "100000 100000", 12),
        ("", "3,1", "max 100000", 3),
        ("", "64", "max 100000", 8),
        ("", "0", "150000 100000", 2),
    ],
)
def test_the_default_thread_limit(fresh, tmp_path, own, openmp, quota, expected):
    fresh.setenv("MMAEMU_NUM_THREADS", own)
    fresh.setenv("OMP_NUM_THREADS", openmp)
    fresh.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    fresh.setattr(cores, "CGROUP_QUOTA", tmp_path / "cpu.max")
    cores.CGROUP_QUOTA.write_text(f"{quota}\n")
    assert mmaemu.cpu.get_num_threads() == expected


def test_bad_settings_are_refused(fresh):
    with pytest.raises(ValueError, match="at least 1"):
        mmaemu.cpu.set_num_threads(0)
    with pytest.raises(TypeError, match="integer"):
        mmaemu.cpu.set_num_threads(1.5)
    fresh.setenv("MMAEMU_NUM_THREADS", "many")
    with pytest.raises(ValueError, match="MMAEMU_NUM_THREADS"):
        mmaemu.cpu.get_num_threads()
    with pytest.raises(ValueError, match="MMAEMU_CPU_TARGET"):
        target.x86_level("avx1024")


@posix_only
def test_fork_while_other_threads_compile_and_multiply(tmp_path):
    script = """
        import signal, threading
        def busy():
            for preset in ("ada", "ampere", "volta", "blackwell"):
                mmaemu.matmul(a, b, preset=preset, backend="cpu")
        check()
        other = threading.Thread(target=busy)
        other.start()
        for _ in range(3):
            if os.fork() == 0:
                signal.alarm(60)
                mmaemu.cpu.jit.threads.LONG_WORK = 0  # so that the child depends on helpers of its own
                check()
                mmaemu.matmul(a, b, preset="turing", backend="cpu")
                os._exit(0)
            print(os.wait()[1], flush=True)
        other.join()
        check()
    """
    assert output_of(start(script, MMAEMU_CACHE_DIR=tmp_path)).split() == ["0"] * 3


def test_a_call_while_python_exits():
    script = """
        import atexit
        atexit.register(lambda: check() or print("right"))
    """
    assert output_of(start(script)) == "right"


def test_python_exits_cleanly_while_a_daemon_thread_multiplies():
    """Python frees a thread's own storage as it exits, without stopping the thread."""
    script = """
        import threading, time, numpy as np
        class SlowExit:
            def __del__(self, sleep=time.sleep):
                sleep(0.2)
        last = SlowExit()
        check()
        ones = np.broadcast_to(np.ones((), a.dtype), (512, 1 << 24))
        threading.Thread(target=mmaemu.matmul, args=(ones, ones.T), daemon=True).start()
        time.sleep(0.3)
    """
    assert output_of(start(script, MALLOC_MMAP_THRESHOLD_=4096)) == ""


class InterruptError(Exception):
    pass


def interrupted(call, after):
    """Start a call that would take minutes, and end it as Ctrl-C would."""

    def handler(*_):
        raise InterruptError

    previous = signal.signal(signal.SIGINT, handler)
    timer = threading.Timer(after, signal.raise_signal, [signal.SIGINT])
    try:
        with pytest.raises(InterruptError):  # noqa: PT012
            timer.start()
            call()
    finally:
        timer.join()
        signal.signal(signal.SIGINT, previous)


def ones(fmt, *shape):
    return np.broadcast_to(np.ones((), fmt.dtype), shape)


@pytest.mark.parametrize("limit", [1, 3])
@pytest.mark.parametrize(("m", "k", "n"), [(128, 1 << 28, 256), (4096, 1 << 20, 4096)], ids=["one task", "many"])
def test_ctrl_c_stops_a_long_call_and_its_helpers(fresh, limit, m, k, n):
    """The next call needs the same helpers, so it would wait for minutes if they went on."""
    fresh.setattr(threads, "_pool", threads.Pool())
    mmaemu.cpu.set_num_threads(limit)
    assert_right()
    began = time.monotonic()
    interrupted(lambda: mmaemu.matmul(ones(FP8.arithmetic.a, m, k), ones(FP8.arithmetic.b, k, n)), after=0.1)
    fresh.setattr(threads, "LONG_WORK", 0)
    assert_right()
    assert time.monotonic() - began < 30


def test_ctrl_c_is_heard_while_fp4_codes_are_checked():
    """The rows overlap, so a few megabytes hold 2^42 values."""
    a = np.lib.stride_tricks.sliding_window_view(np.zeros(1 << 22, np.uint8), 1 << 21)
    interrupted(lambda: mmaemu.matmul(a, a[0], in_format="e2m1", preset="blackwell"), after=0.1)


@pytest.mark.parametrize(("m", "k", "n"), [(2048, 8192, 24576), (16, 1 << 26, 1 << 16), (1 << 16, 1 << 20, 3)])
def test_scratch_memory_stays_small(fresh, m, k, n):
    """Threads take all that they will need as they start, so the call is not left to finish."""
    each = instruction("hopper", "tf32")
    fresh.setattr(threads, "_pool", threads.Pool())
    mmaemu.cpu.set_num_threads(4)
    a, b = ones(each.arithmetic.a, m, k), ones(each.arithmetic.b, k, n)
    tracemalloc.start()
    try:
        interrupted(lambda: each.multiply(a, b, backend="cpu", promote_every=128, split_k=5), after=0.4)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak - 4 * m * n < 16 << 20


def test_many_cores_share_one_limit_on_scratch_memory():
    plan = plan_matmul((FP8.arithmetic.a.dtype, (8192, 8192)), (FP8.arithmetic.b.dtype, (8192, 24576)))
    arrays = (ones(FP8.arithmetic.a, 8192, 8192), ones(FP8.arithmetic.b, 8192, 24576), *[None] * 7)
    prepared = backend._tasks(plan, backend.geometries_of((*arrays, ones(plan.out, *plan.shape))), 4096)
    assert 64 << 20 < prepared.threads * prepared.scratch_size < 256 << 20


@pytest.mark.parametrize("mode", [flush_to_zero, rounding_upward])
def test_the_callers_float_mode_is_neither_felt_nor_changed(shared_out, mode):
    """Helpers inherit the mode of the thread that starts them."""
    shared_out.setattr(threads, "_pool", threads.Pool())
    compiler.kernel.cache_clear()
    probe = np.array([1.0, 2.0**-1022]), np.array([2.0**-60, -(2.0**-1023)])
    for each in (FP8, instruction("hopper", "bf16"), instruction("cdna1", "bf16")):
        for name, options in (("gauss40", {"promote_every": 32}), ("underflow", {}), ("underflow", {"split_k": 2})):
            case = generators.for_arithmetic(name, each.arithmetic, 20, 140, 70)
            want = each.multiply(*case, **options)
            with mode():
                before = np.add(*probe)
                got = each.multiply(*case, backend="cpu", **options)
                assert np.add(*probe).tobytes() == before.tobytes()
                assert not floatmode.is_default()
            assert_bitwise_equal(got, want)
    assert floatmode.is_default()


@pytest.mark.parametrize("each", [FP8, instruction("hopper", "fp16"), instruction("ampere", "e4m3")], ids=str)
def test_a_processor_that_ignores_the_rounding_mode_gets_the_slower_method(fresh, each):
    """Some emulators and instrumentation tools are such processors."""
    mode = preparation.mode
    fresh.setattr(preparation, "mode", lambda target, toward_zero: mode(target))
    assert backend.trusted_spec(each.arithmetic).step_for_step
    assert_right(each)


def test_when_every_kernel_fails_cpu_raises_and_auto_uses_the_reference(fresh):
    write = preparation.write_advance
    wrong = instruction("ada", "e4m3").arithmetic
    fresh.setattr(preparation, "write_advance", lambda spec: write(replace(spec, arithmetic=wrong)))
    fresh.setattr(auto, "ALLOWANCE_SECONDS", 0)
    with pytest.raises(CpuError, match=r"self-test.*backend='reference'"):
        assert_right()
    assert_right(backend="auto")


def test_a_small_first_call_loads_no_compiler_and_many_small_calls_do():
    script = """
        import sys, ml_dtypes, numpy as np, mmaemu
        a = np.ones((16, 64), ml_dtypes.float8_e4m3fn)
        for calls in (1, 500):
            for _ in range(calls):
                assert (mmaemu.matmul(a, a.T) == 64).all()
            print("llvmlite" in sys.modules, "numba" in sys.modules)
    """
    assert output_of(start(script, prelude="")).split() == ["False", "False", "True", "False"]


def test_auto_compiles_at_once_for_a_large_product(fresh):
    a, b, _ = generators.make("gauss40", 256, 1024, 256)
    backend.trusted_spec(FP8.arithmetic)
    fresh.delattr(reference, "run")
    assert_bitwise_equal(mmaemu.matmul(a, b), mmaemu.matmul(a, b, backend="cpu"))


COUNTING_COMPILATIONS = """
    from mmaemu.cpu.jit import compiler
    built, build = [], compiler.object_code
    compiler.object_code = lambda *arguments: built.append(1) or build(*arguments)
    check()
    print(len(built))
"""


def test_the_cache_survives_racing_writers_and_damage(tmp_path):
    for process in [start(COUNTING_COMPILATIONS, MMAEMU_CACHE_DIR=tmp_path) for _ in range(3)]:
        output_of(process)
    assert output_of(start(COUNTING_COMPILATIONS, MMAEMU_CACHE_DIR=tmp_path)) == "0"
    emptied, cut, flipped, replaced, other = sorted(tmp_path.iterdir())[:5]
    emptied.write_bytes(b"")
    cut.write_bytes(cut.read_bytes()[:-100])
    flipped.write_bytes(bytes(byte ^ (at == 200) for at, byte in enumerate(flipped.read_bytes())))
    replaced.write_bytes(other.read_bytes())
    assert [output_of(start(COUNTING_COMPILATIONS, MMAEMU_CACHE_DIR=tmp_path)) for _ in range(2)] == ["4", "0"]


def test_a_changed_kernel_is_not_served_from_the_cache():
    addresses = {compiler.address_of(preparation.write_copy(target.host_target(), size)) for size in (1, 2, 1)}
    assert len(addresses) == 2


def test_a_read_only_install_without_a_cache(tmp_path):
    """A folder below a file cannot be made, even by root."""
    (tmp_path / "file").touch()
    package = Path(mmaemu.__file__).parent / "cpu"
    before = set(package.rglob("*"))
    process = start(COUNTING_COMPILATIONS, MMAEMU_CACHE_DIR=tmp_path / "file" / "cache", PYTHONDONTWRITEBYTECODE=1)
    assert int(output_of(process)) > 0
    assert {path for path in set(package.rglob("*")) - before if "__pycache__" not in path.parts} == set()
