"""Evaluating a saved ML Program where there is no Core ML.

coremltools reloads and type-checks it. Each op is then rebuilt on constants, so that Apple's own value inference gives
its result. The ops that have none are computed here, by Apple's reference for MIL. Every tensor has the type that the
program gives it, so integers wrap and float16 overflows, within an op too. Only a layer's sums are kept in float32.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np

from pocketgraph.converter.formats.coreml.mil import Var, coremltools, mil
from pocketgraph.schema import ops
from pocketgraph.schema.errors import Error, printable, quoted
from pocketgraph.schema.types import Array

_ACCUMULATING = {"linear", "matmul", "reduce_mean", "reduce_sum"}
"""With the ops in `_COMPUTED`, those that work on float16 in float32, and round once."""


class Emulator:
    def __init__(self, spec: Any, weights: str) -> None:
        """The inputs in `spec` must be arrays."""
        loader = import_module("coremltools.converters.mil.frontend.milproto.load")
        self.function = loader.load(spec, spec.specificationVersion, weights).functions["main"]
        self._arrays = {feature.name: feature.type.multiArrayType for feature in spec.description.input}
        self._weights: dict[Var, Array] = {}

    def __call__(self, inputs: Mapping[str, Array]) -> dict[str, Any]:
        for name, described in self._arrays.items():
            _check_shape(name, inputs[name].shape, described)
        live = {var: _stored(inputs[name], var) for name, var in self.function.inputs.items()}
        with np.errstate(all="ignore"):
            results = self._block(self.function, live)
        return {var.name: result for var, result in zip(self.function.outputs, results, strict=True)}

    def _block(self, block: Any, live: dict[Var, Any]) -> list[Any]:
        for op in block.operations:
            if op.op_type == "const":
                live[op.outputs[0]] = _native(op.outputs[0].val)
            elif op.op_type.startswith("constexpr_"):
                if op.outputs[0] not in self._weights:
                    self._weights[op.outputs[0]] = _stored(op.materialized_val_inference(), op.outputs[0])
                live[op.outputs[0]] = self._weights[op.outputs[0]]
            elif op.op_type == "classify":
                live.update(dict.fromkeys(op.outputs))
            else:
                live.update((var, _stored(x, var)) for var, x in zip(op.outputs, self._op(op, live), strict=True))
        return [live[var] for var in block.outputs]

    def _op(self, op: Any, live: dict[Var, Any]) -> Sequence[Any]:
        if op.op_type == "cond":
            return self._block(op.blocks[0 if live[op.pred] else 1], live)
        if op.op_type == "while_loop":
            (condition, body), carried = op.blocks, [live[var] for var in op.loop_vars]
            while self._block(condition, {**live, **dict(zip(condition.inputs, carried, strict=True))})[0]:
                carried = self._block(body, {**live, **dict(zip(body.inputs, carried, strict=True))})
            return carried
        given: dict[str, Any] = {
            name: [live[v] for v in var] if isinstance(var, list | tuple) else live[var]
            for name, var in op.inputs.items()
        }
        if op.op_type in _COMPUTED or op.op_type in _ACCUMULATING:
            given = {name: x.astype(np.float32) if _has_type(x, np.float16) else x for name, x in given.items()}
        counts_from_end = self.function.opset_version < coremltools().target.iOS17
        if "indices" in given and np.min(given["indices"], initial=0) < 0 and not counts_from_end:
            raise Error(f"its op {printable(op.op_type)} gets a negative index, which Core ML leaves undefined")
        result = _COMPUTED[op.op_type](**given) if op.op_type in _COMPUTED else self._inferred(op, given)
        return result if isinstance(result, tuple) else (result,)

    def _inferred(self, op: Any, given: dict[str, Any]) -> tuple[Any, ...]:
        # Some of Apple's inference changes its arguments in place, such as the negative end of a slice.
        given = {name: x.copy() if _has_type(x, np.int32) else x for name, x in given.items()}
        with mil().Function({}, opset_version=self.function.opset_version):
            made = getattr(mil().Builder, op.op_type)(**given)
            if op.op_type == "dequantize":
                return (made.op.materialized_val_inference(),)
        results = tuple(var.val for var in (made if isinstance(made, list | tuple) else [made]))
        if any(result is None for result in results):
            raise Error(f"its op {printable(op.op_type)} cannot be emulated; compare it on macOS")
        return results


def _check_shape(name: str, shape: tuple[int, ...], described: Any) -> None:
    """An input has one shape, a range for each axis, or a list of shapes."""
    ranges = [(span.lowerBound, span.upperBound) for span in described.shapeRange.sizeRanges]
    if ranges:
        fits = len(shape) == len(ranges) and all(
            low <= size and (size <= high or high < 0) for size, (low, high) in zip(shape, ranges, strict=True)
        )
        sizes = (str(low) if low == high else f"{low}..{high if high >= 0 else ''}" for low, high in ranges)
        taken = f"({', '.join(sizes)})"
    else:
        listed = [tuple(one.shape) for one in described.enumeratedShapes.shapes or [described]]
        fits, taken = shape in listed, " or ".join(map(str, listed))
    if not fits:
        raise Error(
            f"input {quoted(name)} has shape {shape}, but the package takes {taken}; "
            "change the input, or convert with another --input-shape"
        )


def _has_type(x: Any, dtype: type) -> bool:
    return isinstance(x, np.ndarray | np.generic) and x.dtype == dtype


def _native(x: Any) -> Any:
    return bool(x) if isinstance(x, np.bool_) else x  # NumPy refuses its own bool for `keepdims`.


def _stored(x: Any, var: Var) -> Any:
    return _native(np.asarray(x).astype(mil().types.nptype_from_builtin(var.dtype))[()])


def _pair(numbers: Array, unit: int = 1) -> tuple[int, int]:
    if len(numbers) > 2:
        raise Error("its three-dimensional layers cannot be emulated; compare it on macOS")
    return int(numbers[0]) if len(numbers) == 2 else unit, int(numbers[-1])


def _last(x: Array) -> Array:
    """A signal or an image, as an image with its channels last."""
    return np.moveaxis(x[:, :, None] if x.ndim == 3 else x, 1, -1)


def _first(image: Array, like: Array) -> Array:
    return np.moveaxis(image[:, 0] if like.ndim == 3 else image, -1, 1)


def _padding(x: Array, window: Sequence[int], strides: Array, pad_type: str, pad: Array, dilations: Array) -> Any:
    if pad_type in ("valid", "custom"):
        return (0, 0, *map(int, pad * (pad_type == "custom")))[-4:]
    sides = map(ops.same_padding, _last(x).shape[1:3], window, _pair(strides), _pair(dilations))
    return tuple(amount for side in sides for amount in (side[::-1] if pad_type == "same_lower" else side))


def _layer(kind: type[ops.Conv | ops.ConvTranspose], x: Array, weight: Array, groups: int, **sliding: Any) -> Array:
    bias, _ = sliding.pop("bias", None), sliding.pop("output_shape", None)
    padding = _padding(x, _last(weight).shape[1:3], **sliding)
    op = kind(_pair(sliding["strides"]), padding, _pair(sliding["dilations"]), int(groups))
    return _first(op.compute(_last(x), _last(weight), bias), x)


def _conv_transpose(weight: Array, groups: int, pad_type: str, **others: Any) -> Array:
    if pad_type not in ("valid", "custom"):
        raise Error(f"its conv_transpose with {printable(pad_type)} padding cannot be emulated; compare it on macOS")
    filters = np.concatenate([part.swapaxes(0, 1) for part in np.split(weight, groups)])
    return _layer(ops.ConvTranspose, weight=filters, groups=groups, pad_type=pad_type, **others)


def _pool_padding(x: Array, kernel_sizes: Array, strides: Array, pad_type: str, pad: Array, ceil_mode: bool) -> Any:
    """The padding as it is given, and with the overhang of `ceil_mode`."""
    window, (_, height, width, _) = _pair(kernel_sizes), _last(x).shape
    top, bottom, left, right = given = _padding(x, window, strides, pad_type, pad, np.ones(2))
    if ceil_mode:
        bottom = ops.ceil_padding(height, window[0], _pair(strides)[0], top, bottom)
        right = ops.ceil_padding(width, window[1], _pair(strides)[1], left, right)
    return given, (top, bottom, left, right)


def _max_pool(x: Array, **sliding: Any) -> Array:
    op = ops.MaxPool(_pair(sliding["kernel_sizes"]), _pair(sliding["strides"]), _pool_padding(x, **sliding)[1])
    return _first(op.compute(_last(x)), x)


def _avg_pool(x: Array, exclude_padding_from_average: bool, **sliding: Any) -> Array:
    given, padding = _pool_padding(x, **sliding)
    counted = ops.NO_PADDING if exclude_padding_from_average else given
    op = ops.AveragePool(_pair(sliding["kernel_sizes"]), _pair(sliding["strides"]), padding, counted)
    return _first(op.compute(_last(x)), x)


def _resize_bilinear(x: Array, target_size_height: int, target_size_width: int, sampling_mode: str) -> Array:
    """Each mode by the grid that Apple's reference gives for it."""
    for axis, count in (-2, target_size_height), (-1, target_size_width):
        size, i = x.shape[axis], np.arange(count)
        corners = i * (size - 1) / max(count - 1, 1)
        grid = {
            "STRICT_ALIGN_CORNERS": corners,
            "ALIGN_CORNERS": corners + (count == 1) * (size - 1) / 2,
            "DEFAULT": i * size / count,
            "OFFSET_CORNERS": (i + 0.5) * max(size - 1, 1) / count,
            "UNALIGN_CORNERS": (i + 0.5) * size / count - 0.5,
        }[sampling_mode].clip(0, size - 1)
        weights = np.maximum(1 - np.abs(grid - np.arange(size)[:, None]), 0).astype(np.float32)
        x = (x.swapaxes(axis, -1) @ weights).swapaxes(axis, -1)
    return x


def _upsample_bilinear(x: Array, scale_factor_height: float, scale_factor_width: float, **grid: bool) -> Array:
    unaligned = "UNALIGN_CORNERS" if grid.get("half_pixel_centers", True) else "DEFAULT"
    mode = "STRICT_ALIGN_CORNERS" if grid["align_corners"] else unaligned
    return _resize_bilinear(x, int(x.shape[-2] * scale_factor_height), int(x.shape[-1] * scale_factor_width), mode)


def _upsample_nearest(x: Array, scale_factor_height: float, scale_factor_width: float) -> Array:
    for axis, factor in (-2, scale_factor_height), (-1, scale_factor_width):
        x = x.take((np.arange(int(x.shape[axis] * factor)) / factor).astype(int), axis)
    return x


def _batch_norm(x: Array, mean: Array, variance: Array, epsilon: float, gamma: Any = 1, beta: Any = 0) -> Array:
    normalized: Array = (np.moveaxis(x, 1, -1) - mean) / np.sqrt(variance + epsilon) * gamma + beta
    return np.moveaxis(normalized, -1, 1)


def _instance_norm(x: Array, **others: Any) -> Array:
    axes = tuple(range(1, x.ndim - 1))
    return np.concatenate([_batch_norm(one[None], one.mean(axes), one.var(axes), **others) for one in x])


def _lstm(
    x: Array,
    initial_h: Array,
    initial_c: Array,
    weight_ih: Array,
    weight_hh: Array,
    direction: str,
    output_sequence: bool,
    bias: Array | None = None,
    clip: float = np.inf,
    **others: Any,
) -> tuple[Array, ...]:
    usual = {"recurrent_activation": "sigmoid", "cell_activation": "tanh", "activation": "tanh"}
    if direction == "bidirectional" or others.keys() != usual.keys() or others != usual:
        raise Error("its kind of lstm cannot be emulated; compare it on macOS")
    given = weight_ih, weight_hh, np.zeros(len(weight_ih), np.float32) if bias is None else bias
    parameters = (np.concatenate([np.split(p, 4)["ifoc".index(gate)] for gate in "ifco"]) for p in given)
    op = ops.Lstm(direction == "reverse", float(clip))
    sequence, hidden, cell = op.compute(x.swapaxes(0, 1), initial_h, initial_c, *parameters)
    return sequence.swapaxes(0, 1) if output_sequence else hidden[None], hidden, cell


def _scatter(op: Callable[[ops.Combine], ops.Op], data: Array, indices: Array, updates: Array, mode: str) -> Any:
    combine = {"update": "replace", "mul": "multiply", "max": "maximum", "min": "minimum"}.get(mode, mode)
    return op(ops.Combine(combine)).compute(data, np.asarray(indices), updates)


_COMPUTED: dict[str, Callable[..., Any]] = {
    "conv": partial(_layer, ops.Conv),
    "conv_transpose": _conv_transpose,
    "max_pool": _max_pool,
    "avg_pool": _avg_pool,
    "resize_bilinear": _resize_bilinear,
    "upsample_bilinear": _upsample_bilinear,
    "upsample_nearest_neighbor": _upsample_nearest,
    "batch_norm": _batch_norm,
    "instance_norm": _instance_norm,
    "lstm": _lstm,
    "silu": lambda x: x / (1 + np.exp(-x)),
    "gather_nd": lambda x, indices, batch_dims, **_: ops.GatherNd(int(batch_dims)).compute(x, np.asarray(indices)),
    "scatter_nd": lambda validate_indices=False, **given: _scatter(ops.ScatterNd, **given),
    # Apple's value inference for this one ignores the mode.
    "scatter_along_axis": lambda axis, validate_indices=False, **given: _scatter(
        lambda combine: ops.ScatterElements(int(axis) % given["data"].ndim, combine), **given
    ),
}
