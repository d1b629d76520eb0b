"""The cache reads only what no other user could have written."""

import hashlib
import os

import pytest

from mmaemu.runtime import cache


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MMAEMU_CACHE_DIR", str(tmp_path / "cache"))
    before = os.umask(0o002)
    yield tmp_path / "cache"
    os.umask(before)


@pytest.fixture
def entry(folder):
    cache.store("key", b"code")
    (entry,) = folder.iterdir()
    return entry


def mode_of(path):
    return path.stat().st_mode & 0o777


def test_a_new_cache_is_private_under_a_generous_umask(entry):
    assert (mode_of(entry.parent), mode_of(entry), cache.load("key")) == (0o700, 0o600, b"code")


CHANGES = {
    "group may write": lambda entry, aside: entry.chmod(0o660),
    "anyone may write": lambda entry, aside: entry.chmod(0o606),
    "anyone may write the folder": lambda entry, aside: entry.parent.chmod(0o777),
    "symbolic link": lambda entry, aside: entry.symlink_to(entry.rename(aside)),
    "hard link": lambda entry, aside: os.link(entry, aside),
    "pipe": lambda entry, aside: entry.unlink() or os.mkfifo(entry, 0o600),
}


@pytest.mark.parametrize("change", CHANGES)
def test_an_entry_that_others_could_have_written_is_built_again(change, entry, tmp_path):
    CHANGES[change](entry, tmp_path / "aside")
    assert cache.load("key") is None
    assert (cache.cached("key", lambda: b"new"), cache.load("key")) == (b"new", b"new")


def test_another_users_cache_is_neither_read_nor_written(entry, monkeypatch):
    before = entry.read_bytes()
    monkeypatch.setattr(os, "geteuid", lambda: entry.stat().st_uid + 1)
    assert (cache.cached("key", lambda: b"new"), cache.load("key")) == (b"new", None)
    assert [path.read_bytes() for path in entry.parent.rglob("*.bin")] == [before]


def test_another_users_entry_is_not_read(entry):
    if os.geteuid():
        pytest.skip("only root can give a file away")
    os.chown(entry, 12345, -1)
    assert cache.load("key") is None


@pytest.mark.parametrize(("umask", "first"), [(0o022, b"old"), (0o002, b"new")])
def test_a_cache_of_the_first_release_goes_on_working(umask, first, folder):
    os.umask(umask)
    folder.mkdir()
    name = hashlib.sha256(b"key").hexdigest()[:40]
    (folder / f"{name}.bin").write_bytes(hashlib.sha256(b"keyold").digest() + b"old")
    assert (cache.cached("key", lambda: b"new"), cache.load("key")) == (first, first)
    assert mode_of(folder) == 0o777 & ~umask


@pytest.mark.parametrize(("variable", "below"), [("MMAEMU_CACHE_DIR", "x"), ("XDG_CACHE_HOME", "x/mmaemu")])
def test_a_tilde_means_the_home_folder(variable, below, tmp_path, monkeypatch):
    monkeypatch.delenv("MMAEMU_CACHE_DIR", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv(variable, "~/x")
    assert cache.cache_folder() == tmp_path / below
