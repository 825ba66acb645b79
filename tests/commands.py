"""The `cli` fixture, which runs commands in a folder of small models and samples."""

import json
from dataclasses import dataclass

import numpy as np
import pytest
from PIL import Image

from pocketgraph.schema import writer
from pocketgraph.tools.cli import main
from tests.small_models import classifier, floats

SCRIPT = """\
import numpy as np
import pocketgraph as pg
from pocketgraph import nn

pg.manual_seed(0)
model = nn.Sequential(
    nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 16, 3, 2), nn.ReLU6(),
    nn.Flatten(), nn.Linear(144, 64), nn.ReLU(), nn.Linear(64, 4),
).eval()
example_inputs = (np.random.default_rng(0).standard_normal((1, 3, 8, 8), np.float32),)
preprocessing = {"mean": 0.5, "std": 0.25}
labels = ["ant", "bee", "cat", "dog"]
if __name__ != "<run_path>":
    print("a line that the script prints")
"""


@dataclass
class Result:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


class Commands:
    """Runs a command line in this process. Words are split at spaces, but further arguments are taken whole."""

    def __init__(self, capture):
        self._capture = capture

    def __call__(self, line, *more, status=0):
        result = Result(main([*line.split(), *map(str, more)]), *self._capture.readouterr())
        assert result.status == status, result
        return result

    def error(self, line, *more):
        """The message of a command that must fail as bad input does."""
        result = self(line, *more, status=2)
        (message,) = [text for text in result.err.splitlines() if text.startswith("error: ")]
        assert not result.out
        assert "Traceback" not in result.err
        assert "please report" not in message
        return message


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """In a folder with `model.py`, the unoptimized `small.pocket`, `samples.npy` and `photo.png`, which suit both."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("POCKETGRAPH_DEBUG", raising=False)
    (tmp_path / "model.py").write_text(SCRIPT)
    writer.save(classifier(), "small.pocket")
    np.save("samples.npy", floats(7, 40, 3, 8, 8).clip(-2, 2))
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (8, 8, 3), np.uint8)).save("photo.png")
    return Commands(capsys)
