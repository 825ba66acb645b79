"""A Piper voice beside ONNX Runtime, on one thread: `python -m benchmarks.voice [MODEL.onnx]`.

By default it downloads en_US-ljspeech-medium. The noise scales are 0, so both runtimes make the same sound. Each round
speaks another sentence, so our time includes the planning for its sizes.
"""

import argparse
import statistics
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import pocketgraph as pg
from pocketgraph.converter.runners import open_file
from pocketgraph.converter.targets import Format
from pocketgraph.runtime.data.metrics import sqnr
from pocketgraph.schema.types import Array

_VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
_LEAST_DB = 60


def _sentence(length: int, seed: int) -> list[Array]:
    """Made-up phonemes, with Piper's blank between each two."""
    ids = np.random.default_rng([length, seed]).integers(14, 60, (1, length)) * (np.arange(length) % 2)
    return [ids, np.array([length]), np.array([0, 1, 0], np.float32)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", type=Path)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--cpu-time", action="store_true", help="time the process, and not the wall clock")
    arguments = parser.parse_args()
    if (source := arguments.model) is None:
        from huggingface_hub import hf_hub_download

        source = Path(hf_hub_download(*_VOICE))
    clock, theirs = time.process_time if arguments.cpu_time else time.perf_counter, open_file(Format.ONNX, source, 1)
    with TemporaryDirectory() as folder:
        pg.convert(source, tuple(_sentence(9, 0))).save(path := Path(folder, "voice.pocket"))
        ours = pg.Interpreter(path.read_bytes(), threads=1)

    print(
        f"| phonemes | samples | least dB | ours, ms | {theirs.runtime}, ms | speed (quartiles) |\n" + "|---" * 6 + "|"
    )
    worst = np.inf
    for length in 21, 61, 151:
        rounds = []
        for seed in range(1 + arguments.rounds):
            inputs, start = _sentence(length, seed), clock()
            (found,), middle = ours.run(*inputs).values(), clock()
            (expected,), end = theirs.run(inputs), clock()
            rounds.append((middle - start, end - middle, sqnr(expected, found) if found.shape == expected.shape else 0))
        mine, other, decibels = zip(*rounds[1:], strict=True)
        low, speed, high = statistics.quantiles([b / a for a, b in zip(mine, other, strict=True)], n=4)
        times = " | ".join(f"{1e3 * statistics.median(each):.0f}" for each in (mine, other))
        print(f"| {length} | {found.size} | {min(decibels):.0f} | {times} | {speed:.2f} ({low:.2f} to {high:.2f}) |")
        worst = min(worst, *decibels)
    return int(worst < _LEAST_DB)


if __name__ == "__main__":
    sys.exit(main())
