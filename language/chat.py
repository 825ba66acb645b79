"""The form of a model's chat."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import astuple, dataclass, fields
from typing import TypeAlias

from pocketgraph.schema.errors import Error, quoted, require

Message: TypeAlias = Mapping[str, str]


@dataclass(frozen=True)
class ChatFormat:
    """The texts that close one turn and open the next. native/text/generator.c reads them too, in this order."""

    to_system: str
    system_to_user: str
    to_user: str
    """For a chat that the user begins. It holds the model's own system message, if there is one."""
    to_answer: str
    to_past_answer: str
    answer_to_user: str
    trimmed: str
    """The characters that are dropped from both ends of a message."""

    def stored(self) -> bytes:
        return "".join(f"{text}\0" for text in astuple(self)).encode()

    @staticmethod
    def read(stored: bytes) -> ChatFormat:
        texts, count = stored.decode(errors="replace").split("\0"), len(fields(ChatFormat))
        require(len(texts) > count, "the form of its chat is cut short; copy or convert it again")
        return ChatFormat(*texts[:count])

    def parts(self, messages: Iterable[Message]) -> list[str]:
        """The prompt for the next answer: fixed texts and the messages' own, in turn."""
        joints = {
            ("", "system"): self.to_system,
            ("", "user"): self.to_user,
            ("system", "user"): self.system_to_user,
            ("user", "assistant"): self.to_past_answer,
            ("assistant", "user"): self.answer_to_user,
        }
        parts, last = list[str](), ""
        order = 'after an optional "system" message, "user" and "assistant" take turns, with the user first and last'
        for number, message in enumerate(messages):
            match message:
                case {"role": str(role), "content": str(content)}:
                    require((last, role) in joints, f"message {number} has the role {quoted(role)}; {order}")
                    parts += joints[last, role], content.strip(self.trimmed)
                    last = role
                case _:
                    raise Error('give the messages as a list, each like {"role": "user", "content": "Hello"}')
        require(last == "user", f"the chat does not end with a message to answer; {order}")
        return [*parts, self.to_answer]
