"""The state of turning a graph into kernel launches. Its rules are in `layers`, `pointwise` and their kin."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from pocketgraph.delegates.gpu.arguments import Struct
from pocketgraph.schema.dims import Shape
from pocketgraph.schema.graph import Graph, Node, Value
from pocketgraph.schema.types import Array, DType, Rounding, TensorType


@dataclass(frozen=True, eq=False)
class Scratch:
    """A part of the arena."""

    nbytes: int


@dataclass(frozen=True, eq=False)
class Constant:
    """Data to upload. What is made from an `owner` under one `key` is made and uploaded once, for every size."""

    make: Callable[[], Array]
    owner: Value | None = None
    key: Hashable = None


@dataclass(frozen=True, eq=False)
class Fault:
    """What to tell the user if a kernel meets bad data. It becomes the two arguments FAULT_PARAMETERS."""

    message: str


UNCHECKED = Fault("")


Argument: TypeAlias = Scratch | Constant | Fault | Struct | int | bytes | None
"""None is a null buffer."""


@dataclass(frozen=True)
class DeviceTensor:
    memory: Scratch | Constant
    type: TensorType

    @property
    def shape(self) -> tuple[int, ...]:
        return self.type.static_shape

    def reshaped(self, shape: Shape) -> DeviceTensor:
        return DeviceTensor(self.memory, self.type.with_shape(shape))


@dataclass(frozen=True)
class KernelName:
    name: str
    files: tuple[str, ...]
    defines: tuple[str, ...] = ()


@dataclass(frozen=True)
class Launch:
    kernel: KernelName
    items: int
    arguments: tuple[Argument, ...]


@dataclass
class Step:
    """The launches that run a node, and the nodes that were fused into it."""

    nodes: list[Node]
    launches: list[Launch] = field(default_factory=list)


class Lowering:
    def __init__(self, graph: Graph, rounding: Rounding) -> None:
        self.graph, self.rounding = graph, rounding
        self.tensors = {value: scratch(value.type) for value in graph.inputs}
        self.steps: list[Step] = []

    def read(self, value: Value) -> DeviceTensor:
        """Where a value is. A constant that kernels cannot decode, such as one with many scales, becomes float32."""
        if not value.is_constant:
            return self.tensors[value]
        found = value.quantization
        if found is None or (found.per_tensor and value.dtype in (DType.INT8, DType.UINT8, DType.INT16)):
            return DeviceTensor(Constant(lambda: value.elements, value, "stored"), value.type)
        return DeviceTensor(Constant(lambda: value.real, value, "real"), value.type.real)

    def write(self, value: Value, type: TensorType | None = None) -> DeviceTensor:
        self.tensors[value] = scratch(type or value.type)
        return self.tensors[value]

    def launch(self, kernel: KernelName, items: int, *arguments: Argument) -> None:
        self.steps[-1].launches.append(Launch(kernel, items, arguments))


def scratch(type: TensorType) -> DeviceTensor:
    return DeviceTensor(Scratch(type.nbytes), type)


def table(array: Array, dtype: type[np.generic]) -> Constant:
    return Constant(lambda: array.astype(dtype))


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)
