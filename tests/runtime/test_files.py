"""A file is replaced whole, or left as it was."""

import os

import numpy as np
import pytest

from mmaemu.conformance import Record
from mmaemu.library import SplitTable
from mmaemu.runtime.files import written_whole
from tests.support import DATA
from tests.support.limits import file_size_limit


@pytest.fixture
def old(tmp_path):
    (tmp_path / "old").write_text("mine")
    return tmp_path / "old"


def save_array(path):
    with written_whole(path) as file:
        np.save(file, np.ones(100))


SAVERS = {
    "array": lambda: save_array,
    "record": lambda: Record.load(DATA / "records" / "h100-v1.npz").save,
    "split table": lambda: SplitTable.load(DATA / "library" / "split_table_v1.npz").save,
}


@pytest.mark.parametrize("kind", SAVERS)
def test_a_disk_that_fills_at_any_point_loses_nothing(kind, old):
    save = SAVERS[kind]()
    save(whole := old.with_name("whole"))
    for room in 0, 200, whole.stat().st_size - 1:
        with file_size_limit(room), pytest.raises(OSError, match="nothing was written"):
            save(old)
        assert old.read_text() == "mine"
    assert sorted(old.parent.iterdir()) == [old, whole]


def test_a_failure_that_shows_only_on_syncing_loses_nothing(old, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        save_array(old)
    assert old.read_text() == "mine"


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_a_replaced_file_keeps_its_permissions_and_its_links(mode, old):
    old.chmod(mode)
    (link := old.with_name("link")).symlink_to(old)
    save_array(link)
    assert (link.is_symlink(), old.stat().st_mode & 0o777, np.load(old).sum()) == (True, mode, 100)


def test_a_read_only_file_is_not_replaced(old, monkeypatch):
    monkeypatch.setattr(os, "access", lambda path, mode: path != old)  # root may write anything
    with pytest.raises(ValueError, match="it is read-only"):
        save_array(old)
