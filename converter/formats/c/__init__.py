"""Ahead-of-time compilation: a model as one C11 file and its header, which need only libc and libm.

The file holds the calls that the CPU delegate would run, their constants, and the kernels that they name.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from pocketgraph.converter.formats.c import library, text
from pocketgraph.converter.formats.c.body import ALIGNMENT, HELPERS, Body
from pocketgraph.converter.formats.c.interface import Interface
from pocketgraph.delegates import cpu
from pocketgraph.delegates.cpu.library import Unsupported
from pocketgraph.delegates.cpu.plans import Plan, Target, plan_entries
from pocketgraph.runtime import delegate
from pocketgraph.schema import files
from pocketgraph.schema.errors import Error, quoted, require
from pocketgraph.schema.model import Model
from pocketgraph.schema.specialize import fold_sizes
from pocketgraph.schema.version import __version__

__all__ = ["save", "supported_ops"]

_SMALL_CACHE_BYTES = 64 << 10
"""Portable C may be for a microcontroller, and working space grows with the cache."""

_SETTINGS = """
#if defined(__BYTE_ORDER__) && __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "The constants of this model are little-endian."
#endif

/* Integer results depend on each float operation being rounded by itself, and the arena holds tensors of any type. */
#if defined(__clang__)
#ifdef __FAST_MATH__
#error "Compile this file without -ffast-math or -Ofast."
#endif
#pragma STDC FP_CONTRACT OFF
#elif defined(__GNUC__)
#pragma GCC optimize("no-fast-math", "no-math-errno", "fp-contract=off", "no-strict-aliasing")
#else
#pragma STDC FP_CONTRACT OFF
#endif

#ifdef __GNUC__
#pragma GCC diagnostic ignored "-Woverlength-strings"
#pragma GCC diagnostic ignored "-Wunused-const-variable"
#pragma GCC diagnostic ignored "-Wunused-function"
#pragma GCC diagnostic ignored "-Wunused-parameter"
#endif
"""

_REQUIREMENT = """
#ifndef PG_LANES
#error "This model was exported with --target {0}, which is not for this processor or this compiler."
#endif
"""


@dataclass(frozen=True)
class Exported:
    header: Path
    arena_bytes: int


def supported_ops() -> frozenset[str]:
    return cpu.supported_ops()


def _prefix(path: Path, taken: frozenset[str]) -> str:
    """Of the public names: the file's name as an identifier, unless the kernels have a name that it would lead to."""
    name = text.identifier(path.stem)
    clashes = any(each.startswith((f"{name}_run", f"{name}_reset", f"{name}_labels")) for each in taken)
    return (
        name
        if name[:1].isalpha() and not clashes and name.lower() not in ("in", "out", "pg")
        else f"model_{name}".rstrip("_")
    )


def _plans(model: Model, instruction_set: str) -> list[Plan]:
    """No algorithm may make the weights larger, since they are written out."""
    target = Target(instruction_set, is_foreign=True, prefer_memory=True)
    if instruction_set == "portable":
        target = target._replace(cache_bytes=_SMALL_CACHE_BYTES, lean=True)
    try:
        return plan_entries(model.transformed(lambda graph: fold_sizes(graph, model.rounding).pruned()), target)
    except Unsupported as error:
        advice = "end the model before it, or convert --to flatbuf, whose interpreter runs it in NumPy"
        raise Error(f"cannot write C: {error}; {advice}") from None


def save(model: Model, path: Path, instruction_set: str = "portable") -> Exported:
    """Write `path` and the header beside it, for a model of fixed sizes. The C file does not need the header."""
    header_path = path.with_suffix(".h")
    require(header_path != path, f"cannot write {quoted(path)}: that is the header's name; end it in .c")
    require(not header_path.is_dir(), f"cannot write {quoted(header_path)}: it is a folder; choose another name")
    plans = _plans(model, instruction_set)

    body, interface = Body(), Interface(model, _prefix(path, library.all_names()))
    definitions = interface.definitions(body, plans)
    params, arena_bytes = "".join(body.params()), max(body.arena_bytes, ALIGNMENT)
    about = f"Written by pocketgraph {__version__} for the {instruction_set} kernels, with {model.rounding} rounding."
    header = f"{text.comment(about)}\n{interface.header(arena_bytes)}"

    def source() -> Iterator[bytes]:
        kernels = library.kernel_source(instruction_set, body.kernel_files)
        yield "".join(
            [header, _SETTINGS, kernels, _REQUIREMENT.format(instruction_set), HELPERS, "\n", params]
        ).encode()
        yield from body.constants(ALIGNMENT if instruction_set == "portable" else delegate.ALIGNMENT)
        yield (definitions + interface.main()).encode()

    with files.replacing(header_path) as staged:
        staged.write_text(header)
        files.write_bytes(path, source())
    return Exported(header_path, arena_bytes)
