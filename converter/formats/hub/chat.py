"""From a chat template to the fixed texts that stand between turns, so that a phone needs no template engine.

A template is a program from the hub. It runs in jinja2's sandbox, and in a process of its own with limits on time and
memory, which the sandbox does not set.
"""

import json
import string
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from pocketgraph.converter.formats.hub.repository import Repository
from pocketgraph.language.chat import ChatFormat, Message
from pocketgraph.schema import files
from pocketgraph.schema.errors import Error, printable, require
from pocketgraph.schema.extras import import_extra

_SECONDS = 20
_MARK = "QZXWORDS"
_PADDED = f" {_MARK}\n"


def _conversation(roles: str, content: str = _MARK) -> list[Message]:
    return [{"role": role, "content": content} for role in roles.split()]


def chat_format(repository: Repository) -> ChatFormat | None:
    """None if the model has no template. `Error` says why its template cannot be stored."""
    settings, path = repository.json("tokenizer_config.json"), repository.find("chat_template.jinja")
    template = files.read_text(path) if path else settings.get("chat_template")
    if isinstance(template, list):
        named = (each for each in template if isinstance(each, dict) and each.get("name") == "default")
        template = next(named, {}).get("template")
    if not template:
        return None
    tokens = {key: token.get("content") if isinstance(token, dict) else token for key, token in settings.items()}
    tokens = {key: token for key, token in tokens.items() if key.endswith("_token") and isinstance(token, str)}

    short, system = _conversation("user assistant user"), _conversation("system user")
    trials = [
        _conversation("user", _PADDED),
        _conversation("user assistant user assistant user", _PADDED),
        _conversation("system user assistant user", _PADDED),
    ]
    short_text, system_text, *trial_texts = _render(template, tokens, [short, system, *trials])
    unfit = "its chat template does not put fixed texts between the turns"
    require(short_text.count(_MARK) == 3, unfit)
    to_user, to_past_answer, answer_to_user, to_answer = short_text.split(_MARK)
    if system_text.count(_MARK) == 2:
        to_system, system_to_user, _ = system_text.split(_MARK)
    else:  # The model knows no system turn, so such a message opens the user's first.
        to_system, system_to_user, trials = to_user, "\n\n", trials[:-1]
    plain = ChatFormat(to_system, system_to_user, to_user, to_answer, to_past_answer, answer_to_user, "")
    for form in plain, replace(plain, trimmed=string.whitespace):
        if all("".join(form.parts(trial)) == text for trial, text in zip(trials, trial_texts, strict=False)):
            require("\0" not in short_text + system_text, unfit)
            return form
    raise Error(unfit)


def _render(template: object, tokens: dict[str, object], conversations: Sequence[Sequence[Message]]) -> list[str]:
    """Empty for a conversation that the template refuses, unless that is the first."""
    import_extra("jinja2", "text", "reading a chat template")
    request = json.dumps({"template": template, "tokens": tokens, "conversations": conversations})
    command = [sys.executable, "-P", str(Path(__file__).with_name("render_template.py"))]
    try:
        done = subprocess.run(command, input=request, capture_output=True, text=True, timeout=_SECONDS, check=False)
    except subprocess.TimeoutExpired:
        raise Error(f"its chat template runs for over {_SECONDS} seconds") from None
    if done.returncode:
        raise Error(f"its chat template fails ({printable(done.stderr.strip()[-200:])})")
    texts: list[str] = json.loads(done.stdout)
    return texts
