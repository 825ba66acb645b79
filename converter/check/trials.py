"""The inputs on which a conversion is checked."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from pocketgraph.converter.check.findings import our_run
from pocketgraph.runtime.data.samples import Sample, Samples, load_samples, random_samples
from pocketgraph.schema import dims, ops
from pocketgraph.schema.dims import Symbol
from pocketgraph.schema.errors import Error
from pocketgraph.schema.model import Entry, Model
from pocketgraph.schema.specialize import bind, free_sizes, specialize
from pocketgraph.schema.types import Array

ONE_SAMPLE = "one sample is no measure of accuracy"
NOISE = "noise is no measure of accuracy"
_SYNTHETIC = "made-up samples are no measure of accuracy"
_MOST_SAMPLES = 16


@dataclass(frozen=True)
class Trial:
    entry: str
    samples: Samples
    description: str
    """It reads after "on"."""
    caveat: str = ""
    """Why a figure from these samples says little, if it does."""


def main_trial(model: Model, examples: Any, samples: Samples | None, held_out: Sequence[int], synthetic: bool) -> Trial:
    """The most real inputs that there are for the default entry."""
    entry = model.entry()
    if samples is not None:
        if held_out and not synthetic:
            chosen, description = samples.select(held_out), f"{len(held_out)} samples kept out of calibration"
        else:
            chosen = samples.spread(_MOST_SAMPLES)
            description = f"{len(chosen)} of the {len(samples)} {'synthetic' if synthetic else 'calibration'} samples"
        caveat = _SYNTHETIC if synthetic else ONE_SAMPLE if len(chosen) == 1 else ""
        return Trial(entry.name, chosen, description, caveat)
    if examples is not None:
        with suppress(Error):  # --input-shape has asked for other sizes.
            given = load_samples(examples, entry, keep_batch=True)
            if _has_loop(entry) or any(x.size > 1 and x.min() < x.max() for x in given[0].values()):
                return Trial(entry.name, given, "the example inputs", ONE_SAMPLE if len(given) == 1 else "")
    return Trial(entry.name, _noise(model, entry), "random inputs", NOISE)


def other_entries(model: Model, samples: Mapping[str, Samples]) -> Iterator[Trial]:
    for entry in model.entries[1:]:
        if entry.name in samples:
            chosen = samples[entry.name][:_MOST_SAMPLES]
            yield Trial(entry.name, chosen, f"{len(chosen)} calibration samples of the entry point {entry.name}")
        elif not _has_loop(entry):
            yield Trial(entry.name, _noise(model, entry), f"random inputs to the entry point {entry.name}", NOISE)


def other_sizes(trial: Trial, entry: Entry) -> Iterator[Trial]:
    """The first two samples of `trial`, brought to other sizes that the graph accepts. The best come first."""
    first = bind(entry.inputs, [array.shape for array in trial.samples[0].values()])
    seen = [first]
    for sizes in _changed(first, free_sizes(entry.graph.inputs)):
        if sizes in seen:
            continue
        seen.append(sizes)
        try:
            specialize(entry.graph, sizes)
        except Error:
            continue
        named = ", ".join(f"{name} = {size}" for name, size in sorted(sizes.items()))
        samples = Samples.of(_resized(trial.samples, entry, sizes), named)
        yield Trial(trial.entry, samples, f"inputs of another size, {named}", trial.caveat)


def _has_loop(entry: Entry) -> bool:
    """Noise might never end one."""
    return any(isinstance(node.op, ops.While) for node in entry.graph.walk())


def _noise(model: Model, entry: Entry) -> Samples:
    """From 0 to 1 if the model takes a root or a logarithm of it: NaN shows nothing, and runtimes differ on it."""
    samples = random_samples(entry, 2)
    with suppress(Error):
        if not any(np.isnan(array).any() for array in our_run(model, entry)(samples[0])):
            return samples

    def positive(array: Array) -> Array:
        return np.asarray(np.tanh(np.abs(array))) if array.dtype.kind == "f" else array

    return samples.map(lambda sample: {name: positive(array) for name, array in sample.items()})


def _changed(sizes: Mapping[str, int], symbols: Sequence[Symbol]) -> Iterator[dict[str, int]]:
    """All sizes at once, then each alone. They grow and shrink in turn, which keeps the work, but not a square."""

    def step(symbol: Symbol, kind: int, grow: bool) -> int:
        size = sizes[symbol.name]
        quarter = max(size // 4, 1)
        block = 32 if size >= 32 else quarter  # Networks that halve a picture five times take only multiples of 32.
        up, down = (
            (size + quarter, size - quarter),
            (size + block, size - block),
            (size * 2, size // 2),
            (min(symbol.high, size * 2), symbol.low),
        )[kind]
        choices = (up, down) if grow else (down, up)
        return next((new for new in choices if new != size and max(symbol.low, 1) <= new <= symbol.high), size)

    symbols = [symbol for symbol in reversed(symbols) if symbol.name in sizes]
    for chosen in symbols, *([symbol] for symbol in symbols):
        for kind in range(4):
            yield {**sizes, **{symbol.name: step(symbol, kind, i % 2 == 0) for i, symbol in enumerate(chosen)}}


def _resized(samples: Samples, entry: Entry, sizes: Mapping[str, int]) -> list[Sample]:
    """Two samples, each cut or else continued with the other, so that rows that are mixed up show."""
    first, second = dict(samples[0]), dict(samples[min(1, len(samples) - 1)])
    for name, value in entry.inputs.items():
        pair = [first[name], second[name]]
        if len(samples) == 1 or pair[0].shape != pair[1].shape:
            pair[1] = np.asarray(pair[0] * 0.75, pair[0].dtype) if value.dtype.is_float else pair[0]
        shape = tuple(int(dims.substitute(size, sizes)) for size in value.shape)
        if not pair[0].size:  # Such as an empty cache.
            pair = [np.zeros(shape, pair[0].dtype)] * 2
        for axis, size in enumerate(shape):
            if size != pair[0].shape[axis]:
                pair = [np.concatenate(both, axis).take(range(size), axis, mode="wrap") for both in (pair, pair[::-1])]
        first[name], second[name] = pair
    return [first, second]
