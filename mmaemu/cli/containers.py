"""Arrays in .npy, .npz, .safetensors and `torch.save` files.

NumPy cannot load the E5M2 files that it writes, nor safetensors FP8 without torch or a copy of the whole checkpoint.
So the headers are read here, and only the wanted array's bytes.
"""

import ast
import errno
import json
import math
import mmap
import os
import shutil
import tempfile
import zipfile
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from mmaemu.arithmetic.formats import BF16, E2M1, E5M2, FORMATS
from mmaemu.arrays.host import Array, codes_of
from mmaemu.cli import torch_files
from mmaemu.cli.torch_files import Unreadable
from mmaemu.runtime.files import require_writable, written_whole

SUFFIXES = (".npy", ".npz", ".safetensors")
RESULT = "d"  # the name that results are saved under
ROLES = ("a", "b", "c", "observed", "scale_a", "scale_b", "scale_result", "bias")
OUTPUT = "the output"  # a role that any array can have
MAX_HEADER = 100_000_000
_FORMAT_NAMES = {"F8_E4M3": "e4m3", "F8_E5M2": "e5m2", "F8_E4M3FNUZ": "e4m3fnuz", "F8_E5M2FNUZ": "e5m2fnuz"}
_FORMAT_NAMES |= {"F8_E8M0": "e8m0", "F4": "e2m1", "BF16": "bf16", "F16": "fp16", "F32": "fp32", "F64": "fp64"}
SAFETENSORS_DTYPES = {tag: FORMATS[name].dtype for tag, name in _FORMAT_NAMES.items()} | {
    f"{kind}{8 * size}": np.dtype(f"<{kind.lower()}{size}") for kind in "UI" for size in (1, 2, 4, 8)
}
_SAVED_AS = {"f1": E5M2.dtype, "V2": BF16.dtype}  # np.save describes no other type so


class Stored(NamedTuple):
    array: Array
    path: Path
    name: str  # empty for a .npy file
    offered: Collection[str]  # all the names in a file that was given with none


def read(spec: str, role: str, mapped: bool = False) -> Stored:
    """The array that FILE or FILE:NAME stands for. Of several, the one called `role` needs no NAME.

    If `mapped`, it is not read into memory, and it keeps the file's byte order.
    """
    path, name = _split(spec)
    with path.open("rb") as file:
        start = file.read(9)
        file.seek(0)
        try:
            if start.startswith(np.lib.format.MAGIC_PREFIX):
                if name is not None:
                    raise Unreadable("holds one array, which has no name; leave the name out")
                return Stored(_npy(file, path.stat().st_size, mapped), path, "", ())
            zipped = start.startswith(b"PK\x03\x04")
            if start == torch_files.LEGACY_MAGIC or (zipped and _holds_pickle(file)):
                array, picked, names = _torch(path, zipped, name, role)
            elif zipped or start[8:] == b"{":
                array, picked, names = (_npz if zipped else _safetensors)(file, name, role, mapped)
            else:
                raise Unreadable("is not a .npy, .npz, .safetensors or torch.save file" if start else "is empty")
            return Stored(array, path, picked, () if name else names)
        except Unreadable as error:
            raise ValueError(f"{path} {error}") from None
        except Exception as error:  # zipfile, zlib, json, ast and NumPy raise a dozen types between them
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.ENOMEM):
                raise
            raise ValueError(f"{path} is damaged or cut short ({type(error).__name__}); save it again") from error


def require_output(path: str, inputs: Iterable[str]) -> None:
    if Path(path).suffix.lower() not in SUFFIXES:
        raise ValueError(f"cannot tell how to write {path}; end its name with one of {', '.join(SUFFIXES)}")
    require_writable(path, [_split(spec)[0] for spec in inputs])


def write(path: str, array: Array) -> None:
    with written_whole(path) as file:
        match Path(path).suffix.lower():
            case ".npy":
                np.save(file, array)
            case ".npz":
                np.savez(file, **{RESULT: array})  # type: ignore[arg-type]
            case _:
                tag = next(tag for tag, dtype in SAFETENSORS_DTYPES.items() if dtype == array.dtype)
                header = json.dumps({RESULT: {"dtype": tag, "shape": array.shape, "data_offsets": [0, array.nbytes]}})
                header += " " * (-len(header) % 8)
                file.write(len(header).to_bytes(8, "little") + header.encode())
                file.write(codes_of(array).ravel().data)


def _split(spec: str) -> tuple[Path, str | None]:
    """Both file names and array names can hold colons, so the file is the longest start that exists."""
    for at in reversed([at for at, character in enumerate(f"{spec}:") if character == ":"]):
        if os.path.isfile(spec[:at]):
            return Path(spec[:at]), spec[at + 1 :] or None
    return Path(spec), None


def _pick(names: Collection[str], name: str | None, role: str) -> str:
    if name is None and len(names) == 1:
        (only,) = names
        if only in ROLES and role not in (only, OUTPUT) and (only, role) != ("c", "observed"):
            raise Unreadable(f"holds only {only!r}, and no {role!r}; if that is meant as {role}, write FILE:{only}")
        return only
    usual = ["observed", RESULT] if role in ("observed", OUTPUT) else [role]
    for wanted in [name] if name else usual:
        if wanted in names:
            return wanted
    listed = ", ".join(map(repr, list(names)[:8])) + (f" and {len(names) - 8} more" if len(names) > 8 else "")
    lacks = f"has no array {name!r}" if name else f"holds {len(names)} arrays"
    raise Unreadable(f"{lacks}; choose {role} as FILE:NAME, from {listed}" if names else "holds no arrays")


def _npy(file: IO[bytes], size: int, mapped: bool) -> Array:
    major, _ = np.lib.format.read_magic(file)
    length = int.from_bytes(file.read(2 if major == 1 else 4), "little")
    header = ast.literal_eval(file.read(min(length, 10_000)).decode())
    described = header["descr"]
    dtype = np.dtype(_SAVED_AS.get(str(described)[1:], described))
    if dtype.names or dtype.kind not in "fiuV" or dtype.itemsize not in (1, 2, 4, 8):
        raise Unreadable(
            f"holds {dtype.name} items, not numbers of a known type; save a plain array (pickles are never loaded)"
        )
    flat = _items(file, math.prod(header["shape"]), dtype, size - file.tell(), mapped)
    if str(described).startswith(">") and mapped:
        flat = flat.view(dtype.newbyteorder(">"))
    elif str(described).startswith(">"):
        flat = codes_of(flat).byteswap().view(dtype.newbyteorder("<") if dtype.byteorder == ">" else dtype)
    return flat.reshape(header["shape"], order="F" if header["fortran_order"] else "C")


def _npz(file: IO[bytes], name: str | None, role: str, mapped: bool) -> tuple[Array, str, Collection[str]]:
    with zipfile.ZipFile(file) as archive:
        members = {each.filename[:-4]: each for each in archive.infolist() if each.filename.endswith(".npy")}
        name = _pick(members, name, role)
        with archive.open(members[name]) as member:
            array = _npy(member, members[name].file_size, mapped)
            member.read(1)  # the checksum is tested on reaching the end
            return array, name, members


def _safetensors(file: IO[bytes], name: str | None, role: str, mapped: bool) -> tuple[Array, str, Collection[str]]:
    length, size = int.from_bytes(file.read(8), "little"), os.fstat(file.fileno()).st_size
    header: dict[str, Any] = json.loads(file.read(min(length, MAX_HEADER, size)))
    header.pop("__metadata__", None)
    name = _pick(header, name, role)
    tag, shape, (start, stop) = (header[name][key] for key in ("dtype", "shape", "data_offsets"))
    if tag not in SAFETENSORS_DTYPES:
        raise Unreadable(f"holds {name!r} as {tag!r}; save it as one of {', '.join(SAFETENSORS_DTYPES)}")
    dtype = SAFETENSORS_DTYPES[tag]
    if start < 0 or 8 + length + stop > size:
        raise EOFError
    file.seek(8 + length + start)
    if dtype != E2M1.dtype:
        return _items(file, math.prod(shape), dtype, stop - start, mapped).reshape(shape), name, header
    pairs = _items(file, math.prod(shape) // 2, np.dtype(np.uint8), stop - start, mapped)
    return torch_files.unpacked(pairs).reshape(shape), name, header


def _holds_pickle(file: IO[bytes]) -> bool:
    with zipfile.ZipFile(file) as archive:
        return any(name.endswith("/data.pkl") for name in archive.namelist())


def _torch(path: Path, zipped: bool, name: str | None, role: str) -> tuple[Array, str, Collection[str]]:
    entries = torch_files.load(path, zipped)
    if "" in entries and name:
        raise Unreadable("holds one tensor, which has no name; leave the name out")
    # A number counts only where it is asked for or has a role: a checkpoint's "epoch" is no second array.
    names = [key for key, (first, *_) in entries.items() if hasattr(first, "shape") or key in (name, *ROLES)]
    name = _pick(names, name, role)
    return torch_files.as_array(entries[name], name), name, names


def _items(file: IO[bytes], count: int, dtype: np.dtype[Any], available: int, mapped: bool) -> Array:
    if count * dtype.itemsize != available:
        raise Unreadable(f"is damaged or cut short: it has {available} bytes for {count} values of {dtype.itemsize}")
    if not (mapped and count):
        return np.frombuffer(file.read(available), dtype, count)
    if not isinstance(file, zipfile.ZipExtFile):
        return _mapped(file, count, dtype, file.tell())
    with tempfile.TemporaryFile() as unzipped:
        shutil.copyfileobj(file, unzipped)
        unzipped.flush()
        return _mapped(unzipped, count, dtype, 0)


def _mapped(file: IO[bytes], count: int, dtype: np.dtype[Any], start: int) -> Array:
    return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), dtype, count, start)
