"""A model: named entry points that share weights and state, and what is stored beside them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import TypeAlias

from pocketgraph.schema.dims import Shape
from pocketgraph.schema.errors import Error, quoted
from pocketgraph.schema.graph import Graph, Node, Value
from pocketgraph.schema.types import Arithmetic, Rounding

MAIN = "main"
"""The name of the entry point of a model that has only one."""

InputShapes: TypeAlias = Mapping[str, Shape]
"""Shapes that the user asked for, by input name. They take the place of the source's."""


class Layout(StrEnum):
    NCHW = "nchw"
    NHWC = "nhwc"


@dataclass(frozen=True)
class Preprocessing:
    """How a picture becomes an input: resize, crop the centre to size, then `(pixel / 255 - mean) / std`."""

    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    """Like `mean`, one figure for each channel or one for all."""
    resize: int = 0
    """The length to which the shorter side is scaled; 0 scales the picture until it just covers the input."""
    layout: Layout | None = None
    """Of the input. None where the source does not say: then the one axis of 1 or 3 holds the channels."""


@dataclass(frozen=True)
class Placement:
    delegate: str
    reason: str


@dataclass(frozen=True)
class Partition:
    """Nodes that one delegate runs in one call, as `graph.extract` of them."""

    delegate: str
    nodes: tuple[int, ...]
    """Positions in the entry's graph, in rising order."""
    version: int = 0
    """Of the delegate that made `blob`. Another version compiles again."""
    blob: bytes = field(default=b"", repr=False)
    """What `Delegate.compile` gave. It refers to the graph's constants, and holds no copy of them."""


@dataclass(frozen=True)
class Plan:
    """Where an entry's nodes should run. It is an overlay: the graph is whole without it."""

    placements: tuple[Placement, ...]
    """One for each node of the graph."""
    partitions: tuple[Partition, ...]
    """Each node is in exactly one. They can run in this order."""


@dataclass(frozen=True, eq=False)
class StoredProgram:
    """What libpocketgraph runs for an entry. It is made as a model is saved, and Python never reads it back."""

    graph: Graph | None
    """None if there is a `refusal`, which names the node that has no kernel."""
    tables: Mapping[Node, Value] = field(default_factory=dict)
    refusal: str = ""


@dataclass(frozen=True, eq=False)
class Entry:
    """A function of the model.

    The graph's inputs are those of `input_names`, then the states in `reads`, as they were when the call began.
    Its outputs are those of `output_names`, then new contents for the states in `writes`, stored when the call ends.
    So a graph has no side effects, and passes need to know nothing of state.
    """

    name: str
    graph: Graph
    input_names: tuple[str, ...]
    output_names: tuple[str, ...]
    reads: tuple[str, ...] = ()
    writes: tuple[str, ...] = ()
    plan: Plan | None = None

    @property
    def inputs(self) -> dict[str, Value]:
        return dict(zip(self.input_names, self.graph.inputs, strict=False))

    @property
    def outputs(self) -> dict[str, Value]:
        return dict(zip(self.output_names, self.graph.outputs, strict=False))

    def with_graph(self, graph: Graph) -> Entry:
        """The same signature on another graph. A plan belongs to the old graph, so it is dropped."""
        return replace(self, graph=graph, plan=None)


@dataclass(frozen=True, eq=False)
class Model:
    entries: tuple[Entry, ...]
    """The first is the default."""
    states: Mapping[str, Value] = field(default_factory=dict)
    """Tensors that persist between calls, each as the constant that it starts from."""
    rounding: Rounding = Rounding.FLOAT32
    preprocessing: Preprocessing | None = None
    labels: tuple[str, ...] = ()
    profile: str = ""
    """The device profile that the plans were made for, as TOML."""
    metadata: Mapping[str, str] = field(default_factory=dict)
    attachments: Mapping[str, bytes] = field(default_factory=dict)
    """Files that travel with the model, such as a vocabulary, by name."""
    arithmetic: Arithmetic = Arithmetic.FP32

    @staticmethod
    def of(graph: Graph, output_names: tuple[str, ...] | None = None) -> Model:
        """A model of one stateless graph. Its inputs keep their values' names."""
        if output_names is None:
            count = len(graph.outputs)
            output_names = ("output",) if count == 1 else tuple(f"output_{i}" for i in range(count))
        return Model((Entry(MAIN, graph, tuple(value.name for value in graph.inputs), output_names),))

    @property
    def graph(self) -> Graph:
        """Of the default entry."""
        return self.entries[0].graph

    @property
    def node_count(self) -> int:
        """Over all entries and their subgraphs."""
        return sum(1 for entry in self.entries for _ in entry.graph.walk())

    def entry(self, name: str | None = None) -> Entry:
        for entry in self.entries:
            if name in (None, entry.name):
                return entry
        known = ", ".join(quoted(entry.name) for entry in self.entries)
        raise Error(f"the model has no entry point {quoted(name)}; choose from {known}")

    def transformed(self, transform: Callable[[Graph], Graph]) -> Model:
        """Apply `transform` to every graph and subgraph. It must keep their inputs' and outputs' order."""
        return replace(self, entries=tuple(e.with_graph(e.graph.transformed(transform)) for e in self.entries))
