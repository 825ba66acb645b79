"""ONNX files in and out, against ONNX Runtime: `python -m benchmarks.onnx_models MODEL [MODEL ...]`.

Each row is the worst output's signal to noise against ONNX Runtime on the source file: of our conversion on the CPU
delegate, and of our export of that conversion on ONNX Runtime. A model of the zoo runs on the evaluation samples that
lie beside it, and any other on random inputs. With `--quantize`, the export is held against our quantized model.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import onnx

import pocketgraph as pg
from pocketgraph.converter.exporters.onnx import export
from pocketgraph.converter.importers.onnx import load
from pocketgraph.runtime.metrics import sqnr
from pocketgraph.runtime.samples import load_samples, random_samples
from pocketgraph.tools.runners.onnx import OnnxRunner

_SAMPLES = 4


def _beside(path: Path, kind: str) -> Path:
    return path.with_name(f"{path.name.partition('.')[0]}.{kind}.npz")


def _worst(expected, actual) -> str:
    """Both hold a list of outputs for each sample."""
    pairs = zip(zip(*expected, strict=True), zip(*actual, strict=True), strict=True)
    return f"{min(sqnr(np.stack(a), np.stack(b)) for a, b in pairs):.1f}"


def _row(path: Path, quantize: str | None) -> list[str]:
    start = time.process_time()
    entry = load(path).entry()
    seconds, data = time.process_time() - start, _beside(path, "evaluation")
    samples = load_samples(data, entry).spread(_SAMPLES) if data.exists() else random_samples(entry, _SAMPLES)
    calibration = [*load_samples(_beside(path, "calibration"), entry).spread(8)] if quantize else None
    model = pg.convert(path, quantize=quantize, calibration=calibration)._model
    content = export(model)
    onnx.checker.check_model(content, full_check=True)
    interpreter = pg.Interpreter(model)
    ours = [list(interpreter.run(sample).values()) for sample in samples]
    source, exported = (
        [runner.run(list(sample.values())) for sample in samples]
        for runner in (OnnxRunner(path, exact=True), OnnxRunner(content, exact=True))
    )
    transposes = sum(node.op_type == "Transpose" for node in onnx.load_from_string(content).graph.node)
    return [
        path.name,
        f"{seconds:.2f}",
        _worst(source, ours),
        _worst(ours if quantize else source, exported),
        str(transposes),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--quantize", help="a scheme, calibrated on the zoo's samples")
    arguments = parser.parse_args()
    print("| model | import, CPU s | imported, dB | exported, dB | transposes exported |\n|---|---|---|---|---|")
    for path in arguments.models:
        print("| " + " | ".join(_row(path, arguments.quantize)) + " |", flush=True)


if __name__ == "__main__":
    main()
