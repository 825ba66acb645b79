"""config.json. Reading a setting marks it as honoured, and one that is left over is an error."""

import json
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

from pocketgraph.schema.errors import Error, printable, quoted

_INERT = re.compile(
    r"_.*|.*_token_id|.*_version|.*dropout|.*_pdrop|.*layerdrop|summary_.*|unsloth.*|"
    r"architectures|model_type|(torch_)?dtype|use_cache|initializer_range|init_std|gradient_checkpointing|"
    r"task_specific_params|transformers\.js_config|id2label|label2id|max_length|is_llama_config|pretraining_tp"
)
"""These describe the model, its training or another runtime. None changes what it computes."""


class Config:
    def __init__(self, settings: Mapping[str, Any], path: str = "") -> None:
        self._settings, self._path = settings, path
        self._honoured: set[str] = set()

    def get(self, key: str, default: Any = None) -> Any:
        self._honoured.add(key)
        return default if self._settings.get(key) is None else self._settings[key]

    def count(self, key: str, default: int | None = None) -> int:
        value = self.get(key, default)
        if type(value) is not int or value < 1:
            self.refuse(key, "it must be a whole number above 0")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            self.refuse(key, "it must be a number above 0")
        return float(value)

    def flag(self, key: str, default: bool) -> bool:
        return bool(self.choice(key, (default, not default)))

    def choice(self, key: str, choices: Iterable[Any]) -> Any:
        """The first is the default."""
        choices = list(choices)
        value = self.get(key, choices[0])
        if value not in choices:
            self.refuse(key, f"pocketgraph can convert only {' or '.join(map(json.dumps, choices))}")
        return value

    def section(self, key: str) -> "Config":
        settings = self.get(key, {})
        if not isinstance(settings, dict):
            self.refuse(key, "it must be an object")
        return Config(settings, f"{key}.")

    def pass_over(self, *keys: str) -> None:
        """For settings that cannot change the result."""
        self._honoured.update(keys)

    def check_all_honoured(self) -> None:
        for key, value in self._settings.items():
            if key not in self._honoured and value is not None and not _INERT.fullmatch(key):
                advice = "if it does not change what the model computes, convert a folder whose config.json lacks it"
                self.refuse(key, f"pocketgraph cannot honour that; {advice}")

    def refuse(self, key: str, problem: str) -> NoReturn:
        name, value = quoted(self._path + key), json.dumps(self._settings.get(key))
        if key not in self._settings:
            raise Error(f"config.json lacks {name}; {problem}")
        raise Error(f"config.json sets {name}{f' to {printable(value)}' * (len(value) < 60)}, but {problem}")
