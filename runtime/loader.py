"""Deciding which delegate really runs each node, and loading the partitions.

A stored plan is followed on the processors that are here. Every other node goes to the first delegate that supports
it: those that the user named, then `cpu`, then `reference`. What falls back is said once.
"""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

from pocketgraph.runtime import registry
from pocketgraph.runtime.delegate import Delegate, Options
from pocketgraph.runtime.executable import ControlProgram, Executable, Step
from pocketgraph.runtime.scheduler import HOST
from pocketgraph.runtime.stretched import Stretched
from pocketgraph.runtime.workers import Workers, check_threads
from pocketgraph.schema.errors import Error, Notice, printable, quoted
from pocketgraph.schema.graph import Graph, Node, Value
from pocketgraph.schema.model import Entry, Model, Partition, Plan
from pocketgraph.schema.specialize import fold_sizes, specialize
from pocketgraph.schema.types import TensorType
from pocketgraph.schema.verify import check_value

DelegateChoice: TypeAlias = str | type[Delegate] | Delegate

_FALLBACKS = "cpu", "reference"


class Loader:
    def __init__(self, model: Model, choices: Iterable[DelegateChoice], threads: int) -> None:
        self._model, self._threads = model, check_threads(threads)
        self._named = {_name_of(choice): choice for choice in choices}
        if self._named and all(isinstance(c, str) and not registry.is_installed(c) for c in self._named.values()):
            registry.find(next(iter(self._named)))  # With nothing else on the list, it is a slip and not a preference.
        self._order = [*dict.fromkeys([*self._named, *_FALLBACKS])]
        self._delegates: dict[str, Delegate | None] = {}
        self._standby: dict[str, str | None] = {}
        self._said: set[str] = set()
        self._workers = Workers()

    def load(self, entry: Entry, sizes: Mapping[str, int]) -> Executable:
        if any(symbol.name not in sizes for symbol in entry.graph.binders):
            return self._stretched(entry, sizes)
        graph, plan = specialize(entry.graph, sizes), entry.plan
        if sizes:
            _check_types(graph)
        if plan is None:
            return self._executable(graph)
        planned = {node.output: placed.delegate for node, placed in zip(graph.nodes, plan.placements, strict=True)}
        if sizes:  # The partitions were compiled for no particular size.
            return self._executable(graph, planned)
        return Executable(graph, self._follow(graph, plan, planned), self._workers)

    def _stretched(self, entry: Entry, sizes: Mapping[str, int]) -> Executable:
        placements = entry.plan.placements if entry.plan else ()
        planned = {node: placed.delegate for node, placed in zip(entry.graph.nodes, placements, strict=False)}

        def load(part: Graph, sizes: Mapping[str, int]) -> Executable:
            _check_types(graph := specialize(part, sizes))
            pairs = zip(part.nodes, graph.nodes, strict=True)
            return self._executable(graph, {new.output: planned[old] for old, new in pairs if planned})

        return Stretched(entry.graph, sizes, load)

    def _executable(self, graph: Graph, planned: Mapping[Value, str] | None = None) -> Executable:
        graph = fold_sizes(graph, self._model.rounding).pruned()
        return Executable(graph, self._steps(graph, planned or {}), self._workers)

    def _follow(self, graph: Graph, plan: Plan, planned: Mapping[Value, str]) -> list[Step]:
        """Keep the partitions as they were planned and compiled, unless no accelerator is left to take any."""

        def kept(partition: Partition) -> bool:
            name = partition.delegate
            nodes = [graph.nodes[index] for index in partition.nodes]
            return name not in _FALLBACKS and all(self._choose(node, name) == name for node in nodes)

        keeps = list(map(kept, plan.partitions))
        if not any(keeps):
            return self._steps(graph, planned)
        steps = []
        for partition, keep in zip(plan.partitions, keeps, strict=True):
            part = graph.extract(graph.nodes[index] for index in partition.nodes)
            steps += self._load(part, partition.delegate, self._blob(partition)) if keep else self._steps(part, planned)
        return steps

    def _blob(self, partition: Partition) -> bytes:
        delegate = self._delegate(partition.delegate)
        if delegate is None or not partition.blob or partition.version == delegate.version:
            return partition.blob
        versions = f"version {partition.version}, and this is version {delegate.version}"
        self._say(partition.delegate, f"the model was compiled for {delegate.name} {versions}; compiling it again")
        return b""

    def _steps(self, graph: Graph, planned: Mapping[Value, str], failed: frozenset[str] = frozenset()) -> list[Step]:
        """Group nodes by delegate and stage, the most changes of delegate on any path to them. That forms no cycle."""
        groups: dict[tuple[int, str | Node], list[Node]] = {}
        made_in: dict[Value, tuple[int, str | Node]] = {}
        for node in graph.nodes:
            owner = node if node.op.subgraphs else self._choose(node, planned.get(node.output), failed)
            sources = [made_in[value] for value in node.inputs if value in made_in]
            key = max([stage + (other != owner) for stage, other in sources], default=0), owner
            groups.setdefault(key, []).append(node)
            made_in.update(dict.fromkeys(node.outputs, key))
        steps = []
        for (_, owner), nodes in sorted(groups.items(), key=lambda group: group[0][0]):
            part = _part(graph, nodes)
            if isinstance(owner, Node):
                steps.append(Step(part, HOST, ControlProgram(part, self._executable)))
            else:
                steps += self._load(part, owner, b"", failed)
        return steps

    def _load(self, graph: Graph, name: str, blob: bytes, failed: frozenset[str] = frozenset()) -> list[Step]:
        delegate = self._delegate(name)
        if not graph.outputs:
            return []
        assert delegate is not None
        try:
            return [Step(graph, name, delegate.load(graph, blob))]
        except Exception as error:  # A plug-in or a driver can fail in any way.
            if name == "reference" or _is_our_fault(delegate, error):
                raise
            self._say(name, f"the delegate {quoted(name)} failed to load, so its nodes run elsewhere: {error}")
            return self._steps(graph, {}, failed | {name})

    def _choose(self, node: Node, planned: str | None, failed: frozenset[str] = frozenset()) -> str:
        follow = [planned] if planned is not None and not node.op.subgraphs and self._follows(planned) else []
        for name in *follow, *self._order:
            if name not in failed and (delegate := self._delegate(name)) and delegate.supports(node) is None:
                return name
        raise AssertionError("the reference delegate supports every node")

    def _follows(self, name: str) -> bool:
        """Whether the plan's choice of this delegate stands."""
        if name in self._named or name == "reference":
            return True
        if self._named:
            return name == "cpu" and "reference" not in self._named
        if (delegate := self._delegate(name)) is None:
            return False
        if name not in self._standby:
            self._standby[name] = delegate.standby()
        if (reason := self._standby[name]) is not None:
            self._say(name, f"nodes planned for {name} run on the CPU: {reason}")
        return reason is None

    def _delegate(self, name: str) -> Delegate | None:
        if name not in self._delegates:
            choice = self._named.get(name, name)
            try:
                kind = registry.find(choice) if isinstance(choice, str) else choice
                self._delegates[name] = kind if isinstance(kind, Delegate) else kind(self._options(name))
            except Exception as error:
                is_ours = isinstance(choice, str) and choice in registry.OURS
                if is_ours and (name == "cpu" or not isinstance(error, Error)):
                    raise  # It is there, and is broken or objects to a setting such as POCKETGRAPH_ISA.
                self._delegates[name] = None
                self._say(name, f"{error}; its nodes run elsewhere")
        return self._delegates[name]

    def _options(self, name: str) -> Options:
        profile = None
        if self._model.profile and name not in _FALLBACKS:
            from pocketgraph.devices import parse_profile

            profile = parse_profile(self._model.profile)
        return Options(self._threads, self._model.rounding, profile, self._model.arithmetic)

    def _say(self, name: str, message: str) -> None:
        if name not in self._said:
            self._said.add(name)
            warnings.warn(printable(message), Notice, stacklevel=2)


def _is_our_fault(delegate: Delegate, error: Exception) -> bool:
    """Our own delegates turn a partition down with `Error`. Anything else is a bug, which must not be hidden."""
    kind = type(delegate)
    return kind.__module__.startswith("pocketgraph.") and kind.name in registry.OURS and not isinstance(error, Error)


def _check_types(graph: Graph) -> None:
    """Checks the first computed tensor of each type, as the others would pass or fail with it."""
    firsts: dict[TensorType, Value] = {}
    for node in graph.walk():
        for value in node.outputs:
            if firsts.setdefault(value.type, value) is value:
                check_value(value)


def _name_of(choice: DelegateChoice) -> str:
    name = choice if isinstance(choice, str) else getattr(choice, "name", None)
    if not isinstance(name, str):
        raise Error(f"{choice!r} is not a delegate; give a name such as 'cpu', or a Delegate that has a `name`")
    return name


def _part(graph: Graph, nodes: Sequence[Node]) -> Graph:
    """`graph.extract`, but all of a graph keeps the order of its inputs and outputs where it can."""
    part = graph.extract(nodes)
    is_whole = len(nodes) == len(graph.nodes) and len(part.inputs) == len(graph.inputs)
    return graph if is_whole and Counter(part.outputs) == Counter(graph.outputs) else part
