"""A model's files: in a folder, or on the Hugging Face hub, from which they are fetched as they are asked for."""

import json
import sys
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path, PurePosixPath
from typing import Any

from pocketgraph.converter.formats.foreign import reason
from pocketgraph.schema import files
from pocketgraph.schema.errors import Error, quoted, require
from pocketgraph.schema.extras import import_extra

PREFIX = "hf:"
CONFIG = "config.json"
_WEIGHTS, _SHARDS = "model.safetensors", "model.safetensors.index.json"


@dataclass(frozen=True)
class Repository:
    name: str
    """A folder's path, or `hf:ORG/NAME`."""

    @property
    def is_remote(self) -> bool:
        return self.name.startswith(PREFIX)

    @property
    def folder(self) -> Path:
        """It holds the files that have been asked for."""
        return self.file(CONFIG).parent

    def find(self, name: str) -> Path | None:
        if self.is_remote:
            return _fetch(self.name.removeprefix(PREFIX), name)
        path = Path(self.name, name)
        return path if path.is_file() else None

    def file(self, name: str) -> Path:
        path = self.find(name)
        if path is None:
            raise Error(f"it has no {quoted(name)}; give a model in the form that transformers saves")
        return path

    def json(self, name: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        path = self.find(name)
        try:
            content = {} if path is None else json.loads(files.read_text(path))
        except (ValueError, RecursionError) as error:
            raise Error(f"{name} is not valid JSON ({error}); mend it, or fetch it again") from None
        require(isinstance(content, dict), f"{name} is not a JSON object; mend it, or fetch it again")
        return content

    def weight_files(self) -> list[Path]:
        if single := self.find(_WEIGHTS):
            return [single]
        shards = self.json(_SHARDS).get("weight_map")
        if not isinstance(shards, dict):
            raise Error(f"it has no {_WEIGHTS}; pickled weights can run code, so save them as safetensors")
        names = sorted(set(map(str, shards.values())))
        for name in names:
            require(PurePosixPath(name).name == name, f"{_SHARDS} names {quoted(name)}, which is outside its folder")
        return list(map(self.file, names))


def _fetch(model: str, name: str) -> Path | None:
    """From the cache of huggingface_hub if it can be, which then needs no connection."""
    hub = import_extra("huggingface_hub", "hub", "fetching a model by name")
    errors, utilities = import_module("huggingface_hub.errors"), import_module("huggingface_hub.utils")
    try:
        cached = hub.try_to_load_from_cache(model, name)
        if cached is not None:  # The cache also knows which files a model lacks.
            return Path(cached) if isinstance(cached, str) else None
        if not sys.stderr.isatty():
            utilities.disable_progress_bars()
        return Path(hub.hf_hub_download(model, name))
    except errors.HFValidationError:
        raise Error(f"that is no name of a model; write {PREFIX}ORG/NAME") from None
    except Exception as error:  # Its HTTP client, and so what that raises, differs between releases.
        refusal = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
        status = getattr(getattr(refusal, "response", None), "status_code", None)
        if isinstance(refusal, errors.GatedRepoError):
            raise Error("the model is gated; accept its terms on its page of the hub, then set HF_TOKEN") from error
        if isinstance(refusal, errors.RepositoryNotFoundError) or (name == CONFIG and status in (401, 403)):
            raise Error("the hub has no such model, or keeps it private; check the name, or set HF_TOKEN") from error
        if status == 404:
            return None
        if status is None and isinstance(error, errors.LocalEntryNotFoundError):
            advice = "check the connection, and that HF_HUB_OFFLINE is not set"
            raise Error(f"the hub cannot be reached, and {name} is not in the cache; {advice}") from error
        raise Error(f"{name} cannot be fetched ({reason(error)}); try again") from error
