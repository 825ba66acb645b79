"""PyTorch's types and tensors as ours."""

from functools import cache
from typing import Any

from pocketgraph.schema.extras import import_extra
from pocketgraph.schema.graph import Value, constant
from pocketgraph.schema.types import DType


class Untranslatable(Exception):
    """A form of an op that the graph cannot express. The message completes the op's name: "with indices"."""


@cache
def torch() -> Any:
    return import_extra("torch", "torch", "reading a PyTorch model")


def dtype_of(dtype: Any) -> DType:
    """Half-precision models compute in float32."""
    name = str(dtype).removeprefix("torch.")
    try:
        return DType.FLOAT32 if name in ("float16", "bfloat16") else DType(name)
    except ValueError:
        raise Untranslatable(f"on {name}") from None


def constant_of(tensor: Any, name: str = "") -> Value:
    """A copy, so that training the module further does not change the model."""
    dtype = getattr(torch(), dtype_of(tensor.dtype))
    copy = tensor.detach().to("cpu", dtype, copy=True, memory_format=torch().contiguous_format)
    return constant(copy.numpy(), name=name)
