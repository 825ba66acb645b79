"""PyTorch's symbolic sizes, which are SymPy expressions, as ours."""

import functools
from collections.abc import Callable, Iterator, Mapping
from fractions import Fraction
from typing import Any

from pocketgraph.converter.formats.common import check_input_names
from pocketgraph.converter.formats.pytorch.tensors import Untranslatable, torch
from pocketgraph.schema import dims
from pocketgraph.schema.dims import Dim, Shape
from pocketgraph.schema.errors import Error, quoted
from pocketgraph.schema.model import InputShapes

_ASSUMED_LOW = 2
"""PyTorch traces as if no free size were 0 or 1, reports that as its lower bound, and still runs the program at 1."""
_NOT_A_SIZE = "with a size that is a root, power or rounding of a free one (fix that with --input-shape)"


class Sizes:
    """What each of the program's symbols stands for: a symbol of ours, or the size that the user asked for."""

    def __init__(self, inputs: Mapping[str, Any], ranges: Mapping[Any, Any], asked: InputShapes) -> None:
        check_input_names(asked, inputs)
        self.symbols: dict[Any, Dim] = {}
        self.assumptions: list[str] = []
        """Conditions on which the conversion holds, as Python text over PyTorch's symbols and the `named` sizes."""
        self.named: dict[Dim, str] = {}
        self.counted: dict[Any, Dim] = {}
        """The symbols that depend on data, which PyTorch calls unbacked."""
        self.items: dict[Any, Callable[[], Dim]] = {}
        """Those that are the `item()` of a tensor. One becomes a size only if a shape holds it."""
        self._ranges = ranges
        for name, shape in asked.items():
            for size, wanted in zip(inputs[name].shape, shape, strict=False):
                self._solve(expression_of(size), wanted)
        taken = {free.name for shape in asked.values() for free in dims.symbols(shape)}
        for name, axis, free in _free_symbols(inputs):
            if free not in self.symbols:
                label = "batch" if axis == 0 and "batch" not in taken else f"{name}_{axis}"
                taken.add(label)
                self.symbols[free] = dims.symbol(label, *self._bounds(free))
        for name, shape in asked.items():
            self._check(name, inputs[name].shape, tuple(shape))
        traced = (size for tensor in inputs.values() for size in tensor.shape if not isinstance(size, int))
        self.examples = {
            free.name: size.node.hint for size in traced if (free := dims.as_symbol(self.dim(size))) and size.node.hint
        }
        """The size at which each of our symbols was traced, where that is known."""

    def dim(self, size: Any) -> Dim:
        numerator, denominator = self._ratio(expression_of(size))
        if denominator != 1:
            raise Untranslatable(_NOT_A_SIZE)
        return numerator

    def shape(self, tensor: Any) -> Shape:
        return tuple(map(self.dim, tensor.shape))

    def knows(self, *sizes: Any) -> bool:
        """Whether these follow from the sizes so far."""
        free = (getattr(expression_of(size), "free_symbols", ()) for size in sizes)
        return all(symbol in self.symbols or symbol in self.counted for symbols in free for symbol in symbols)

    def adopt(self, tensor: Any, shape: Shape) -> None:
        """Learn the new symbols of a tensor from the shape that its converter has given it."""
        for size, found in zip(tensor.shape, shape, strict=False):
            if getattr(symbol := expression_of(size), "is_Symbol", False) and not self.knows(size):
                self.counted[symbol] = found

    def assume(self, condition: str, *sizes: Dim) -> None:
        """Narrow the model to where `condition` holds, which has a `{}` for each of the sizes."""
        names = (self.named.setdefault(size, f"size{len(self.named)}") for size in sizes)
        self.assumptions.append(condition.format(*names))

    def _bounds(self, free: Any) -> tuple[int, int]:
        known = self._ranges.get(free)
        if known is None:
            return 1, dims.DEFAULT_HIGH
        low = int(known.lower) if known.lower > _ASSUMED_LOW else 1
        return low, int(known.upper) if known.upper < 1 << 31 else max(low, dims.DEFAULT_HIGH)

    def _solve(self, expression: Any, wanted: Dim) -> None:
        """An input's size is `a * symbol + b` at most."""
        if not isinstance(expression, int) and len(expression.free_symbols) == 1:
            (symbol,) = expression.free_symbols
            offset = int(expression.subs(symbol, 0))
            self.symbols.setdefault(symbol, (wanted - offset) // (int(expression.subs(symbol, 1)) - offset or 1))

    def _check(self, name: str, sizes: Any, asked: Shape) -> None:
        expressions = [expression_of(size) for size in sizes]
        if tuple(map(self.dim, sizes)) != asked:
            is_free = any(getattr(size, "free_symbols", ()) for size in expressions)
            way_out = "ask for sizes that it allows" if is_free else "export it again with dynamic_shapes"
            raise Error(
                f"--input-shape gives {quoted(name)} the shape {asked}, but what PyTorch traced holds only for "
                f"({', '.join(map(str, expressions))}); {way_out}"
            )

    def _ratio(self, expression: Any) -> tuple[Dim, Dim]:
        """The numerator and denominator. Sizes pass through floats, as in `math.ceil(height / stride)`."""
        if isinstance(expression, int) or expression.is_Number:
            fraction = Fraction(str(expression)).limit_denominator(1 << 20)
            return fraction.numerator, fraction.denominator
        if expression.is_Symbol:
            if not self.knows(expression):
                if expression not in self.items:
                    raise Untranslatable("with a size that depends on data")
                self.counted[expression] = self.items[expression]()
            return (self.symbols if expression in self.symbols else self.counted)[expression], 1
        parts = [self._ratio(argument) for argument in expression.args]
        match type(expression).__name__, parts:
            case "Add", _:
                return functools.reduce(lambda p, q: (p[0] * q[1] + q[0] * p[1], p[1] * q[1]), parts)
            case "Mul", _:
                return dims.product(n for n, _ in parts), dims.product(d for _, d in parts)
            case "Pow" | "PowByNatural", [(n, d), (int(power), 1)] if power >= 0:
                return dims.product([n] * power), dims.product([d] * power)
            case "IntTrueDiv" | "FloatTrueDiv", [(a, b), (c, d)]:
                return a * d, b * c
            case "ToFloat" | "Identity", [part]:
                return part
            case "FloorToInt" | "floor", [(n, d)]:
                return self._rounding(expression, n // d), 1
            case "TruncToInt", [(n, d)] if dims.at_most(0, n) and dims.at_most(1, d):
                return self._rounding(expression, n // d), 1
            case "CeilToInt" | "ceiling", [(n, d)]:
                return self._rounding(expression, -(-n // d)), 1
            case "FloorDiv" | "CleanDiv", [(a, 1), (b, 1)]:
                return a // b, 1
            case "Mod" | "PythonMod", [(a, 1), (b, 1)]:
                return a % b, 1
            case "Max" | "Min" as kind, _ if all(d == 1 for _, d in parts):
                return functools.reduce(dims.maximum if kind == "Max" else dims.minimum, (n for n, _ in parts)), 1
        raise Untranslatable(_NOT_A_SIZE)

    def _rounding(self, expression: Any, exact: Dim) -> Dim:
        """Floats do not always round as fractions do: `int(0.7 * 90)` is 62."""
        if any(atom.is_Float for atom in expression.atoms()):
            self.assume(f"{as_python(expression)} == {{}}", exact)
        return exact


def expression_of(size: Any) -> Any:
    """The SymPy expression of a `SymInt`; an integer or an expression as it is."""
    return size.node.expr if hasattr(size, "node") else size


def as_python(expression: Any) -> str:
    return str(torch().utils._sympy.printers.PythonPrinter().doprint(expression))


def _free_symbols(inputs: Mapping[str, Any]) -> Iterator[tuple[str, int, Any]]:
    for name, tensor in inputs.items():
        for axis, size in enumerate(tensor.shape):
            for free in sorted(getattr(expression_of(size), "free_symbols", ()), key=str):
                yield name, axis, free
