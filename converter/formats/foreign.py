"""Calling PyTorch and coremltools, which raise anything, and print whole graphs and progress bars as they work."""

import io
import logging
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr

from pocketgraph.schema.errors import Error, printable

_LONGEST_REASON = 240


@contextmanager
def quietly() -> Iterator[None]:
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)


@contextmanager
def delegated(failure: str, way_out: str) -> Iterator[None]:
    """Work quietly, and make one line of whatever is raised. The cause stays attached to it."""
    try:
        with quietly():
            yield
    except (Error, MemoryError):
        raise
    except Exception as error:
        raise Error(f"{failure} ({reason(error)}); {way_out}") from error


def one_line(error: Exception) -> str:
    """All of another tool's message."""
    return printable(" ".join(str(error).split()))


def reason(error: Exception) -> str:
    """The first sentence of another tool's message, whole. Where there is no short one, the kind of error stands in."""
    sentence = re.split(r"(?<!\be\.g)(?<!\bi\.e)[.!](?:\s|$)|\n\s*\n", str(error).strip(), maxsplit=1)[0]
    sentence = " ".join(sentence.split())
    is_whole = 0 < len(sentence) <= _LONGEST_REASON and not sentence.endswith(":")
    return printable(sentence) if is_whole else type(error).__name__
