"""Builds the programs in kernels/, and keeps them on disk by device and driver.

Sizes are arguments of a kernel and never part of its source, so a model needs a handful of programs however many
layers it has, and most models share them.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import threading
import warnings
from pathlib import Path

from pocketgraph.delegates.gpu.arguments import PRELUDE
from pocketgraph.delegates.gpu.opencl import BUILD_OPTIONS, Context, OpenClError, Program
from pocketgraph.devices import host
from pocketgraph.schema.errors import Error, Notice
from pocketgraph.schema.files import write_bytes

_KERNELS = Path(__file__).parent / "kernels"
_DIGEST_BYTES = 32
_lock = threading.Lock()


def program(context: Context, files: tuple[str, ...], defines: tuple[str, ...] = ()) -> Program:
    """common.cl and then `files`, built once for the process. A define is "NAME" or "NAME VALUE"."""
    with _lock:
        return _program(context, files, defines)


@functools.cache
def _program(context: Context, files: tuple[str, ...], defines: tuple[str, ...]) -> Program:
    return build(context, source_of(files, defines))


def source_of(files: tuple[str, ...], defines: tuple[str, ...]) -> str:
    parts = [f"#define {define}" for define in PRELUDE + defines]
    for file in ("common.cl", *files):
        parts += [f'#line 1 "{file}"', (_KERNELS / file).read_text(encoding="utf-8")]
    return "\n".join(parts)


def build(context: Context, source: str) -> Program:
    """A file in the cache is a digest and then the driver's binary, since drivers crash on a damaged one."""
    key = hashlib.sha256("\0".join([context.device.name, context.device.driver, BUILD_OPTIONS, source]).encode())
    path = host.cache_folder() / "opencl" / f"{key.hexdigest()[:32]}.bin"
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        digest, binary = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
        if digest == hashlib.sha256(key.digest() + binary).digest():
            with contextlib.suppress(OpenClError):
                return context.load_binary(binary)
        warnings.warn(f"the cached GPU program {path} is damaged, so it is compiled again", Notice, stacklevel=2)

    compiled = context.compile(source)
    with contextlib.suppress(OSError, Error):  # With nowhere to write, the next start compiles again.
        path.parent.mkdir(parents=True, exist_ok=True)
        if binary := compiled.binary():
            write_bytes(path, hashlib.sha256(key.digest() + binary).digest() + binary)
    return compiled
