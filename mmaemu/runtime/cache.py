"""A disk cache for compiled kernels that repairs itself and is never required."""

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from mmaemu.runtime.files import replacing

_DIGEST_BYTES = 32


def cache_folder() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("MMAEMU_CACHE_DIR") or Path(caches, "mmaemu"))


def load(key: str) -> bytes | None:
    """What was stored under `key`, unless it is missing or damaged."""
    try:
        stored = _path(key).read_bytes()
    except OSError:
        return None
    payload = stored[_DIGEST_BYTES:]
    return payload if stored[:_DIGEST_BYTES] == _digest(key, payload) else None


def store(key: str, payload: bytes) -> None:
    """Write an entry whole or not at all, so that concurrent writers are safe. An unwritable cache stores nothing."""
    path = _path(key)
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            file.write(_digest(key, payload) + payload)


def cached(key: str, build: Callable[[], bytes]) -> bytes:
    payload = load(key)
    if payload is None:
        payload = build()
        store(key, payload)
    return payload


def _path(key: str) -> Path:
    return cache_folder() / f"{hashlib.sha256(key.encode()).hexdigest()[:40]}.bin"


def _digest(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()
