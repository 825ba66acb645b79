"""The last step for a subgraph: drop what nothing reads, and give every tensor a name of its own."""

from collections import Counter
from dataclasses import replace

from pocketgraph.converter.formats.tflite.file import ABSENT, Operator, Subgraph


def live_operators(subgraph: Subgraph) -> list[Operator]:
    """Operators without outputs act on variables, and stay."""
    live, operators = set(subgraph.outputs), []
    for operator in reversed(subgraph.operators):
        if not operator.outputs or not live.isdisjoint(operator.outputs):
            live.update(operator.inputs)
            operators.append(operator)
    return operators[::-1]


def tidied(subgraph: Subgraph) -> Subgraph:
    operators = live_operators(subgraph)
    used = (index for op in operators for index in (*op.inputs, *op.outputs, *op.intermediates))
    live = {*subgraph.inputs, *subgraph.outputs, *used} - {ABSENT}
    for blocks in filter(None, [subgraph.tensors[index].blocks for index in live]):
        live |= {blocks.scales, blocks.zero_points} - {ABSENT}
    order = sorted(live)
    places = {ABSENT: ABSENT} | {old: new for new, old in enumerate(order)}

    def moved(indices: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(places[index] for index in indices)

    names, tensors = _unique_names(subgraph, order), []
    for index in order:
        tensor = subgraph.tensors[index]
        if (own := tensor.blocks) is not None:
            tensor = replace(
                tensor, blocks=replace(own, scales=places[own.scales], zero_points=places[own.zero_points])
            )
        tensors.append(replace(tensor, name=names[index]))
    return Subgraph(
        subgraph.name,
        tuple(tensors),
        tuple(
            replace(op, inputs=moved(op.inputs), outputs=moved(op.outputs), intermediates=moved(op.intermediates))
            for op in operators
        ),
        moved(subgraph.inputs),
        moved(subgraph.outputs),
    )


def _unique_names(subgraph: Subgraph, order: list[int]) -> dict[int, str]:
    """Inputs and outputs choose first. Of a layer's tensors the last, which is its result, has the layer's name."""
    names: dict[int, str] = {}
    taken: set[str] = set()
    tries: Counter[str] = Counter()
    for index in dict.fromkeys([*subgraph.inputs, *subgraph.outputs, *reversed(order)]):
        name = wanted = subgraph.tensors[index].name or "tensor"
        while name in taken:
            tries[wanted] += 1
            name = f"{wanted}#{tries[wanted]}"
        taken.add(name)
        names[index] = name
    return names
