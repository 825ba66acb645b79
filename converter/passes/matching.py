"""Looking backwards from a value, for the rules of the passes."""

from collections.abc import Iterator
from typing import TypeVar

from pocketgraph.schema import ops
from pocketgraph.schema.builder import Builder
from pocketgraph.schema.graph import Node, Value
from pocketgraph.schema.types import DType

OpT = TypeVar("OpT", bound=ops.Op)


def producer(b: Builder, value: Value, kind: type[OpT]) -> tuple[OpT, tuple[Value, ...]] | None:
    """The op and inputs of the node that makes `value`, if the op is of this kind."""
    node = b.producers.get(value)
    return (node.op, node.inputs) if node is not None and isinstance(node.op, kind) else None


def moved_by(b: Builder, value: Value, kind: type[OpT]) -> tuple[OpT, Value] | None:
    """The op and input of the node that makes `value`, if it is of this kind and keeps the stored elements."""
    found = producer(b, value, kind)
    return (found[0], found[1][0]) if found and only_moves(b.producers[value]) else None


def only_moves(node: Node) -> bool:
    """Whether the output is stored as the first input is, and in a way that does not depend on position."""
    x, y = node.inputs[0], node.output
    return (x.dtype, x.quantization) == (y.dtype, y.quantization) and is_uniform(x)


def is_uniform(value: Value) -> bool:
    return value.quantization is None or value.quantization.per_tensor


def is_float(*values: Value) -> bool:
    """Whether all are stored as full floats, so that a rewrite may change how they are rounded."""
    return all(value.dtype in (DType.FLOAT32, DType.FLOAT64) for value in values)


def scalar_of(value: Value) -> float | None:
    """The number that a constant of one element stands for."""
    return float(value.real.item()) if value.is_constant and value.type.size == 1 else None


def is_channelwise(value: Value) -> bool:
    """Whether it is a constant that varies along the last axis at most."""
    return value.is_constant and all(size == 1 for size in value.shape[:-1])


def operand_orders(node: Node) -> Iterator[tuple[Value, Value]]:
    """The two inputs of a binary node, and then the two swapped if the op commutes."""
    first, second = node.inputs
    yield first, second
    if node.op.name in ("add", "mul", "maximum", "minimum"):
        yield second, first


def ancestors(b: Builder, value: Value, depth: int) -> list[Value]:
    """`value` and the tensors at most `depth` elementwise nodes before it, nearest first."""
    found, front = {value: None}, [value]
    for _ in range(depth):
        nodes = (node for v in front if (node := b.producers.get(v)) and isinstance(node.op, ops.Binary | ops.Unary))
        front = [v for node in nodes for v in node.inputs if not v.is_constant and v not in found]
        found.update(dict.fromkeys(front))
    return list(found)
