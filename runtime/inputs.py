"""From what a caller passes to the arrays that programs read. A conversion that could change the meaning is refused."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy import ndarray  # Read on every call, and `np.ndarray` takes longer.

from pocketgraph.schema.errors import Error, quoted
from pocketgraph.schema.graph import Value
from pocketgraph.schema.model import Entry
from pocketgraph.schema.types import Array, DType

_READY = 0x101
"""NumPy's flags for "C-contiguous" and "aligned"."""


def arrange(entry: Entry, dtypes: Sequence[np.dtype[Any]], given: Sequence[Any]) -> list[Array]:
    """The inputs of `entry`, whose types are `dtypes`, from arrays by position or one mapping by name."""
    if len(given) == 1 and type(given[0]) is not ndarray and isinstance(given[0], Mapping):
        given = by_name(entry, given[0])
    elif len(given) != len(dtypes):
        raise Error(f"the model takes {len(dtypes)} input(s), {_listed(entry)}, but was given {len(given)}")
    for i, array in enumerate(given):
        if type(array) is not ndarray or array.dtype is not dtypes[i] or array.flags.num & _READY != _READY:
            break
    else:
        return [*given]
    return [conform(name, value, array) for (name, value), array in zip(entry.inputs.items(), given, strict=True)]


def by_name(entry: Entry, given: Mapping[str, Any]) -> list[Any]:
    for name in given:
        if name not in entry.input_names:
            raise Error(f"the model has no input {quoted(name)}; its inputs are {_listed(entry)}")
    for name in entry.input_names:
        if name not in given:
            raise Error(f"input {quoted(name)} is missing; the model takes {_listed(entry)}")
    return [given[name] for name in entry.input_names]


def _listed(entry: Entry) -> str:
    return ", ".join(map(quoted, entry.input_names)) or "none"


def conform(name: str, value: Value, given: Any) -> Array:
    """`given` as a contiguous array of the input's type. Floats of any width serve, as do integers that fit."""
    subject, wanted = f"input {quoted(name)}", value.dtype
    try:
        array = np.asarray(given)
    except (TypeError, ValueError, RuntimeError) as error:
        raise Error(f"{subject} is not an array: {error}") from error
    kind, typed = array.dtype.kind, hasattr(given, "dtype")
    if wanted.is_float and (kind == "f" or (kind in "iu" and not typed)):
        with np.errstate(over="ignore"):
            result = np.require(array, wanted.numpy, ("C", "A"))
        if array.itemsize > result.itemsize and (np.isinf(result) & np.isfinite(array)).any():
            raise Error(f"{subject} holds numbers too large for {wanted}; scale them")
        return result
    if wanted is DType.BOOL and kind == "b":
        return np.require(array, bool, ("C", "A"))
    # Stored integers of another width or sign would belong to another quantization.
    same = (kind, array.itemsize) == (wanted.numpy.kind, wanted.numpy.itemsize)
    if wanted.is_integer and kind in "iub" and (value.quantization is None or same or not typed):
        low, high = wanted.range
        if not same and array.size and not low <= int(array.min()) <= int(array.max()) <= high:
            raise Error(f"{subject} holds {array.min()} to {array.max()}, which {wanted} cannot; check the data")
        return np.require(array, wanted.numpy, ("C", "A"))
    advice = f"cast it with .astype('{wanted}') if the numbers are right as they are"
    if value.quantization is not None and value.quantization.per_tensor:
        advice = f"quantize it as round(x / {value.quantization.scale:.8g}) + {value.quantization.zero_point}"
    raise Error(f"{subject} is {array.dtype}, but the model takes {wanted}; {advice}")
