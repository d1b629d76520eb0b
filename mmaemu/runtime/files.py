"""Writing a file whole or not at all."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import BinaryIO


def require_writable(path: str | os.PathLike[str]) -> Path:
    """The file that `path` leads to. Ask before a long computation, so that a slip in the name loses nothing."""
    target = Path(path).resolve()
    if target.exists() and not target.is_file():
        raise ValueError(f"{path} is not a regular file; name a file to write")
    if not target.parent.is_dir():
        raise ValueError(f"cannot write {path}: there is no folder {target.parent}")
    if not os.access(target.parent, os.W_OK):
        raise ValueError(f"cannot write {path}: the folder {target.parent} is read-only")
    return target


def written_whole(path: str | os.PathLike[str]) -> AbstractContextManager[BinaryIO]:
    """`replacing` for a name that a user gave: links are followed, and a slip in it gets a clear error."""
    return replacing(require_writable(path))


@contextmanager
def replacing(target: Path) -> Iterator[BinaryIO]:
    """A new file that takes the place of `target` only if the block finishes."""
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".mmaemu-") as folder:
        draft = Path(folder, target.name)
        with draft.open("wb") as file:
            yield file
        draft.replace(target)
