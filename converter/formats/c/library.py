"""The interpreter's own kernels as one text. All are static, so the compiler drops those that no call needs."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from pocketgraph.delegates.cpu.library import NATIVE

_INCLUDE = '#include "'


def _lines(path: Path, kernel_files: list[Path], seen: set[Path]) -> Iterator[str]:
    """A file with those that it includes in their places, each once. `all.h` stands for the files of the kernels."""
    if path.name == "all.h":
        for file in kernel_files:
            yield from _lines(file, kernel_files, seen)
    elif path not in seen:
        seen.add(path)
        for line in path.read_text().splitlines(keepends=True):
            if line.startswith(_INCLUDE):
                yield from _lines((path.parent / line.split('"')[1]).resolve(), kernel_files, seen)
            else:
                yield line


def kernel_source(instruction_set: str, files: Iterable[str]) -> str:
    """These files of `kernels/`, as `sets/` compiles them, but without the set's table."""
    paths = [NATIVE / "kernels" / f"{name}.h" for name in sorted(files)]
    return "\n#define PG_WITHOUT_TABLES\n" + "".join(_lines(NATIVE / "sets" / f"{instruction_set}.c", paths, set()))


def all_names() -> frozenset[str]:
    """Every word that the text of any model's kernels may hold."""
    return frozenset(re.findall(r"\w+", "".join(path.read_text() for path in NATIVE.glob("[ik]*/*.h"))))
