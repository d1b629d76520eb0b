"""A disk cache for compiled kernels that repairs itself and is never required.

Entries are run as machine code, so only those that no other user could have written are read.
"""

import hashlib
import os
import stat
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from mmaemu.runtime.files import replacing

_DIGEST_BYTES = 32
_AS_IT_IS = os.O_NOFOLLOW | os.O_NONBLOCK if os.name == "posix" else 0  # follow no link, and wait on no pipe


def cache_folder() -> Path:
    """The folder that is asked for or, if other users could write there, this user's own folder inside it."""
    caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    folder = Path(os.path.expanduser(os.environ.get("MMAEMU_CACHE_DIR") or Path(caches, "mmaemu")))
    with suppress(OSError):
        if not _is_private(folder.stat()):
            return folder / f"mmaemu-user-{os.geteuid()}"
    return folder


def load(key: str) -> bytes | None:
    """What was stored under `key`, unless it is missing, damaged or not private."""
    path = _path(key)
    try:
        with open(path, "rb", opener=lambda name, flags: os.open(name, flags | _AS_IT_IS)) as file:
            # The open file is judged, not its name, which could come to mean another file. A link could bring in
            # some other file of this user's.
            entry = os.fstat(file.fileno())
            is_plain = stat.S_ISREG(entry.st_mode) and entry.st_nlink <= 1
            if not (is_plain and _is_private(entry) and _is_private(path.parent.stat())):
                return None
            stored = file.read()
    except OSError:
        return None
    payload = stored[_DIGEST_BYTES:]
    return payload if stored[:_DIGEST_BYTES] == _digest(key, payload) else None


def store(key: str, payload: bytes) -> None:
    """Write an entry whole or not at all, so that concurrent writers are safe. An unwritable cache stores nothing."""
    path = _path(key)
    with suppress(OSError):
        path.parent.mkdir(stat.S_IRWXU, parents=True, exist_ok=True)
        if _is_private(path.parent.stat()):
            with replacing(path) as file:
                os.chmod(file.name, stat.S_IRUSR | stat.S_IWUSR)
                file.write(_digest(key, payload) + payload)


def cached(key: str, build: Callable[[], bytes]) -> bytes:
    payload = load(key)
    if payload is None:
        payload = build()
        store(key, payload)
    return payload


def _is_private(status: os.stat_result) -> bool:
    """Windows reports no owner here, and keeps each user's home folder private itself."""
    return os.name != "posix" or (status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH))


def _path(key: str) -> Path:
    return cache_folder() / f"{hashlib.sha256(key.encode()).hexdigest()[:40]}.bin"


def _digest(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()
