"""`pg.jit`: capture a function, optimize its graph, and run that on the delegates for as long as it stays true."""

from __future__ import annotations

import contextlib
import dis
import functools
import inspect
import operator
from collections.abc import Callable, Hashable, Iterable
from types import CodeType, MethodType
from typing import Any

import numpy as np

from pocketgraph.converter.eager.capture.program import JitProgram
from pocketgraph.converter.eager.core import trees
from pocketgraph.converter.eager.core.context import context
from pocketgraph.converter.eager.core.tensor import Tensor
from pocketgraph.converter.eager.functions.creation import as_tensor
from pocketgraph.converter.eager.nn.module import Module
from pocketgraph.runtime.loader import DelegateChoice
from pocketgraph.schema.errors import require

_MAX_PROGRAMS = 64
_FEW_CALLS = 3
"""Weights are constants, which lets the passes fold them. One that changes within so many calls becomes an input."""


@functools.lru_cache(maxsize=256)
def _global_names(code: CodeType) -> list[str]:
    own = [each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL"]
    return own + [name for inner in code.co_consts if isinstance(inner, CodeType) for name in _global_names(inner)]


def _variables(function: Any) -> list[Any]:
    """What the closure and the global names of a plain function hold now."""
    function = inspect.unwrap(getattr(function, "__func__", function))
    if not inspect.isfunction(function):
        return []
    found = [function.__globals__.get(name) for name in _global_names(function.__code__)]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # It has not been assigned yet.
            found.append(cell.cell_contents)
    return found


class Compiled:
    """What `pg.jit` returns. It offers the attributes of the function or module that it wraps."""

    def __init__(self, function: Any, delegates: Iterable[DelegateChoice] | None, threads: int | None) -> None:
        require(callable(function), f"pg.jit takes a function or a module, not {type(function).__name__}")
        functools.update_wrapper(self, function, updated=())
        self._function, self._threads = function, threads
        self._delegates = None if delegates is None else [delegates] if isinstance(delegates, str) else [*delegates]
        self._programs: dict[object, list[JitProgram]] = {}
        self._variables = _variables(function)
        self._latest: JitProgram | None = None

    @property
    def placement(self) -> dict[str, str]:
        """The delegate that ran each node in the latest call, by node name."""
        return {} if self._latest is None else self._latest.interpreter.placement

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._function, name)

    def __get__(self, instance: object, owner: object = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        if context.trace is not None:
            return self._function(*arguments, **options)
        leaves, rebuild = trees.flatten((arguments, options))
        given = rebuild(as_tensor(x) if isinstance(x, np.ndarray) else x for x in leaves)
        inputs, fill = trees.split(given)

        def call(tensors: list[Tensor]) -> Any:
            positional, named = fill(tensors)
            return self._function(*positional, **named)

        self._latest = self._program(given, call, inputs)
        return self._latest.run(call, inputs, functools.partial(self._holds, self._variables))

    def _holds(self, variables: list[Any]) -> bool:
        return all(map(operator.is_, variables, _variables(self._function)))

    def _program(self, arguments: Any, call: Callable[[list[Tensor]], Any], inputs: list[Tensor]) -> JitProgram:
        if not self._holds(self._variables):
            self._programs.clear()
        programs, free = self._programs.setdefault(_signature(arguments), []), []
        if (program := next((each for each in programs if each.suits_modes()), None)) is not None:
            if program.suits_python() and not program.changed():
                return program
            programs.remove(program)
            free = program.states + (program.changed() if program.calls <= _FEW_CALLS else [])
        program = JitProgram(call, inputs, free)
        program.load(self._delegates, self._threads)
        programs.append(program)
        self._variables = _variables(self._function)
        within_reach = getattr(self._function, "__self__", None), *self._variables, *trees.flatten(arguments)[0]
        program.watch(x for x in within_reach if isinstance(x, Module))
        if len(self._programs) > _MAX_PROGRAMS:
            del self._programs[next(iter(self._programs))]
        return program


def _signature(arguments: Any) -> object:
    parts: list[object] = [context.grad_enabled]
    for path, x in trees.items(arguments):
        if isinstance(x, Tensor):
            parts.append((path, x.dtype, x._shape, x.requires_grad))
        else:
            require(isinstance(x, Hashable), f"pg.jit cannot take a {type(x).__name__}; pass tensors or plain values")
            parts.append((path, type(x), x))
    return tuple(parts)


def jit(function: Any = None, delegates: Iterable[DelegateChoice] | None = None, threads: int | None = None) -> Any:
    """`function`, or a module, run as an optimized graph. It serves as a decorator too, with or without arguments.

    It is captured at the first call for each combination of tensor types, other arguments and train or eval modes, and
    again when a weight or a module's attribute has changed. `backward` through its result runs the Python code again.
    """
    if function is None:
        return functools.partial(jit, delegates=delegates, threads=threads)
    return Compiled(function, delegates, threads)
