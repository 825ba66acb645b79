"""Exported C against the interpreter: natively under AddressSanitizer, and on aarch64 under qemu.

    python -m benchmarks.c_export [--rounding fixed] [--target ISA] [--cortex-m] MODEL ...

Integer models must agree bit for bit, and others to 80 dB. `--cortex-m` prints sizes for a Cortex-M0+, and runs
that core's instructions. A `.tflite` file under `fixed` rounding is compared with tflite-micro as well.
"""

import argparse
import os
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np

import pocketgraph as pg
from benchmarks import c_programs
from pocketgraph.converter.formats import c
from pocketgraph.delegates.cpu import usable_kernel_sets
from pocketgraph.runtime.data.metrics import sqnr
from pocketgraph.runtime.data.samples import random_samples

SAMPLES, LEAST_DB = 2, 80


def micro_outputs(path, samples, count):
    from tflite_micro.python.tflite_micro import runtime

    micro = runtime.Interpreter.from_file(str(path), arena_size=32 << 20)
    for sample in samples:
        for i, array in enumerate(sample):
            micro.set_input(array, i)
        micro.invoke()
        yield [micro.get_output(i).copy() for i in range(count)]


def worst_ratio(wanted, found):
    pairs = (pair for rows in zip(wanted, found, strict=True) for pair in zip(*rows, strict=True))
    return min(np.inf if a.tobytes() == b.tobytes() else sqnr(a, b) for a, b in pairs)


def check(path, arguments, folder):
    converted = pg.convert(path, to="c", rounding=arguments.rounding, target=arguments.target)
    model, interpreter, source = converted._model, pg.Interpreter(converted), folder / "model.c"
    cells = [f"arena {c.save(model, source, arguments.target).arena_bytes:,}"]
    samples = [list(sample.values()) for sample in random_samples(model.entry(), SAMPLES)]
    wanted = [list(interpreter.run(*sample).values()) for sample in samples]

    toolchains = {}
    if arguments.target in usable_kernel_sets():
        toolchains["sanitized"] = c_programs.SANITIZED
    if arguments.target in ("portable", "neon", "dotprod", "i8mm"):
        toolchains["aarch64"] = c_programs.AARCH64
    if arguments.cortex_m:
        toolchains["Cortex-M0+"], size = c_programs.CORTEX_M0, c_programs.cortex_m_size(source, "model")
        cells += [f"code {size.code:,}", f"constants {size.constants:,}"]
    found = {name: c_programs.run(each.build(source), model.entry(), samples) for name, each in toolchains.items()}
    if arguments.rounding == "fixed" and path.suffix == ".tflite":
        found["tflite-micro"] = list(micro_outputs(path, samples, len(wanted[0])))

    ratios = {name: worst_ratio(wanted, outputs) for name, outputs in found.items()}
    cells += [f"{name} {'equal' if ratio == np.inf else f'{ratio:.0f} dB'}" for name, ratio in ratios.items()]
    is_integer = any(node.output.quantization for node in model.graph.nodes)
    passed = min(ratios.values()) >= (np.inf if is_integer else LEAST_DB)
    print(f"{path.name}: {', '.join(cells)}{'' if passed else '  FAILED'}", flush=True)
    return passed


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--rounding", choices=["float32", "fixed"])
    parser.add_argument("--target", default="portable")
    parser.add_argument("--cortex-m", action="store_true")
    arguments, passed = parser.parse_args(), True
    warnings.simplefilter("ignore")
    if arguments.target in usable_kernel_sets():  # Dynamic int8 turns a float sum's last bit into a whole step.
        os.environ["POCKETGRAPH_ISA"] = arguments.target
    for path in arguments.models:
        with tempfile.TemporaryDirectory() as folder:
            try:
                passed &= check(path, arguments, Path(folder))
            except pg.Error as error:
                print(f"{path.name}: refused: {error}", flush=True)
                passed = False
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
