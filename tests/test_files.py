import errno
import os

import pytest

from gradlint import files
from gradlint.errors import InputError


def test_a_full_disk_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    path = tmp_path / "report.json"
    files.write(path, "old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(InputError, match="cannot write it: No space left"):
        files.write(path, "new")
    assert path.read_text() == "old" and list(tmp_path.iterdir()) == [path]


@pytest.mark.posix
def test_a_write_keeps_links_and_permissions(tmp_path):
    target, link = tmp_path / "target", tmp_path / "link"
    target.touch(0o600)
    link.symlink_to(target)
    files.write(link, "é")
    assert link.is_symlink() and target.read_bytes() == "é".encode() and target.stat().st_mode & 0o777 == 0o600


def test_a_read_is_bounded(tmp_path):
    path = tmp_path / "large"
    path.write_bytes(bytes(2049))
    assert len(files.read(path, 2049)) == 2049
    with pytest.raises(InputError, match="larger than the limit of 2 KiB"):
        files.read(path, 2048)


@pytest.mark.parametrize("name", ["absent", "."])
def test_what_cannot_be_read_is_named(tmp_path, name):
    with pytest.raises(InputError, match="cannot read it"):
        files.read(tmp_path / name, 10)
