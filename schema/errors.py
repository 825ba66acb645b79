"""The one exception that bad input raises, and helpers that keep its message to one safe line."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class Error(Exception):
    """Bad input. The message says what is wrong, where, and what to do."""


class BudgetError(Error):
    """The input was sound, but the result falls short of what was asked. Commands exit with status 1, not 2."""


class Notice(UserWarning):
    """Something that the user should know, though the result is right: a fall-back, or doubtful samples."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise Error(message)


@contextmanager
def located(place: str) -> Iterator[None]:
    """Start the message of any `Error` raised inside with the file, node or tensor that it concerns."""
    try:
        yield
    except Error as error:
        error.args = (f"{place}: {error}",)
        raise


def printable(text: str) -> str:
    """`text` with control characters spelled out, so that a name from a model cannot drive a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def quoted(name: object) -> str:
    return f'"{printable(str(name))}"'


def listed(names: Iterable[object], most: int) -> str:
    """The first `most` distinct names, quoted, and how many more there are."""
    distinct = list(dict.fromkeys(names))
    return ", ".join(map(quoted, distinct[:most])) + f" and {len(distinct) - most} more" * (len(distinct) > most)
