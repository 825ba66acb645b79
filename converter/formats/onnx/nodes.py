"""ONNX's nodes: their names, which of them matter, and their order."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from pocketgraph.schema.errors import Error, quoted


def text(field: str | bytes) -> str:
    """Protobuf hands over a string that is not UTF-8 as bytes."""
    return field if isinstance(field, str) else field.decode(errors="backslashreplace")


def domain_of(proto: Any) -> str:
    return "" if proto.domain == "ai.onnx" else text(proto.domain)


def op_name(node: Any) -> str:
    return f"{domain_of(node)}.{text(node.op_type)}" if domain_of(node) else text(node.op_type)


def source_name(node: Any) -> str:
    return text(node.name or next(filter(None, node.output), node.op_type))


def subgraphs(node: Any) -> list[Any]:
    return [attribute.g for attribute in node.attribute if attribute.type == attribute.GRAPH]


def reads(node: Any) -> Iterator[str]:
    """The names that a node takes from its graph, those that its subgraphs capture too."""
    yield from filter(None, node.input)
    for graph in subgraphs(node):
        own = {value.name for value in (*graph.input, *graph.initializer)}
        own.update(name for inner in graph.node for name in inner.output)
        used = (*(name for inner in graph.node for name in reads(inner)), *(value.name for value in graph.output))
        yield from (name for name in used if name not in own)


def schedule(nodes: Sequence[Any], outputs: Iterable[str]) -> list[Any]:
    """The nodes that `outputs` depend on, each after those that it reads, and otherwise in the file's order."""
    makers: dict[str, int] = {}
    for index, node in enumerate(nodes):
        for name in filter(None, node.output):
            if makers.setdefault(name, index) != index:
                raise Error(f"two nodes make the tensor {quoted(text(name))}; the file is damaged")
    needs: dict[int, list[int]] = {}
    pending = [makers[name] for name in outputs if name in makers]
    while pending:
        if (index := pending.pop()) not in needs:
            needs[index] = [makers[name] for name in reads(nodes[index]) if name in makers]
            pending += needs[index]
    done: dict[int, None] = {}
    entered: set[int] = set()
    pending = sorted(needs, reverse=True)
    while pending:
        index = pending[-1]
        if not (waiting := [other for other in needs[index] if other not in done]):
            done[pending.pop()] = None
        elif index in entered:
            raise Error(f"the node {quoted(source_name(nodes[index]))} depends on itself; the file is damaged")
        else:
            entered.add(index)
            pending += waiting
    return [nodes[index] for index in done]
