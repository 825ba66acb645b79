"""Data sets and their batches, as in `torch.utils.data`. Loading happens in the calling thread."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from pocketgraph.converter.eager.core.tensor import Tensor
from pocketgraph.converter.eager.functions.creation import as_tensor, tensor
from pocketgraph.converter.eager.functions.movement import stack
from pocketgraph.converter.eager.functions.randomness import Generator, randperm
from pocketgraph.schema.errors import Error, require
from pocketgraph.schema.types import DType

__all__ = ["DataLoader", "Dataset", "Subset", "TensorDataset", "random_split"]


class Dataset:
    """A subclass gives `__len__` and `__getitem__`."""

    def __getitem__(self, index: Any) -> Any:
        raise Error(f"the data set {type(self).__name__} has no __getitem__ method")


class TensorDataset(Dataset):
    def __init__(self, *tensors: Tensor) -> None:
        self.tensors = tuple(map(as_tensor, tensors))
        lengths = [len(x) for x in self.tensors]
        require(len(set(lengths)) == 1, f"the tensors of a data set must be equally long, not {lengths}")

    def __len__(self) -> int:
        return len(self.tensors[0])

    def __getitem__(self, index: Any) -> tuple[Tensor, ...]:
        return tuple(x[index] for x in self.tensors)


class Subset(Dataset):
    def __init__(self, dataset: Any, indices: Sequence[int]) -> None:
        self.dataset, self.indices = dataset, indices

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> Any:
        return self.dataset[self.indices[index]]


def random_split(dataset: Any, lengths: Sequence[float], generator: Generator | None = None) -> list[Subset]:
    """`lengths` are counts, or fractions that add up to 1."""
    counts = [math.floor(length) for length in lengths]
    if math.isclose(sum(lengths), 1):
        counts = [math.floor(len(dataset) * fraction) for fraction in lengths]
        counts = [count + (i < len(dataset) - sum(counts)) for i, count in enumerate(counts)]
    require(sum(counts) == len(dataset), f"the lengths {lengths} do not add up to 1, or to {len(dataset)}")
    order = iter(randperm(len(dataset), generator=generator).tolist())
    return [Subset(dataset, list(itertools.islice(order, count))) for count in counts]


def _collated(samples: Sequence[Any]) -> Any:
    first = samples[0]
    if hasattr(first, "shape"):
        return stack(samples)
    if isinstance(first, int | float):
        return tensor(samples, DType.FLOAT64 if isinstance(first, float) else None)
    if isinstance(first, Mapping):
        return {key: _collated([sample[key] for sample in samples]) for key in first}
    if isinstance(first, tuple | list):
        parts = [_collated(column) for column in zip(*samples, strict=True)]
        return type(first)(*parts) if hasattr(first, "_fields") else parts
    return list(samples)


class DataLoader:
    def __init__(
        self,
        dataset: Any,
        batch_size: int = 1,
        shuffle: bool = False,
        *,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        drop_last: bool = False,
        num_workers: int = 0,
        pin_memory: bool = False,
        generator: Generator | None = None,
    ) -> None:
        """`num_workers` and `pin_memory` have no effect."""
        require(batch_size > 0, f"batch_size is {batch_size}; give 1 or more")
        self.dataset, self.batch_size, self.shuffle = dataset, batch_size, shuffle
        self.collate_fn, self.drop_last, self.generator = collate_fn, drop_last, generator

    def __len__(self) -> int:
        return (len(self.dataset) + (0 if self.drop_last else self.batch_size - 1)) // self.batch_size

    def __iter__(self) -> Iterator[Any]:
        count = len(self.dataset)
        order = randperm(count, generator=self.generator).tolist() if self.shuffle else list(range(count))
        for batch in range(len(self)):
            indices = order[batch * self.batch_size : (batch + 1) * self.batch_size]
            if type(self.dataset) is TensorDataset and self.collate_fn is None:
                yield list(self.dataset[indices])  # One gather, in place of a slice for each sample.
            else:
                yield (self.collate_fn or _collated)([self.dataset[i] for i in indices])
