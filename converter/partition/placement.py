"""From a model and a device to stored plans: cost each node, search, compile the partitions, and explain."""

from __future__ import annotations

import difflib
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from graphlib import TopologicalSorter
from typing import TypeAlias

import numpy as np

from pocketgraph.converter.partition import search
from pocketgraph.converter.partition.choices import HOSTS, Choice, Pin, choice_for, matches
from pocketgraph.devices import Profile
from pocketgraph.runtime import registry
from pocketgraph.runtime.delegate import Delegate, Options
from pocketgraph.schema.errors import Error, Notice, printable, quoted
from pocketgraph.schema.graph import Graph, Node, Value
from pocketgraph.schema.model import Entry, Model, Partition, Placement, Plan
from pocketgraph.schema.specialize import example_sizes, specialize

_Part: TypeAlias = tuple[str, tuple[int, ...]]
"""A delegate and the positions of its nodes."""


def place(model: Model, profile: Profile, pins: Sequence[Pin] = (), delegates: Sequence[Delegate] = ()) -> Model:
    """`model` with a plan for each entry point. `delegates` take the place of the installed ones of their names.

    With a CPU alone and no pin there is nothing to decide. Then no plan is stored, which leaves the choice to whoever
    runs the model.
    """
    if not profile.accelerators and not pins:
        return replace(model, entries=tuple(replace(entry, plan=None) for entry in model.entries), profile="")
    _check_pins(model, profile, pins)
    options, found = Options(rounding=model.rounding, profile=profile), {each.name: each for each in delegates}
    for name in (*HOSTS, *profile.accelerators, *(name for _, name in pins)):
        if name not in found:
            found[name] = registry.find(name)(options)
    entries = tuple(replace(entry, plan=_plan(entry, profile, pins, found)) for entry in model.entries)
    return replace(model, entries=entries, profile=profile.to_toml())


def _check_pins(model: Model, profile: Profile, pins: Sequence[Pin]) -> None:
    nodes = [node for entry in model.entries for node in entry.graph.nodes]
    for glob, delegate in pins:
        flag = printable(f"--place {glob}={delegate}")
        if delegate == "npu" and profile.npu is None:
            raise Error(f"{flag}: the device {quoted(profile.name)} has no NPU; add --device phone or microcontroller")
        if delegate == "gpu" and profile.accelerators and profile.gpu is None:  # A CPU alone leaves the GPU open.
            warnings.warn(f"{flag}: the device {quoted(profile.name)} has no GPU", Notice, stacklevel=2)
        if nodes and not any(matches(node, glob) for node in nodes):
            raise Error(f"{flag} matches no node; {_advice(glob, nodes)}, and inspect lists them all")


def _advice(glob: str, nodes: Sequence[Node]) -> str:
    for wider in f"{glob}.*", f"*{glob}*":
        if count := sum(matches(node, wider) for node in nodes):
            return f"the glob {quoted(wider)} matches {count}"
    return f"the closest name is {quoted(difflib.get_close_matches(glob, [n.name for n in nodes], 1, 0)[0])}"


def _plan(entry: Entry, profile: Profile, pins: Sequence[Pin], delegates: Mapping[str, Delegate]) -> Plan:
    sizes = example_sizes(entry.graph)
    graph = specialize(entry.graph, sizes)
    quantized = any(node.output.quantization for node in graph.nodes)
    choices = [choice_for(node, profile, pins, delegates, quantized) for node in graph.nodes]
    compiler = _Compiler(graph, delegates, choices)
    while True:  # A round that does not end has ruled out a node's delegate, so there are finitely many.
        parts = _search(graph, profile, choices)
        if sizes:  # Compiled code would serve one size only.
            partitions = [Partition(*part) for part in parts]
        else:
            partitions = [partition for part in parts for partition in compiler.compile(part)]
        if sum(len(partition.nodes) for partition in partitions) == len(choices):
            break
    partitions = _with_host_parts_split(graph, partitions, choices)
    chosen = {index: partition.delegate for partition in partitions for index in partition.nodes}
    _report_broken_pins(choices)
    at = ", ".join(f"{name} = {size}" for name, size in sizes.items())
    placements = (Placement(chosen[index], choice.reason(chosen[index], at)) for index, choice in enumerate(choices))
    return Plan(tuple(placements), tuple(partitions))


def _search(graph: Graph, profile: Profile, choices: Sequence[Choice]) -> list[_Part]:
    """The hosts count as one processor, `cpu`, as they share its memory."""
    names = list(dict.fromkeys(["cpu", *(name for choice in choices for name in choice.allowed if name not in HOSTS)]))
    seconds = np.full((len(choices), len(names)), np.inf)
    for row, choice in zip(seconds, choices, strict=True):
        for name, cost in choice.allowed.items():
            row[0 if name in HOSTS else names.index(name)] = cost
    processors = [
        search.Processor(each.launch_us * 1e-6, 1e-9 / each.transfer_gb_per_s) if each else search.Processor(0, 0)
        for each in map(profile.accelerators.get, names)
    ]
    plan = search.solve(search.Problem(processors, seconds, _edges(graph)))
    return [(names[run.processor], run.nodes) for run in plan.runs]


def _edges(graph: Graph) -> list[search.Edge]:
    positions, outputs = {node: index for index, node in enumerate(graph.nodes)}, set(graph.outputs)
    producers: dict[Value, int | None] = dict.fromkeys(graph.inputs)
    producers.update((value, positions[node]) for value, node in graph.producers.items())
    return [
        search.Edge(value.type.nbytes, producer, tuple(positions[n] for n in graph.consumers(value)), value in outputs)
        for value, producer in producers.items()
    ]


class _Compiler:
    """Compiles partitions, each at most once over the rounds of the search."""

    def __init__(self, graph: Graph, delegates: Mapping[str, Delegate], choices: Sequence[Choice]) -> None:
        self._graph, self._delegates, self._choices = graph, delegates, choices
        self._results: dict[_Part, bytes | Error] = {}

    def compile(self, part: _Part) -> Iterator[Partition]:
        """What a delegate turns down is halved until it is taken, or is one node. That one is left out, and refused."""
        name, nodes = part
        result = b"" if name in HOSTS else self._result(part)
        if not isinstance(result, Error):
            yield Partition(name, nodes, self._delegates[name].version, result)
        elif len(nodes) == 1:
            self._choices[nodes[0]].refuse(name, str(result))
        else:
            yield from self.compile((name, nodes[: len(nodes) // 2]))
            yield from self.compile((name, nodes[len(nodes) // 2 :]))

    def _result(self, part: _Part) -> bytes | Error:
        if part not in self._results:
            graph = self._graph.extract(self._graph.nodes[index] for index in part[1])
            try:
                self._results[part] = self._delegates[part[0]].compile(graph)
            except Error as error:
                self._results[part] = error
        return self._results[part]


def _with_host_parts_split(graph: Graph, partitions: Sequence[Partition], choices: Sequence[Choice]) -> list[Partition]:
    """Regroups the CPU's nodes so that none waits for, or holds up, a partition that it has nothing to do with.

    Nodes stay together when the same other partitions come before them and the same after them. Along a path the
    first set only grows and the second only shrinks, so that forms no cycle.
    """
    units: list[Partition] = []
    for partition in partitions:
        singles = (Partition(choices[index].host, (index,)) for index in partition.nodes)
        units += singles if partition.delegate == "cpu" else [partition]
    makers = {value: i for i, unit in enumerate(units) for index in unit.nodes for value in graph.nodes[index].outputs}
    needs = [
        {makers[value] for index in unit.nodes for value in graph.nodes[index].inputs if value in makers} - {i}
        for i, unit in enumerate(units)
    ]
    # Sets of units, as bits. Each holds the unit itself unless it may be grouped, which sets it apart from all others.
    own = [
        (unit.delegate != "cpu" or bool(graph.nodes[unit.nodes[0]].op.subgraphs)) << i for i, unit in enumerate(units)
    ]
    before, after = own.copy(), own.copy()
    for i, needed in enumerate(needs):
        for source in needed:
            before[i] |= before[source]
    for i, needed in reversed(list(enumerate(needs))):
        for source in needed:
            after[source] |= after[i]

    groups: dict[tuple[int, int], list[int]] = {}
    for i, key in enumerate(zip(before, after, strict=True)):
        groups.setdefault(key, []).append(i)
    waits = {key: {(before[j], after[j]) for i in members for j in needs[i]} - {key} for key, members in groups.items()}
    return [
        replace(units[groups[key][0]], nodes=tuple(sorted(index for i in groups[key] for index in units[i].nodes)))
        for key in TopologicalSorter(waits).static_order()
    ]


def _report_broken_pins(choices: Sequence[Choice]) -> None:
    broken: dict[Pin, list[Choice]] = {}
    for choice in choices:
        if choice.pin is not None and choice.pin[1] in choice.refusals:
            glob, delegate = choice.pin  # A glob for the parts of its layers is reported with the user's own.
            broken.setdefault((glob.removesuffix(":*"), delegate), []).append(choice)
    for (glob, delegate), (first, *others) in broken.items():
        which = f"{first.node} and {len(others)} more run" if others else f"{first.node} runs"
        message = f"despite --place {glob}={delegate}, {which} elsewhere: {first.refusals[delegate]}"
        warnings.warn(printable(message), Notice, stacklevel=2)
