"""Checks a delegate against the reference. Anyone can run it on theirs:

    python -m pocketgraph.runtime.conformance DELEGATE [GLOB ...]

DELEGATE is the name of an installed delegate or `module:Class`, and the globs choose cases by name.
A delegate may decline any node. What it accepts, it must compute rightly.
"""

from __future__ import annotations

import math
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum, auto
from fnmatch import fnmatchcase

import numpy as np

from pocketgraph.runtime.conformance.cases import CASES, Case
from pocketgraph.runtime.delegate import ALIGNMENT, Delegate, Program
from pocketgraph.schema.errors import Error
from pocketgraph.schema.evaluate import evaluate_graph
from pocketgraph.schema.graph import Value
from pocketgraph.schema.types import Array

_GUARD_BYTES, _POISON = 64, 0xFF  # As a float, the poison is NaN.


class Verdict(StrEnum):
    PASSED = auto()
    DECLINED = auto()
    FAILED = auto()


@dataclass(frozen=True)
class Result:
    case: str
    verdict: Verdict
    detail: str = ""


class _Failure(Exception):
    pass


def check(delegate: Delegate, globs: Iterable[str] = ("*",)) -> Iterator[Result]:
    """The result of each case whose name matches a glob."""
    for name in names(globs):
        yield check_case(delegate, name, CASES[name]())


def names(globs: Iterable[str]) -> list[str]:
    globs = tuple(globs)
    return [name for name in CASES if any(fnmatchcase(name, glob) for glob in globs)]


def check_case(delegate: Delegate, name: str, case: Case) -> Result:
    try:
        for node in case.graph.nodes:
            if (reason := delegate.supports(node)) is not None:
                _expect(isinstance(reason, str) and reason, f"supports() must give None or a reason, not {reason!r}")
                return Result(name, Verdict.DECLINED, reason)
            _expect(0 <= (cost := delegate.cost(node)) < math.inf, f"cost() gives {cost} for {node}")
        try:
            blob = delegate.compile(case.graph)
        except Error as error:
            return Result(name, Verdict.DECLINED, str(error))
        _check_program(delegate, delegate.load(case.graph, blob), case)
        if blob:  # A file that another version wrote comes without its blob.
            _check_program(delegate, delegate.load(case.graph), case)
    except _Failure as failure:
        return Result(name, Verdict.FAILED, str(failure))
    except Exception as error:
        return Result(name, Verdict.FAILED, f"it raised {type(error).__name__}: {error}")
    return Result(name, Verdict.PASSED)


def _check_program(delegate: Delegate, program: Program, case: Case) -> None:
    """Runs other inputs in between, to show that nothing is left over from one run to the next."""
    first = _run(program, case, case.inputs)
    expected = evaluate_graph(case.graph, case.inputs, delegate.options.rounding)
    for value, wanted, found in zip(case.graph.outputs, expected, first, strict=True):
        _compare(value, wanted, found, case.tolerance)
    if case.bad_inputs:
        try:
            _run(program, case, case.bad_inputs)
        except Error:
            pass
        else:
            raise _Failure("it accepts bad data, where it should raise Error")
    _run(program, case, [np.flip(array) for array in case.inputs])
    again = _run(program, case, case.inputs)
    _expect(all(a.tobytes() == b.tobytes() for a, b in zip(first, again, strict=True)), "a second run gives other bits")


def _run(program: Program, case: Case, inputs: Sequence[Array]) -> list[Array]:
    given = [_Guarded(value) for value in case.graph.inputs]
    for guarded, array in zip(given, inputs, strict=True):
        guarded.array[...] = array
    outputs = [_Guarded(value) for value in case.graph.outputs]
    memory = np.full(program.scratch_bytes + ALIGNMENT + _GUARD_BYTES, _POISON, np.uint8)
    start = -memory.ctypes.data % ALIGNMENT
    end = start + program.scratch_bytes
    program.run([each.array for each in given], [each.array for each in outputs], memory[start:end])
    unchanged = (each.array.tobytes() == array.tobytes() for each, array in zip(given, inputs, strict=True))
    _expect(all(unchanged), "it changes an input")
    _expect(all(each.is_intact() for each in given + outputs), "it writes outside a tensor")
    _expect((memory[end:] == _POISON).all(), "it writes past the scratch memory that it asked for")
    return [each.array for each in outputs]


class _Guarded:
    """An array of poison between two bands of it, aligned to its elements and no further."""

    def __init__(self, value: Value) -> None:
        self._start = _GUARD_BYTES + value.dtype.numpy.itemsize
        self._end = self._start + value.type.nbytes
        self._memory = np.full(self._end + _GUARD_BYTES, _POISON, np.uint8)
        self.array = self._memory[self._start : self._end].view(value.dtype.numpy).reshape(value.type.static_shape)

    def is_intact(self) -> bool:
        return bool((self._memory[: self._start] == _POISON).all() and (self._memory[self._end :] == _POISON).all())


def _compare(value: Value, wanted: Array, found: Array, tolerance: float) -> None:
    if value.dtype.is_float:
        peak = float(np.abs(wanted[np.isfinite(wanted)]).max(initial=0))
        right = np.isclose(found.astype(np.float64), wanted, rtol=0, atol=tolerance * peak, equal_nan=True)
    else:
        right = found.view(np.uint8) == wanted if value.dtype.numpy.kind == "b" else found == wanted
    if not np.all(right):
        at = tuple(map(int, np.argwhere(~np.asarray(right))[0]))
        count = f"{np.size(right) - np.count_nonzero(right)} of {np.size(right)}"
        raise _Failure(f"{count} elements of {value.name} are wrong: at {at} it gives {found[at]}, not {wanted[at]}")


def _expect(condition: object, problem: str) -> None:
    if not condition:
        raise _Failure(problem)


def main(arguments: Sequence[str]) -> int:
    if not arguments or arguments[0].startswith("-"):
        print(__doc__, file=sys.stderr)
        return 2
    try:
        delegate = _delegate_class(arguments[0])()
    except Error as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    counts: Counter[Verdict] = Counter()
    for result in check(delegate, arguments[1:] or ["*"]):
        counts[result.verdict] += 1
        if result.verdict is not Verdict.PASSED:
            print(f"{result.verdict} {result.case}: {result.detail}")
    print(", ".join(f"{counts[verdict]} {verdict}" for verdict in Verdict))
    return 1 if counts[Verdict.FAILED] or not counts[Verdict.PASSED] else 0


def _delegate_class(name: str) -> type[Delegate]:
    import pkgutil

    from pocketgraph.runtime import registry

    if ":" not in name:
        return registry.find(name)
    try:
        found: type[Delegate] = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise Error(f"cannot import {name}: {error}") from None
    return found
