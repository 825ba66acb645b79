import errno
import os

import pytest

from pocketgraph.schema import files
from pocketgraph.schema.errors import Error


@pytest.mark.parametrize(
    ("failure", "raised"),
    [(OSError(errno.ENOSPC, "No space left on device"), Error), (KeyboardInterrupt(), KeyboardInterrupt)],
)
def test_a_write_that_fails_midway_leaves_the_old_file_and_nothing_else(tmp_path, failure, raised):
    def pieces():
        yield b"half"
        raise failure

    (tmp_path / "model").write_bytes(b"old")
    with pytest.raises(raised):
        files.write_bytes(tmp_path / "model", pieces())
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"model": b"old"}


def test_a_write_goes_through_a_link_and_never_replaces_a_pipe(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "real")
    files.write_bytes(tmp_path / "link", b"new")
    assert (tmp_path / "real").read_bytes() == b"new"
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(Error, match="a device or a pipe"):
        files.write_bytes(tmp_path / "pipe", b"new")


def test_a_folder_is_replaced_whole(tmp_path):
    (tmp_path / "package" / "stale").mkdir(parents=True)
    with files.replacing(tmp_path / "package") as staged:
        (staged / "fresh").mkdir(parents=True)
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["fresh", "package"]
