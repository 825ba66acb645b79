"""Plain int8 on models that apps ship: `python -m benchmarks.app_models FOLDER --photos PHOTOS`.

`peers` sets it beside ONNX Runtime's and LiteRT's quantizers, on the same samples. Both get our export of the float
model, as each reads only its own format, and float32 weights only. `techniques` leaves out one technique at a time.
Their figures are in dB, for the worst output. `instructions` counts the millions that a run takes on a Cortex-A76 under
qemu, and needs what `.ci/arm` needs. The models and all that is made of them are kept in FOLDER.
"""

import argparse
import itertools
import subprocess
import tempfile
import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np

import pocketgraph as pg
from benchmarks import ablation
from benchmarks.app_models.catalog import CALIBRATION, MODELS
from benchmarks.arm_instructions.__main__ import count_blocks, prepare
from benchmarks.arm_instructions.cycles import instructions_of
from pocketgraph.converter import targets
from pocketgraph.converter.check.findings import Tally
from pocketgraph.converter.sources import Location, open_source
from pocketgraph.schema.graph import Graph, constant
from pocketgraph.schema.model import Model
from pocketgraph.schema.types import DType
from pocketgraph.tools import reconcile, subjects

FORMS = {"float": {}, "pure": {"quantize": "int8", "no_widen": True}, "int8": {"quantize": "int8"}}


def with_float32_weights(graph: Graph) -> Graph:
    wide = {x: constant(x.real, name=x.name) for x in graph.constants() if x.dtype is DType.FLOAT16}
    nodes = (replace(node, inputs=tuple(wide.get(x, x) for x in node.inputs)) for node in graph.nodes)
    return Graph(graph.inputs, tuple(nodes), graph.outputs)


class Trial:
    """One model in float, with its samples and its outputs on those that calibration does not see."""

    def __init__(self, name: str, arguments: argparse.Namespace) -> None:
        app, self.arguments = MODELS[name], arguments
        self.path = app.fetch(arguments.folder, arguments.public)
        self.stem = arguments.folder / name.replace(" ", "_")
        self.calibration = app.samples(arguments.photos, "calibration", CALIBRATION)
        self.unseen = app.samples(arguments.photos, "evaluation", arguments.samples)[:, None]
        (self.input,) = open_source(Location(self.path)).model.entry().input_names
        self.shapes = {self.input: self.unseen.shape[1:]}
        self.floats = pg.convert(self.path, input_shape=self.shapes)._model
        self.reference = subjects.of_model(name, self.floats, threads=1)
        self.expected = [reconcile.real_outputs(self.reference, [x]) for x in self.unseen]

    def tally(self, subject: subjects.Subject) -> Tally:
        tally = Tally(self.floats.entry())
        for x, expected in zip(self.unseen, self.expected, strict=True):
            tally.add(expected, reconcile.outputs_like(expected, subject, self.reference, [x]))
        return tally

    def of_file(self, path: Path) -> Tally:
        return self.tally(subjects.open_subject(Location(path)))

    def ours(self, form: str) -> Path:
        path = self.stem.with_suffix(f".{form}.pocket")
        if not (self.arguments.reuse and path.exists()):
            calibration = self.calibration if "quantize" in FORMS[form] else None
            pg.convert(self.path, input_shape=self.shapes, calibration=calibration, **FORMS[form]).save(path)
        return path

    def peer(self, format: targets.Format) -> str:
        path = self.stem.with_suffix(f".int8{format.suffix}")
        if format is targets.Format.TFLITE and not (path.exists() or self.arguments.litert_python):
            return "not run"
        if not path.exists():
            with tempfile.TemporaryDirectory() as folder:
                self._quantize(self.floats.transformed(with_float32_weights), format, Path(folder), path)
        return f"{self.of_file(path).score:.1f}"

    def _quantize(self, model: Model, format: targets.Format, folder: Path, path: Path) -> None:
        targets.write(model, format, floats := folder / f"float{format.suffix}")
        if format is targets.Format.TFLITE:
            np.save(samples := folder / "samples.npy", self.calibration)
            script = Path(__file__).with_name("with_litert.py")
            command = [self.arguments.litert_python, "-I", script, floats, samples, path]
            subprocess.run(command, check=True, capture_output=True)
            return
        from onnxruntime.quantization import quantize_static

        batches = ({self.input: x[None]} for x in self.calibration)
        quantize_static(floats, path, SimpleNamespace(get_next=lambda: next(batches, None)), per_channel=True)


def peers(trial: Trial) -> Iterator[str]:
    yield from map(trial.peer, (targets.Format.ONNX, targets.Format.TFLITE))
    pure, plain = (trial.of_file(trial.ours(form)) for form in ("pure", "int8"))
    yield from (f"{pure.score:.1f}", f"{plain.score:.1f}", "; ".join(each.text for each in plain.tasks.figures()))


def instructions(trial: Trial) -> Iterator[str]:
    floats, pure, plain = (instructions_of(count_blocks(trial.ours(form), "dotprod")) for form in FORMS)
    yield from (f"{count / 1e6:.1f}" for count in (floats, pure, plain))
    yield from (f"{plain / count:.2f}" for count in (pure, floats))


def techniques(trial: Trial) -> Iterator[str]:
    samples = [{trial.input: x[None]} for x in trial.calibration]
    return ablation.row(trial.floats, samples, lambda model: trial.tally(subjects.of_model("int8", model)).score)


TABLES = {
    "peers": (peers, ["ONNX Runtime", "LiteRT", "`int8 --no-widen`", "`int8`", "in the task's terms"]),
    "instructions": (instructions, ["float", "`int8 --no-widen`", "`int8`", "over `--no-widen`", "over float"]),
    "techniques": (techniques, ablation.HEADER),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--photos", type=Path, required=True, help="with .jpg files in calibration/ and evaluation/")
    parser.add_argument("--public", type=Path, default=Path(), help="the folder of basic_pitch_float.tflite")
    parser.add_argument("--litert-python", type=Path, help="one with ai-edge-quantizer, such as the zoo's venv-litert")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=[x for x in MODELS if MODELS[x].wheel])
    parser.add_argument("--table", choices=TABLES, default="peers")
    parser.add_argument("--reuse", action="store_true", help="take the .pocket files that an earlier run left")
    parser.add_argument("--samples", type=int, default=100, help="how many to judge on")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("ignore", pg.Notice)
    table, columns = TABLES[arguments.table]
    if table is instructions:
        prepare()
    header = ["model", *columns]
    rows = ([name, *table(Trial(name, arguments))] for name in arguments.models)
    for row in itertools.chain([header, ["---"] * len(header)], rows):
        print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
