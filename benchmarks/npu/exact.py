"""Runs models on the NPU at several sizes of SRAM, and seeded random graphs on random machines, against the reference.

Exits with 1 if any bit differs, or if a node that is not at a model's float edge runs elsewhere.
"""

import argparse
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

import pocketgraph as pg
from benchmarks.npu.models import print_header, print_row, quantized
from pocketgraph.converter.partition import place
from pocketgraph.devices import parse_profile
from pocketgraph.runtime.data.samples import random_samples
from pocketgraph.schema import writer
from pocketgraph.schema.model import Model
from pocketgraph.schema.types import Rounding
from tests.delegates.npu.networks import check_random_graph


def outcomes(model: Model, sizes: list[int]) -> list[str]:
    """Through a saved file, as a user's model goes."""
    sample = random_samples(model.entry())[0]
    expected, found = pg.Interpreter(model, ["reference"]).run(sample), []
    wanted = [node.name for node in model.graph.nodes if node.inputs[0].quantization and node.output.quantization]
    for kib in sizes:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "model.pocket"
            writer.save(place(model, parse_profile(f'base = "microcontroller"\n[npu]\nsram_kib = {kib}')), path)
            interpreter = pg.Interpreter(path, ["npu", "cpu"])
            same = all(np.array_equal(array, expected[name]) for name, array in interpreter.run(sample).items())
            elsewhere = [name for name in wanted if interpreter.placement[name] != "npu"]
        found.append("DIFFERS" if not same else f"{len(elsewhere)} elsewhere" if elsewhere else "exact")
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", type=Path)
    parser.add_argument("--sram-kib", type=int, nargs="+", default=[64, 128, 384, 2048])
    parser.add_argument("--rounding", type=Rounding, default=Rounding.FLOAT32)
    parser.add_argument("--random", type=int, default=0, metavar="COUNT")
    arguments, results = parser.parse_args(), []
    if arguments.models:
        print_header("model", *(f"{kib} KiB" for kib in arguments.sram_kib))
    for path in arguments.models:
        results += (row := outcomes(replace(quantized(path), rounding=arguments.rounding), arguments.sram_kib))
        print_row(path.stem, *row)
    for seed in range(arguments.random):
        check_random_graph(seed)
    if arguments.random:
        print(f"{arguments.random} random graphs are exact")
    return int(any(result != "exact" for result in results))


if __name__ == "__main__":
    sys.exit(main())
