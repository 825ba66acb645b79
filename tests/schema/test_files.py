import errno
import os
import signal
import subprocess
import sys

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


TERMINATED = """
import signal, sys
from pocketgraph.schema import files
with files.scratch_folder(sys.argv[1]), files.replacing(sys.argv[1] + "/model") as staged:
    staged.write_bytes(b"half")
    signal.raise_signal(int(sys.argv[2]))
"""


def test_a_terminated_write_leaves_the_old_file_and_still_ends_by_its_signal(tmp_path):
    (tmp_path / "model").write_bytes(b"old")
    done = subprocess.run([sys.executable, "-c", TERMINATED, tmp_path, f"{signal.SIGTERM:d}"], capture_output=True)
    assert (done.returncode, done.stderr) == (-signal.SIGTERM, b"")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"model": b"old"}


@pytest.mark.parametrize("handler", [signal.SIG_DFL, signal.SIG_IGN, print])
def test_a_write_leaves_the_programs_signal_handler_as_it_was(tmp_path, handler):
    before = signal.signal(signal.SIGTERM, handler)
    files.write_bytes(tmp_path / "model", b"new")
    assert signal.signal(signal.SIGTERM, before) is handler
