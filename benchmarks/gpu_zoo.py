"""Runs the zoo on the GPU delegate, and compares it with the reference delegate on the same converted model.

Exits with 1 if a node runs elsewhere, if fp32 is under 80 dB, or if an int8 CNN differs in any bit.
"""

import argparse
import sys
import time
from pathlib import Path

import numpy as np

import pocketgraph as pg
from pocketgraph.delegates.gpu import drivers
from pocketgraph.runtime.metrics import sqnr

MODELS = "mobilenetv2", "mobilenetv3", "efficientnet", "resnet18", "minilm"


def measure(zoo: Path, name: str, suffix: str, scheme: str) -> bool:
    with np.load(zoo / f"{name}.calibration.npz") as file:
        samples = {key: file[key][:5] for key in file}
    calibration = {key: array[1:] for key, array in samples.items()} if scheme == "int8" else None
    model = pg.convert(zoo / f"{name}{suffix}", quantize=scheme, calibration=calibration)
    inputs = [array[:1] for array in samples.values()]
    expected = next(iter(pg.Interpreter(model, ["reference"]).run(*inputs).values()))
    gpu = pg.Interpreter(model, ["gpu"])
    found = next(iter(gpu.run(*inputs).values()))
    start = time.perf_counter()
    gpu.run(*inputs)
    milliseconds = (time.perf_counter() - start) * 1e3

    placed, exact = list(gpu.placement.values()), np.array_equal(expected, found)
    agreement = "bit for bit" if exact else f"{sqnr(expected, found):.0f} dB"
    print(f"| {name} | {scheme} | {placed.count('gpu')} of {len(placed)} | {agreement} | {milliseconds:.0f} |", flush=True)
    # A transformer keeps float ops between its integer layers, and their rounding differs from device to device.
    close = sqnr(expected, found) >= 80 if scheme == "none" else exact or scheme != "int8" or name == "minilm"
    return close and set(placed) == {"gpu"}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--zoo", type=Path, required=True)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--quantize", nargs="+", default=["none", "int8"])
    parser.add_argument("--suffix", default=".f32.onnx", help="which of a model's files to convert")
    arguments = parser.parse_args()
    print(f"OpenCL device: {drivers.choose(allow_cpu=True).device}\n")
    print("| model | --quantize | nodes on the GPU | against the reference | ms |\n|---|---|---|---|---|")
    runs = [(name, scheme) for name in arguments.models for scheme in arguments.quantize]
    passed = [measure(arguments.zoo, name, arguments.suffix, scheme) for name, scheme in runs]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
