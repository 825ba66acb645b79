"""Runs the zoo on the GPU delegate, and compares it with the reference delegate on the same converted model.

Exits with 1 if a node runs elsewhere, if fp32 is under 80 dB, or if int8 differs in any bit. A transformer keeps float
ops between its integer ones, and their last bit differs from device to device. So where the whole of a quantized model
is not equal, each integer node is run alone on the reference's own inputs.
"""

import argparse
import sys
from pathlib import Path

import numpy as np

import pocketgraph as pg
from benchmarks.zoo import TITLES
from pocketgraph.delegates.gpu import GpuDelegate, drivers
from pocketgraph.runtime.data.metrics import sqnr
from pocketgraph.schema.evaluate import trace
from pocketgraph.schema.graph import Graph
from pocketgraph.schema.specialize import bind, specialize
from pocketgraph.schema.types import Array


def exact_nodes(graph: Graph, inputs: list[Array]) -> list[bool]:
    delegate, verdicts = GpuDelegate(), []
    for node, arrays, results in trace(graph, inputs):
        if node.op.dynamic or node.output.quantization:
            part, given = graph.extract([node]), dict(zip(node.inputs, arrays, strict=True))
            found = np.empty(results[0].shape, results[0].dtype)
            delegate.load(part).run([np.ascontiguousarray(given[value]) for value in part.inputs], [found], np.empty(0))
            verdicts.append(np.array_equal(found, results[0]))
    return verdicts


def measure(zoo: Path, name: str, suffix: str, scheme: str) -> bool:
    with np.load(zoo / f"{name}.calibration.npz") as file:
        samples = {key: file[key][:3].copy() for key in file}
    calibration = {key: array[1:] for key, array in samples.items()} if scheme == "int8" else None
    converted = pg.convert(zoo / f"{name}{suffix}", quantize=scheme, calibration=calibration)
    inputs = [array[:1] for array in samples.values()]
    reference, gpu = pg.Interpreter(converted, ["reference"]), pg.Interpreter(converted, ["gpu"])
    expected, found = (next(iter(each.run(*inputs).values())) for each in (reference, gpu))

    placed, ratio = list(gpu.placement.values()), sqnr(expected, found)
    passed = np.array_equal(expected, found)
    agreement = "bit for bit" if passed else f"{ratio:.0f} dB"
    if not scheme.startswith("int"):
        passed = ratio >= (80 if scheme == "none" else 40)
    elif not passed:
        entry = converted._model.entry()
        verdicts = exact_nodes(specialize(entry.graph, bind(entry.inputs, [x.shape for x in inputs])), inputs)
        agreement += f"; {sum(verdicts)} of {len(verdicts)} integer nodes bit for bit"
        passed = name == "minilm" and all(verdicts)
    print(f"| {name} | {scheme} | {placed.count('gpu')} of {len(placed)} | {agreement} |", flush=True)
    return passed and set(placed) == {"gpu"}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--zoo", type=Path, required=True)
    parser.add_argument("--models", nargs="+", default=list(TITLES))
    parser.add_argument(
        "--quantize", nargs="+", default=["none", "int8"], choices=["none", "fp16", "int8", "int8-dynamic"]
    )
    parser.add_argument("--suffix", default=".f32.onnx", help="which of a model's files to convert")
    arguments = parser.parse_args()
    print(f"OpenCL device: {drivers.choose(allow_cpu=True).device}\n")
    print("| model | --quantize | nodes on the GPU | against the reference |\n|---|---|---|---|")
    runs = [(name, scheme) for name in arguments.models for scheme in arguments.quantize]
    passed = [measure(arguments.zoo, name, arguments.suffix, scheme) for name, scheme in runs]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
