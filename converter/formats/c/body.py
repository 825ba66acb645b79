"""The statements of the entry points, and the parameters and constants that they name."""

from __future__ import annotations

import hashlib
import textwrap
from collections.abc import Iterator, Sequence

import numpy as np

from pocketgraph.converter.formats.c import text
from pocketgraph.delegates.cpu import plans
from pocketgraph.delegates.cpu.plans import Call, Place, Plan, Step
from pocketgraph.runtime import delegate, planner
from pocketgraph.schema import limits
from pocketgraph.schema.graph import Value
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
        if (status != PG_OK) return POCKETGRAPH_DIVIDED_BY_ZERO; \\
    } while (0)
"""


def aligned(size: int) -> int:
    return size + -size % ALIGNMENT


def plus(address: str, offset: int) -> str:
    return f"{address} + {offset}" if offset else address


def copies(targets: Sequence[str], sources: Sequence[str], values: Sequence[Value]) -> Iterator[str]:
    for target, source, value in zip(targets, sources, values, strict=True):
        if value.type.nbytes:
            yield f"memcpy({target}, {source}, {value.type.nbytes});"


class Body:
    """An address is a C expression of type `char *`."""

    def __init__(self) -> None:
        self.arena_bytes = 0
        self.kernel_files: set[str] = set()
        self._end = 0
        self._positions: dict[int, int] = {}
        self._params: dict[tuple[str, bytes], str] = {}
        self._constants: dict[bytes, tuple[str, Array]] = {}

    def start(self, plan: Plan) -> None:
        """Entry points take turns in the arena. There is time here to search for a smaller one than the plan's own."""
        buffers = [buffer for buffer in plan.buffers if buffer.home == plans.ARENA]
        lives = [(buffer.first, buffer.last + 1, buffer.nbytes) for buffer in buffers]
        found = planner.plan_memory(lives, delegate.ALIGNMENT), [buffer.position for buffer in buffers]
        positions = min(found, key=lambda positions: planner.arena_bytes(lives, positions))
        self._positions = {buffer.identity: position for buffer, position in zip(buffers, positions, strict=True)}
        self._end = planner.arena_bytes(lives, positions)
        self.arena_bytes = max(self.arena_bytes, self._end)

    def reserve(self, value: Value) -> str:
        """A place after the planned part of the arena, for the whole of this entry point."""
        start = aligned(self._end)
        self._end = start + value.type.nbytes
        self.arena_bytes = max(self.arena_bytes, self._end)
        return plus("arena", start)

    def constant(self, data: Array) -> str:
        """Equal constants are written once."""
        raw = np.ascontiguousarray(data).reshape(-1).view(np.uint8)
        digest = hashlib.sha256(raw.data).digest()
        name, _ = self._constants.setdefault(digest, (f"constant_{len(self._constants)}", raw))
        return f"(char *){name}"

    def statements(self, plan: Plan, tensors: Sequence[str]) -> Iterator[str]:
        """`tensors` has the address of each of the graph's inputs, and then of its outputs."""

        def address(place: Place | None) -> str:
            if place is None:
                return "NULL"
            if place.buffer.data is not None:
                return plus(self.constant(np.frombuffer(place.buffer.data, np.uint8)), place.offset)
            if place.buffer.home == plans.ARENA:
                return plus("arena", self._positions[place.buffer.identity] + place.offset)
            return plus(tensors[place.buffer.home - plans.FIRST_INPUT], place.offset)

        for number, step in enumerate(plan.steps, 1):
            operands = list(map(address, step.operands))
            yield text.comment(", ".join(f'{node.op.name} "{node.name}"' for node in step.nodes))
            if step.call is None:
                yield _control(step, number, *operands)
            else:
                yield self._call(step.call, address(step.call.space), operands)

    def _call(self, call: Call, space: str, operands: Sequence[str]) -> str:
        self.kernel_files.add(call.file)
        params = self._params.setdefault((call.params_type, call.params), f"params_{len(self._params)}")
        return f"CALL({call.kernel}, {params}, {call.tasks}, {space}, {', '.join(operands)});"

    def params(self) -> Iterator[str]:
        """Each struct holds only numbers of 32 bits, so it can be given as its words."""
        for (kind, content), name in self._params.items():
            words = ", ".join(map(text.number, np.frombuffer(content, np.int32).tolist()))
            lines = textwrap.fill(words, 116, initial_indent="    ", subsequent_indent="    ", break_on_hyphens=False)
            union = f"union {{ int32_t words[{len(content) // 4}]; {kind} fields; }}"
            yield f"static const {union} {name} = {{{{\n{lines}\n}}}};\n"

    def constants(self, alignment: int) -> Iterator[bytes]:
        for name, data in self._constants.values():
            yield f"\nstatic _Alignas({alignment}) const char {name}[] =".encode()
            yield from text.string_rows(data)
            yield b";\n"


def _control(step: Step, number: int, operand: str = "") -> str:
    counter = f"*(int64_t *)(void *)({operand})"
    return {
        "label": f"step_{number}:;",
        "jump": f"goto step_{step.target};",
        "jump_unless": f"if (!*({operand})) goto step_{step.target};",
        "start_loop": f"{counter} = 0;",
        "count_trip": f"if (++{counter} > {limits.LOOP_TRIPS.value}) return POCKETGRAPH_TOO_MANY_TRIPS;",
    }[step.kind]
