"""Take a neural network from a laptop to a phone.

The names here are the public interface. They load on first use, so that running a model never imports the converter.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

from pocketgraph.schema.version import __version__ as __version__

_HOMES = {
    "Error": "schema.errors",
    "Notice": "schema.errors",
    "Delegate": "runtime.delegate",
    "Interpreter": "runtime.interpreter",
    "TextGenerator": "language.generator",
    "Transcriber": "language.transcriber",
    "convert": "converter.pipeline",
    "prepare_qat": "converter.qat",
}
_FRONT_END = "converter.eager"
"""Every name in its `__all__` is offered here too."""

_FOLDERS = "schema", "devices", "runtime", "delegates", "language", "converter", "tools"

if TYPE_CHECKING:
    from pocketgraph.converter.eager import *  # noqa: F403
    from pocketgraph.converter.pipeline import convert as convert
    from pocketgraph.converter.qat import prepare_qat as prepare_qat
    from pocketgraph.language.generator import TextGenerator as TextGenerator
    from pocketgraph.language.transcriber import Transcriber as Transcriber
    from pocketgraph.runtime.delegate import Delegate as Delegate
    from pocketgraph.runtime.interpreter import Interpreter as Interpreter
    from pocketgraph.schema.errors import Error as Error
    from pocketgraph.schema.errors import Notice as Notice
else:

    def __getattr__(name: str) -> object:
        if name in _FOLDERS:
            return _import_module(f"{__name__}.{name}")
        if name == "__all__":
            return __dir__()
        if not name.startswith("_"):
            home = _import_module(f"{__name__}.{_HOMES.get(name, _FRONT_END)}")
            if name in _HOMES or name in home.__all__:
                return globals().setdefault(name, getattr(home, name))
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted([*_HOMES, *_import_module(f"{__name__}.{_FRONT_END}").__all__])
