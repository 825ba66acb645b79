"""Finding delegates by name, through the entry-point group `pocketgraph.delegates`."""

from importlib import import_module

from pocketgraph.runtime.delegate import Delegate
from pocketgraph.schema.errors import Error, quoted

GROUP = "pocketgraph.delegates"

OURS = {
    "cpu": "pocketgraph.delegates.cpu:CpuDelegate",
    "gpu": "pocketgraph.delegates.gpu:GpuDelegate",
    "npu": "pocketgraph.delegates.npu:NpuDelegate",
    "reference": "pocketgraph.runtime.reference:ReferenceDelegate",
}
"""Our own entry points, repeated here because scanning the installed packages takes longer than loading a model."""


def installed() -> dict[str, str]:
    """`module:class` for each delegate, by name."""
    from importlib.metadata import entry_points

    return {point.name: point.value for point in entry_points(group=GROUP)} | OURS


def is_installed(name: str) -> bool:
    return name in OURS or name in installed()


def find(name: str) -> type[Delegate]:
    target = OURS.get(name) or installed().get(name)
    if target is None:
        raise Error(f"no delegate named {quoted(name)} is installed; there are {', '.join(sorted(installed()))}")
    module, _, attribute = target.partition(":")
    try:
        found = getattr(import_module(module), attribute)
    except Exception as error:  # A plug-in can fail in any way.
        if name in OURS:
            raise
        raise Error(f"the delegate {quoted(name)} cannot be imported: {error}") from error
    if not (isinstance(found, type) and issubclass(found, Delegate)):
        raise Error(f"the entry point {quoted(name)} is not a subclass of pocketgraph.Delegate")
    return found
