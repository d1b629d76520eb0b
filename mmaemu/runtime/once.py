"""A cache for slow work that several threads may ask for at the same time."""

import threading
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

Result = TypeVar("Result")


class once(Generic[Result]):
    """Like `functools.cache`, but a thread waits for a result that another is making. Other keys go on meanwhile."""

    def __init__(self, function: Callable[..., Result]) -> None:
        self.__wrapped__ = function
        self._results: dict[Hashable, Result] = {}
        self._locks: dict[Hashable, threading.Lock] = {}

    def __call__(self, *key: Hashable) -> Result:
        with self._locks.setdefault(key, threading.Lock()):
            if key not in self._results:
                self._results[key] = self.__wrapped__(*key)
            return self._results[key]

    def cache_clear(self) -> None:
        self._results.clear()
