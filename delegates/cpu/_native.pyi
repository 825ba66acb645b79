from typing import TypeAlias

from pocketgraph.schema.types import Array

_Tiling: TypeAlias = tuple[int, int, int]
_Place: TypeAlias = tuple[int, int] | None
_Call: TypeAlias = tuple[str, bytes, tuple[_Place, ...], _Place, bool]

def kernel_sets() -> dict[str, _Tiling]:
    """The sets that this processor can run, slowest first, each with its lanes, panel and dot."""

def measure(kernel: str, params: bytes, tiling: _Tiling, /) -> tuple[int, int, tuple[int, ...]]:
    """A call's tasks, the working space of one, and the bytes that it touches of each operand. Any tiling will do."""

def make_program(
    kernel_set: str,
    calls: tuple[_Call, ...],
    inputs: int,
    variable_bytes: tuple[int, ...],
    constants: tuple[Array, ...],
    threads: int,
    /,
) -> object:
    """A call is its kernel, parameters, operands, working space, and whether threads share its tasks.

    A place is a buffer and a byte offset. The variables are numbered first: inputs, outputs, then the scratch.
    `ValueError` if a call would reach outside a buffer, or write to an input or a constant.
    """

def make_pool(threads: int, /) -> object: ...
def run(program: object, pool: object, variables: tuple[Array, ...], times: Array = ..., /) -> tuple[int, int] | None:
    """None, or the index and status of the call that failed. `times` gets each call's nanoseconds, as int64."""
