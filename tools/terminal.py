"""Everything that commands print. Text from a model passes through `printable`, and is never read as markup."""

import io
import json
import math
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

from pocketgraph.schema.errors import printable

T = TypeVar("T")

_NAME_WIDTH = 64
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def prepare() -> None:
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # A label may be in a script that the terminal lacks.


def say(kind: str, message: str) -> None:
    """One line on standard error."""
    print(f"{kind}: {printable(' '.join(message.splitlines()))}", file=sys.stderr)


class WarningPrinter:
    """For `warnings.showwarning`: each different warning once, as one line."""

    def __init__(self) -> None:
        self._seen: set[str] = set()

    def __call__(self, message: Warning | str, category: type[Warning], *place: Any, **more: Any) -> None:
        if str(message) not in self._seen:
            self._seen.add(str(message))
            say("WARNING" if getattr(category, "prominent", False) else "warning", str(message))


def line(text: str = "") -> None:
    print(printable(text))


def stream(text: str) -> None:
    """A piece of what a model says. Lines, tabs and joined emoji stay, and nothing can drive the terminal."""
    print(_CONTROLS.sub(lambda found: printable(found[0]), text), end="", flush=True)


def fields(rows: Iterable[tuple[str, str]]) -> None:
    rows = list(rows)
    width = max(len(name) for name, _ in rows)
    for name, text in rows:
        line(f"  {name:{width}}  {text}")


def table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A header that starts with `>` marks a column of numbers."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    shown = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for header in headers:
        shown.add_column(header.lstrip(">"), justify="right" if header.startswith(">") else "left", overflow="fold")
    for row in rows:
        shown.add_row(*(Text(printable(str(cell))) for cell in row))
    console = Console(width=None if sys.stdout.isatty() else 1000, highlight=False)  # A pipe gets whole lines.
    with console.capture() as captured:
        console.print(shown)
    print("\n".join(text.rstrip() for text in captured.get().splitlines()))


def progress(items: Iterable[T], description: str, total: int) -> Iterator[T]:
    """A bar on a terminal. Elsewhere, one line once a step has proved long."""
    if sys.stderr.isatty():
        from rich.console import Console
        from rich.markup import escape
        from rich.progress import track

        yield from track(items, escape(printable(description)), total, console=Console(stderr=True), transient=True)
        return
    import time

    deadline = time.monotonic() + 2
    for item in items:
        if time.monotonic() > deadline:
            print(f"{printable(description)}...", file=sys.stderr)
            deadline = math.inf
        yield item


def print_json(result: Any) -> None:
    print(json.dumps(_finite(result), indent=2))


def _finite(value: Any) -> Any:
    """JSON has no infinity or NaN, so they become null."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def elided(name: str) -> str:
    """For a table's column of names: TFLite's converter joins those of fused layers into hundreds of characters."""
    half = _NAME_WIDTH // 2 - 1
    return name if len(name) <= _NAME_WIDTH else f"{name[:half]}...{name[1 - half :]}"


def size(count: float) -> str:
    for unit, scale in ("GB", 1e9), ("MB", 1e6), ("kB", 1e3):
        if count >= scale:
            return f"{count / scale:.{3 if count < 999.5 * scale else 4}g} {unit}"
    return f"{count:.0f} bytes"
