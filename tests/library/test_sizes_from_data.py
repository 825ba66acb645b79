"""An entry point that computes sizes and draws numbers, through the header and the runner."""

import numpy as np
import pytest

import pocketgraph as pg
from tests.library import models
from tests.library.binding import CTensor, Failure, tensors
from tests.library.test_runner import Runner

X = np.float32([1, -2, 3, 0, 0, 4])


def test_prepare_gives_bounds_and_a_run_the_true_shapes(library, saved):
    path = saved(models.selector())
    session, bounds = library.session(library.model(bytes(path)), has_seed=True, seed=3), (CTensor * 2)()
    library.call("session_prepare", session, 0, tensors([X]), 1, bounds, 2)
    assert [(each.shape[0], each.bytes) for each in bounds] == [(6, 24), (1, 4)]
    with pytest.raises(Failure, match="needs 12 bytes, but has 8"):
        library.call("session_run", session, 0, tensors([X]), 1, tensors([X[:2].copy(), X[:1].copy()]), 2)
    arrays = [np.zeros(6, np.float32), np.zeros(1, np.float32)]
    library.call("session_run", session, 0, tensors([X]), 1, outputs := tensors(arrays), 2)
    expected, _ = pg.Interpreter(path, ["reference"], seed=3).run(X).values()
    assert (outputs[0].shape[0], arrays[0][:3].tolist(), arrays[1][0]) == (3, expected.tolist(), 8)


@pytest.mark.parametrize("x", [X, -np.abs(X)])
def test_the_runner_writes_true_shapes(build, saved, x, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = saved(models.selector())
    found = Runner(build / "pocketgraph-run")(path, x, "--seed", 5, "--repeat", 2)
    for ours, expected in zip(found, pg.Interpreter(path, ["reference"], seed=5).run(x).values(), strict=True):
        np.testing.assert_array_equal(ours, expected, strict=True)
