"""The scale and zero point of each activation."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from pocketgraph.converter.quantize.histogram import Histogram, Range
from pocketgraph.converter.quantize.layers import channel_count, is_float, moved
from pocketgraph.schema import ops
from pocketgraph.schema.graph import Graph, Node, Value
from pocketgraph.schema.types import Array, DType, Quantization

_CLIPPING_WEIGHT, _TWO_SIDED_CLIPPING_WEIGHT = 16.0, 1.5
"""Rounding errors are independent and average out in later layers. Clipping errors have one sign, and add up, unless
a feature map reaches about as far on both sides of zero. In a sequence, the few tokens with peaks matter most."""

_TWO_SIDED = 0.4
"""The least that the shorter side of such a tensor is of the longer."""

_INT16_HEADROOM = 2.0
"""Sixteen bits can spare one for inputs that reach further than the samples did."""

_SYNTHETIC_HEADROOM, _SYNTHETIC_PEAKS, _MOST_HEADROOM = 1.2, 9.0, 2.5
"""Made-up samples match means and variances, but lack the peaks of real ones. Those stand out most in a tensor of few
positions, where a channel fires for few inputs. The second figure is divided by the root of their number."""

_NARROWEST = 1e-12

_PROBABILITIES = {
    DType.INT8: Quantization(DType.INT8, 1 / 256, -128),
    DType.INT16: Quantization(DType.INT16, 1 / 32768),
}
_SIGNED_UNIT = {DType.INT8: Quantization(DType.INT8, 1 / 128), DType.INT16: Quantization(DType.INT16, 1 / 32768)}


def spanning(bounds: Range, dtype: DType) -> Quantization:
    """The quantization that covers `bounds` and holds zero exactly. That of int16 is symmetric."""
    low, high = min(bounds[0], 0.0), max(bounds[1], 0.0)
    if high - low < _NARROWEST:
        high = 1.0
    least, most = dtype.range
    if dtype is DType.INT16:
        return Quantization(dtype, max(-low, high) / most)
    scale = (high - low) / (most - least)
    return Quantization(dtype, scale, least + round(-low / scale))


def in_type(grid: Quantization, dtype: DType) -> Quantization:
    """The same 256 numbers as an int8 `grid`, in int8 or uint8."""
    return Quantization(dtype, grid.scale, grid.zero_point + 128 + dtype.range[0])


def fitted(numbers: Array, bounds: Range) -> Quantization:
    """The int8 grid around `bounds` that rounds `numbers` best.

    Inputs such as pixels lie on a grid of their own. Its step may fit them exactly, or, as with pixels scaled to run
    from -1 to 1, put each half way between two steps, with three times the usual noise.
    """
    low, high = bounds
    grids = [spanning((low * stretch, high * stretch), DType.INT8) for stretch in np.linspace(1, 1.02, 11)]
    gaps = np.diff(np.unique(numbers).astype(np.float64))
    if gaps.size and (step := np.median(gaps)) * 255.5 >= high - low > step * 128:
        grids.insert(0, Quantization(DType.INT8, step, min(round(-low / step) - 128, 127)))
    return min(grids, key=lambda grid: np.square(grid.dequantize(grid.quantize(numbers)) - numbers).sum())


def fixed_quantization(node: Node, dtype: DType) -> Quantization | None:
    """The one that TFLite's kernels, and the hardware that follows them, demand of this op's output."""
    if isinstance(node.op, ops.Softmax) or node.op == ops.Unary(ops.UnaryKind.SIGMOID):
        return _PROBABILITIES[dtype]
    return _SIGNED_UNIT[dtype] if node.op == ops.Unary(ops.UnaryKind.TANH) else None


def selected(node: Node) -> tuple[Value, ...]:
    """The inputs that must have the output's quantization."""
    return moved(node) or (node.inputs if node.op.selects else ())


@dataclass
class Ranges:
    graph: Graph
    histograms: Mapping[Value, Histogram]
    by_error: bool = True
    """Otherwise a range runs from the least to the greatest number seen."""
    pinned: dict[Value, Quantization] = field(default_factory=dict)
    """Those that are not to be chosen here."""
    synthetic: bool = False
    """Whether the histograms are of made-up samples."""
    _chosen: dict[Value, Range] = field(default_factory=dict)

    @property
    def bounds(self) -> dict[Value, Range]:
        return {value: histogram.bounds for value, histogram in self.histograms.items()}

    def quantization(self, value: Value, dtype: DType) -> Quantization:
        if (pinned := self.pinned.get(value)) is not None and pinned.dtype is dtype:
            return pinned
        if dtype is not DType.INT16 or value.is_constant:
            return spanning(self._range(value), dtype)
        return spanning(self._widened(value, self.histograms[value].bounds, _INT16_HEADROOM), dtype)

    def positions(self, value: Value) -> float:
        """How many numbers each channel had, over all samples."""
        return max(float(self.histograms[value].counts.sum()) / channel_count(value), 1)

    def _widened(self, value: Value, bounds: Range, factor: float = 1) -> Range:
        """`bounds` times `factor` and the headroom for few or made-up samples, within the tensor's clamp."""
        if value not in self.graph.producers:
            factor *= _SYNTHETIC_HEADROOM if self.synthetic else 1
        elif self.synthetic:
            positions = max(self.histograms[value].largest // channel_count(value), 1)
            factor *= min(_SYNTHETIC_HEADROOM + _SYNTHETIC_PEAKS / math.sqrt(positions), _MOST_HEADROOM)
        elif self.by_error:
            factor *= self.histograms[value].growth
        low, high = self._limits(value)
        return max(bounds[0] * factor, low), min(bounds[1] * factor, high)

    def _limits(self, value: Value) -> ops.Bounds:
        """Those of the clamp that the tensor comes from, even through pools and means."""
        while (maker := self.graph.producers.get(value)) is not None:
            averages = isinstance(maker.op, ops.AveragePool) or maker.op.name == ops.ReduceKind.MEAN
            if not averages and (len(selected(maker)) != 1 or isinstance(maker.op, ops.Pad | ops.Resize)):
                return maker.op.output_bounds
            value = (selected(maker) or maker.inputs)[0]
        return ops.UNBOUNDED

    def fit_input(self, value: Value, numbers: Array, may_clip: bool) -> None:
        """Choose an input's grid by `numbers` that it takes. Unless it `may_clip`, it holds all that were seen."""
        if value not in self.pinned:
            self.pinned[value] = fitted(numbers, self._range(value) if may_clip else self.histograms[value].bounds)

    def _range(self, value: Value) -> Range:
        if value.is_constant:
            return float(value.real.min(initial=0)), float(value.real.max(initial=0))
        if (pinned := self.pinned.get(value)) is not None:
            low, high = pinned.dequantize(np.array(pinned.dtype.range))
            return float(low), float(high)
        if value not in self._chosen:
            self._chosen[value] = self._choose(value)
        return self._chosen[value]

    def _choose(self, value: Value) -> Range:
        source = self.graph.producers.get(value)
        if source is not None and isinstance(source.op, ops.Concat):
            # The error of the whole would let a long part clip a short one.
            lows, highs = zip(*(self._range(part) for part in source.inputs if is_float(part)), strict=True)
            return min(lows), max(highs)
        return self._widened(value, self._by_error(value))

    def _by_error(self, value: Value) -> Range:
        seen = self.histograms[value]
        if not self.by_error or self._peaks_matter(value):
            return seen.low, seen.high
        reader = self.graph.sole_consumer(value)
        if reader is not None and isinstance(reader.op, ops.Unary | ops.Clamp | ops.LeakyRelu):
            with np.errstate(all="ignore"):
                if np.isfinite(reader.op.compute(np.array([seen.low - 1, 0, seen.high + 1]))).all():
                    return seen.best_range(255, _CLIPPING_WEIGHT, reader.op.compute)
        is_two_sided = min(-seen.low, seen.high) > _TWO_SIDED * max(-seen.low, seen.high)
        errors_cancel = is_two_sided and value.type.rank == 4
        return seen.best_range(255, _TWO_SIDED_CLIPPING_WEIGHT if errors_cancel else _CLIPPING_WEIGHT)

    def _peaks_matter(self, value: Value) -> bool:
        """Whether it is returned or ranked, so that its rare peaks are the very numbers that matter."""
        pending = [value]
        while pending:
            value = pending.pop()
            readers = self.graph.consumers(value)
            ranked = (
                isinstance(reader.op, ops.Softmax | ops.LogSoftmax | ops.ArgReduce | ops.TopK) for reader in readers
            )
            if value in self.graph.outputs or any(ranked):
                return True
            pending += [reader.output for reader in readers if value in selected(reader)]
        return False
