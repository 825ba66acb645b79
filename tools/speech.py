"""`run` for a speech model and its recordings."""

import math
from argparse import Namespace

from pocketgraph.language import sound
from pocketgraph.language.transcriber import Transcriber
from pocketgraph.runtime.interpreter import Interpreter
from pocketgraph.schema.errors import require
from pocketgraph.tools import terminal

_SECONDS_IN_A_STEP = 25
"""About how far one window takes the transcript."""


def transcribe(arguments: Namespace) -> int:
    """A line for each recording."""
    plain = not (arguments.output or arguments.entry or arguments.text)
    require(plain, "a transcript goes to standard output; leave out -o, --entry and --text")
    transcriber, results = Transcriber(Interpreter(arguments.model, arguments.delegate, arguments.threads)), []
    for path in arguments.data:
        steps = math.ceil(sound.seconds(path) / _SECONDS_IN_A_STEP)
        text = "".join(terminal.progress(transcriber._windows(path, arguments.language), "Transcribing", steps)).strip()
        results.append({"input": path, "text": text})
        if not arguments.json:
            terminal.stream(f"{text}\n")
    if arguments.json:
        terminal.print_json({"samples": results})
    return 0
