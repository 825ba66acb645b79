"""Runs code that may crash or hang, such as a driver's, in a child process that reports as it goes."""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

_MARK = "pocketgraph-report "  # Drivers and plug-ins print to standard output too.


def report(**fields: object) -> None:
    """In the child."""
    print(f"\n{_MARK}{json.dumps(fields)}", flush=True)


def run(module: str, arguments: Sequence[str], seconds: int, **variables: str) -> tuple[list[dict[str, Any]], str]:
    """What `module` reported; and, if it did not end well, words for how it did, such as "crashed (Killed)"."""
    command = [sys.executable, "-P", "-m", module, *arguments]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))} | variables
    try:
        done = subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, timeout=seconds)
        output, failure = done.stdout, _failure(done)
    except subprocess.TimeoutExpired as error:
        output, failure = error.stdout or b"", f"did not answer in {seconds} s"
    except OSError as error:
        output, failure = b"", f"could not be tried, since Python did not start: {error.strerror}"
    lines = output.decode(errors="replace").splitlines()
    return [json.loads(line.removeprefix(_MARK)) for line in lines if line.startswith(_MARK)], failure


def _failure(done: subprocess.CompletedProcess[bytes]) -> str:
    if done.returncode < 0:
        return f"crashed ({signal.strsignal(-done.returncode)})"
    last_words = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    return f"failed ({last_words or f'exit status {done.returncode}'})" if done.returncode else ""
