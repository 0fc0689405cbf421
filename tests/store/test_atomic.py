import errno
import os
import stat

import pytest

from diloco_sparse.store import replacing


def write_file(path):
    path.write_text("new")


def write_folder(path):
    (path / "inner").mkdir(parents=True)
    (path / "inner" / "file").write_text("new")


def test_a_file_is_replaced_only_at_the_end(tmp_path):
    path = tmp_path / "result"
    path.write_text("old")
    with replacing(path) as partial:
        write_file(partial)
        assert path.read_text() == "old"
    assert path.read_text() == "new"
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("write", [write_file, write_folder])
def test_a_failed_write_leaves_nothing(tmp_path, write):
    with pytest.raises(KeyboardInterrupt), replacing(tmp_path / "result") as partial:
        write(partial)
        raise KeyboardInterrupt
    assert not list(tmp_path.iterdir())


def test_what_a_killed_writer_left_is_removed_by_the_next(tmp_path):
    path = tmp_path / "result[1]"
    never_ended = replacing(path)
    write_folder(never_ended.__enter__())
    with replacing(path) as partial:
        write_folder(partial)
    assert list(tmp_path.iterdir()) == [path]
    assert (path / "inner" / "file").read_text() == "new"


def test_writers_that_share_a_path_leave_each_other_alone(tmp_path):
    with replacing(tmp_path / "result", sole_writer=False) as first:
        first.write_text("first")
        with replacing(tmp_path / "result", sole_writer=False) as second:
            second.write_text("second")
    assert (tmp_path / "result").read_text() == "first"


def test_writers_that_share_a_path_remove_an_old_leftover(tmp_path):
    (leftover := tmp_path / ".result.partial-0").touch()
    os.utime(leftover, (0, 0))
    with replacing(tmp_path / "result", sole_writer=False) as partial:
        write_file(partial)
    assert not leftover.exists()


def test_a_mount_that_cannot_flush_folders_is_written_to(tmp_path, monkeypatch):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(os, "fsync", fsync)
    with replacing(tmp_path / "result") as partial:
        write_folder(partial)
    assert (tmp_path / "result" / "inner" / "file").read_text() == "new"
