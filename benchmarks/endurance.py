"""What an app that runs for hours depends on: damaged downloads are refused, and memory stays flat.

    python -m benchmarks.endurance MODEL.pocket

The model is for the damage. Runs and loads are counted on small models, where a leak in each call would stand out.
"""

import gc
import os
import sys
import tempfile
from pathlib import Path
from random import Random

import numpy as np

import pocketgraph as pg
from pocketgraph.runtime.data.samples import random_samples
from pocketgraph.schema import reader, writer
from tests import small_models

_FILES, _RUNS, _LOADS = 10_000, 100_000, 1_000
_MOST_GROWTH = 1 << 20


def damaged(content, random):
    at = random.choice([random.randrange(len(content)), random.randrange(min(4096, len(content)))])
    length = random.choice([1, 1, 4, 64, 4096])
    return random.choice(
        [
            lambda: content[:at],
            lambda: content[:at] + content[at + length :],
            lambda: content[:at] + random.randbytes(length) + content[at:],
            lambda: content[:at] + random.randbytes(length) + content[at + length :],
            lambda: content[:at] + bytes(length) + content[at + length :],
        ]
    )()


def survives_damage(path):
    content, random, refused, wrong = path.read_bytes(), Random(0), 0, 0
    sample = random_samples(reader.load(path).entry())[0]
    expected = pg.Interpreter(path).run(sample)
    for _ in range(_FILES):
        try:
            outputs = pg.Interpreter(damaged(content, random)).run(sample)
        except pg.Error:
            refused += 1
        else:
            wrong += not all(map(np.array_equal, outputs.values(), expected.values()))
    print(f"{_FILES:,} cut or changed files: {refused:,} refused, {wrong} gave another result, the rest were unchanged")
    return not wrong


def resident_bytes():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def stays_flat(what, count, step):
    def repeated(times):
        for _ in range(times):
            step()
        return resident_bytes(), len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task"))

    growth, files, threads = -np.subtract(repeated(count // 10), repeated(count))
    print(f"{count:,} {what}: {growth / 1e3:+.0f} kB resident, {files:+} open files, {threads:+} threads")
    return growth < _MOST_GROWTH and not files and not threads


def main(path):
    passed = [survives_damage(Path(path))]
    with tempfile.TemporaryDirectory() as folder:
        for make in small_models.classifier, small_models.counter, small_models.embedder:
            writer.save(model := make(), file := Path(folder, "model.pocket"))
            sample, interpreter = random_samples(model.entry())[0], pg.Interpreter(file, threads=2)
            passed += [
                stays_flat(f"runs of {make.__name__}", _RUNS, lambda x=sample, run=interpreter.run: run(x)),
                stays_flat(f"loads of {make.__name__}", _LOADS, lambda x=sample, f=file: pg.Interpreter(f).run(x)),
            ]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]) if len(sys.argv) == 2 else __doc__)
