"""Optional packages, imported on use."""

import importlib
import os
from types import ModuleType

from pocketgraph.schema.errors import Error


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import `module`, or say which extra of pocketgraph provides it. `purpose` reads like "reading ONNX"."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # ONNX Runtime calls home unless this is set at its import.
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise Error(
            f"{purpose} needs the package {module.partition('.')[0]} ({error}); "
            f'in a checkout of pocketgraph, run: pip install ".[{extra}]"'
        ) from error
