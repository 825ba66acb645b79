"""Calibration samples for want of data: inputs that give each batch norm the statistics that it stored in training.

A few inputs start as noise, and follow the gradient of the mismatch. It is their
statistics together that must match, so each is free to differ from the others, as real inputs do.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from pocketgraph.converter import eager
from pocketgraph.converter.eager.capture.graphs import run_graph
from pocketgraph.converter.eager.core.tensor import Tensor
from pocketgraph.converter.options import Progress, silent
from pocketgraph.converter.quantize.boundary import pictures, pixel_bounds
from pocketgraph.converter.quantize.layers import has_statistics, is_float
from pocketgraph.runtime.data.samples import Sample, Samples
from pocketgraph.schema.errors import quoted, require
from pocketgraph.schema.graph import Graph
from pocketgraph.schema.model import Model
from pocketgraph.schema.specialize import example_sizes, specialize
from pocketgraph.schema.types import Array

_ROUNDS, _RATE = 12, 0.2
"""Each input takes this many steps, the first of this share of the inputs' standard deviation."""

_FEWEST, _MOST, _ELEMENTS = 6, 32, 1 << 13
"""The number of inputs. Between these bounds, it is what holds this many elements."""

_DISCS = 300

_PIXEL_REACH = 2.9
"""Pixels lie within this many standard deviations of their mean."""

_VARIANTS = 4
"""Each picture is also given mirrored, shifted, and with other contrasts."""


def synthesize(model: Model, progress: Progress = silent) -> Samples:
    """`model` must still have its batch norms."""
    objective = _Objective(model)
    generator, colours = np.random.default_rng(0), pictures(model)
    shapes = {name: value.type.static_shape for name, value in objective.inputs.items()}
    count = min(max(_ELEMENTS // max(sum(map(math.prod, shapes.values())), 1), _FEWEST), _MOST)
    noise = [[_noise(shape, colours.get(name), generator) for name, shape in shapes.items()] for _ in range(count)]
    offset, spread = objective.first_guess(noise[0])
    reaches = [_PIXEL_REACH * spread if name in colours else math.inf for name in shapes]
    bounds = [pixel_bounds(model, n) or (offset - r, offset + r) for n, r in zip(shapes, reaches, strict=True)]

    def bounded(arrays: Sequence[Array]) -> list[Array]:
        return [x.clip(*ends).astype(np.float32) for x, ends in zip(arrays, bounds, strict=True)]

    inputs = [bounded([offset + spread * x for x in arrays]) for arrays in noise]
    moments = np.stack([objective.moments(arrays) for arrays in inputs])
    velocities = [[np.zeros_like(x) for x in arrays] for arrays in inputs]
    for step in progress(range(_ROUNDS * count), "Making up samples", _ROUNDS * count):
        i, rate = step % count, _RATE * spread * (1 - step / (_ROUNDS * count) / 2)
        grads, moments[i] = objective.gradient(inputs[i], (moments.sum(axis=0) - moments[i]) / count, 1 / count)
        velocities[i] = [0.5 * v + _squashed(grad) for v, grad in zip(velocities[i], grads, strict=True)]
        inputs[i] = bounded([x - rate * v for x, v in zip(inputs[i], velocities[i], strict=True)])

    def samples() -> Iterator[Sample]:
        for variant in range(_VARIANTS if colours else 1):
            for arrays in inputs:
                contrast = generator.uniform(1, 1.8) if variant else 1
                moved = (_moved(x, colours.get(name), variant) for name, x in zip(shapes, arrays, strict=True))
                yield dict(zip(shapes, bounded([offset + (x - offset) * contrast for x in moved]), strict=True))

    return Samples.of(samples(), "synthetic samples")


class _Objective:
    """Moments are a row of means and one of mean squares, of the channels of all batch norms, each standardized."""

    def __init__(self, model: Model) -> None:
        entry, advice = model.entry(), "give --calibration real samples"
        graph = specialize(entry.graph, example_sizes(entry.graph))
        self.inputs = dict(zip(entry.input_names, graph.inputs, strict=False))
        self._norms = list(filter(has_statistics, graph.nodes))
        lack = "the model has none, or its file has them folded into the weights"
        require(self._norms, f"synthetic calibration needs trained batch norms, and {lack}; {advice}")
        for name, value in self.inputs.items():
            require(is_float(value), f"synthetic calibration cannot make up the integers of {quoted(name)}; {advice}")
        self._graph = Graph(graph.inputs, graph.nodes, tuple(node.inputs[0] for node in self._norms)).pruned()
        self._states = [eager.tensor(model.states[name].real) for name in entry.reads]
        variances = [node.inputs[4].real for node in self._norms]
        self._means = np.concatenate([node.inputs[3].real for node in self._norms])
        self._variances = np.concatenate(variances) + np.float32(1e-12)
        # Each norm counts the same, and a dead channel not at all.
        self._weights = np.concatenate([(v > v.max() * 1e-5) / np.float32(len(v)) for v in variances])
        self._differentiate = eager.jit(eager.grad(self._mismatch, has_aux=True))

    def _moments(self, inputs: Sequence[Tensor]) -> Tensor:
        rows = [x.reshape(-1, x.shape[-1]) for x in run_graph(self._graph, [*inputs, *self._states])]
        means, squares = eager.cat([x.mean(0) for x in rows]), eager.cat([(x * x).mean(0) for x in rows])
        stored, variances = eager.tensor(self._means), eager.tensor(self._variances)
        return eager.stack([(means - stored) / variances.sqrt(), (squares - stored * (2 * means - stored)) / variances])

    def _mismatch(self, inputs: Sequence[Tensor], others: Tensor, share: Tensor) -> tuple[Tensor, Tensor]:
        own = self._moments(inputs)
        means, squares = eager.unbind(others + own * share)
        return ((means**2 + ((squares.abs() + 1e-6).sqrt() - 1) ** 2) * eager.tensor(self._weights)).sum(), own

    def gradient(self, inputs: Sequence[Array], others: Array, share: float) -> tuple[list[Array], Array]:
        """The gradient and the moments of one sample, which has this `share` in moments to which `others` add."""
        grads, own = self._differentiate([eager.tensor(x) for x in inputs], eager.tensor(others), eager.tensor(share))
        return [grad.numpy() for grad in grads], own.numpy()

    def moments(self, inputs: Sequence[Array]) -> Array:
        return self.gradient(inputs, np.zeros((2, len(self._means)), np.float32), 1.0)[1]

    def first_guess(self, noise: Sequence[Array]) -> tuple[float, float]:
        """The offset and the factor for unit noise that suit the first batch norm, which is usually linear in them."""
        count = self._norms[0].inputs[3].type.size
        zero, one, noisy = (
            self.moments([gain * x + np.float32(offset) for x in noise])[:, :count][:, self._weights[:count] > 0]
            for gain, offset in ((0, 0), (0, 1), (1, 0))
        )
        slopes = one[0] - zero[0]
        spread = 1 / math.sqrt(max(float(np.mean(noisy[1] - noisy[0] ** 2)), 1e-12))
        return float(-(slopes @ zero[0]) / (slopes @ slopes + 1e-30)), spread


def _spatial_axes(colours: int) -> tuple[int, int]:
    return (-2, -1) if colours == -3 else (-3, -2)


def _noise(shape: tuple[int, ...], colours: int | None, generator: np.random.Generator) -> Array:
    """Of about unit variance. A picture is a heap of discs of all sizes, with the rare, sharp edges of a photograph."""
    if colours is None:
        return generator.standard_normal(shape, np.float32)
    x = np.zeros(shape, np.float32)
    canvas = np.moveaxis(x, colours, -1)
    height, width, channels = canvas.shape[-3:]
    rows, columns = np.ogrid[:height, :width]
    for i in range(_DISCS):
        row, column, radius = (
            generator.uniform(0, height),
            generator.uniform(0, width),
            max(height, width) / (i + 1) ** 0.75,
        )
        colour = generator.uniform(-1.7, 1.7) + generator.normal(0, 0.5, channels)
        canvas[..., (rows - row) ** 2 + (columns - column) ** 2 < radius**2, :] = colour
    return x


def _squashed(grad: Array) -> Array:
    """The gradient at about unit size, with its rare peaks cut."""
    grad = np.nan_to_num(grad)
    return np.asarray((grad / (np.sqrt(np.mean(np.square(grad, dtype=np.float64))) + 1e-30)).clip(-3, 3), np.float32)


def _moved(x: Array, colours: int | None, variant: int) -> Array:
    if colours is None:
        return x
    axes = _spatial_axes(colours)
    return np.roll(np.flip(x, axes[1]) if variant % 2 else x, (variant // 2 * 5, variant // 2 * 11), axes)
