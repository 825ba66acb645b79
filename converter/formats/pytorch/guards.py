"""The sizes at which an exported program holds.

Tracing follows one path through the Python code, and records what it took for granted as guards, such as
`x.size()[2] % 32 == 0`. A graph has no guards, so each free size is narrowed to a range, or to every n-th size of a
range, on which they all hold. The interpreter then refuses any other.
"""

import ast
import functools
import operator
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from pocketgraph.converter.formats.pytorch.sizes import Sizes, as_python, expression_of
from pocketgraph.converter.formats.pytorch.tensors import torch
from pocketgraph.schema import dims
from pocketgraph.schema.dims import Dim, Shape, Symbol
from pocketgraph.schema.errors import Error, printable
from pocketgraph.schema.types import Array

_GRID_POINTS = 1 << 18
"""A guard on several sizes is tried on this many combinations, which are all of them if the ranges are small."""
_LARGEST_STEP = 512
_MOST_SIZES = 1 << 24
"""Of one symbol. Each is tried, so a longer range is cut."""

_OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Pow: operator.pow,
    ast.Div: np.divide,
    ast.FloorDiv: np.floor_divide,
    ast.Mod: np.mod,
    ast.USub: operator.neg,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.And: np.logical_and,
    ast.Or: np.logical_or,
    ast.Not: np.logical_not,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("floor", "ceil", "trunc", "round", "abs", "sqrt", "log2")},
    "float": np.float64,
    "int": np.trunc,
    "min": lambda *numbers: functools.reduce(np.minimum, numbers),
    "max": lambda *numbers: functools.reduce(np.maximum, numbers),
}


class Guard:
    """One condition, as Python text over the inputs' sizes or PyTorch's symbols. The text is parsed, never run."""

    def __init__(self, text: str, inputs: Mapping[str, Shape | None], sizes: Sizes) -> None:
        """`inputs` has every leaf of the arguments, with None for those that are not tensors."""
        self._text, self._inputs = text, inputs
        self._named = {str(name): size for name, size in sizes.symbols.items()}
        self._named |= {name: size for size, name in sizes.named.items()}
        self._tree = ast.parse(text, mode="eval").body
        self._sizes = {node: size for node in ast.walk(self._tree) if (size := self._size(node)) is not None}
        self.symbols = sorted(dims.symbols(self._sizes.values()), key=str)

    def __str__(self) -> str:
        """In the user's words: `x.size()[2]` for PyTorch's `L['x'].size()[2]`, and our names for its symbols."""
        text = re.sub(r"L\['(\w+)'\]", r"\1", self._text)
        return printable(re.sub(r"\w+", lambda word: str(self._named.get(word[0], word[0])), text))

    def holds(self, values: Mapping[Symbol, Array]) -> Array:
        """For arrays of sizes, which broadcast against each other."""
        with np.errstate(all="ignore"):
            return np.asarray(self._value(self._tree, values), bool)

    def _size(self, node: ast.AST) -> Dim | None:
        match node:
            case ast.Name(id=name):
                return self._named.get(name)
            case ast.Subscript(ast.Call(ast.Attribute(source, "size" | "stride" as kind)), ast.Constant(int(axis))):
                if (shape := self._shape(source)) is not None:
                    return shape[axis] if kind == "size" else dims.product(shape[axis + 1 :])
            case ast.Call(ast.Attribute(_, "storage_offset")):
                return 0
        return None

    def _shape(self, source: ast.expr) -> Shape | None:
        _, first, *path = re.findall(r"\w+", ast.unparse(source))
        if first == "flat_args":
            return list(self._inputs.values())[int(path[0])]
        return self._inputs.get("_".join([first, *path]), self._inputs.get("_".join(path)))

    def _value(self, node: ast.expr, values: Mapping[Symbol, Array]) -> Any:
        def apply(kind: ast.AST, *operands: ast.expr) -> Any:
            found = [self._value(operand, values) for operand in operands]
            function = _OPERATORS[type(kind)]
            return functools.reduce(function, found) if len(found) > 1 else function(*found)

        if node in self._sizes:
            return _evaluate(self._sizes[node], values)
        match node:
            case ast.Constant(int() | float() as number):
                return number
            case ast.BinOp(left, kind, right) | ast.Compare(left, [kind], [right]) if type(kind) in _OPERATORS:
                return apply(kind, left, right)
            case ast.UnaryOp(sign, operand) if type(sign) in _OPERATORS:
                return apply(sign, operand)
            case ast.BoolOp(connective, operands):
                return apply(connective, *operands)
            case ast.IfExp(test, then, otherwise):
                return np.where(*(self._value(part, values) for part in (test, then, otherwise)))
            case ast.Call(function, arguments) if (
                name := re.split(r"\W|sym_", ast.unparse(function))[-1]
            ) in _FUNCTIONS:
                return _FUNCTIONS[name](*(self._value(argument, values) for argument in arguments))
        raise Error(f"the program holds only where {self}, which cannot be checked; export it with fixed sizes")


def _evaluate(size: Dim, values: Mapping[Symbol, Array]) -> Any:
    def of_atom(atom: dims.Atom) -> Any:
        if isinstance(atom, Symbol):
            return values[atom]
        combine = np.floor_divide if isinstance(atom, dims.Quotient) else np.minimum
        return combine(*(_evaluate(part, values) for part in vars(atom).values()))

    if not isinstance(size, dims.Expr):
        return size
    return sum(functools.reduce(operator.mul, map(of_atom, monomial), c) for monomial, c in size.terms)


def guards_of(programs: Iterable[Any], inputs: Mapping[str, Shape | None], sizes: Sizes) -> list[Guard]:
    """What the tracer noted, the ranges that it worked out, the graph's assertions, and what the converters assumed."""
    texts = list(sizes.assumptions)
    for program in programs:
        texts += program._guards_code
        for symbol, span in program.range_constraints.items():
            if symbol in sizes.symbols:
                texts += [f"{symbol} >= {span.lower}"] * bool(span.lower > 2)
                texts += [f"{symbol} <= {span.upper}"] * bool(span.upper < 1 << 62)
        for node in program.graph.find_nodes(op="call_function", target=torch().ops.aten._assert_scalar.default):
            condition = expression_of(getattr(node.args[0], "meta", {}).get("val"))
            if (free := getattr(condition, "free_symbols", None)) and free <= sizes.symbols.keys():
                texts.append(as_python(condition))
    return [Guard(text, inputs, sizes) for text in dict.fromkeys(texts)]


def every_size(symbol: Symbol) -> Array:
    return np.arange(symbol.low, min(symbol.high + 1, symbol.low + _MOST_SIZES))


def guarded_sizes(guards: Iterable[Guard], symbols: Iterable[Symbol]) -> dict[Symbol, Array]:
    """For each symbol, the sizes in its range at which the guards that concern it alone hold."""
    allowed = {symbol: every_size(symbol) for symbol in symbols}
    for guard in guards:
        if len(guard.symbols) == 1:
            (symbol,) = guard.symbols
            allowed[symbol] = allowed[symbol][np.broadcast_to(guard.holds(allowed), allowed[symbol].shape)]
            _require(guard, allowed[symbol].size)
        elif not guard.symbols:
            _require(guard, guard.holds({}))
    return allowed


def check_jointly(guards: Iterable[Guard], allowed: Mapping[Symbol, Array]) -> None:
    """Refuse ranges on which a guard that relates several sizes fails: no narrowing of each alone would say that."""
    for guard in guards:
        if len(guard.symbols) > 1:
            count = round(_GRID_POINTS ** (1 / len(guard.symbols)))
            axes = np.meshgrid(*(_spread(allowed[symbol], count) for symbol in guard.symbols), sparse=True)
            _require(guard, guard.holds(dict(zip(guard.symbols, axes, strict=True))).all())


def _spread(sizes: Array, count: int) -> Array:
    """The smallest, and then ever further apart up to the largest. As floats, their products cannot overflow."""
    if len(sizes) > count:
        sizes = np.concatenate(
            [sizes[: count // 2], sizes[np.geomspace(count // 2, len(sizes) - 1, count // 2).round().astype(int)]]
        )
    return sizes.astype(np.float64)


def _require(guard: Guard, holds: object) -> None:
    if not holds:
        raise Error(f"the program holds only where {guard}; give --input-shape sizes or bounds that keep to that")


def progression(allowed: Array, example: int) -> range:
    """Evenly spaced sizes among `allowed`, around the example's: neighbours, unless the gaps come again and again."""
    first = int(allowed[0])
    present = np.zeros(int(allowed[-1]) - first + 1, bool)
    present[allowed - first] = True
    anchor = int(allowed[np.abs(allowed - example).argmin()]) - first

    def run(step: int) -> range:
        below, above = (
            int(np.append(side, False).argmin()) for side in (present[anchor::-step], present[anchor::step])
        )
        return range(first + anchor - (below - 1) * step, first + anchor + (above - 1) * step + 1, step)

    periodic = np.count_nonzero(np.diff(allowed) > 1) > 2
    return max(map(run, range(1, _LARGEST_STEP + 1)), key=len) if periodic else run(1)


def as_size(symbol: Symbol, sizes: range) -> Dim:
    """`height` with a step of 32 becomes `32 * height_by_32`."""
    name = symbol.name if sizes.step == 1 else f"{symbol.name}_by_{sizes.step}"
    return sizes.step * dims.symbol(name, sizes[0] // sizes.step, sizes[-1] // sizes.step) + sizes[0] % sizes.step
