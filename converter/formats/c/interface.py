"""What an app sees of an exported model: the header, the functions that it declares, and the optional `main`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from pocketgraph.converter.formats.c import text
from pocketgraph.converter.formats.c.body import ALIGNMENT, Body, aligned, copies, plus
from pocketgraph.delegates.cpu.plans import Plan
from pocketgraph.schema.graph import Value
from pocketgraph.schema.model import Entry, Model

_STATUSES = """#ifndef POCKETGRAPH_STATUSES
#define POCKETGRAPH_STATUSES
enum {
    POCKETGRAPH_OK,
    POCKETGRAPH_NOT_A_NUMBER,   /* NaN reached a tensor that is quantized. */
    POCKETGRAPH_BAD_INDEX,      /* An index is out of range. */
    POCKETGRAPH_MISALIGNED,     /* The arena or the state is not aligned. */
    POCKETGRAPH_TOO_MANY_TRIPS, /* A loop of the model did not end. */
    POCKETGRAPH_DIVIDED_BY_ZERO /* An integer is divided by zero. */
};
#endif"""

_MAIN = """
#ifdef POCKETGRAPH_MAIN
#include <stdio.h>

/* Runs the model on each set of inputs that standard input holds, as raw bytes, and writes the outputs' bytes. */
int main(void) {{
    static const char *const problems[] = {{
        "", "NaN reached a quantized tensor", "an index is out of range", "misaligned memory", "a loop did not end",
        "an integer is divided by zero",
    }};
    static _Alignas(64) char arena[{macro}_ARENA_BYTES];
{declarations}
    for (;;) {{
        size_t got = 0;
{reads}
        if (got != {wanted}) return fprintf(stderr, "the inputs are {wanted} bytes, but %zu came\\n", got), 2;
        const int status = {call};
        if (status != POCKETGRAPH_OK) return fprintf(stderr, "%s\\n", problems[status]), 2;
{writes}
        if (fflush(stdout) || ferror(stdout)) return perror("cannot write the outputs"), 2;
        if ({ended}) return 0;
    }}
}}
#endif
"""


def _distinct(names: Iterable[str]) -> list[str]:
    """Names that are the same but for their case get a number."""
    found: dict[str, str] = {}
    for name in names:
        choice, count = name, 1
        while choice.upper() in found:
            choice = f"{name}_{(count := count + 1)}"
        found[choice.upper()] = choice
    return list(found.values())


@dataclass(frozen=True)
class _Argument:
    name: str
    macro: str
    source_name: str
    value: Value

    @property
    def type(self) -> str:
        return text.element_type(self.value.dtype)

    def describe(self) -> Iterator[str]:
        shape, found = self.value.type.static_shape, self.value.quantization
        yield text.comment(
            f'{self.name} is "{self.source_name}": {self.value.dtype} {list(shape)}, in row-major order.'
        )
        yield f"#define {self.macro}_ELEMENTS {self.value.type.size}"
        if found is not None and found.per_tensor:
            yield f"#define {self.macro}_SCALE {text.number(float(found.scale))}"
            yield f"#define {self.macro}_ZERO_POINT ({found.zero_point})"


def _arguments(macro: str, kind: str, tensors: Mapping[str, Value]) -> list[_Argument]:
    """The prefix keeps a tensor's name from being a keyword or a macro."""
    names = _distinct(f"{kind[:-3]}_{text.identifier(name)[:40] or i}" for i, name in enumerate(tensors))
    return [
        _Argument(name, f"{macro}_{kind.upper()}_{i}", *tensor)
        for i, (name, tensor) in enumerate(zip(names, tensors.items(), strict=True))
    ]


@dataclass(frozen=True)
class _Function:
    name: str
    entry: Entry
    inputs: list[_Argument]
    outputs: list[_Argument]


class Interface:
    """Every public name starts with `prefix`, in lower or upper case."""

    def __init__(self, model: Model, prefix: str) -> None:
        self._model, self._prefix, self._macro = model, prefix, prefix.upper()
        self._state_offsets, self._state_bytes = dict[str, int](), 0
        for name, value in model.states.items():
            self._state_offsets[name] = self._state_bytes
            self._state_bytes += aligned(value.type.nbytes)

    @cached_property
    def _functions(self) -> list[_Function]:
        others = _distinct(text.identifier(entry.name) or "entry" for entry in self._model.entries[1:])
        functions = []
        for entry, suffix in zip(self._model.entries, ["", *(f"_{name}" for name in others)], strict=True):
            macro = self._macro + suffix.upper()
            arguments = _arguments(macro, "input", entry.inputs), _arguments(macro, "output", entry.outputs)
            functions.append(_Function(f"{self._prefix}_run{suffix}", entry, *arguments))
        return functions

    def _signature(self, function: _Function, memory: str = "") -> str:
        parameters = [f"void *arena{memory}", *([f"void *state{memory}"] if self._model.states else [])]
        parameters += [f"const {each.type} *{each.name}" for each in function.inputs]
        parameters += [f"{each.type} *{each.name}" for each in function.outputs]
        line = f"int {function.name}({', '.join(parameters)})"
        return line if len(line) < 118 else f"int {function.name}(\n    " + ",\n    ".join(parameters) + ")"

    def header(self, arena_bytes: int) -> str:
        guard = f"POCKETGRAPH_MODEL_{self._macro}_H"
        opening = (
            f'#ifndef {guard}\n#define {guard}\n\n#include <stdint.h>\n\n#ifdef __cplusplus\nextern "C" {{\n#endif'
        )
        closing = "#ifdef __cplusplus\n}\n#endif\n\n#endif\n"
        return "\n\n".join([opening, _STATUSES, *self._declarations(arena_bytes), closing])

    def _declarations(self, arena_bytes: int) -> Iterator[str]:
        model, macro, prefix = self._model, self._macro, self._prefix
        yield (
            "/* The arena is working memory. Nothing stays there between runs, so models may take turns in one. */\n"
            f"#define {macro}_ARENA_BYTES {arena_bytes}\n#define {macro}_ALIGNMENT {ALIGNMENT}"
        )
        if model.states:
            yield (
                "/* The state is aligned as the arena is, and persists between runs. Reset it before the first. */\n"
                f"#define {macro}_STATE_BYTES {max(self._state_bytes, ALIGNMENT)}\nvoid {prefix}_reset(void *state);"
            )
        if model.labels:
            yield (
                f"/* The names of the classes, in UTF-8. */\n#define {macro}_LABELS {len(model.labels)}\n"
                f"extern const char *const {prefix}_labels[{macro}_LABELS];"
            )
        if steps := model.preprocessing:
            yield text.comment(f"The caller scales pictures: (pixel / 255 - {list(steps.mean)}) / {list(steps.std)}.")
        for function in self._functions:
            yield "\n".join(line for each in function.inputs + function.outputs for line in each.describe())
            about = (
                f'Runs "{function.entry.name}", and gives POCKETGRAPH_OK or what went wrong. No buffers may overlap.'
            )
            yield f"{text.comment(about)}\n{self._signature(function)};"

    def definitions(self, body: Body, plans: list[Plan]) -> str:
        parts = [self._reset(body)] if self._model.states else []
        if self._model.labels:
            labels = "".join(f"    {text.string(label)},\n" for label in self._model.labels)
            parts.append(f"const char *const {self._prefix}_labels[{self._macro}_LABELS] = {{\n{labels}}};")
        for function, plan in zip(self._functions, plans, strict=True):
            statements = "\n".join(f"    {line}" for line in self._run(body, function, plan))
            parts.append(f"{self._signature(function, '_start')} {{\n{statements}\n}}")
        return "".join(f"\n{part}\n" for part in parts)

    def _state(self, names: Iterable[str]) -> list[str]:
        return [plus("(char *)state_start", self._state_offsets[name]) for name in names]

    def _reset(self, body: Body) -> str:
        states = {name: value for name, value in self._model.states.items() if any(value.elements.tobytes())}
        sources = [body.constant(value.elements) for value in states.values()]
        lines = (
            f"memset(state_start, 0, {self._macro}_STATE_BYTES);",
            *copies(self._state(states), sources, [*states.values()]),
        )
        return f"void {self._prefix}_reset(void *state_start) {{\n    " + "\n    ".join(lines) + "\n}"

    def _run(self, body: Body, function: _Function, plan: Plan) -> Iterator[str]:
        """New states wait in the arena until the end, so that a run that fails leaves the old ones."""
        entry, states = function.entry, [self._model.states[name] for name in function.entry.writes]
        body.start(plan)
        waiting = [body.reserve(value) for value in states]
        inputs, outputs = ([f"(char *){each.name}" for each in side] for side in (function.inputs, function.outputs))
        addresses = "((uintptr_t)arena | (uintptr_t)state_start)" if self._model.states else "(uintptr_t)arena"
        yield "char *const arena = arena_start;"
        yield f"if ({addresses} % {self._macro}_ALIGNMENT) return POCKETGRAPH_MISALIGNED;"
        yield from body.statements(plan, [*inputs, *self._state(entry.reads), *outputs, *waiting])
        yield from copies(self._state(entry.writes), waiting, states)
        yield "return POCKETGRAPH_OK;"

    def main(self) -> str:
        function = self._functions[0]
        tensors = function.inputs + function.outputs
        declarations = [f"static {each.type} {each.name}[{max(each.value.type.size, 1)}];" for each in tensors]
        if self._model.states:
            declarations += [
                f"static _Alignas(64) char state[{self._macro}_STATE_BYTES];",
                f"{self._prefix}_reset(state);",
            ]
        arguments = "arena", *(["state"] if self._model.states else []), *(each.name for each in tensors)
        wanted = sum(each.value.type.nbytes for each in function.inputs)
        return _MAIN.format(
            macro=self._macro,
            declarations="\n".join(f"    {line}" for line in declarations),
            reads="\n".join(
                f"        got += fread({x.name}, 1, {x.value.type.nbytes}, stdin);" for x in function.inputs
            ),
            wanted=wanted,
            call=f"{function.name}({', '.join(arguments)})",
            writes="\n".join(f"        fwrite({x.name}, 1, {x.value.type.nbytes}, stdout);" for x in function.outputs),
            ended="ungetc(getchar(), stdin) == EOF" if wanted else "1",
        )
