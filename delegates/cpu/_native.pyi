from collections.abc import Callable
from typing import Any, TypeAlias

from pocketgraph.schema.types import Array

_Limits: TypeAlias = tuple[int, int]
"""The most bytes of a tensor, and the most trips of a loop."""
_Tensor: TypeAlias = tuple[str, list[int | str], str, float, int]
"""Name, shape, type, scale (0 if it is not quantized) and zero point."""

class Failure(Exception):
    """Its arguments are a `pg_status` and the library's message."""

def usable_sets() -> list[str]:
    """The kernel sets that this processor can run, slowest first."""

def known_sets() -> list[str]:
    """Those that can be planned for."""

def ops() -> list[str]: ...

# Models

def open_file(content: memoryview, checksum: bool, is_mapped: bool, limits: _Limits, /) -> object:
    """With `is_mapped`, the content is a read-only file's pages, and those that have been packed are dropped."""

def open_parts(
    flatbuffer: memoryview, constants: tuple[memoryview, ...], caches: tuple[object | None, ...], limits: _Limits, /
) -> object:
    """A span of the flatbuffer is a position among the constants. What is packed of one is kept in its cache."""

def new_cache() -> object: ...
def describe(model: object, /) -> tuple[list[tuple[str, list[_Tensor], list[_Tensor]]], list[str], str]:
    """Each entry's name, inputs and outputs; the labels; and the other delegates that the file was planned for."""

def attachments(model: object, /) -> list[tuple[bytes, bytes]]:
    """The name of each, and a copy of its content."""

# Text. `tables` is a model's attachment "tokenizer".

def tokenize(tables: bytes, text: bytes | list[bytes], /) -> list[int]:
    """A plain prompt, or parts of which every second is literal."""

def token_text(tables: bytes, token: int, /) -> bytes | None:
    """None for an end token."""

def sample(logits: Array, temperature: float, top_k: int, top_p: float, uniform: float, /) -> int: ...

# Sessions. One thread at a time may use one.

def open_session(
    model: object,
    threads: int,
    kernel_set: str,
    seed: int,
    array_type: type,
    make_array: Callable[..., Array],
    outputs: tuple[tuple[tuple[str, Any], ...], ...],
    /,
) -> object:
    """`outputs` has, for each entry, each output's name and what `make_array(shape, dtype)` takes as its dtype."""

def prepare(session: object, entry: int, /) -> None:
    """For an entry of fixed sizes."""

def run(session: object, entry: int, inputs: tuple[object, ...], /) -> dict[str, Array] | None:
    """None, without running, unless the inputs are as many contiguous arrays as the entry takes, of its types."""

def reset(session: object, /) -> None: ...
def states(session: object, /) -> list[bytes]: ...

# Single plans

def make_plan(
    model: object, entry: int, target: tuple[str, bool, int, int, int, bool, bool, int], /
) -> tuple[object, int]:
    """The plan and its arena's size. The target is the fields of `plans.Target`."""

def list_plan(plan: object, /) -> list[Any]:
    """The fields of each `plans.Step`."""

def make_pool(threads: int, /) -> object: ...
def run_plan(plan: object, pool: object, memory: tuple[Array, ...], timed: bool, /) -> list[float]:
    """`memory` is the arena, the inputs and the outputs. If `timed`, it gives each step's seconds."""
