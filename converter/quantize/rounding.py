"""Rounding a layer's weights so that the errors cancel in its output.

With inputs of covariance `C`, a weight error `E` adds noise of power `E C E'`. Write `C = L L'`. Rounding the columns
from the last to the first, each towards what undoes the errors so far, makes each column of `E L` as small as its own
rounding allows (Babai's nearest plane, known for networks as GPTQ). The mean of the error goes into the bias.
"""

import copy
import math
from collections.abc import Sequence

import numpy as np

from pocketgraph.converter.quantize.affine import Affine
from pocketgraph.converter.quantize.layers import groups
from pocketgraph.converter.quantize.weights import step_range
from pocketgraph.schema import ops
from pocketgraph.schema.graph import Node
from pocketgraph.schema.ops.spatial import windows
from pocketgraph.schema.types import Array, Quantization

_BUFFERED_ROWS = 1024
_PANEL = 64
"""Columns that are rounded between two matrix products."""

_DAMPING, _SCARCITY_DAMPING = 0.003, 0.6
"""Each variance is raised by this share, and by this much more for each column to a row, so that chance correlations
in few samples are not leaned on."""


def has_patches(node: Node) -> bool:
    return isinstance(node.op, ops.Conv | ops.Linear)


def patches(node: Node, x: Array, most: int, generator: np.random.Generator, shown: Array | None = None) -> Array:
    """What the weight multiplies at up to `most` random positions of the output: (positions, taps, channels)."""
    if isinstance(node.op, ops.Conv):
        op = node.op
        view = windows(x, node.inputs[1].type.static_shape[1:3], op.strides, op.dilations, op.padding)
    else:
        view = (x.reshape(-1, x.shape[-1]) if shown is None else x[shown])[None, None, :, None, None]
    count = math.prod(view.shape[:3])
    chosen = np.arange(count) if count <= most else generator.choice(count, most, replace=False, shuffle=False)
    found: Array = view[np.unravel_index(chosen, view.shape[:3])]
    return found.reshape(len(chosen), math.prod(view.shape[3:5]), x.shape[-1])


class Moments:
    """The mean and covariance of a layer's patches.

    Input channels fall into parts, between which the covariance is not kept: the layer's groups, or runs of channels
    that make at most `widest` columns. Arrays are (parts, columns) and (parts, columns, columns).
    """

    def __init__(self, node: Node, widest: int) -> None:
        self.shape = node.inputs[1].type.static_shape
        self._groups, self._taps, depth = groups(node), math.prod(self.shape[1:-1]), self.shape[-1]
        self._runs = min(math.ceil(self._taps * depth / widest), depth)
        self._run = math.ceil(depth / self._runs)
        self.columns = self._taps * self._run
        self.rows = 0
        self._sums = np.zeros((self._groups * self._runs, self.columns))
        self._products = np.zeros((*self._sums.shape, self.columns), np.float32)
        self._pending: list[Array] = []
        self._origin: Array | None = None

    def add(self, found: Array) -> None:
        self._pending.append(found)
        if sum(map(len, self._pending)) >= _BUFFERED_ROWS:
            self.flush()

    def flush(self) -> None:
        if not sum(map(len, self._pending)):
            return
        x, self._pending = self._as_columns(self._pending), []
        if self._origin is None:  # Near the mean, so that float32 keeps the digits of a small variance.
            self._origin = x.mean(axis=2)
        x -= self._origin[..., None]
        self.rows += x.shape[2]
        self._sums += x @ np.ones(x.shape[2], np.float32)
        self._products += x @ x.swapaxes(1, 2)

    def through(self, function: Affine, layer: Node) -> "Moments":
        """The moments if the input had been put through `function`, for a `layer` that takes the same patches."""
        assert self._origin is not None
        channels = self._taps, self._groups * self.shape[-1]
        patches = np.stack([np.broadcast_to(x, channels) for x in (function.factors, function.offsets)])
        factors, offsets = np.moveaxis(self._as_columns([patches]), 2, 0)
        other = copy.copy(self)
        other.shape = layer.inputs[1].type.static_shape
        other._origin, other._sums = self._origin * factors + offsets, self._sums * factors
        other._products = self._products * factors[:, :, None] * factors[:, None]
        return other

    @property
    def mean(self) -> Array:
        assert self._origin is not None
        return np.asarray(self._origin + self._sums / self.rows, np.float32)

    def damped_covariance(self) -> Array:
        offset = (self._sums / self.rows).astype(np.float32)
        covariance: Array = self._products / np.float32(self.rows) - offset[:, :, None] * offset[:, None]
        variances = np.einsum("pii->pi", covariance)
        typical = np.maximum(variances.mean(axis=1, keepdims=True), 1e-30)
        share = _DAMPING + _SCARCITY_DAMPING * self.columns / self.rows
        variances += share * (np.abs(variances) + 0.1 * typical)
        return covariance

    def _in_runs(self, x: Array) -> Array:
        """(..., depth) as (..., runs, channels of a run), filled up with zeros."""
        if missing := self._runs * self._run - x.shape[-1]:
            x = np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, missing)])
        return x.reshape(*x.shape[:-1], self._runs, self._run)

    def _as_columns(self, batches: Sequence[Array]) -> Array:
        """Patches as (parts, columns, positions). Each batch is turned by itself, as that one fits in the cache."""
        shape = self._taps, self._groups, self.shape[-1]
        turned = [self._in_runs(x.reshape(len(x), *shape)).transpose(2, 3, 1, 4, 0) for x in batches]
        joined = np.empty((*turned[0].shape[:-1], sum(map(len, batches))), np.float32)
        return np.concatenate(turned, axis=-1, out=joined).reshape(-1, self.columns, joined.shape[-1])

    def split(self, weight: Array) -> Array:
        """A weight as (parts, columns, output channels of a group)."""
        x = self._in_runs(np.broadcast_to(weight, self.shape).reshape(self._groups, -1, self._taps, self.shape[-1]))
        return x.transpose(0, 3, 2, 4, 1).reshape(self._groups * self._runs, self.columns, -1)

    def join(self, parts: Array) -> Array:
        """The inverse of `split`."""
        x = parts.reshape(self._groups, self._runs, self._taps, self._run, -1).transpose(0, 4, 2, 1, 3)
        return x.reshape(self.shape[0], self._taps, -1)[..., : self.shape[-1]].reshape(self.shape)

    def mean_output(self, weight: Array) -> Array:
        """The mean of each output channel of a layer with this weight and no bias."""
        return self._by_channel(self.mean[:, None] @ self.split(weight))

    def deviations(self, weight: Array) -> Array:
        """The standard deviation of each output channel of a layer with this weight."""
        parts = self.split(weight)
        return np.asarray(np.sqrt(self._by_channel((parts * (self.damped_covariance() @ parts)).sum(axis=1)).clip(0)))

    def newton_direction(self, weight_grad: Array, bias_grad: Array) -> Array:
        """The gradient over the covariance, for a bias that keeps the outputs' means. Each row's deviation is 1."""
        per_row = (-1,) + (1,) * (len(self.shape) - 1)
        grad = self.split(weight_grad) - self.split(bias_grad.reshape(per_row)) * self.mean[..., None]
        direction = np.linalg.solve(self.damped_covariance(), grad)
        deviations = np.sqrt(self._by_channel((grad * direction).sum(axis=1)).clip(1e-36))
        return np.asarray(self.join(direction) / deviations.reshape(per_row))

    def _by_channel(self, parts: Array) -> Array:
        return np.asarray(parts.reshape(self._groups, self._runs, -1).sum(axis=1).ravel())


def round_with_feedback(weight: Array, quantization: Quantization, moments: Moments) -> Array:
    """The stored elements."""
    covariance = moments.damped_covariance()
    # The widest inputs are rounded first, while there are most columns left to make up for them.
    order = np.einsum("pii->pi", covariance).argsort(axis=1)
    index = np.arange(len(order))[:, None], order
    feedback = _feedback(covariance[index[0][..., None], order[..., None], order[:, None]])
    wanted, scales = moments.split(weight)[index], moments.split(quantization.spread(weight.shape)[0])[index]
    scales[scales == 0] = 1  # The columns that only fill up a run.
    low, high = step_range(quantization.dtype)
    steps, errors = np.empty_like(wanted), np.zeros_like(wanted)
    for end in range(moments.columns, 0, -_PANEL):
        start = max(end - _PANEL, 0)
        panel = wanted[:, start:end] + feedback[:, start:end, end:] @ errors[:, end:]
        for k in range(end - 1, start - 1, -1):
            near = feedback[:, k : k + 1, k + 1 : end] @ errors[:, k + 1 : end]
            steps[:, k] = np.minimum(np.maximum(np.rint((panel[:, k - start] + near[:, 0]) / scales[:, k]), low), high)
            errors[:, k] = wanted[:, k] - steps[:, k] * scales[:, k]
    return moments.join(steps[index[0], order.argsort(axis=1)]).astype(np.int8)


def _feedback(covariance: Array) -> Array:
    """How much of the error of each later column goes into each column: `L'`, with each row over its diagonal."""
    factor = np.linalg.cholesky(covariance)
    return np.ascontiguousarray(factor.swapaxes(1, 2) / np.einsum("pii->pi", factor)[..., None])
