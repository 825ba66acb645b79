"""Errors that point at the user's own line."""

import sys
from pathlib import Path
from types import FrameType

from pocketgraph.schema.errors import Error, printable


def user_error(message: str) -> Error:
    """It begins with the innermost line that is running outside pocketgraph and NumPy, as `file.py:12`."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in ("pocketgraph", "numpy", "contextlib"):
            return Error(f"{printable(Path(frame.f_code.co_filename).name)}:{frame.f_lineno}: {message}")
        frame = frame.f_back
    return Error(f"the model: {message}")


def escaped() -> Error:
    return user_error(
        "this tensor was made while a function or a branch was captured, and has no value outside it; "
        "return it, or keep state in a tensor that exists beforehand"
    )
