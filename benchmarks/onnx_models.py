"""ONNX files in and out, against ONNX Runtime: `python -m benchmarks.onnx_models MODEL [MODEL ...]`.

Each figure is the worst output's signal to noise in dB, against ONNX Runtime with its exact kernels on the source file:
of our conversion on the CPU delegate, of our export of that on ONNX Runtime, and of the runtime's own default kernels.
A model of the zoo runs on the samples that lie beside it, and any other on random inputs. `--float` takes the zoo's
float file as the reference. With `--quantize`, the model is calibrated on the zoo's samples before it is exported.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import onnx

import pocketgraph as pg
from pocketgraph.converter.formats.onnx.reader import load
from pocketgraph.converter.formats.onnx.runner import OnnxRunner
from pocketgraph.converter.formats.onnx.writer import export
from pocketgraph.converter.runners import PocketRunner
from pocketgraph.runtime.data.metrics import sqnr
from pocketgraph.runtime.data.samples import load_samples, random_samples

_SAMPLES = 8


def _beside(path: Path, suffix: str) -> Path:
    return path.with_name(f"{path.name.partition('.')[0]}.{suffix}")


def _row(path: Path, quantize: str | None, against_float: bool) -> list[str]:
    start = time.process_time()
    entry = load(path).entry()
    seconds, data = time.process_time() - start, _beside(path, "evaluation.npz")
    samples = load_samples(data, entry).spread(_SAMPLES) if data.exists() else random_samples(entry, _SAMPLES)
    calibration = [*load_samples(_beside(path, "calibration.npz"), entry).spread(_SAMPLES)] if quantize else None
    model = pg.convert(path, quantize=quantize, calibration=calibration)._model
    content = export(model)
    onnx.checker.check_model(content, full_check=True)

    def outputs(runner):
        results = [runner.run(list(sample.values())) for sample in samples]
        return [np.stack(output) for output in zip(*results, strict=True)]

    expected = outputs(OnnxRunner(_beside(path, "f32.onnx") if against_float else path, exact=True))
    runners = PocketRunner(model, 1), OnnxRunner(content, exact=True), OnnxRunner(path)
    return [path.name, f"{seconds:.2f}", *(f"{min(map(sqnr, expected, outputs(runner))):.1f}" for runner in runners)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--quantize", metavar="SCHEME")
    parser.add_argument("--float", action="store_true")
    arguments = parser.parse_args()
    print("| model | import, CPU s | imported | exported | ONNX Runtime's default kernels |\n|---|---|---|---|---|")
    for path in arguments.models:
        print("| " + " | ".join(_row(path, arguments.quantize, arguments.float)) + " |", flush=True)


if __name__ == "__main__":
    main()
