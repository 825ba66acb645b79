"""Convert `.pt2` files to each format, run each result in its own runtime, and compare it with PyTorch.

The figure is the signal to noise of the worst output on the file's example inputs, and on shorter ones if a size is
free. The exit status is 1 if a conversion fails, or if a float32 result is under 60 dB.
"""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch.utils import _pytree as pytree

import pocketgraph as pg
from pocketgraph.converter.formats import pytorch
from pocketgraph.converter.targets import Format
from pocketgraph.runtime.data.metrics import Precision, sqnr
from pocketgraph.schema.model import Model
from pocketgraph.tools import subjects


def trials(program: torch.export.ExportedProgram, model: Model) -> Iterator[tuple[list, list]]:
    """Inputs, and PyTorch's outputs for them."""
    examples, structure = pytree.tree_flatten(program.example_inputs)
    shorter = [
        x[tuple(slice(None if isinstance(size, int) else n * 3 // 4) for size, n in zip(v.shape, x.shape, strict=True))]
        for v, x in zip(model.graph.inputs, examples, strict=True)
    ]
    for inputs in [examples] + [shorter] * ([x.shape for x in shorter] != [x.shape for x in examples]):
        args, kwargs = pytree.tree_unflatten(inputs, structure)
        with torch.no_grad():
            outputs = pytree.tree_leaves(program.module()(*args, **kwargs))
        yield [np.ascontiguousarray(x.numpy()) for x in inputs], [x.detach().numpy() for x in outputs]


def agreement(model: Model, format: Format, cases: list[tuple[list, list]]) -> float:
    runner = (subjects.of_model("", model) if format is Format.FLATBUF else subjects.exported(model, format)).runner
    return min(sqnr(a, b) for inputs, expected in cases for a, b in zip(expected, runner.run(inputs), strict=True))


def samples(path: Path) -> dict[str, np.ndarray]:
    with np.load(path.with_suffix(".calibration.npz")) as file:
        return {name: file[name][:16] for name in file}


def report(path: Path, formats: list[Format], schemes: list[str]) -> bool:
    program = pytorch.read_program(path)
    imported = pytorch.from_program(program)
    cases, passed = list(trials(program, imported)), True
    for scheme in schemes:
        model = pg.convert(imported, quantize=scheme, calibration=samples(path) if scheme == "int8" else None)._model
        figures = []
        for format in formats:
            try:
                figures.append(f"{(decibels := agreement(model, format, cases)):.0f}")
                passed &= scheme != "none" or decibels >= Precision.FLOAT32
            except pg.Error as error:
                print(f"{path.stem}: {error}", file=sys.stderr)
                figures.append("fails")
                passed = False
        transposes = sum(node.op.name == "transpose" for node in model.graph.nodes)
        print(
            f"| {path.stem} | {scheme} | {len(model.graph.nodes)} | {transposes} | {' | '.join(figures)} |", flush=True
        )
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--to", nargs="+", type=Format, default=[Format.FLATBUF, Format.TFLITE])
    parser.add_argument("--quantize", nargs="+", default=["none"], help="int8 reads NAME.calibration.npz")
    arguments = parser.parse_args()
    print(f"| model | --quantize | ops | transposes | {' | '.join(f'{to}, dB' for to in arguments.to)} |")
    print("|---" * (4 + len(arguments.to)) + "|")
    passed = True
    for path in arguments.files:
        try:
            passed &= report(path, arguments.to, arguments.quantize)
        except pg.Error as error:
            print(f"{path.stem}: {error}", file=sys.stderr)
            passed = False
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
