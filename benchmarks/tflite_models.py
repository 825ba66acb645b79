"""Imports of `.tflite` files against LiteRT: `python -m benchmarks.tflite_models FILE_OR_FOLDER ...`.

Figures are the worst output's signal to noise against LiteRT's default kernels, over a sequence of calls on seeded
inputs. The exit status is 1 if a file is refused.
"""

import argparse
import math
import sys
import warnings
from pathlib import Path

from pocketgraph.runtime.data.metrics import EXACT_DB
from pocketgraph.schema.errors import Error, Notice
from tests.converter.formats.tflite.public import layer_steps, whole


def _decibels(ratio: float) -> str:
    return "exact" if ratio == EXACT_DB else "" if math.isnan(ratio) else f"{ratio:.1f}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="+", type=Path)
    parser.add_argument("--calls", type=int, default=4)
    parser.add_argument("--delegate", default="cpu")
    arguments, status = parser.parse_args(), 0
    warnings.simplefilter("ignore", Notice)
    print("| model | ours, dB | LiteRT's other kernels, dB | worst layer, steps | exported again, dB |")
    print("|---" * 5 + "|")
    for path in (file for given in arguments.paths for file in (sorted(given.glob("*.tflite")) or [given])):
        try:
            figures = whole(path.read_bytes(), arguments.calls, [arguments.delegate])
            steps = layer_steps(path.read_bytes())
        except Error as error:
            print(f"{path.name}: {error}", file=sys.stderr)
            status = 1
            continue
        for layer in (layer for layer in steps if steps[layer] > 1):
            print(f"{path.name}: {layer} is {steps[layer]} steps off", file=sys.stderr)
        ours, others, exported = map(_decibels, (figures.ours, figures.own_kernels, figures.exported))
        print(f"| `{path.stem}` | {ours} | {others} | {max(steps.values(), default='')} | {exported} |", flush=True)
    return status


if __name__ == "__main__":
    sys.exit(main())
