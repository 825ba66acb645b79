"""The readable form of a graph. Values are numbered in order, so the text depends on structure alone."""

from dataclasses import MISSING, fields
from textwrap import indent

from pocketgraph.schema.errors import printable
from pocketgraph.schema.graph import Graph, Value
from pocketgraph.schema.ops.base import Op


def format_graph(graph: Graph, *, source_names: bool = False) -> str:
    names = {value: f"%{printable(value.name) or f'input{i}'}" for i, value in enumerate(graph.inputs)}

    def operand(value: Value) -> str:
        if value.is_constant and not value.shape and value.quantization is None:
            return str(value.elements[()])
        return str(value.type) if value.is_constant else names.get(value, "%?")

    lines = [f"graph({', '.join(f'{names[value]}: {value.type}' for value in graph.inputs)}):"]
    for node in graph.nodes:
        for value in node.outputs:
            names[value] = f"%{len(names) - len(graph.inputs)}"
        results = ", ".join(f"{names[value]}: {value.type}" for value in node.outputs)
        arguments = ", ".join([*map(operand, node.inputs), *format_attributes(node.op)])
        lines.append(f"  {results} = {node.op.name}({arguments})" + f"  # {printable(node.name)}" * source_names)
        lines += [indent(format_graph(subgraph, source_names=source_names), "    ") for subgraph in node.op.subgraphs]
    return "\n".join([*lines, f"  return {', '.join(map(operand, graph.outputs))}"])


def format_attributes(op: Op) -> list[str]:
    """`name=value` for each attribute that is not at its default, and that the op's name does not already tell."""
    return [
        f"{field.name}={value}"
        for field in fields(op)
        if not isinstance(value := getattr(op, field.name), Graph)
        and field.name not in op.told_by_name
        and (field.default is MISSING or value != field.default)
    ]
