import sys
from argparse import Namespace
from collections.abc import Iterator

from pocketgraph.language.chat import Message
from pocketgraph.language.generator import ContextFull, TextGenerator
from pocketgraph.runtime.interpreter import Interpreter
from pocketgraph.schema.errors import located, quoted, require
from pocketgraph.tools import terminal

_SAMPLING = "max_tokens", "temperature", "top_k", "top_p", "seed"


def run(arguments: Namespace) -> int:
    interpreter = Interpreter(arguments.model, arguments.delegate, arguments.threads)
    with located(quoted(arguments.model)):
        generator = TextGenerator(interpreter)
    sampling = {key: getattr(arguments, key) for key in _SAMPLING if getattr(arguments, key) is not None}
    is_raw = arguments.raw or not generator._can_chat
    require(not is_raw or arguments.system is None, "without a chat template there is no system message; leave it out")
    generator.complete(" ", **sampling)  # A bad flag is refused before anyone types.
    if is_raw and not arguments.raw:
        terminal.say("note", "the model has no chat template, so it continues the prompt as it is")
    history: list[Message] = [] if arguments.system is None else [{"role": "system", "content": arguments.system}]
    opening, is_typed = len(history), arguments.prompt is None and sys.stdin.isatty()
    answers = []
    for prompt in _turns(is_typed) if arguments.prompt is None else [arguments.prompt]:
        question, pieces = {"role": "user", "content": prompt}, list[str]()
        try:
            text = (
                generator.complete(prompt, **sampling) if is_raw else generator.chat([*history, question], **sampling)
            )
            _show(text, pieces, arguments.json)
        except KeyboardInterrupt as interruption:
            if arguments.prompt is not None or type(interruption) is not KeyboardInterrupt:  # SIGTERM has its own.
                raise
        except ContextFull as full:
            if is_typed:
                terminal.say("note", f"{full}. This chat is forgotten, and a new one begins")
                del history[opening:]
                continue
            if arguments.prompt is None or not pieces:
                raise
            terminal.say("warning", f"the text is cut short: {full}")
        answers.append("".join(pieces))
        history += question, {"role": "assistant", "content": answers[-1]}
    if arguments.json:
        terminal.print_json({"answers": answers})
    return 0


def _turns(is_typed: bool) -> Iterator[str]:
    if is_typed:
        terminal.say("note", "Ctrl-C stops an answer, and Ctrl-D ends the chat")
    while True:
        if is_typed:
            print("> ", end="", file=sys.stderr, flush=True)
        line = sys.stdin.readline()
        if not line:
            return
        if line.strip():
            yield line.rstrip("\r\n")


def _show(text: Iterator[str], pieces: list[str], is_silent: bool) -> None:
    """`pieces` keeps what has come, however the text ends."""
    try:
        for piece in text:
            pieces.append(piece)
            if not is_silent:
                terminal.stream(piece)
    finally:
        if not is_silent and (pieces or sys.exception() is None):
            terminal.stream("\n")
