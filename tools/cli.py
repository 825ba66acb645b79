"""The entry points. Results go to standard output, and progress, warnings and errors to standard error."""

import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module

from pocketgraph.schema.errors import BudgetError, Error, Notice
from pocketgraph.tools import arguments, terminal

FAILED, BAD_INPUT, INTERRUPTED, PIPE_CLOSED, TERMINATED = 1, 2, 130, 141, 143


class _Terminated(KeyboardInterrupt):
    pass


@contextmanager
def _unwinding_on_sigterm() -> Iterator[None]:
    """As Ctrl-C does, so that Python exits in order, and removes other packages' scratch folders as well as ours."""

    def unwind(number: int, frame: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A second one must not cut the cleaning short.
        raise _Terminated

    ours = threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    if ours:
        signal.signal(signal.SIGTERM, unwind)
    try:
        yield
    finally:
        if ours:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


def main(argv: Sequence[str] | None = None) -> int:
    debugging = bool(os.environ.get("POCKETGRAPH_DEBUG"))
    terminal.prepare()
    try:
        with _unwinding_on_sigterm(), warnings.catch_warnings():
            if not debugging:
                warnings.simplefilter("ignore")  # Other packages' deprecations are nothing that the user can act on.
            warnings.simplefilter("always", Notice)
            warnings.showwarning = terminal.WarningPrinter()
            parsed = arguments.parser().parse_args(argv)
            parsed.words = list(sys.argv[1:] if argv is None else argv)
            status: int = import_module(f"pocketgraph.tools.commands.{parsed.command}").run(parsed)
            sys.stdout.flush()
            return status
    except KeyboardInterrupt as interruption:
        terminal.say("error", "interrupted")
        return TERMINATED if isinstance(interruption, _Terminated) else INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more as it exits.
        return PIPE_CLOSED
    except Exception as error:
        if debugging:
            raise
        terminal.say("error", _explained(error))
        return FAILED if isinstance(error, BudgetError) else BAD_INPUT


def convert() -> int:
    return main(["convert", *sys.argv[1:]])


def _explained(error: Exception) -> str:
    if isinstance(error, Error | OSError):
        return str(error)
    if isinstance(error, MemoryError):
        return "there is not enough memory; use smaller inputs or fewer samples"
    return f"pocketgraph failed ({type(error).__name__}: {error}); please report it, run with POCKETGRAPH_DEBUG=1"
