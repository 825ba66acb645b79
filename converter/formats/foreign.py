"""Calling PyTorch and coremltools, which raise anything, and print whole graphs and progress bars as they work."""

import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr

from pocketgraph.schema.errors import Error, printable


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
        reason = [*str(error).strip().splitlines(), type(error).__name__][0][:300].rstrip(".")
        raise Error(f"{failure} ({printable(reason)}); {way_out}") from error
