"""How close two models are in the terms of their task, where the shapes and numbers of the outputs show the task.

Each kind of task proposes itself from the first sample's shapes. It withdraws when a result of the reference does not
look like its own, and reports nothing until it has seen something to count.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import StrEnum

import numpy as np

from pocketgraph.runtime.data.metrics import percent
from pocketgraph.schema import ops
from pocketgraph.schema.model import Entry
from pocketgraph.schema.ops.special import sigmoid
from pocketgraph.schema.types import Array

_FEWEST_SYMBOLS, _FEWEST_STEPS, _FEWEST_BLANKS = 10, 4, 0.2
_SMALLEST_SIDE = 16
_SHORTEST_VECTOR, _FEWEST_VECTORS, _MOST_VECTORS = 32, 5, 2000

_CONFIDENT, _STILL_FOUND, _SAME_BOX = 0.5, 0.4, 0.5
"""A box counts from the first score. Its match needs the second, and an intersection over union of the third."""

_MOST_DETECTIONS = 300
"""With more rows, an output holds a box for each anchor, and a box is matched only with its own anchor's."""


class Kind(StrEnum):
    BOXES = "boxes"
    MASKS = "masks"
    SEQUENCES = "sequences"
    NEIGHBOURS = "neighbours"


@dataclass(frozen=True)
class Figure:
    kind: Kind
    outputs: tuple[str, ...]
    share: float
    """From 0 to 1, where the two models do the task alike."""
    text: str


def _are_probabilities(x: Array) -> bool:
    return bool(x.min() >= 0 and x.max() <= 1)


@dataclass
class _Task:
    outputs: tuple[int, ...]
    alike: float = 0
    count: float = 0
    is_plausible: bool = True

    def add(self, expected: Sequence[Array], actual: Sequence[Array]) -> None:
        """Of its own outputs."""
        raise NotImplementedError

    def result(self) -> tuple[Kind, str]:
        raise NotImplementedError


@dataclass
class _Sequences(_Task):
    """Scores for each step, decoded as after CTC training: repeats merge, and the first or last class is a blank."""

    blanks: Array = field(default_factory=lambda: np.zeros(2))
    steps: int = 0

    def add(self, expected: Sequence[Array], actual: Sequence[Array]) -> None:
        best, found = (x[0].argmax(-1).T if x[0].shape[1] == 1 else x[0].argmax(-1) for x in (expected, actual))
        ends = 0, expected[0].shape[-1] - 1
        self.blanks, self.steps = self.blanks + [(best == end).sum() for end in ends], self.steps + best.size
        blank = ends[int(self.blanks.argmax())]
        for pair in zip(best, found, strict=True):
            first, second = (row[(np.diff(row, prepend=-1) != 0) & (row != blank)] for row in pair)
            if first.size or second.size:
                self.alike, self.count = self.alike + np.array_equal(first, second), self.count + 1

    def result(self) -> tuple[Kind, str]:
        self.is_plausible &= bool(self.blanks.max() >= _FEWEST_BLANKS * self.steps)
        return Kind.SEQUENCES, f"{self.alike:.0f} of {self.count:.0f} decoded sequences are the same"


@dataclass
class _Masks(_Task):
    """A class for each pixel. The overlap is taken over all samples for each class, and then averaged."""

    axis: int | None = None
    """That of the classes' scores. None if the output holds classes."""
    takes_logits: bool = False
    overlaps: dict[int, Array] = field(default_factory=dict)

    def add(self, expected: Sequence[Array], actual: Sequence[Array]) -> None:
        (x,), (y,) = expected, actual
        is_binary = self.axis is not None and x.shape[self.axis] == 1
        if is_binary:
            self.is_plausible &= _are_probabilities(x) or bool(self.takes_logits and x.min() < 0)
            x, y = (each > (0.5 if _are_probabilities(x) else 0) for each in (x, y))
        elif self.axis is not None:
            self.is_plausible &= self.takes_logits or np.allclose(x.sum(self.axis), 1, atol=0.05)
            x, y = x.argmax(self.axis), y.argmax(self.axis)
        for label in [1] if is_binary else np.union1d(x, y).tolist():
            if either := ((x == label) | (y == label)).sum():
                self.overlaps[label] = self.overlaps.get(label, 0) + np.array(
                    [((x == label) & (y == label)).sum(), either]
                )
        self.alike, self.count = sum(both / either for both, either in self.overlaps.values()), len(self.overlaps)

    def result(self) -> tuple[Kind, str]:
        return Kind.MASKS, f"the masks' intersection is {percent(self.alike / self.count)} of their union"


@dataclass
class _Neighbours(_Task):
    """Embeddings: each sample's nearest among the others, by cosine."""

    is_known: bool = False
    """Otherwise only a length of 1 shows an embedding."""
    vectors: list[Array] = field(default_factory=list)

    def add(self, expected: Sequence[Array], actual: Sequence[Array]) -> None:
        pair = np.stack([expected[0], actual[0]], axis=1).astype(np.float32)
        lengths = np.linalg.norm(pair, axis=2, keepdims=True)
        self.is_plausible &= np.allclose(lengths[:, 0], 1, atol=0.02) or self.is_known
        self.vectors += list(pair / np.maximum(lengths, 1e-30))[: _MOST_VECTORS - len(self.vectors)]
        self.count = len(self.vectors) * (len(self.vectors) >= _FEWEST_VECTORS)

    def result(self) -> tuple[Kind, str]:
        vectors = np.stack(self.vectors, axis=1)
        nearest = (vectors @ vectors.swapaxes(1, 2) - 3 * np.eye(len(self.vectors))).argmax(axis=2)
        self.alike = int((nearest[0] == nearest[1]).sum())
        return (
            Kind.NEIGHBOURS,
            f"{self.alike} of {self.count:.0f} samples keep their nearest neighbour among the others",
        )


@dataclass
class _Boxes(_Task):
    """Rows that begin with a box, by its corners or its centre and size. Their scores follow, or are another output."""

    transposed: bool = False

    def _rows(self, outputs: Sequence[Array], are_logits: bool) -> tuple[Array, Array]:
        rows = outputs[0].swapaxes(1, 2) if self.transposed else outputs[0]
        scores = rows[..., 4:] if len(outputs) == 1 else outputs[1].reshape(*rows.shape[:2], -1)
        return rows[..., :4].astype(np.float64), sigmoid(scores.astype(np.float32)) if are_logits else scores

    def add(self, expected: Sequence[Array], actual: Sequence[Array]) -> None:
        boxes, scores = self._rows(expected, False)
        are_logits = not _are_probabilities(scores)
        self.is_plausible &= not are_logits or (len(expected) > 1 and bool(np.median(scores) < 0))
        # Where the first class is the background, it is the likeliest nearly everywhere.
        first = int(scores.shape[2] > 1 and (scores.argmax(2) == 0).mean() > 0.9 and np.median(scores[..., 0]) > 0.5)
        are_corners = bool((boxes[..., 2:] >= boxes[..., :2]).mean() > 0.99)
        for image in range(len(boxes)):
            pair = [[x[image] for x in self._rows(outputs, are_logits)] for outputs in (expected, actual)]
            (a, p), (b, q) = ((x if are_corners else _corners(x), each[:, first:]) for x, each in pair)
            self.is_plausible &= bool((a[:, 2:] >= a[:, :2])[p.max(axis=1) >= _CONFIDENT].all())
            matched, extra = _matched(a, p, b, q), ~_matched(b, q, a, p)
            self.alike, self.count = self.alike + matched.sum(), self.count + len(matched) + extra.sum()

    def result(self) -> tuple[Kind, str]:
        return Kind.BOXES, f"{self.alike:.0f} of the {self.count:.0f} boxes that either model finds are matched"


def _corners(boxes: Array) -> Array:
    return np.concatenate([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2], axis=1)


def _matched(boxes: Array, scores: Array, others: Array, other_scores: Array) -> Array:
    """For each confident box, whether the other model has one like it, with a like score for its class."""
    (rows,) = np.nonzero(scores.max(axis=1) >= _CONFIDENT)
    tried = rows[:, None] if len(boxes) > _MOST_DETECTIONS else np.arange(len(others))[None]
    a, b = boxes[rows, None], others[tried]
    both = (np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2])).clip(0).prod(-1)
    either = (a[..., 2:] - a[..., :2]).prod(-1) + (b[..., 2:] - b[..., :2]).prod(-1) - both
    is_found = other_scores[tried, scores[rows].argmax(axis=1)[:, None]] >= _STILL_FOUND
    return np.asarray((is_found & (both >= _SAME_BOX * either)).any(axis=1))


def _proposed(entry: Entry, arrays: Sequence[Array]) -> Iterator[_Task]:
    """Boxes come first, as their scores may look like other things."""
    floats = {i: x.shape for i, x in enumerate(arrays) if x.dtype.kind == "f" and x.size}
    for i, shape in floats.items():
        if len(shape) == 3 and shape[2] >= 4:
            others = (j for j, other in floats.items() if j != i and other[:2] == shape[:2] and len(other) <= 3)
            scores = (j for j in others if (arrays[j] % 1).any())  # Whole numbers are classes.
            yield from (_Boxes((i, j)) for j in scores if shape[2] == 4 or arrays[j].size == shape[0] * shape[1])
        if len(shape) == 3 and min(shape[1:]) > 4:
            rows = arrays[i].swapaxes(1, 2) if shape[1] < shape[2] else arrays[i]
            if np.abs(rows[..., :4]).max() > 2:  # Pixels, beside scores.
                yield _Boxes((i,), transposed=shape[1] < shape[2])
    pictures = [value.shape for value in entry.inputs.values() if value.type.rank == 4]
    for i, (x, value) in enumerate(zip(arrays, entry.outputs.values(), strict=True)):
        if i in floats and x.ndim == 3 and x.shape[2] >= _FEWEST_SYMBOLS and max(x.shape[:2]) >= _FEWEST_STEPS:
            yield _Sequences((i,))
        elif i in floats and x.ndim == 2 and x.shape[1] >= _SHORTEST_VECTOR:
            maker = entry.graph.producers.get(value)
            while maker is not None and (maker.op.rearranges or isinstance(maker.op, ops.Conversion)):
                maker = entry.graph.producers.get(maker.inputs[0])
            yield _Neighbours((i,), is_known=maker is not None and isinstance(maker.op, ops.Norm | ops.Reduce))
        elif pictures and i in floats and x.ndim == 4 and sorted(x.shape[1:])[1] >= _SMALLEST_SIDE:
            axis = 1 if x.shape[1] < x.shape[3] or (x.shape[2] == x.shape[3] != x.shape[1]) else 3
            sides = value.shape[2:] if axis == 1 else value.shape[1:3]
            is_full_size = any(sides in (shape[2:], shape[1:3]) for shape in pictures)
            yield _Masks((i,), axis=axis, takes_logits=is_full_size and x.shape[axis] != 3)  # Three are colours.
        elif pictures and x.dtype.kind in "ib" and x.ndim >= 3 and min(x.shape[-2:]) >= _SMALLEST_SIDE:
            yield _Masks((i,))


class Tasks:
    """Gathered sample by sample."""

    def __init__(self, entry: Entry) -> None:
        self._entry = entry
        self._tasks: list[_Task] | None = None

    def add(self, expected: Sequence[Array], actual: Sequence[Array]) -> None:
        if self._tasks is None:
            self._tasks = list(_proposed(self._entry, expected))
        for task in self._tasks:
            own = [[arrays[i] for i in task.outputs] for arrays in (expected, actual)]
            if task.is_plausible and all(x.size for x in own[0]):
                with np.errstate(all="ignore"):
                    task.add(*own)

    def figures(self) -> list[Figure]:
        """An output takes part in one at most."""
        found: list[Figure] = []
        taken: set[int] = set()
        for task in self._tasks or ():
            if task.is_plausible and taken.isdisjoint(task.outputs):
                kind, text = task.result() if task.count else (None, "")
                taken.update(task.outputs if task.is_plausible else ())
                if kind and task.is_plausible:
                    names = tuple(self._entry.output_names[i] for i in task.outputs)
                    found.append(Figure(kind, names, float(task.alike / task.count), text))
        return found
