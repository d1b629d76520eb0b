"""A threaded kernel that is no matrix product, written from the general pieces alone."""

from typing import Generic, NamedTuple

import numpy as np
import pytest

from mmaemu.arithmetic.order import ceil_div
from mmaemu.cpu.jit.compiler import kernel
from mmaemu.cpu.jit.records import Stored, Table, Word, function_of
from mmaemu.cpu.jit.target import host_target
from mmaemu.cpu.jit.tasks import Worker
from mmaemu.cpu.jit.threads import TaskSet
from mmaemu.cpu.jit.values import F32, Value
from tests.support.float_modes import flush_to_zero

PIECE = 1000


class Ends(NamedTuple):
    source: Value
    out: Value


class Squares(NamedTuple):
    ends: Ends
    count: Value


class Settings(NamedTuple, Generic[Word]):
    length: Word
    square: Word


def write_square(target):
    f, given = function_of(target, Squares)
    for index in f.range(0, given.count):
        x = f.load(F32, given.ends.source + index * F32.size)
        f.store(x * x, given.ends.out + index * F32.size)
    return f


def write_worker(target):
    worker = Worker(target)
    settings = Stored(worker.settings, Settings[Value])[0]
    for task in worker.tasks():
        start = task * PIECE
        ends = Ends(worker.array(0) + start * F32.size, worker.array(1) + start * F32.size)
        worker.function.call(settings.square, Squares(ends, (settings.length - start).min(PIECE)))
    return worker.function


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("length", [0, 1, 20_500])
def test_tasks_cover_an_array_in_the_default_mode(length, threads):
    x = np.geomspace(1e-30, 1e10, length, dtype=np.float32)
    out, target = np.full_like(x, -1), host_target()
    settings = Table([Settings(length, kernel(write_square, target))])
    tasks = TaskSet(kernel(write_worker, target), settings, ceil_div(length, PIECE), threads, scratch_size=0, work=0)
    with flush_to_zero():
        tasks.run((x, out))
    assert out.tobytes() == (x * x).tobytes()
