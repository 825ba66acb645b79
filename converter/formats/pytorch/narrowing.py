"""Narrowing a model's free sizes to those at which it is right."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from pocketgraph.converter.formats.pytorch import guards
from pocketgraph.converter.formats.pytorch.guards import Guard
from pocketgraph.converter.formats.pytorch.original import Original
from pocketgraph.converter.formats.pytorch.sizes import Sizes
from pocketgraph.schema import dims
from pocketgraph.schema.dims import Symbol
from pocketgraph.schema.errors import Error, Notice
from pocketgraph.schema.model import Model
from pocketgraph.schema.specialize import free_sizes, specialize
from pocketgraph.schema.types import Array

_MOST_TRIALS = 64
"""For one symbol."""


def narrowed(model: Model, conditions: Sequence[Guard], traced_sizes: Sizes, original: Original) -> Model:
    """Tracing assumes that no free size is 0 or 1, and records nothing of it: a `squeeze` keeps such an axis. So those
    sizes stay only where the original gives the same result. Many guards only say the same of a size further on, such
    as the height of the last feature map, so with a live module the sizes that they exclude are tried too.
    """
    guarded = guards.guarded_sizes(conditions, free_sizes(model.graph.inputs))
    traced = {symbol: sizes[sizes > 1] if sizes[-1] > 1 else sizes for symbol, sizes in guarded.items()}
    guards.check_jointly(conditions, traced)
    least = {symbol.name: int(sizes[0]) for symbol, sizes in traced.items()}
    is_untraced = any(dims.at_most(dims.substitute(size, least), 1) for size in traced_sizes.symbols.values())
    if is_untraced and not original.agrees(model, least):
        raise Error(
            "the program was traced with a free size that --input-shape makes 0 or 1, and at that size it does "
            "something else, as a squeeze does; export it again with that size fixed"
        )
    candidates = guarded if original.is_traced else {symbol: guards.every_size(symbol) for symbol in guarded}
    allowed = _tried(model, original, traced, candidates)
    changes = {}
    for symbol, sizes in allowed.items():
        if len(sizes) <= symbol.high - symbol.low:
            kept = guards.progression(sizes, traced_sizes.examples.get(symbol.name, symbol.low))
            changes[symbol.name] = guards.as_size(symbol, kept)
            steps = f" in steps of {kept.step}" * (kept.step > 1)
            message = f"what PyTorch traced holds only for {symbol} from {kept[0]} to {kept[-1]}{steps}"
            advice = "for another size, convert the module with that size fixed in --input-shape"
            warnings.warn(f"{message}, so the model takes no other; {advice}", Notice, stacklevel=1)
    return replace(model, entries=(model.entry().with_graph(specialize(model.graph, changes)),))


def _tried(
    model: Model, original: Original, traced: dict[Symbol, Array], candidates: Mapping[Symbol, Array]
) -> dict[Symbol, Array]:
    """Each candidate is tried with the rest of the symbols at their least, and then the least of all together."""
    least, allowed = {symbol.name: int(sizes[0]) for symbol, sizes in traced.items()}, {}
    for symbol, sizes in traced.items():
        others = np.setdiff1d(candidates[symbol], sizes, assume_unique=True)
        if len(others) > _MOST_TRIALS:
            others = others[(others == 1) | (others == sizes[0] - 1) | (others == sizes[-1] + 1)]
        agreed = [n for n in others if original.agrees(model, {**least, symbol.name: int(n)})]
        allowed[symbol] = np.union1d(sizes, np.array(agreed, int))
    corner = {symbol.name: int(sizes[0]) for symbol, sizes in allowed.items()}
    is_new = sum(corner[name] != least[name] for name in least) > 1
    return traced if is_new and not original.agrees(model, corner) else allowed
