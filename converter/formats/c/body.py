"""The statements of the entry points, and the parameters and constants that they name."""

from __future__ import annotations

import hashlib
import textwrap
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from pocketgraph.converter.formats.c import text
from pocketgraph.converter.formats.c.loading import Listing
from pocketgraph.delegates.cpu.abi import Struct
from pocketgraph.delegates.cpu.calls import Buffer, Call, Home
from pocketgraph.delegates.cpu.schedule import round_up
from pocketgraph.runtime.executable import ControlProgram, Executable, Step
from pocketgraph.schema import limits, ops
from pocketgraph.schema.errors import Error
from pocketgraph.schema.graph import Graph, Value
from pocketgraph.schema.types import Array

ALIGNMENT = 8
"""Of the arena and the state: that of the widest element."""

HELPERS = """
static inline int run_tasks(pg_kernel kernel, const void *params, void *const *operands, char *space, int32_t tasks) {
    int status = PG_OK;
    for (int32_t task = 0; task < tasks && status == PG_OK; task++) status = kernel(params, operands, space, task);
    return status;
}

#define CALL(kernel, params, tasks, space, ...) \\
    do { \\
        const int status = run_tasks(kernel, &params, (void *const[PG_MAX_OPERANDS]){__VA_ARGS__}, space, tasks); \\
        if (status == PG_NOT_A_NUMBER) return POCKETGRAPH_NOT_A_NUMBER; \\
        if (status == PG_BAD_INDEX) return POCKETGRAPH_BAD_INDEX; \\
    } while (0)
"""


def plus(address: str, offset: int) -> str:
    return f"{address} + {offset}" if offset else address


def copies(targets: Sequence[str], sources: Sequence[str], values: Sequence[Value]) -> Iterator[str]:
    for target, source, value in zip(targets, sources, values, strict=True):
        if target != source and value.type.nbytes:
            yield f"memcpy({target}, {source}, {value.type.nbytes});"


def indented(lines: Iterator[str]) -> Iterator[str]:
    return (f"    {line}" for line in lines)


class Body:
    """An address is a C expression of type `char *`. All are fixed, so subgraphs are written out where they run."""

    def __init__(self) -> None:
        self.arena_bytes = 0
        self.kernels: set[str] = set()
        self._end = 0
        self._params: dict[str, str] = {}
        self._constants: dict[bytes, tuple[str, Array]] = {}

    def start(self, executable: Executable) -> None:
        """Entry points take turns in the arena."""
        self._end = executable.arena_bytes
        self.arena_bytes = max(self.arena_bytes, self._end)

    def reserve(self, value: Value) -> str:
        """A place after the planned part of the arena, for the whole of this entry point."""
        start = round_up(self._end, ALIGNMENT)
        self._end = start + value.type.nbytes
        self.arena_bytes = max(self.arena_bytes, self._end)
        return plus("arena", start)

    def constant(self, data: Array) -> str:
        """Equal constants are written once."""
        raw = np.ascontiguousarray(data).reshape(-1).view(np.uint8)
        name, _ = self._constants.setdefault(
            hashlib.sha256(raw.data).digest(), (f"constant_{len(self._constants)}", raw)
        )
        return f"(char *){name}"

    def graph(self, executable: Executable, base: int, inputs: Sequence[str], outputs: Sequence[str]) -> Iterator[str]:
        """`base` is where the executable's part of the arena starts."""
        graph, offsets = executable.graph, {block.owner: base + block.offset for block in executable.blocks}
        places = {owner: plus("arena", offset) for owner, offset in offsets.items() if isinstance(owner, Value)}
        places.update(zip(graph.outputs, outputs, strict=True))
        places.update(zip(graph.inputs, inputs, strict=True))
        for step in executable.steps:
            if isinstance(step.program, ControlProgram):
                yield from self._control(step.graph, step.program.executables, offsets[step], places)
            elif isinstance(step.program, Listing):
                for call in step.program.calls:
                    yield from self._call(call, step, offsets[step], places)
            else:
                raise Error(f"cannot write the nodes from {step.graph.nodes[0]} on as C, as the warning above says")
        yield from copies(outputs, self._addresses(graph.outputs, places), graph.outputs)

    def _addresses(self, values: Sequence[Value], places: Mapping[Value, str]) -> list[str]:
        return [self.constant(value.elements) if value.is_constant else places[value] for value in values]

    def _call(self, call: Call, step: Step, scratch: int, places: Mapping[Value, str]) -> Iterator[str]:
        def address(buffer: Buffer, offset: int = 0) -> str:
            if buffer.home is Home.SCRATCH:
                return plus("arena", scratch + buffer.position + offset)
            if buffer.data is not None:
                return plus(self.constant(buffer.data), offset)
            values = step.graph.inputs if buffer.home is Home.INPUT else step.graph.outputs
            return plus(places[values[buffer.position]], offset)

        operands = [address(each.buffer, each.offset) if each else "NULL" for each in call.operands]
        while operands[-1] == "NULL":
            operands.pop()
        self.kernels.add(call.kernel)
        params = self._params.setdefault(_declaration(call.params), f"params_{len(self._params)}")
        space = address(call.space) if call.space else "NULL"
        yield text.comment(", ".join(f'{node.op.name} "{node.name}"' for node in call.nodes))
        yield f"CALL({call.kernel}, {params}, {call.tasks}, {space}, {', '.join(operands)});"

    def _control(
        self, part: Graph, executables: Mapping[Graph, Executable], scratch: int, places: Mapping[Value, str]
    ) -> Iterator[str]:
        (node,) = part.nodes
        op, operands = node.op, self._addresses(node.inputs, places)
        results = [places.get(value) or self.reserve(value) for value in node.outputs]
        yield text.comment(f'{op.name} "{node.name}"')
        if isinstance(op, ops.If):
            yield f"if (*({operands[0]})) {{"
            yield from indented(self.graph(executables[op.then], scratch, operands[1:], results))
            yield "} else {"
            yield from indented(self.graph(executables[op.otherwise], scratch, operands[1:], results))
        else:
            assert isinstance(op, ops.While)
            goes_on, following = self.reserve(op.condition.outputs[0]), [self.reserve(v) for v in node.outputs]
            yield from copies(results, operands, node.outputs)
            yield "for (int64_t trips = 1;; trips++) {"
            yield from indented(self.graph(executables[op.condition], scratch, results, [goes_on]))
            yield f"    if (!*({goes_on})) break;"
            yield f"    if (trips > {limits.LOOP_TRIPS.value}) return POCKETGRAPH_TOO_MANY_TRIPS;"
            yield from indented(self.graph(executables[op.body], scratch, results, following))
            yield from indented(copies(results, following, node.outputs))
        yield "}"

    def params(self) -> str:
        return "".join(f"{declaration.replace('@', name)}\n" for declaration, name in self._params.items())

    def constants(self, alignment: int) -> Iterator[bytes]:
        for name, data in self._constants.values():
            yield f"\nstatic _Alignas({alignment}) const char {name}[] =".encode()
            yield from text.string_rows(data)
            yield b";\n"


def _declaration(params: Struct) -> str:
    """With `@` for its name."""
    fields = ", ".join(f"{name}={text.number(value)}" for name, value in params.items() if value)
    lines = textwrap.fill(fields, 116, initial_indent="    ", subsequent_indent="    ", break_on_hyphens=False)
    return f"static const {params.name} @ = {{\n{lines}\n}};"
