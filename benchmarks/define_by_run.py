"""The define-by-run front end beside PyTorch, on one thread: agreement, checkpointing's memory, and speed.

    python -m benchmarks.define_by_run FOLDER

FOLDER is what `python -m benchmarks.zoo FOLDER` wrote.
Exits with 1 if a figure misses its target. ResNet-18's weights come from the Hugging Face hub.
"""

import argparse
import os
import runpy
import statistics
import sys
import tracemalloc
from pathlib import Path

os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")  # Read when NumPy and PyTorch are imported.

import numpy as np
import torch

import pocketgraph as pg
from pocketgraph.tools.timing import interleaved

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"


def report(subject: str, figure: str, met: bool) -> bool:
    print(f"| {subject} | {figure} |{'' if met else ' MISSED'}", flush=True)
    return met


def twins(zoo: Path, example: str, name: str):
    """The example's model with the weights of timm's, timm's own, and a photograph."""
    ours = runpy.run_path(str(EXAMPLES / f"{example}.py"))["model"]
    theirs = torch.export.load(zoo / f"{name}.pt2").module()
    ours.load_state_dict(theirs.state_dict())
    with np.load(zoo / f"{name}.calibration.npz") as file:
        return ours, theirs, next(iter(file.values()))[:1]


def agreement(name: str, ours, theirs, image) -> bool:
    with torch.no_grad(), pg.no_grad():
        expected, eager = theirs(torch.tensor(image)).numpy(), ours(pg.tensor(image)).numpy()
    converted = pg.Interpreter(pg.convert(ours, (image,))).run(image)["output"]
    errors = [np.abs(found - expected).max() / np.abs(expected).max() for found in (eager, converted)]
    figure = f"{errors[0]:.0e} eager, {errors[1]:.0e} converted"
    return report(f"{name}: largest error over largest logit", figure, max(errors) < 1e-4)


def checkpointing() -> bool:
    segments = [
        pg.nn.Sequential(*(layer for _ in range(8) for layer in (pg.nn.Linear(64, 64), pg.nn.Tanh()))) for _ in range(8)
    ]

    def peak(call) -> float:
        tracemalloc.start()
        x = pg.randn(2048, 64)
        for segment in segments:
            x = call(segment, x)
        x.sum().backward()
        found = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return found / 1e6

    plain, checkpointed = peak(lambda segment, x: segment(x)), peak(pg.checkpoint)
    figure = f"{plain:.1f} MB, and {checkpointed:.1f} MB with checkpoints"
    return report("peak of 64 layers in 8 segments", figure, checkpointed <= plain / 2)


def race(subject: str, ours, theirs, limit: float) -> bool:
    seconds = interleaved([ours, theirs])
    ratio = statistics.median(a / b for a, b in zip(*seconds, strict=True))
    times = [statistics.median(each) * 1e3 for each in seconds]
    return report(subject, f"{times[0]:.1f} ms, {ratio:.2f} times PyTorch's {times[1]:.1f} ms", ratio < limit)


def training_step(library):
    digits = runpy.run_path(str(EXAMPLES / "digits.py"))
    model = digits["network"](library.nn)
    optimizer = library.optim.Adam(model.parameters())
    images, classes = library.rand(digits["BATCH"], 1, 8, 8), library.randint(10, (digits["BATCH"],))

    def step() -> None:
        loss = library.nn.functional.cross_entropy(model(images), classes)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    return step


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("zoo", type=Path)
    zoo = parser.parse_args().zoo
    torch.set_num_threads(1)
    ours, theirs, image = mobilenet = twins(zoo, "mobilenet_v2", "mobilenetv2")
    met = [
        agreement("ResNet-18", *twins(zoo, "resnet18", "resnet18")),
        agreement("MobileNetV2", *mobilenet),
        checkpointing(),
        race("eager training step of the digits CNN", training_step(pg), training_step(torch), 3),
    ]
    fast, x, y = pg.jit(ours, threads=1), pg.tensor(image), torch.tensor(image)
    with torch.no_grad(), pg.no_grad():
        met.append(race("MobileNetV2 under pg.jit", lambda: fast(x), lambda: theirs(y), 1))
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
