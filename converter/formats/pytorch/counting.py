"""Ops whose sizes depend on data, and torchvision's ops for detectors."""

from pocketgraph.converter.formats.deformable import deformed_convolution
from pocketgraph.converter.formats.pytorch.builder import FxBuilder, axis_of, converts, known
from pocketgraph.schema import ops, selection
from pocketgraph.schema.dims import Dim
from pocketgraph.schema.graph import Value
from pocketgraph.schema.ops.base import broadcast
from pocketgraph.schema.types import DType


@converts("nonzero")
def _non_zero(g: FxBuilder, x: Value) -> Value:
    return selection.non_zero(g, x)


@converts("masked_select")
def _masked_select(g: FxBuilder, x: Value, mask: Value) -> Value:
    shape = broadcast(x.shape, mask.shape)
    return g(ops.Gather(), g.flatten(g.broadcast(x, shape)), g.true_positions(g.broadcast(mask, shape)))


def _unique(g: FxBuilder, x: Value, dim: int | None, order: str) -> list[Value | None]:
    """A result that the caller did not ask for is empty to PyTorch, and is not read."""
    found = selection.unique(g, g.flatten(x) if dim is None else x, axis_of(x, dim or 0), order=order)
    inverse = g.reshape(found.inverse, x.shape) if dim is None else found.inverse
    return [found.values, inverse if g.is_used(1) else None, found.counts if g.is_used(2) else None]


@converts("_unique2")
def _unique_elements(g: FxBuilder, x: Value, *_: bool) -> list[Value | None]:
    return _unique(g, x, None, "sorted")


@converts("unique_dim")
def _unique_slices(g: FxBuilder, x: Value, dim: int, *_: bool) -> list[Value | None]:
    return _unique(g, x, dim, "sorted")


@converts("unique_consecutive")
def _unique_runs(g: FxBuilder, x: Value, inverse: bool, counts: bool, dim: int | None) -> list[Value | None]:
    return _unique(g, x, dim, "run")


@converts("repeat_interleave.Tensor")
def _repeat_interleave(g: FxBuilder, counts: Value, output_size: Dim | Value | None) -> Value:
    return selection.repeated_positions(g, counts, None if isinstance(output_size, Value) else output_size)


@converts("torchvision::nms")
def _nms(g: FxBuilder, boxes: Value, scores: Value, iou_threshold: float) -> Value:
    return selection.suppress(g, boxes, scores, scores.shape[0], known(iou_threshold, "threshold"))


@converts("torchvision::roi_align")
def _roi_align(
    g: FxBuilder, x: Value, rois: Value, scale: float, height: Dim, width: Dim, samples: int, aligned: bool
) -> Value:
    size = int(known(height, "height")), int(known(width, "width"))
    op = ops.RoiAlign(size, known(scale, "scale"), max(samples, 0), aligned)
    return g(ops.TO_NCHW, g(op, g(ops.TO_NHWC, x), g.cast(g.pick(rois, 1, 0), DType.INT64), g.slice(rois, 1, 1, 4)))


@converts("torchvision::deform_conv2d")
def _deform_conv(
    g: FxBuilder, x: Value, weight: Value, offsets: Value, mask: Value, bias: Value, *settings: int
) -> Value:
    strides, padding, dilations, has_mask = settings[:2], settings[2:4], settings[4:6], settings[8]
    return deformed_convolution(g, x, weight, offsets, mask if has_mask else None, bias, strides, padding, dilations)
