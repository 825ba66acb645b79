"""The ranges of a package's free sizes. Core ML plans memory for the largest, so each needs a realistic bound."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from pocketgraph.converter.formats.coreml.manifest import Picture
from pocketgraph.schema import dims
from pocketgraph.schema.dims import Dim, Symbol
from pocketgraph.schema.errors import Notice, quoted
from pocketgraph.schema.model import Model
from pocketgraph.schema.specialize import specialize

_USUAL_BOUND = 4096


def with_bounded_sizes(model: Model, examples: Iterable[Mapping[str, Sequence[int]]] = ()) -> Model:
    """The model as its package takes it: an image is a batch of one, no input is empty, and a size that has no bound
    gets one that holds twice the largest of the `examples`, which are the shapes of real inputs by name.
    """
    entry, examples = model.entries[0], list(examples)
    if Picture.of(model) is not None:
        batch = {size.name: 1 for size in dims.symbols(entry.graph.inputs[0].shape[:1])}
        entry = entry.with_graph(specialize(entry.graph, batch))
    lows: dict[Symbol, int] = {}
    highs: dict[Symbol, int] = {}
    for name, value in entry.inputs.items():
        shapes = [example[name] for example in examples if len(example.get(name, ())) == value.type.rank]
        for axis, size in enumerate(value.shape):
            if (line := _linear(size)) is None:
                continue
            symbol, factor, offset = line
            lows[symbol] = max(lows.get(symbol, symbol.low), int(dims.ceil_div(1 - offset, factor)))
            least, most = dims.bounds(size)
            if symbol.high == dims.DEFAULT_HIGH or dims.DEFAULT_HIGH - factor < most <= dims.DEFAULT_HIGH:
                bound = max(_USUAL_BOUND, 2 * least, *(2 * shape[axis] for shape in shapes))
                bound = min(bound, dims.DEFAULT_HIGH - factor)  # So that it is not taken for no bound again.
                highs[symbol] = max(highs.get(symbol, symbol.low), (bound - offset) // factor)
    narrowed = {
        symbol.name: dims.symbol(symbol.name, min(low, symbol.high), highs.get(symbol, symbol.high))
        for symbol, low in lows.items()
        if low > symbol.low or symbol in highs
    }
    if bounded := [f"{quoted(symbol.name)} up to {high}" for symbol, high in highs.items()]:
        warnings.warn(
            f"Core ML needs a bound for each free size, so the package takes {', '.join(bounded)}; "
            "give other bounds with --input-shape, as in x=1,n:1..500",
            Notice,
            stacklevel=2,
        )
    return replace(model, entries=(entry.with_graph(specialize(entry.graph, narrowed)), *model.entries[1:]))


def _linear(size: Dim) -> tuple[Symbol, int, int] | None:
    """The parts of an input's size that is `factor * symbol + offset`."""
    if len(free := dims.symbols([size])) != 1:
        return None
    (symbol,) = free
    offset, at_one = (int(dims.substitute(size, {symbol.name: n})) for n in (0, 1))
    is_linear = size == (at_one - offset) * dims.symbol(symbol.name, symbol.low, symbol.high) + offset
    return (symbol, at_one - offset, offset) if is_linear and at_one > offset else None
