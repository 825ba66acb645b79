"""Holds pocketgraph-run against the interpreter: on this machine, and from the same file on the Arm sets under qemu.

    python -m benchmarks.library MODEL ... [--quantize SCHEME] [--sizes N] [--on SET ...]

A MODEL is a file that `convert` takes, or a .pocket file. If NAME.calibration.npz lies beside NAME.pt2, as in the zoo,
it gives the calibration and the inputs; otherwise they are seeded. A model with free sizes runs at N of them.
Integer outputs must be equal. Floats must agree as float32 does, unless the model quantizes dynamically: there a last
bit of a float can change an integer, and the bar is that of a quantized model.

It needs cmake, aarch64-linux-gnu-gcc and qemu-aarch64. Builds are kept in build/library.
"""

import argparse
import subprocess
import sys
import tempfile
import warnings
from contextlib import suppress
from pathlib import Path

import numpy as np

import pocketgraph as pg
from benchmarks.native_build import ARM_PROCESSORS
from pocketgraph.runtime.data.metrics import Precision, sqnr
from pocketgraph.runtime.data.samples import random_samples
from pocketgraph.schema import reader
from pocketgraph.schema.specialize import example_sizes, free_sizes, specialize
from tests.library.builds import ROOT, build_library, output_of

FOLDER = ROOT / "build/library"
ARM_SETTINGS = "CMAKE_SYSTEM_NAME=Linux", "CMAKE_SYSTEM_PROCESSOR=aarch64", "CMAKE_C_COMPILER=aarch64-linux-gnu-gcc"
MOST_ARM_BYTES = 1_000_000
CALIBRATION_SAMPLES = 8


def command_for(place):
    """Naming an Arm set makes it an error if the processor that qemu plays lacks it."""
    if place == "host":
        return [FOLDER / "host/pocketgraph-run"]
    emulator = "qemu-aarch64", "-cpu", ARM_PROCESSORS[place], "-L", "/usr/aarch64-linux-gnu"
    return [*emulator, "-E", f"POCKETGRAPH_ISA={place}", FOLDER / "arm64/pocketgraph-run"]


def stripped_arm_bytes():
    stripped = FOLDER / "arm64/stripped.so"
    output_of("aarch64-linux-gnu-strip", "-o", stripped, FOLDER / "arm64/libpocketgraph.so")
    return stripped.stat().st_size


def samples_beside(source):
    path = source.with_name(f"{source.name.partition('.')[0]}.calibration.npz")
    return {name: array[:CALIBRATION_SAMPLES] for name, array in np.load(path).items()} if path.exists() else {}


def entries_at_sizes(entry, count):
    """The entry at its usual sizes, and then with its free sizes rising together, as far as it takes them."""
    usual, symbols = example_sizes(entry.graph), free_sizes(entry.graph.inputs)
    batches = {name for name, size in usual.items() if size == 1}
    choices = [usual]
    for step in range(1, count if symbols else 0):
        wanted = {s: 1 + step % 2 if s.name in batches else step for s in symbols}
        sizes = {s.name: min(max(size, s.low), s.high) for s, size in wanted.items()}
        if sizes not in choices:
            choices.append(sizes)
    for sizes in choices:
        with suppress(pg.Error):
            yield entry.with_graph(specialize(entry.graph, sizes))


def inputs_for(entry, samples):
    """Real samples, repeated or cut to each shape, where there are any of the right type."""
    arrays = random_samples(entry)[0]
    fitting = {name: samples[name] for name in arrays if name in samples and samples[name].dtype == arrays[name].dtype}
    return [np.resize(fitting.get(name, array), array.shape) for name, array in arrays.items()]


def agreement(expected, found):
    """In dB: infinite if they are equal, and minus that if integers, types or shapes differ."""
    if (expected.dtype, expected.shape) != (found.dtype, found.shape):
        return -np.inf
    if np.array_equal(expected, found, equal_nan=True):
        return np.inf
    return sqnr(expected, found) if expected.dtype.kind == "f" else -np.inf


def run(place, path, entry, inputs, folder):
    files = [folder / f"input{i}.npy" for i in range(len(inputs))]
    for file, array in zip(files, inputs, strict=True):
        np.save(file, array)
    command = *command_for(place), path, *files, "-o", folder, "--entry", entry.name, "--repeat=0", "--seed=0"
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        raise pg.Error(f"status {result.returncode} on {place}: {result.stderr.strip()}")
    return [np.load(folder / f"{i}.npy") for i in range(len(entry.output_names))]


def check(source, options, folder):
    """Prints the model's line, and gives whether it passed."""
    samples, path = samples_beside(source), source
    if source.suffix != ".pocket":
        calibration = samples if samples and options.quantize in ("int8", "int16x8") else None
        path = folder / "model.pocket"
        pg.convert(source, quantize=options.quantize, calibration=calibration).save(path)
    model, interpreter = reader.load(path), pg.Interpreter(path, threads=1, seed=0)
    entries = [sized for entry in model.entries for sized in entries_at_sizes(entry, options.sizes)]
    worst = dict.fromkeys(options.on, np.inf)
    for entry in entries:
        inputs = inputs_for(entry, samples)
        interpreter.reset()
        expected = interpreter.run(*inputs, entry=entry.name).values()
        for place in options.on:
            worst[place] = min(worst[place], *map(agreement, expected, run(place, path, entry, inputs, folder)))
    is_dynamic = any(node.op.dynamic for entry in model.entries for node in entry.graph.walk())
    passed = min(worst.values()) >= (Precision.QUANTIZED if is_dynamic else Precision.FLOAT32)
    figures = ", ".join(f"{place} {'equal' if db == np.inf else f'{db:.0f} dB'}" for place, db in worst.items())
    print(f"{source.name}: {len(entries)} call(s); {figures}{'' if passed else '; FAILED'}", flush=True)
    return passed


def main():
    places = ["host", *ARM_PROCESSORS]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", type=Path)
    parser.add_argument("--quantize")
    parser.add_argument("--sizes", type=int, default=50)
    parser.add_argument("--on", nargs="+", choices=places, default=places)
    options = parser.parse_args()
    warnings.simplefilter("ignore", pg.Notice)

    results = []
    build_library(FOLDER / "host")
    if set(options.on) & set(ARM_PROCESSORS):
        build_library(FOLDER / "arm64", *ARM_SETTINGS)
        size = stripped_arm_bytes()
        print(f"libpocketgraph.so for arm64, stripped: {size:,} bytes, where {MOST_ARM_BYTES:,} are allowed")
        results.append(size <= MOST_ARM_BYTES)
    for source in options.models:
        with tempfile.TemporaryDirectory() as folder:
            try:
                results.append(check(source, options, Path(folder)))
            except pg.Error as error:
                print(f"{source.name}: FAILED: {error}", flush=True)
                results.append(False)
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
