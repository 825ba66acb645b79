"""An entry point's inputs and outputs, and the way from what a caller passes to the arrays that it reads.

A conversion that could change the meaning is refused.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from pocketgraph.schema.errors import Error, quoted

if TYPE_CHECKING:
    from pocketgraph.schema.graph import Value
    from pocketgraph.schema.model import Entry
    from pocketgraph.schema.types import Array


@dataclass(frozen=True)
class TensorInfo:
    """An input or output. A size that is free is given as its name or expression."""

    name: str
    shape: tuple[int | str, ...]
    dtype: np.dtype[Any]
    scale: float | None = None
    """If the tensor is quantized, an element `q` stands for `(q - zero_point) * scale`."""
    zero_point: int | None = None


def describe(name: str, value: Value) -> TensorInfo:
    shape, found = tuple(size if isinstance(size, int) else str(size) for size in value.shape), value.quantization
    scaling = (float(found.scale), found.zero_point) if found is not None and found.per_tensor else ()
    return TensorInfo(name, shape, value.dtype.numpy, *scaling)


class Signature(NamedTuple):
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]

    @staticmethod
    def of(entry: Entry) -> Signature:
        return Signature(*(tuple(map(describe, side, side.values())) for side in (entry.inputs, entry.outputs)))

    def arrange(self, given: Sequence[Any]) -> tuple[Array, ...]:
        """From arrays by position, or one mapping by name."""
        names = [info.name for info in self.inputs]
        if len(given) == 1 and isinstance(given[0], Mapping):
            given = by_name(names, given[0])
        elif len(given) != len(names):
            raise Error(f"the model takes {len(names)} input(s), {_listed(names)}, but was given {len(given)}")
        return tuple(map(conform, self.inputs, given))


def by_name(names: Sequence[str], given: Mapping[str, Any]) -> list[Any]:
    for name in given:
        if name not in names:
            raise Error(f"the model has no input {quoted(name)}; its inputs are {_listed(names)}")
    for name in names:
        if name not in given:
            raise Error(f"input {quoted(name)} is missing; the model takes {_listed(names)}")
    return [given[name] for name in names]


def _listed(names: Sequence[str]) -> str:
    return ", ".join(map(quoted, names)) or "none"


def conform(info: TensorInfo, given: Any) -> Array:
    """`given` as a plain contiguous array of the input's type. Floats of any width serve, as do integers that fit."""
    wanted = info.dtype
    if type(given) is np.ndarray and given.dtype is wanted and given.flags.c_contiguous and given.flags.aligned:
        return given
    subject = f"input {quoted(info.name)}"
    try:
        array = np.asarray(given)
    except (TypeError, ValueError, RuntimeError) as error:
        raise Error(f"{subject} is not an array: {error}") from error
    kind, typed = array.dtype.kind, hasattr(given, "dtype")
    if wanted.kind == "f" and (kind == "f" or (kind in "iu" and not typed)):
        with np.errstate(over="ignore"):
            result = _plain(array, wanted)
        if array.itemsize > result.itemsize and (np.isinf(result) & np.isfinite(array)).any():
            raise Error(f"{subject} holds numbers too large for {wanted}; scale them")
        return result
    if wanted.kind == kind == "b":
        return _plain(array, wanted)
    # Stored integers of another width or sign would belong to another quantization.
    same = (kind, array.itemsize) == (wanted.kind, wanted.itemsize)
    if wanted.kind in "iu" and kind in "iub" and (info.scale is None or same or not typed):
        bounds = np.iinfo(wanted)
        if not same and array.size and not bounds.min <= int(array.min()) <= int(array.max()) <= bounds.max:
            raise Error(f"{subject} holds {array.min()} to {array.max()}, which {wanted} cannot; check the data")
        return _plain(array, wanted)
    advice = f"cast it with .astype('{wanted}') if the numbers are right as they are"
    if info.scale is not None:
        advice = f"quantize it as round(x / {info.scale:.8g}) + {info.zero_point}"
    raise Error(f"{subject} is {array.dtype}, but the model takes {wanted}; {advice}")


def _plain(array: Array, dtype: np.dtype[Any]) -> Array:
    """The view drops what a type may carry beside its meaning, such as a stated byte order."""
    return np.require(array, dtype, ("C", "A")).view(dtype)
