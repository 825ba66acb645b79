"""Narrowing a model's free sizes to those at which it is right."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from pocketgraph.converter.formats.pytorch import guards
from pocketgraph.converter.formats.pytorch.guards import Guard
from pocketgraph.schema.dims import Symbol
from pocketgraph.schema.errors import Notice
from pocketgraph.schema.model import Model
from pocketgraph.schema.specialize import free_sizes, specialize
from pocketgraph.schema.types import Array

Trial: TypeAlias = Callable[[Model, Mapping[str, int]], bool]
"""Whether a model gives its source's results at these sizes."""

_MOST_TRIALS = 64
"""For one symbol."""


def narrowed(model: Model, conditions: Sequence[Guard], examples: Mapping[str, int], trial: Trial | None) -> Model:
    """Tracing assumes that no free size is 1, and records nothing of it. Many of its guards only say the same of a size
    further on, such as the height of the last feature map. So where the source can be run, such sizes are tried.
    """
    allowed = guards.guarded_sizes(conditions, free_sizes(model.graph.inputs))
    traced = {symbol: sizes[sizes > 1] if sizes[-1] > 1 else sizes for symbol, sizes in allowed.items()}
    guards.check_jointly(conditions, traced)
    if trial is not None:
        allowed = _tried(model, traced, trial)
    changes = {}
    for symbol, sizes in allowed.items():
        if len(sizes) <= symbol.high - symbol.low:
            kept = guards.progression(sizes, examples.get(symbol.name, symbol.low))
            changes[symbol.name] = guards.as_size(symbol, kept)
            steps = f" in steps of {kept.step}" * (kept.step > 1)
            message = f"what PyTorch traced holds only for {symbol} from {kept[0]} to {kept[-1]}{steps}"
            warnings.warn(f"{message}, so the model takes no other", Notice, stacklevel=1)
    return replace(model, entries=(model.entry().with_graph(specialize(model.graph, changes)),))


def _tried(model: Model, traced: dict[Symbol, Array], trial: Trial) -> dict[Symbol, Array]:
    """Each other size is tried with the rest of the symbols at their least, and then the least of all together."""
    least, allowed = {symbol.name: int(sizes[0]) for symbol, sizes in traced.items()}, {}
    for symbol, sizes in traced.items():
        others = np.setdiff1d(guards.every_size(symbol), sizes, assume_unique=True)
        if len(others) > _MOST_TRIALS:
            others = others[(others == 1) | (others == sizes[0] - 1) | (others == sizes[-1] + 1)]
        allowed[symbol] = np.union1d(
            sizes, np.array([n for n in others if trial(model, {**least, symbol.name: int(n)})], int)
        )
    corner = {symbol.name: int(sizes[0]) for symbol, sizes in allowed.items()}
    is_new = sum(corner[name] != least[name] for name in least) > 1
    return traced if is_new and not trial(model, corner) else allowed
