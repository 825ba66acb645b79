"""The interpreter's own kernels as one text, cut down to the definitions that a model needs.

The headers are not parsed as C. It is enough that each definition starts in the first column and indents its other
lines. What defines nothing that can be told from its text, such as a macro's call or an `#if`, is always kept.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from pocketgraph.delegates.cpu.abi import KERNELS, NATIVE

_NOT_CODE = re.compile(r'/\*.*?\*/|"(?:\\.|[^"\\\n])*"', re.DOTALL)
_GUARD = re.compile(r"#ifndef (PG_\w+_H)\n#define \1\n(.*)#endif\s*\Z", re.DOTALL)
_INCLUDE = re.compile(r'#include "(.+)"')
_EMPTY_CONDITION = re.compile(r"^(/\*.*\*/\n)?#if.*\n+(#el.*\n+)*#endif\n", re.MULTILINE)
_NAMED = (
    r"#define (\w+)",
    r"PG_KERNEL\((\w+)\)",
    r"typedef [^{]*?\(\*(\w+)\)",
    r"typedef .*?(\w+)(?: __attribute__\(\(.*\)\))?;\s*\Z",
    r"(?:static|extern|const|PG_INLINE|PG_SHARED|pg_\w+) [^(\[=;]*?(\w+) *[(\[=;]",
)


@dataclass(frozen=True, eq=False)
class _Definition:
    text: str
    names: frozenset[str]
    uses: frozenset[str]
    pasted: tuple[str, ...]
    """Starts of names that a macro completes with `##`."""

    @staticmethod
    def of(text: str) -> _Definition:
        code = _without_text(text).strip()
        names = next((found.groups() for pattern in _NAMED if (found := re.match(pattern, code, re.DOTALL))), ())
        if code.startswith(("enum", "typedef enum")):
            names += tuple(re.findall(r"[{,]\s*(\w+)", code))
        return _Definition(text, frozenset(names), identifiers(code), tuple(re.findall(r"(\w+_)##", code)))


def _without_text(source: str) -> str:
    """Comments and strings as blanks, line for line."""
    return _NOT_CODE.sub(lambda found: re.sub(r"[^\n]", " ", found[0]), source)


def identifiers(source: str) -> frozenset[str]:
    """Those of the code, less the members of structs."""
    return frozenset(re.findall(r"(?<![\w.])(?<!->)[A-Za-z_]\w*", _without_text(source)))


def _split(source: str) -> Iterator[str]:
    """Top-level definitions and directives, each with the comment and the blank lines before it."""
    pending, started, depth, continued = "", False, 0, False
    for line, code in zip(source.splitlines(True), _without_text(source).splitlines(True), strict=True):
        if started and not depth and not continued and not line.startswith(" "):
            yield pending
            pending, started = "", False
        pending, started = pending + line, started or bool(code.strip())
        depth += sum(map(code.count, "{(")) - sum(map(code.count, "})"))
        continued = line.endswith("\\\n")
    yield pending


def _read(path: Path, kernel_files: list[Path], seen: set[Path]) -> Iterator[_Definition]:
    """A file with those that it includes in their places, each once. `all.h` stands for the files of the kernels."""
    if path.name == "all.h":
        for file in kernel_files:
            yield from _read(file, kernel_files, seen)
    elif path not in seen:
        seen.add(path)
        for text in _split("\n" + _GUARD.sub(r"\2", path.read_text())):
            if included := _INCLUDE.search(text):
                yield from _read((path.parent / included[1]).resolve(), kernel_files, seen)
            else:
                yield _Definition.of(text)


def kernel_source(instruction_set: str, kernels: Iterable[str], wanted: Iterable[str]) -> str:
    """The `wanted` names and all that they need, from the files of these kernels as `sets/` compiles them."""
    files = sorted({KERNELS[kernel].source.resolve() for kernel in kernels})
    definitions = list(_read((NATIVE / "sets" / f"{instruction_set}.c").resolve(), files, set()))
    kept: set[_Definition] = set()
    used, pasted = set(wanted), tuple[str, ...]()
    while found := [
        each
        for each in definitions
        if each not in kept and (not each.names or any(name in used or name.startswith(pasted) for name in each.names))
    ]:
        kept.update(found)
        used.update(*(each.uses for each in found))
        pasted += tuple(start for each in found for start in each.pasted)
    source, emptied = "".join(each.text for each in definitions if each in kept), 1
    while emptied:
        source, emptied = _EMPTY_CONDITION.subn("", source)
    return re.sub(r"\n{3,}", "\n\n", source)


def all_names() -> frozenset[str]:
    """Every identifier that the text of any model's kernels may hold."""
    return identifiers("".join(path.read_text() for path in NATIVE.rglob("*.h")))
