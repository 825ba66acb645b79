"""Checks that calibration samples are like the inputs that the model was made for.

Ranges taken from other data ruin a model without lowering its signal to noise on that data, so only this can tell.
"""

import math
import warnings
from collections.abc import Iterator

import numpy as np

from pocketgraph.converter.quantize.channels import Channels
from pocketgraph.converter.quantize.layers import has_statistics, is_float, is_layer
from pocketgraph.converter.quantize.precision import is_mask
from pocketgraph.converter.quantize.probe import sizes_of, watch
from pocketgraph.runtime.data.samples import Samples
from pocketgraph.schema import ops
from pocketgraph.schema.errors import Notice, quoted
from pocketgraph.schema.graph import has_op
from pocketgraph.schema.model import Model, Preprocessing
from pocketgraph.schema.types import Array

_ENOUGH = 10
_EXAMINED = 32

_STRAY = 20
"""A sample whose root mean square is this many times the median's is of another kind."""

_HUGE_RESPONSE = 30
"""A trained first layer gives numbers of about 1. Pixels up to 255 in place of normalized ones give 60 times that."""


class DoubtfulSamples(Notice):
    prominent = True


def check_samples(model: Model, samples: Samples) -> None:
    """Warn of what is odd about the samples. `model` should still have its batch norms."""
    if len(samples) < _ENOUGH:
        message = f"{len(samples)} calibration sample(s) may not show how far activations reach; give about 100"
        warnings.warn(message, Notice, stacklevel=2)
    for doubt in _doubts(model, samples):
        warnings.warn(doubt, DoubtfulSamples, stacklevel=2)
        return  # The later checks would only see the same fault again.


def _doubts(model: Model, samples: Samples) -> Iterator[str]:
    subject, few = f"the calibration samples in {samples.description}", samples.spread(_EXAMINED)
    inputs = model.entry().inputs
    columns = {name: [sample[name] for sample in few] for name in inputs}
    if all(x.size > 1 and x.min() == x.max() for column in columns.values() for x in column):
        yield f"{subject} are constant; give real inputs"
    if len(few) > 1 and all(np.array_equal(x, column[0]) for column in columns.values() for x in column):
        yield f"{subject} are all the same; give varied inputs"
    floats = {
        name: column
        for name, column in columns.items()
        if is_float(inputs[name]) and all(x.size and not is_mask((x.min(), x.max())) for x in column)
    }
    for name, column in floats.items():
        low, high = min(float(x.min()) for x in column), max(float(x.max()) for x in column)
        told = f"{subject} run from {low:.3g} to {high:.3g} in input {quoted(name)}"
        if _is_picture(column[0]):
            if np.median([_scrambling(x) for x in column]) > 2:
                yield f"{subject} look reshaped from the other layout; transpose the channels into place instead"
            if model.preprocessing and (expected := _unlike_pixels(model.preprocessing, low, high, len(few))):
                yield f"{told}, but the model's pre-processing gives {expected}; normalize them, or give pictures"
        if low >= 0 and 16 < high <= 255 and (response := _first_response(model, few)) > _HUGE_RESPONSE:
            yield f"{told}, like raw pixels, and drive the first layer to {response:.0f}; normalize them as in training"
        yield from _strays(name, samples)
    if mismatch := _unlike_batch_norm(model, few):
        yield f"{subject} {mismatch}; normalize them as in training (for pictures, with --mean and --std)"


def _strays(name: str, samples: Samples) -> Iterator[str]:
    sizes = np.array([math.sqrt(np.square(x[name], dtype=np.float64).sum() / max(x[name].size, 1)) for x in samples])
    # Sound may be silent most of the time, so the loud quarter is the measure.
    usual, index = np.quantile(sizes, 0.75, method="lower"), int(sizes.argmax())
    if sizes[index] > _STRAY * usual > 0:
        ratio = sizes[index] / usual
        yield f"{samples.origin(index)} is {ratio:.0f} times as large as most calibration samples; remove or rescale it"


def _is_picture(x: Array) -> bool:
    return x.ndim == 4 and (x.shape[1] in (1, 3)) != (x.shape[3] in (1, 3)) and sorted(x.shape[1:])[1] >= 8


def _scrambling(x: Array) -> float:
    """How much rougher a picture is than its memory would be if read in the other layout."""
    first = x.shape[1] in (1, 3)
    planes = x[0] if first else x[0].transpose(2, 0, 1)
    other = x[0].reshape(*planes.shape[1:], -1).transpose(2, 0, 1) if first else x[0].reshape(planes.shape)
    given, possible = (sum(np.square(np.diff(p, axis=axis)).mean() for axis in (1, 2)) for p in (planes, other))
    return float(given / possible) if possible else 1.0


def _unlike_pixels(steps: Preprocessing, low: float, high: float, count: int) -> str | None:
    """The range of pre-processed pixels, if the samples go beyond it or use little of it."""
    mean, std = np.array(steps.mean), np.array(steps.std)
    least, most = (-mean / std).min(), ((1 - mean) / std).max()
    slack = (most - least) / 4
    beyond = low < least - slack or high > most + slack
    narrow = high - low < (most - least) * 0.55 and (count >= _ENOUGH or low >= 0 > least)
    return f"{least + 0:.3g} to {most:.3g}" if beyond or narrow else None


def _first_response(model: Model, samples: Samples) -> float:
    """The root mean square of what the first layer gives before its clamp. 0 if batch norms can judge instead."""
    graph = model.graph
    layer = next((node for node in graph.nodes if has_op(node, ops.Conv) and is_layer(node)), None)
    if layer is None or any(map(has_statistics, graph.nodes)):
        return 0
    op, weight = layer.op, layer.inputs[1].real
    bias = layer.inputs[2].real if len(layer.inputs) > 2 else 0
    powers = []
    for x, *inputs in watch(model, [layer.inputs[0], *graph.inputs], samples.spread(4)):
        sizes = sizes_of(model, dict(zip(graph.inputs, inputs, strict=True)))
        powers.append(np.square(op.substituted(sizes).products(x, weight) + bias).mean())
    return math.sqrt(np.mean(powers))


def _unlike_batch_norm(model: Model, samples: Samples) -> str | None:
    if (norm := next(filter(has_statistics, model.graph.nodes), None)) is None:
        return None
    mean, variance = (value.real for value in norm.inputs[3:])
    alive = variance > variance.max() * 1e-4
    seen = Channels(len(mean), len(samples))
    for (x,) in watch(model, norm.inputs[:1], samples):
        seen.add(x)
    spread = math.sqrt(np.mean(seen.variance[alive] / variance[alive]))
    offset = math.sqrt(np.mean((seen.mean - mean)[alive] ** 2 / variance[alive]))
    place = f"at batch norm {quoted(norm.name)}"
    tolerance = 2 + 6 / len(samples)  # One picture may have far less contrast than most.
    if not 1 / tolerance <= spread <= tolerance:
        return f"spread {spread:.2g} times as wide {place} as the data that it was trained on"
    return f"lie {offset:.2g} deviations away from the training data {place}" if offset > tolerance else None
