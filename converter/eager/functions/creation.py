"""Making tensors: from data, from sizes, and at random."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from pocketgraph.converter.eager.core.symbolic import SymbolicSize, as_dim, as_shape
from pocketgraph.converter.eager.core.tensor import Tensor, apply, elements_or_zeros, is_traced, wrap
from pocketgraph.schema import dims, ops
from pocketgraph.schema.errors import Error, quoted, require
from pocketgraph.schema.types import Array, DType


def as_dtype(dtype: Any) -> DType:
    """The element type meant by `pg.float32`, a NumPy type or one of Python's."""
    try:
        found = dtype if isinstance(dtype, DType) else DType.of(dtype)
    except TypeError:
        raise Error(f"{quoted(dtype)} is not an element type; use one such as pg.float32") from None
    require(found not in (DType.FLOAT16, DType.INT4), f"tensors are not {found}; use float32, and --quantize")
    return found


class FloatInfo(NamedTuple):
    min: float
    max: float
    eps: float
    tiny: float


def finfo(dtype: Any = DType.FLOAT32) -> FloatInfo:
    info = np.finfo(as_dtype(dtype).numpy)
    return FloatInfo(float(info.min), float(info.max), float(info.eps), float(info.tiny))


def is_tensor(thing: object) -> bool:
    return isinstance(thing, Tensor)


def check_device(device: object) -> str:
    if device not in (None, "cpu"):
        raise Error(f'tensors live on the cpu, not on {quoted(device)}; for a GPU use pg.jit(f, delegates=["gpu"])')
    return "cpu"


def cast(x: Tensor, dtype: Any) -> Tensor:
    return x if dtype is None or x.dtype is dtype or x.dtype is as_dtype(dtype) else apply(ops.Cast(as_dtype(dtype)), x)


def _finished(x: Tensor, dtype: Any = None, device: object = None, requires_grad: bool = False) -> Tensor:
    check_device(device)
    return cast(x, dtype).requires_grad_(requires_grad)


def _is_typed(data: Any) -> bool:
    """Whether it holds arrays or NumPy's scalars, which have a width, rather than Python's numbers."""
    while isinstance(data, tuple | list) and data:
        data = data[0]
    return hasattr(data, "dtype")


def tensor(data: Any, dtype: Any = None, device: object = None, requires_grad: bool = False) -> Tensor:
    """A copy of `data`. Python's floats become float32 and its integers int64; an array keeps its type."""
    if isinstance(data, Tensor):
        return _finished(wrap(data._payload), dtype, device, requires_grad)
    if isinstance(data, SymbolicSize):
        return _finished(apply(ops.Size(data.expression)), dtype, device, requires_grad)
    try:
        array = np.array(data, order="C")
    except ValueError as error:
        raise Error(f"cannot make a tensor of this {type(data).__name__}: {error}") from None
    if dtype is None:
        narrowed = array.dtype == np.float16 or (array.dtype == np.float64 and not _is_typed(data))
        dtype = DType.FLOAT32 if narrowed else array.dtype
    return _finished(wrap(array.astype(as_dtype(dtype).numpy, copy=False)), None, device, requires_grad)


def as_tensor(data: Any, dtype: Any = None, device: object = None) -> Tensor:
    check_device(device)
    return cast(data, dtype) if isinstance(data, Tensor) else tensor(data, dtype)


def from_numpy(array: Array) -> Tensor:
    """Unlike PyTorch's, this copies."""
    return tensor(array)


def full(size: Any, fill_value: Any, *, dtype: Any = None, **options: Any) -> Tensor:
    shape = as_shape([size])
    if any(isinstance(each, int) and each < 0 for each in shape):
        raise Error(f"a tensor cannot have the shape {shape}; sizes are not negative")
    return _finished(apply(ops.Broadcast(shape), tensor(fill_value, dtype)), **options)


def _filler(name: str, value: int) -> Callable[..., Tensor]:
    def fill(*sizes: Any, size: Any = None, dtype: Any = None, **options: Any) -> Tensor:
        return full(as_shape(sizes) if size is None else size, value, dtype=dtype or DType.FLOAT32, **options)

    fill.__name__ = fill.__qualname__ = name
    return fill


def like(make: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def make_like(input: Tensor, *arguments: Any, dtype: Any = None, **options: Any) -> Tensor:
        return make(input._shape, *arguments, dtype=dtype or input.dtype, **options)

    make_like.__name__ = make_like.__qualname__ = f"{make.__name__}_like"
    return make_like


def typed_constructor(dtype: DType) -> Callable[..., Tensor]:
    return lambda *data: wrap(elements_or_zeros(data, dtype))


def arange(start: Any, end: Any = None, step: Any = 1, *, dtype: Any = None, **options: Any) -> Tensor:
    start, end = (0, start) if end is None else (start, end)
    require(step != 0, "the step of arange cannot be 0")
    if any(isinstance(x, SymbolicSize) or (isinstance(x, Tensor) and is_traced(x)) for x in (start, end)):
        length = dims.maximum(-((as_dim(start) - as_dim(end)) // as_dim(step)), 0)
        counted = apply(ops.Arange(length))
        counted = counted if step == 1 else counted * step
        return _finished(counted if as_dim(start) == 0 else counted + start, dtype, **options)
    start, end, step = (x.item() if isinstance(x, Tensor) else x for x in (start, end, step))
    integral = all(isinstance(x, int | np.integer) for x in (start, end, step))
    values = start + step * np.arange(max(math.ceil((end - start) / step), 0), dtype=np.int64)
    return tensor(values, dtype or (DType.INT64 if integral else DType.FLOAT32), **options)


def linspace(start: float, end: float, steps: int, *, dtype: Any = None, **options: Any) -> Tensor:
    return tensor(np.linspace(start, end, steps), dtype or DType.FLOAT32, **options)


def eye(n: Any, m: Any = None, *, dtype: Any = None, **options: Any) -> Tensor:
    return _finished(arange(n).unsqueeze(1).eq(arange(n if m is None else m)), dtype or DType.FLOAT32, **options)


zeros, ones, empty = _filler("zeros", 0), _filler("ones", 1), _filler("empty", 0)
zeros_like, ones_like, empty_like, full_like = like(zeros), like(ones), like(empty), like(full)
