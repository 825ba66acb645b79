"""Running the user's Python: a `.py` model, and what it defines."""

import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from types import ModuleType

from pocketgraph.schema import files
from pocketgraph.schema.errors import Error


@contextmanager
def user_code(path: Path) -> Iterator[None]:
    """Inside, the file's folder is importable, what it prints is a note, and its failure is one line with its place."""
    sys.path.insert(0, folder := str(path.resolve().parent))
    arguments, sys.argv = sys.argv, [str(path)]  # A script that parses flags of its own gets their defaults.
    try:
        with redirect_stdout(sys.stderr):
            yield
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        if isinstance(error, SyntaxError) and error.filename == str(path):
            raise Error(f"line {error.lineno}: {error.msg}") from error
        if not lines:
            raise
        kind = "" if isinstance(error, Error | SystemExit) else f"{type(error).__name__}: "
        raise Error(f"line {lines[-1]}: {kind}{error}") from error
    finally:
        sys.path.remove(folder)
        sys.argv = arguments


def run_file(path: Path) -> ModuleType:
    """The file as a module. Its name is not `__main__`, so a script's own main part does not run."""
    source = files.read_bytes(path)
    module = ModuleType(f"_pocketgraph_source_{path.stem}")
    module.__file__ = str(path.resolve())
    sys.modules[module.__name__] = module  # Dataclasses and torch.export look a class's module up here.
    with user_code(path):
        try:
            code = compile(source, str(path), "exec", dont_inherit=True)
        except ValueError as error:
            raise Error(f"it is not Python source ({error})") from error
        exec(code, vars(module))
    return module
