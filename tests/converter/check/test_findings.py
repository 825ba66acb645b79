"""Telling a fault from rounding."""

import numpy as np
import pytest

from pocketgraph.converter.check.findings import Tally, Verdict, judge, our_run
from pocketgraph.runtime.data.metrics import Precision
from pocketgraph.schema import ops
from pocketgraph.schema.builder import Builder
from pocketgraph.schema.model import Model


@pytest.mark.parametrize(("gap", "verdict"), [(2**-22, Verdict.DOUBTFUL), (1e-3, Verdict.DIFFERS)])
def test_rows_may_change_places_only_where_their_scores_nearly_tie(gap, verdict):
    b, rows = Builder(), np.linspace(1, 2, 64, dtype=np.float32)
    _, order = b.apply(ops.TopK(64, 0), [b.input("scores", (64,))])
    model = Model.of(b.graph(b(ops.Gather(0), b.constant(rows), order)))
    sample = {"scores": (1 + gap * np.arange(64)).astype(np.float32)}
    (expected,) = our_run(model, model.entry())(sample)
    tally = Tally(model.entry())
    tally.add([expected], [np.roll(expected, 3)])
    assert judge(tally, model, model.entry(), [sample], Precision.FLOAT32) is verdict
