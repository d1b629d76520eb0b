"""Writing a file whole or not at all."""

import io
import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

Name = str | os.PathLike[str]


class _Draft(io.BufferedWriter):
    """Hides its descriptor. Given one, NumPy writes through a C stream of its own, and misses that stream's failure."""

    def fileno(self) -> int:
        raise io.UnsupportedOperation("a draft is written only through write()")


def require_writable(path: Name, inputs: Iterable[Name] = ()) -> Path:
    """The file that `path` leads to, which must not be one of `inputs` under any name.

    Ask before a long computation, so that a slip in the name loses nothing.
    """
    target = Path(path).resolve()
    if os.fspath(path).endswith(os.sep) or (target.exists() and not target.is_file()):
        raise ValueError(f"{path} is not a regular file; name a file to write")
    if not target.parent.is_dir():
        raise ValueError(f"cannot write {path}: there is no folder {target.parent}")
    if not os.access(target.parent, os.W_OK):
        raise ValueError(f"cannot write {path}: the folder {target.parent} is read-only")
    if target.exists():
        for source in inputs:
            if os.path.exists(source) and target.samefile(source):
                raise ValueError(f"writing {path} would replace the input {source}; choose another output file")
        if not os.access(target, os.W_OK):
            raise ValueError(f"cannot write {path}: it is read-only")
    return target


@contextmanager
def written_whole(path: Name) -> Iterator[BinaryIO]:
    """`replacing` for a name that a user gave: links are followed, and a file that is there keeps its permissions."""
    target = require_writable(path)
    try:
        with replacing(target) as file:
            yield file
            file.flush()
            os.fsync(io.BufferedWriter.fileno(file))  # some file systems report a full disk only now
            if target.exists():
                _keep_access(target.stat(), file.name)
    except OSError as error:
        raise OSError(error.errno, f"{error.strerror or error}; nothing was written", os.fspath(path)) from error


@contextmanager
def replacing(target: Path) -> Iterator[io.BufferedWriter]:
    """A new file that takes the place of `target` only if the block finishes. Until then no other user can open it."""
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".mmaemu-") as folder:
        draft = Path(folder, target.name)
        with _Draft(io.FileIO(draft, "w")) as file:
            yield file
        draft.replace(target)


def _keep_access(old: os.stat_result, draft: Name) -> None:
    if os.name == "posix":
        for owner, group in (-1, old.st_gid), (old.st_uid, -1):
            with suppress(OSError):  # only root gives a file away, and only a member takes a group
                os.chown(draft, owner, group)
    with suppress(OSError):  # some file systems have no permissions
        os.chmod(draft, old.st_mode & 0o777)
