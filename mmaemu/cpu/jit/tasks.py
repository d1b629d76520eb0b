"""The kernel that Python calls. Every thread runs it, and claims numbered tasks until none is left."""

from collections.abc import Iterator
from typing import Generic, NamedTuple

from mmaemu.cpu.jit.control import get_mode, mode, set_mode
from mmaemu.cpu.jit.records import Stored, Word, field_address, function_of
from mmaemu.cpu.jit.target import Target
from mmaemu.cpu.jit.values import Value


class Progress(NamedTuple, Generic[Word]):
    """What the threads of one call share. In memory, the address of each of the call's arrays follows it."""

    tasks: Word
    claimed: Word
    finished: Word
    cancelled: Word


class _Parameters(NamedTuple):
    progress: Value
    settings: Value
    scratch: Value
    patience: Value


class Worker:
    """Writes that kernel, as `function`. It returns whether every task is finished.

    settings   The address of the TaskSet's table.
    scratch    The address of this thread's own memory, which starts on a cache line and holds anything.
    array(i)   The address of the first element of the call's array i, or zero for None.

    The kernel switches to the default floating-point mode and back, so it leaves float arithmetic to those it calls.
    """

    def __init__(self, target: Target) -> None:
        self.function, given = function_of(target, _Parameters)
        self._progress, self.settings, self.scratch, self._patience = given
        self._words = Stored(given.progress, Value)
        self._callers_mode = get_mode(self.function)

    def array(self, index: Value | int) -> Value:
        return self._words[index + len(Progress._fields)]

    def tasks(self) -> Iterator[Value]:
        """Yields a task's number once, while its code is written.

        When no task is left to claim, the kernel looks up to `patience` times for other threads to finish theirs.
        """
        f, count = self.function, Stored(self._progress, Progress[Value])[0].tasks
        set_mode(f, mode(f.target))
        claimed = f.variable(f.increment_shared(self._counter("claimed")))
        with f.repeat_while(lambda: claimed.value < count):
            self.stop_if_cancelled()
            yield claimed.value
            f.increment_shared(self._counter("finished"))
            claimed.value = f.increment_shared(self._counter("claimed"))
        set_mode(f, self._callers_mode)
        for _ in f.range(-1, self._patience):
            with f.when(f.load_shared(self._counter("finished")).equals(count)):
                f.leave(1)

    def stop_if_cancelled(self) -> None:
        """Leave if the caller was interrupted. A task that can take long asks every few milliseconds."""
        f = self.function
        with f.when(f.load_shared(self._counter("cancelled")).differs(0)):
            set_mode(f, self._callers_mode)
            f.leave()

    def _counter(self, name: str) -> Value:
        return field_address(self._progress, Progress, name)
