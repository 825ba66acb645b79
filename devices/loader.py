"""Reads and validates device profiles."""

from __future__ import annotations

import dataclasses
import difflib
import fnmatch
import os
import re
import tomllib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, TypeVar

from pocketgraph.devices.profile import Accelerator, Cpu, Gpu, Npu, Profile
from pocketgraph.schema.errors import Error, located, quoted

_BUILTIN_FOLDER = Path(__file__).parent / "profiles"
_TOP_KEYS = ("base", "name", "description", "cpu", "gpu", "npu", "plugins")
_RESERVED_NAMES = ("cpu", "gpu", "npu", "reference")
_SMALLEST, _LARGEST = 1e-6, 1 << 24  # Keeps every cost finite, and what a simulator allocates bounded.
_Table = TypeVar("_Table", Cpu, Gpu, Npu, Accelerator)


def builtin_names() -> tuple[str, ...]:
    return tuple(sorted(path.stem for path in _BUILTIN_FOLDER.glob("*.toml")))


def load_profile(name_or_path: str | os.PathLike[str]) -> Profile:
    """A built-in profile by its name, or a user's TOML file."""
    given = os.fspath(name_or_path)
    path = _BUILTIN_FOLDER / f"{given}.toml" if given in builtin_names() else Path(given).expanduser()
    if not path.suffix and not path.is_file():
        raise Error(f"there is no device {quoted(given)}; {_suggest(given, builtin_names())}, or name a .toml file")
    try:
        data = path.read_bytes()
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8")
    except OSError as error:
        raise Error(f"cannot read the device file {quoted(path)}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise Error(f"the device file {quoted(path)} is not text; save it as UTF-8") from None
    return parse_profile(text, source=str(path), default_name=path.stem)


def parse_profile(text: str, source: str = "device profile", default_name: str = "custom") -> Profile:
    """The profile in `text`. Errors begin with `source`."""
    try:
        with located(source):
            return _build(_with_base(tomllib.loads(text.removeprefix("\ufeff"))), default_name)
    except (ValueError, RecursionError) as error:
        # The line is shown with its invisible characters spelled out, as one of those may be the cause.
        found = re.search(r"at line (\d+)", str(error))
        line = ": " + quoted(text.split("\n")[int(found[1]) - 1].removesuffix("\r")[:80]) if found else ""
        raise Error(f"{source} is not valid TOML: {error}{line}") from None


def _with_base(document: dict[str, Any]) -> dict[str, Any]:
    """Lays the document's keys over those of the built-in profile that it names."""
    _check_keys(document, _TOP_KEYS, "")
    if "base" not in document:
        return document
    name = document["base"]
    if name not in builtin_names():
        raise Error(f"base = {name!r} is not a built-in device; {_suggest(str(name), builtin_names())}")
    base = tomllib.loads((_BUILTIN_FOLDER / f"{name}.toml").read_text(encoding="utf-8"))
    merged = {**base, "description": f"based on {name}", **document}
    for key, table in document.items():
        if isinstance(table, dict) and isinstance(base.get(key), dict):
            merged[key] = base[key] | table
    return merged


def _build(document: Mapping[str, Any], default_name: str) -> Profile:
    if "cpu" not in document:
        raise Error('there is no [cpu] table; add one, or start the file with base = "host"')
    plugins = document.get("plugins", {})
    if not isinstance(plugins, dict):
        raise Error("plugins must hold tables, as in [plugins.dsp]")
    for name in plugins.keys() & _RESERVED_NAMES:
        raise Error(f"[plugins.{name}] takes the name of a built-in delegate; name it after its own entry point")
    gpu, npu = document.get("gpu", False), document.get("npu", False)
    return Profile(
        name=_value(document.get("name", default_name), "str", "name"),
        description=_value(document.get("description", ""), "str", "description"),
        cpu=_table(Cpu, document["cpu"], "cpu"),
        gpu=None if gpu is False else _table(Gpu, gpu, "gpu"),
        npu=None if npu is False else _table(Npu, npu, "npu"),
        plugins=tuple((name, _table(Accelerator, table, f"plugins.{name}")) for name, table in plugins.items()),
    )


def _table(kind: type[_Table], table: object, title: str) -> _Table:
    if not isinstance(table, dict):
        raise Error(f"{title} must be a table, written [{title}], but is {table!r}")
    fields = {field.name: field for field in dataclasses.fields(kind)}
    _check_keys(table, fields, f" in [{title}]")
    if missing := [key for key, field in fields.items() if key not in table and field.default is dataclasses.MISSING]:
        raise Error(f'[{title}] lacks {", ".join(missing)}; add them, or start the file with base = "phone"')
    values = {key: _value(value, str(fields[key].type), f"{key} in [{title}]") for key, value in table.items()}
    _check_globs(values, title)
    return kind(**values)


def _value(value: Any, annotation: str, where: str) -> Any:
    if annotation == "str":
        wanted, valid = "a string", isinstance(value, str)
    elif annotation == "int":
        wanted, valid = f"a whole number from 1 to {_LARGEST}", type(value) is int and 1 <= value <= _LARGEST
    elif annotation == "float":
        wanted = f"a positive number up to {_LARGEST}"
        valid = type(value) in (int, float) and _SMALLEST <= value <= _LARGEST
    else:
        wanted, valid = "a list of strings", isinstance(value, list) and all(isinstance(item, str) for item in value)
    if not valid:
        raise Error(f"{where} must be {wanted}, but is {value!r}")
    return tuple(value) if isinstance(value, list) else value


def _check_keys(table: Mapping[str, Any], known: Collection[str], where: str) -> None:
    for key in table:
        if key in known:
            continue
        homes = [kind for kind in (Cpu, Gpu, Npu) if key in {field.name for field in dataclasses.fields(kind)}]
        if homes:
            advice = "it belongs under " + " or ".join(f"[{kind.__name__.lower()}]" for kind in homes)
        else:
            advice = "it belongs above the first table" if key in _TOP_KEYS else _suggest(key, known)
        raise Error(f"unknown key {key!r}{where}; {advice}")


def _check_globs(values: Mapping[str, Any], title: str) -> None:
    """A misspelt op or type would silently match nothing."""
    for key in ("ops", "exclude_ops", "types"):
        for glob in values.get(key, ()):
            if glob != "*" and not fnmatch.filter(known := _names_for(key), glob):
                raise Error(f"{glob!r} in {key} of [{title}] matches nothing; {_suggest(glob, known)}")


def _names_for(key: str) -> Collection[str]:
    from pocketgraph.schema.ops import NAMES
    from pocketgraph.schema.types import DType

    return [dtype.name.lower() for dtype in DType] if key == "types" else NAMES


def _suggest(wrong: str, known: Collection[str]) -> str:
    close = difflib.get_close_matches(wrong.lower(), known, n=1)
    return f"try {close[0]!r}" if close else f"choose from {', '.join(sorted(known))}"
