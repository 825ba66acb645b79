"""Which files of a folder are samples, and in what order. Those that are left out are named."""

import re
import warnings
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from pocketgraph.runtime.data import array_files
from pocketgraph.schema.errors import Notice, listed, quoted, require
from pocketgraph.schema.files import reading

IMAGE_SUFFIXES = ".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"
"""A file with one of these must be readable. One with any other name is a picture if its contents are."""

_CLUTTER = "._*", ".DS_Store", "__MACOSX", "Thumbs.db", "desktop.ini"
"""What file managers leave behind, which is not worth a warning."""

_MOST_NAMED = 10


def sample_files(path: Path, is_stream: bool) -> list[Path]:
    """The file itself, or the pictures and arrays anywhere under a folder, in order of name.

    In a stream, whose model carries state from one sample to the next, `frame2` comes before `frame10`.
    """
    if not path.is_dir():
        advice = "give a picture, a .npy or .npz file, or a folder of them"
        require(path.exists(), f"{quoted(path)} does not exist; {advice}")
        return [path]
    found, left_out = [], []
    for file in _walk(path):
        if _is_sample(file):
            found.append(file)
        else:
            left_out.append(file.relative_to(path))
    if left_out:
        message = f"in {quoted(path)}, these are left out, being hidden, or neither arrays nor readable pictures"
        warnings.warn(f"{message}: {listed(left_out, _MOST_NAMED)}", Notice, stacklevel=2)
    return sorted(found, key=_by_numbers) if is_stream else found


def check_stream_order(paths: Sequence[Path]) -> None:
    """Files that are listed one by one keep their order, but a shell's `*` puts `frame10` before `frame2`."""
    if sorted(paths, key=str) == paths != sorted(paths, key=_by_numbers):
        message = "the model carries state from file to file, and the files are not in the order of their numbers"
        warnings.warn(f"{message}; give their folder to have that order", Notice, stacklevel=2)


def _walk(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Links are followed. A hidden folder, or a link back to one `above`, is given as it is, and not entered."""
    with reading(folder):
        above, entries = above | {folder.resolve()}, sorted(folder.iterdir())
        for entry in entries:
            if any(fnmatchcase(entry.name, glob) for glob in _CLUTTER):
                continue
            if entry.is_dir() and not entry.name.startswith(".") and entry.resolve() not in above:
                yield from _walk(entry, above)
            else:
                yield entry


def _is_sample(path: Path) -> bool:
    if path.name.startswith(".") or not path.is_file():
        return False
    if path.suffix.lower() in IMAGE_SUFFIXES + array_files.SUFFIXES:
        return True
    from pocketgraph.runtime.data.images import is_picture  # A folder of arrays needs no Pillow.

    return is_picture(path)


def _by_numbers(path: Path) -> list[list[str | int]]:
    pieces = (re.split(r"(\d+)", part) for part in path.parts)
    return [[int(piece) if i % 2 else piece for i, piece in enumerate(part)] for part in pieces]
