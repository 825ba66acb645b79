"""Samples for a model's inputs, from pictures, arrays, folders or Python objects. Each is read when it is asked for."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias, overload

import numpy as np

from pocketgraph.runtime.data import array_files
from pocketgraph.runtime.data.folders import check_stream_order, sample_files
from pocketgraph.runtime.signature import by_name, conform, describe
from pocketgraph.schema import dims
from pocketgraph.schema.errors import Error, Notice, located, printable, quoted, require
from pocketgraph.schema.graph import Value
from pocketgraph.schema.model import Entry, Model, Preprocessing
from pocketgraph.schema.ops.base import same_shape
from pocketgraph.schema.specialize import bind, example_sizes, specialize
from pocketgraph.schema.types import Array
from pocketgraph.schema.verify import check_value

Sample: TypeAlias = dict[str, Array]
"""The inputs of one call, by name, in the model's order and types."""


@dataclass(frozen=True)
class _Item:
    origin: str
    read: Callable[[], Sample]


class Samples(Sequence[Sample]):
    def __init__(self, items: Sequence[_Item], description: str) -> None:
        self._items = items
        self.description = description
        """Where they come from, for a summary."""

    @staticmethod
    def of(samples: Iterable[Sample], description: str) -> Samples:
        """Samples that are known to be right."""
        return Samples([_Item(f"sample {i}", sample.copy) for i, sample in enumerate(samples)], description)

    def __len__(self) -> int:
        return len(self._items)

    @overload
    def __getitem__(self, index: int) -> Sample: ...
    @overload
    def __getitem__(self, index: slice) -> Samples: ...
    def __getitem__(self, index: int | slice) -> Sample | Samples:
        if isinstance(index, slice):
            return Samples(self._items[index], self.description)
        with located(self._items[index].origin):
            return self._items[index].read()

    def __iter__(self) -> Iterator[Sample]:
        return (self[index] for index in range(len(self)))

    def origin(self, index: int) -> str:
        return self._items[index].origin

    def select(self, indices: Iterable[int]) -> Samples:
        return Samples([self._items[index] for index in indices], self.description)

    def spread(self, count: int) -> Samples:
        """At most `count`, evenly spaced."""
        return self if len(self) <= count else self.select(i * len(self) // count for i in range(count))

    def joined(self, more: Sequence[Sample]) -> Samples:
        """Each sample with the arrays of its counterpart in `more`."""

        def both(item: _Item, arrays: Sample) -> _Item:
            return _Item(item.origin, lambda: item.read() | arrays)

        return Samples([both(*pair) for pair in zip(self._items, more, strict=True)], self.description)

    def map(self, change: Callable[[Sample], Sample]) -> Samples:
        def changed(item: _Item) -> _Item:
            return _Item(item.origin, lambda: change(item.read()))

        return Samples(list(map(changed, self._items)), self.description)


def load_samples(
    data: Any,
    entry: Entry,
    preprocessing: Preprocessing | None = None,
    *,
    keep_batch: bool = False,
    quantize_floats: bool = False,
) -> Samples:
    """The samples in `data`: a path; an array, or a tuple or dict of them, stacked on the first axis; or many of those.

    In a dict, an input's data may be a path too. NaN is an error, and so is an infinity other than a mask's -inf.
    With `keep_batch`, an array that the model takes as it is stays one sample. With `quantize_floats`, a quantized
    input takes floats.
    """
    items = list(_Source(entry, preprocessing, keep_batch, quantize_floats).items(data, "the samples"))
    description = printable(os.fspath(data)) if isinstance(data, str | os.PathLike) else "the given data"
    require(items, f"there are no samples in {description}; give pictures, .npy or .npz files, or arrays")
    return Samples(items, description)


def samples_by_entry(data: Any, model: Model) -> dict[str, Samples]:
    """For the default entry point, and then for each other one that has any.

    A dict, or a folder of folders, may give each its own by its name. Other data serves every one that it fits.
    """
    load = partial(load_samples, preprocessing=model.preprocessing, quantize_floats=True)
    first, *others = model.entries
    named = data if isinstance(data, Mapping) and first.name not in first.inputs else {}
    if others and isinstance(data, str | os.PathLike):
        named = {entry.name: path for entry in model.entries if (path := Path(data, entry.name)).is_dir()}
    if any(entry.name in named for entry in model.entries if others and entry.name not in first.inputs):
        require(first.name in named, f"there are samples for some entry points, but none for {quoted(first.name)}")
        return {name: load(named[name], model.entry(name)) for name in dict.fromkeys([first.name, *named])}
    data = list(data) if others and isinstance(data, Iterator) else data
    found = {first.name: load(data, first)}
    for entry in others:
        with suppress(Error):
            if all((samples := load(data, entry)).spread(4)):  # Reading shows whether they fit.
                found[entry.name] = samples
    return found


@dataclass(frozen=True)
class _Source:
    entry: Entry
    preprocessing: Preprocessing | None
    keep_batch: bool
    quantize_floats: bool

    @property
    def _is_stream(self) -> bool:
        return bool(self.entry.reads or self.entry.writes)

    def items(self, data: Any, origin: str) -> Iterator[_Item]:
        names = self.entry.input_names
        if isinstance(data, str | os.PathLike):
            for path in sample_files(Path(data), self._is_stream):
                yield from self._file(path)
        elif isinstance(data, Mapping):
            with located(origin):
                columns = list(data.values()) if len(data) == len(names) == 1 else by_name(names, data)
            yield from self._zipped(columns, origin)
        elif hasattr(data, "shape"):
            yield from self._zipped([data], origin)
        elif isinstance(data, tuple) and len(data) == len(names) and all(hasattr(x, "shape") for x in data):
            yield from self._zipped(data, origin)
        elif isinstance(data, Iterable):
            if self._is_stream and isinstance(data, Sequence) and all(isinstance(x, str | os.PathLike) for x in data):
                check_stream_order(list(map(Path, data)))
            for i, item in enumerate(data):
                yield from self.items(self._inputs_in(item), f"item {i} of {origin}")
        else:
            raise Error(
                f"{origin} is of type {type(data).__name__}; give arrays, dicts of arrays by input name, or paths"
            )

    def _inputs_in(self, item: Any) -> Any:
        """A data loader gives each batch as a list, which may end in the labels."""
        if not isinstance(item, tuple | list):
            return item
        count = len(self.entry.input_names)
        if len(item) == count + 1 and hasattr(item[0], "shape"):
            label = item[-1]
            if isinstance(label, int) or (hasattr(label, "shape") and len(label.shape) < min(len(item[0].shape), 2)):
                return tuple(item[:count])
        return tuple(item) if count > 1 else item

    def _file(self, path: Path) -> Iterator[_Item]:
        origin = quoted(path)
        if path.suffix.lower() not in array_files.SUFFIXES:
            yield from self._zipped([path], origin)
            return
        with located(origin):
            arrays = array_files.read_arrays(path)
        items = list(self.items(arrays.get("", arrays), origin))
        if len(items) == 1:  # A folder may hold more files than can be open at once, so this one is opened again.
            items = [_Item(origin, partial(self._read_again, path))]
        yield from items

    def _read_again(self, path: Path) -> Sample:
        arrays = array_files.read_arrays(path)
        (item,) = self.items(arrays.get("", arrays), quoted(path))
        return item.read()

    def _zipped(self, columns: Sequence[Any], origin: str) -> Iterator[_Item]:
        """`columns` holds all the data of each input."""
        inputs = self.entry.inputs
        with located(origin):
            if len(columns) != len(inputs):
                raise Error(f"the model takes {', '.join(map(quoted, inputs))}; give them by name, as a .npz file does")
            readers = [self._column(*pair, column) for pair, column in zip(inputs.items(), columns, strict=True)]
            counts = {len(column) for column in readers}
            require(len(counts - {1}) <= 1, f"its inputs have different numbers of samples: {list(map(len, readers))}")
        count = 0 if 0 in counts else max(counts, default=1)
        for i in range(count):
            reads = [column[i % len(column)] for column in readers]
            yield _Item(origin if count == 1 else f"sample {i} of {origin}", partial(self._sample, reads))

    def _column(self, name: str, value: Value, data: Any) -> list[Callable[[], Any]]:
        if isinstance(data, str | os.PathLike):
            paths = sample_files(Path(data), self._is_stream)
            return [read for path in paths for read in self._file_column(name, value, path)]
        array = data.detach() if hasattr(data, "detach") else data
        return [partial(np.array, part) for part in self._split(name, value, np.asarray(array))]

    def _file_column(self, name: str, value: Value, path: Path) -> list[Callable[[], Any]]:
        if path.suffix.lower() not in array_files.SUFFIXES:
            from pocketgraph.runtime.data.images import load_image

            if self.preprocessing is None and value.dtype.is_float:
                advice = "if it expects others, convert it with --mean and --std"
                warnings.warn(f"the model stores no pre-processing, so pixels run from 0 to 1; {advice}", Notice, 2)
            return [partial(load_image, path, name, value, self.preprocessing)]
        with located(quoted(path)):
            arrays = array_files.read_arrays(path)
            require(len(arrays) == 1 or name in arrays, f"it has no array named {quoted(name)}")
            return self._column(name, value, arrays.get(name, next(iter(arrays.values()))))

    def _split(self, name: str, value: Value, array: Array) -> Sequence[Array]:
        """The samples of one input: stacked along its batch axis, along an axis of their own, or one without either."""
        shape = value.shape

        if same_shape(array.shape, shape) and (self.keep_batch or len(shape) < 2):
            return [array]
        if shape and array.ndim and same_shape(array.shape[1:], shape[1:]):
            batch = max(dims.bounds(shape[0])[0], 1)
            if len(array) % batch and len(array) > batch:
                warnings.warn(f"the last {len(array) % batch} samples fill no batch of {batch}", Notice, stacklevel=2)
            if len(array) >= batch or not len(array):
                return [array[i : i + batch] for i in range(0, len(array) - batch + 1, batch)]
        if array.ndim and same_shape(array.shape[1:], shape):
            return [array[i, ...] for i in range(len(array))]
        if same_shape((1, *array.shape), shape):
            return [array[None]]
        same_rank = array.ndim == len(shape) > 0 and shape[0] == 1
        bind({name: value}, [(1, *array.shape[1:]) if same_rank else array.shape])  # It words the mismatch.
        return [array]

    def _sample(self, reads: Sequence[Callable[[], Any]]) -> Sample:
        inputs = self.entry.inputs
        sample = {
            name: self._stored(name, value, read()) for (name, value), read in zip(inputs.items(), reads, strict=True)
        }
        bind(inputs, [array.shape for array in sample.values()])
        for name, array in sample.items():
            if array.dtype.kind == "f" and not np.isfinite(array).all() and not _is_mask(array):
                found = "NaN" if np.isnan(array).any() else "an infinity"
                raise Error(f"input {quoted(name)} holds {found}; remove or repair that sample")
        return sample

    def _stored(self, name: str, value: Value, array: Array) -> Array:
        if self.quantize_floats and value.quantization is not None and array.dtype.kind == "f":
            require(np.isfinite(array).all(), f"input {quoted(name)} is not finite; remove or repair that sample")
            array = value.quantization.quantize(array.astype(np.float32))
        return conform(describe(name, value), array)


def _is_mask(array: Array) -> bool:
    return bool(((array == 0) | (array == -np.inf)).all())


def random_samples(entry: Entry, count: int = 1) -> Samples:
    """Seeded noise, of ordinary sizes. Plain integers are 1, which suits indices, lengths and masks alike."""
    inputs = entry.with_graph(specialize(entry.graph, example_sizes(entry.graph))).inputs
    generator = np.random.default_rng(0)

    def noise(value: Value) -> Array:
        check_value(value)
        shape, dtype = value.type.static_shape, value.dtype
        if dtype.is_float:
            return np.asarray(generator.standard_normal(shape), dtype.numpy)
        if value.quantization is not None or (dtype.is_integer and dtype.bits == 8):
            return np.asarray(generator.integers(*dtype.range, shape, endpoint=True), dtype.numpy)
        return np.ones(shape, dtype.numpy)

    return Samples.of(({name: noise(value) for name, value in inputs.items()} for _ in range(count)), "random inputs")
