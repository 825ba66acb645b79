"""Carrying tensors between versions of one model that differ in names, layout, integer edges or pre-processing."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pocketgraph.converter import passes
from pocketgraph.converter.formats.runner import Port, pairing
from pocketgraph.schema import dims
from pocketgraph.schema.errors import Error, located, quoted
from pocketgraph.schema.model import Layout, Preprocessing
from pocketgraph.schema.types import Array
from pocketgraph.tools.subjects import Subject


def _paired(kind: str, ours: Sequence[Port], theirs: Sequence[Port]) -> list[int]:
    if len(ours) != len(theirs):
        raise Error(f"one model has {len(ours)} {kind}(s) and the other {len(theirs)}; compare versions of one model")
    return pairing([port.name for port in ours], [port.name for port in theirs])


def fitted(array: Array, shape: Sequence[int | None], subject: str) -> Array:
    """`array` in the layout of `shape`: as it is, with its channels moved, or with axes of 1 added or dropped."""
    moved = (np.moveaxis(array, 1, -1), np.moveaxis(array, -1, 1)) if array.ndim > 2 else ()
    for candidate in array, *moved:
        if candidate.ndim == len(shape) and all(a in (None, b) for a, b in zip(shape, candidate.shape, strict=True)):
            return candidate
    if [size for size in shape if size != 1] == [size for size in array.shape if size != 1]:
        return array.reshape([size or 0 for size in shape])
    raise Error(f"{subject} has shape {tuple(shape)} in one model and {array.shape} in the other")


def share_preprocessing(versions: Sequence[Subject]) -> None:
    """A version that does not say how pictures are prepared is taken to be, but for its layout, the others' source."""
    known = (v.runner.annotations.source_preprocessing or v.preprocessing for v in versions)
    if (steps := next(filter(None, known), None)) is not None:
        for version in versions:
            version.preprocessing = version.preprocessing or replace(steps, layout=None)


def inputs_for(other: Subject, reference: Subject, inputs: Sequence[Array]) -> list[Array]:
    """The reference's `inputs`, as `other` takes the same data."""
    results = []
    order = _paired("input", reference.runner.inputs, other.runner.inputs)
    for port, index in zip(other.runner.inputs, order, strict=True):
        source, subject = reference.runner.inputs[index], f"input {quoted(port.name)}"
        real = source.to_real(inputs[index])
        if real.ndim in (3, 4) and real.dtype.kind == "f" and reference.preprocessing and other.preprocessing:
            real = _renormalized(real, reference.preprocessing, other.preprocessing)
        if real.ndim == 4 and len(set(real.shape[1:])) == 1:  # Sizes cannot tell the layouts apart, but graphs can.
            axes = _channel_axis(reference, source), _channel_axis(other, port)
            real = np.moveaxis(real, axes[0], axes[1]) if axes[0] and axes[1] else real
        real = fitted(real, port.shape, subject)
        if port.quantization is None and real.dtype.kind == "f" and port.dtype.kind != "f":
            raise Error(f"{subject} is {port.dtype} with no scale in one model, and float in the other")
        results.append(port.to_stored(real))
    return results


def real_outputs(subject: Subject, inputs: Sequence[Array]) -> list[Array]:
    return [port.to_real(x) for port, x in zip(subject.runner.outputs, subject.runner.run(inputs), strict=True)]


def outputs_like(expected: Sequence[Array], other: Subject, reference: Subject, inputs: Sequence[Array]) -> list[Array]:
    """What `other` gives for the reference's `inputs`, in the order and shapes of the `expected` outputs."""
    with located(quoted(other.name)):
        actual, ports = real_outputs(other, inputs_for(other, reference, inputs)), reference.runner.outputs
        matches = zip(ports, expected, _paired("output", other.runner.outputs, ports), strict=True)
        shapes = [(port, _fixed_sizes(reference, port, wanted), index) for port, wanted, index in matches]
        return [fitted(actual[index], shape, f"output {quoted(port.name)}") for port, shape, index in shapes]


def _fixed_sizes(reference: Subject, port: Port, output: Array) -> list[int | None]:
    """None for a size that depends on data, at which two versions may part."""
    entry = reference.entry
    declared = entry.outputs[port.name].shape if entry.graph.binders and port.name in entry.outputs else ()
    counted = [axis for axis, size in enumerate(declared) if dims.symbols([size]) & entry.graph.binders.keys()]
    return [None if axis in counted else size for axis, size in enumerate(output.shape)]


def _channel_axis(subject: Subject, port: Port) -> int | None:
    if subject.model is None:
        return None
    return 1 if port.name in passes.channels_first_inputs(subject.model.entry()) else 3


def _renormalized(image: Array, old: Preprocessing, new: Preprocessing) -> Array:
    """A model with uint8 pixels for its input has the normalization inside it."""
    if (old.mean, old.std) == (new.mean, new.std):
        return image
    first = old.layout is Layout.NCHW or (old.layout is None and image.shape[-1] not in (1, 3))
    channels = image.shape[-3 if first else -1]
    if channels not in (1, 3) or max(map(len, (old.mean, old.std, new.mean, new.std))) > channels:
        return image  # It is another input than the picture.

    def along(numbers: Sequence[float]) -> Array:
        return np.array(numbers, np.float32).reshape((-1, 1, 1) if first else -1)

    return np.asarray((image * along(old.std) + along(old.mean) - along(new.mean)) / along(new.std))
