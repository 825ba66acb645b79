"""A program for chat.py: it reads a template and conversations as JSON, and prints the texts that they give."""

import json
import resource
import sys
from typing import Any, NoReturn

_MOST_MEMORY, _MOST_SECONDS, _MOST_CHARACTERS = 1 << 30, 10, 1 << 16


def _raise_exception(message: str) -> NoReturn:
    raise ValueError(message)


def _render(request: dict[str, Any]) -> list[str]:
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    resource.setrlimit(resource.RLIMIT_CPU, (_MOST_SECONDS, _MOST_SECONDS))
    if sys.platform == "linux":  # macOS refuses this limit.
        resource.setrlimit(resource.RLIMIT_AS, (_MOST_MEMORY, _MOST_MEMORY))
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    template = sandbox.from_string(request["template"], {**request["tokens"], "raise_exception": _raise_exception})
    texts: list[str] = []
    for messages in request["conversations"]:
        try:
            texts.append(template.render(messages=messages, add_generation_prompt=True))
        except ValueError:
            if not texts:
                raise
            texts.append("")
        if len(texts[-1].encode()) > _MOST_CHARACTERS:
            raise ValueError("it gives too long a text")
    return texts


if __name__ == "__main__":
    try:
        print(json.dumps(_render(json.load(sys.stdin))))
    except Exception as error:  # A template may fail in any way.
        sys.exit(str(error).partition("\n")[0][:160] or type(error).__name__)
