"""Reading and writing files, with the system's complaints turned into `Error`."""

import mmap
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeAlias

from pocketgraph.schema import limits
from pocketgraph.schema.errors import Error, quoted, require

PathLike: TypeAlias = str | os.PathLike[str]


@contextmanager
def reading(path: PathLike) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Error(f"cannot read {quoted(path)}: {error.strerror or error}; check the path") from error


def read_bytes(path: PathLike) -> bytes:
    with reading(path):
        limits.FILE_BYTES.check(os.stat(path).st_size, quoted(path))
        return Path(path).read_bytes()


def mapped(path: PathLike) -> memoryview:
    """The file must not be changed in place while this is in use. Replacing it, as `replacing` does, is safe."""
    with reading(path), open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        limits.FILE_BYTES.check(size, f"{quoted(path)}: it")
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if size else b"")


def read_text(path: PathLike) -> str:
    """A text file that a user typed: UTF-8, with or without a byte-order mark, and any line ending."""
    with reading(path):
        try:
            return Path(path).read_text(encoding="utf-8-sig")
        except UnicodeDecodeError as error:
            raise Error(f"{quoted(path)} is not UTF-8 text (at byte {error.start}); save it as UTF-8") from error


def check_destination(path: PathLike, *sources: PathLike, may_be_folder: bool = False) -> None:
    """Refuse an output that is sure to go wrong, so that long work can find out first."""
    subject, folder = f"cannot write {quoted(path)}", Path(path).parent
    for source in sources:
        same = os.path.exists(path) and os.path.exists(source) and os.path.samefile(path, source)
        require(not same, f"{subject}: it is the source; choose another name")
    require(os.path.isdir(folder), f"{subject}: there is no folder {quoted(folder)}; make it first")
    require(os.access(folder, os.W_OK), f"{subject}: its folder is not writable; choose another")
    require(may_be_folder or not os.path.isdir(path), f"{subject}: it is a folder; give a file's name")


class _Terminated(BaseException):
    """Its one argument is the signal."""


@contextmanager
def unwinding_on_signals() -> Iterator[None]:
    """Let `finally` blocks run before SIGTERM or SIGHUP ends the process, so that no scratch folder stays behind.

    A signal that the program handles or ignores is left alone. Python gives signals only to the main thread.
    """
    import signal
    import threading

    def unwind(number: int, frame: object) -> None:
        raise _Terminated(number)

    numbers = (signal.SIGTERM, signal.SIGHUP) if threading.current_thread() is threading.main_thread() else ()
    taken = [number for number in numbers if signal.getsignal(number) is signal.SIG_DFL]
    try:
        for number in taken:
            signal.signal(number, unwind)
        yield
    except _Terminated as terminated:
        if (number := terminated.args[0]) in taken:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        raise
    finally:
        for number in taken:
            signal.signal(number, signal.SIG_DFL)


@contextmanager
def scratch_folder(parent: PathLike | None = None) -> Iterator[Path]:
    """A folder that is removed afterwards, also on an error, Ctrl-C or SIGTERM."""
    from tempfile import TemporaryDirectory

    with unwinding_on_signals(), TemporaryDirectory("", ".pocketgraph-", parent, ignore_cleanup_errors=True) as name:
        yield Path(name)


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path. The file or folder written there takes the place of `path` whole, or not at all."""
    target = Path(os.path.realpath(path))
    try:
        if target.exists() and not (target.is_file() or target.is_dir()):
            raise OSError("it is a device or a pipe")
        with scratch_folder(target.parent) as scratch:
            staged = scratch / target.name
            yield staged
            if staged.is_dir() and target.is_dir():
                _swap_folders(staged, target, scratch / f"old-{target.name}")
            else:
                os.replace(staged, target)
    except OSError as error:
        raise Error(f"cannot write {quoted(path)}: {error.strerror or error}; choose another place") from error


def _swap_folders(new: Path, target: Path, aside: Path) -> None:
    try:
        os.rename(target, aside)
        os.rename(new, target)
    finally:
        if not target.exists():
            os.rename(aside, target)


def write_bytes(path: PathLike, content: bytes | Iterable[bytes | memoryview]) -> None:
    with replacing(path) as staged, open(staged, "wb") as file:
        file.writelines([content] if isinstance(content, bytes) else content)
        file.flush()
        os.fsync(file.fileno())
