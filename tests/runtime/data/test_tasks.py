"""Figures in a task's terms. The expected ones are counted by hand from the arrays that each test makes."""

import numpy as np
import pytest

from pocketgraph.runtime.data.metrics import Agreement
from pocketgraph.runtime.data.tasks import Tasks
from pocketgraph.schema.graph import Graph, Value
from pocketgraph.schema.model import Model
from pocketgraph.schema.types import DType, TensorType


def figures(*samples):
    """Each sample is the reference's outputs and the other model's."""
    picture = Value("picture", TensorType(DType.FLOAT32, (1, 3, 32, 32)))
    outputs = tuple(Value("", TensorType.of(x)) for x in samples[0][0])
    tasks = Tasks(Model.of(Graph((picture,), (), outputs)).entry())
    for expected, actual in samples:
        tasks.add(expected, actual)
    return [(str(figure.kind), pytest.approx(figure.share)) for figure in tasks.figures()]


def steps(*classes):
    return np.eye(12, dtype=np.float32)[None, list(classes)]


@pytest.mark.parametrize("axes", [(0, 1, 2), (1, 0, 2)])
def test_sequences_are_compared_once_they_are_decoded(axes):
    said, late, doubled = steps(0, 3, 3, 0, 5, 0), steps(0, 0, 3, 5, 5, 0), steps(3, 0, 3, 0, 5, 0)
    said, late, doubled = (x.transpose(axes) for x in (said, late, doubled))
    assert figures(([said], [late]), ([said], [doubled])) == [("sequences", 1 / 2)]


def test_masks_overlap():
    mask = np.zeros((1, 32, 32, 1), np.float32)
    mask[:, :8] = 0.9
    assert figures(([mask], [np.roll(mask, 2, axis=1)])) == [("masks", 6 / 10)]


def test_the_classes_of_a_segmentation_count_alike():
    classes = np.zeros((1, 32, 32), np.int64)
    classes[:, :2] = 1
    shifted = np.roll(classes, 1, axis=1)
    logits = [np.eye(5, dtype=np.float32)[x].transpose(0, 3, 1, 2) * 7 - 3 for x in (classes, shifted)]
    assert figures(([classes], [shifted])) == figures((logits[:1], logits[1:])) == [("masks", (1 / 3 + 29 / 31) / 2)]


def test_neighbours():
    def vectors(*angles):
        return np.array([[np.cos(x), np.sin(x)] + [0] * 30 for x in angles], np.float32)

    before, after = vectors(0, 0.1, 1, 1.1, 2, 2.1), vectors(0, 0.1, 1, 1.1, 1.3, 2.1)
    assert figures(([before], [after])) == [("neighbours", 5 / 6)]


def test_detections_are_matched_in_any_order():
    boxes = np.array([[[0, 0, 10, 10], [20, 20, 30, 30], [40, 40, 50, 50], [60, 60, 70, 70]]], np.float32)
    scores, classes = np.array([[0.9, 0.8, 0.7, 0.1]], np.float32), np.array([[0, 1, 0, 1]], np.float32)
    moved = boxes[:, [1, 0, 2, 3]] + np.array([1, 1, 6, 0], np.float32)[:, None]
    # The third has moved too far, so it is missed once and found once too often.
    assert figures(([boxes, classes, scores], [moved, classes, scores])) == [("boxes", 2 / 4)]


def anchors():
    rows = np.tile(np.array([300, 200, 40, 50, 0.01, 0.02], np.float32), (1, 400, 1))
    rows[0, :4, 5] = 0.9
    lost = rows.copy()
    lost[0, 0, 5] = 0
    return rows.swapaxes(1, 2), lost.swapaxes(1, 2)


def test_a_box_for_each_anchor_is_matched_with_its_own():
    rows, lost = anchors()
    assert figures(([rows], [lost])) == [("boxes", 3 / 4)]


def test_large_boxes_do_not_hide_small_scores():
    agreement = Agreement()
    agreement.add(*anchors())
    assert agreement.sqnr > 70
    assert agreement.score == pytest.approx(10 * np.log10((4 * 0.81 + 400 * 0.01**2 + 396 * 0.02**2) / 0.81))
    assert "in its scores" in str(agreement)


@pytest.mark.parametrize("shape", [(1, 1000), (1, 128, 384), (1, 3, 32, 32), (1, 64, 16, 16), (1, 2, 0)])
def test_logits_features_and_pictures_show_no_task(shape):
    arrays = np.random.default_rng(0).normal(size=(8, *shape)).astype(np.float32)
    assert figures(*(([x], [x]) for x in arrays)) == []
