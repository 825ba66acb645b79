"""Accuracy of the quantizer on the zoo's evaluation sets, as the tables of docs/quantization.md.

`peers` sets each scheme beside the files of LiteRT's and ONNX Runtime's own quantizers. `techniques` leaves out one
technique at a time. `training` compares quantization-aware training with quantizing afterwards, and needs no zoo.
"""

import argparse
import itertools
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import pocketgraph as pg
from benchmarks import ablation
from pocketgraph import nn
from pocketgraph.converter.sources import Location
from pocketgraph.runtime.data.metrics import Agreement
from pocketgraph.runtime.data.samples import load_samples
from pocketgraph.schema.model import Model
from pocketgraph.tools import reconcile, subjects

Row = list[str]

_STATIC = {"quantize": "int8"}, {"quantize": "int8", "effort": "best"}
CASES: dict[str, list[dict[str, Any]]] = {
    "resnet18": [*_STATIC, {"quantize": "int8", "calibration": "synthetic"}],
    "efficientnet": [*_STATIC],
    "minilm": [
        {"quantize": "int8-dynamic", "calibration": None},
        {"quantize": "int8"},
        {"quantize": "int4"},
        {"quantize": "int4", "effort": "best"},
        {"quantize": "int4", "calibration": None},
    ],
}


class Evaluation:
    """One model of the zoo in float, with its outputs on the evaluation set."""

    def __init__(self, zoo: Path, name: str, count: int) -> None:
        self.floats = pg.convert(zoo / f"{name}.f32.onnx")._model
        self.calibration = zoo / f"{name}.calibration.npz"
        self._reference = subjects.of_model(name, self.floats, threads=1)
        self._samples = load_samples(zoo / f"{name}.evaluation.npz", self.floats.entry()).spread(count)
        self._expected = [reconcile.real_outputs(self._reference, list(x.values())) for x in self._samples]

    def of(self, subject: subjects.Subject) -> Agreement:
        agreement = Agreement()
        for sample, expected in zip(self._samples, self._expected, strict=True):
            (actual,) = reconcile.outputs_like(expected, subject, self._reference, list(sample.values()))
            agreement.add(expected[0], actual)
        return agreement

    def decibels(self, model: Model) -> float:
        return self.of(subjects.of_model("int8", model)).sqnr

    def of_file(self, path: Path) -> Row:
        found = self.of(subjects.open_subject(Location(path)))
        return [f"{found.sqnr:.1f}", f"{found.cosine:.4f}", f"{path.stat().st_size / 1e6:.1f}"]


def peers(arguments: argparse.Namespace) -> Iterator[Row]:
    yield ["model", "made by", "dB", "cosine", "MB", "CPU seconds"]
    for name in arguments.models:
        evaluation = Evaluation(arguments.zoo, name, arguments.samples)
        for peer, suffix in ("LiteRT", "tflite"), ("ONNX Runtime", "onnx"):
            yield [name, peer, *evaluation.of_file(arguments.zoo / f"{name}.int8.{suffix}"), ""]
        for case in CASES.get(name, _STATIC):
            if case.get("effort", "fast") not in arguments.efforts:
                continue
            # Only the PyTorch program still has its batch norms.
            source = arguments.zoo / f"{name}{'.pt2' if case.get('calibration') else '.f32.onnx'}"
            start = time.process_time()
            converted = pg.convert(source, **{"calibration": evaluation.calibration, **case})
            seconds = time.process_time() - start
            flags = " ".join(f"--{flag} {value}" for flag, value in case.items() if value)
            with tempfile.TemporaryDirectory() as folder:
                converted.save(path := Path(folder) / "model.pocket")
                label = f"`{flags}`" + ", no samples" * (None in case.values())
                yield [name, label, *evaluation.of_file(path), f"{seconds:.0f}"]


def techniques(arguments: argparse.Namespace) -> Iterator[Row]:
    yield ["model", *ablation.HEADER]
    for name in arguments.models:
        evaluation = Evaluation(arguments.zoo, name, arguments.samples)
        samples = load_samples(evaluation.calibration, evaluation.floats.entry()).spread(arguments.calibration)
        yield [name, *ablation.row(evaluation.floats, samples, evaluation.decibels)]


def training(arguments: argparse.Namespace) -> Iterator[Row]:
    """Every route gets the same training: the float one spends the last epochs in float."""
    from sklearn.datasets import load_digits

    yield ["seed", "float", "`--quantize int4`", "4-bit layers, untrained", "4-bit layers, trained", "same predictions"]
    digits, table = load_digits(), []
    for seed in range(arguments.seeds):
        pg.manual_seed(seed)
        order = np.random.default_rng(seed).permutation(len(digits.target))
        images, labels = (digits.data[order] / 16).astype(np.float32), digits.target[order]
        (x, unseen), (y, answers) = np.split(images, [1000]), np.split(labels, [1000])
        model = _trained(nn.Sequential(nn.Linear(64, 16), nn.ReLU(), nn.Linear(16, 10)), x, y, 40, 0.02)
        aware = _trained(pg.prepare_qat(model, (x[:100],), weight_bits=4), x, y, 15, 0.005)
        _trained(model, x, y, 15, 0.005)
        blocks = pg.convert(model, (x[:1],), quantize="int4", calibration=x[:100])
        untrained = pg.prepare_qat(model, (x[:100],), weight_bits=4)
        runs = map(pg.Interpreter, (pg.convert(model, (x[:1],)), blocks, pg.convert(untrained), pg.convert(aware)))
        guesses = [np.array([run.run(image[None])["output"].argmax() for image in unseen]) for run in runs]
        same = guesses[-1] == aware(pg.tensor(unseen)).detach().numpy().argmax(1)
        table.append([*((guess == answers).mean() for guess in guesses), same.mean()])
        yield [str(seed), *(f"{share:.1%}" for share in table[-1])]
    yield ["mean", *(f"{share:.1%}" for share in np.mean(table, axis=0))]


def _trained(model: nn.Module, x: np.ndarray, labels: np.ndarray, epochs: int, rate: float) -> nn.Module:
    optimizer, order = pg.optim.Adam(model.parameters(), lr=rate), np.random.default_rng(0)
    schedule = pg.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
    for _ in range(epochs):
        for batch in order.permutation(len(x)).reshape(-1, 100):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(pg.tensor(x[batch])), pg.tensor(labels[batch])).backward()
            optimizer.step()
        schedule.step()
    return model.eval()


TABLES: dict[str, Callable[[argparse.Namespace], Iterator[Row]]] = {
    table.__name__: table for table in (peers, techniques, training)
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--zoo", type=Path)
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=["peers"])
    parser.add_argument("--models", nargs="+", default=list(CASES))
    parser.add_argument("--efforts", nargs="+", default=["fast", "best"])
    parser.add_argument("--samples", type=int, default=400, help="the most evaluation samples to use")
    parser.add_argument("--calibration", type=int, default=100, help="the most calibration samples, for `techniques`")
    parser.add_argument("--seeds", type=int, default=5)
    arguments = parser.parse_args()
    if arguments.zoo is None and arguments.tables != ["training"]:
        parser.error("give the folder of the models with --zoo")
    warnings.simplefilter("ignore", pg.Notice)
    for name in arguments.tables:
        rows = TABLES[name](arguments)
        header = next(rows)
        for row in itertools.chain([header, ["---"] * len(header)], rows):
            print(f"| {' | '.join(row)} |", flush=True)
        print()
    return 0


if __name__ == "__main__":
    sys.exit(main())
