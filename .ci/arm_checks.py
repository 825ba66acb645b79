"""The Python half of .ci/arm.

arm_checks.py FOLDER               on x86: converts networks in int8 and in fp16 arithmetic, and keeps what they give
arm_checks.py FOLDER KERNEL_SET    on Arm: checks that this set is picked, that it is right, and that it gives the same
"""

import sys
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np

import pocketgraph as pg

SEEDS = 5
INTEGER_CASES = "int8/*", "uint8/*", "int16x8/*", "dynamic/*", "decoding/*"
HALF_NETWORKS = "mobilenet_v2", "resnet18"


def require(condition, problem):
    if not condition:
        sys.exit(f"FAILED: {problem}")


def record(folder):
    images = np.random.default_rng(0).normal(size=(3, 3, 224, 224)).astype(np.float32)
    with warnings.catch_warnings(action="ignore", category=pg.Notice):  # It is told that these are no photographs.
        pg.convert("examples/mobilenet_v2.py", quantize="int8", calibration=images[1:]).save(folder / "model.pocket")
    (logits,) = pg.Interpreter(folder / "model.pocket").run(images[:1]).values()
    require(len(np.unique(logits)) > 50, "the logits are too alike to show a fault")
    np.savez(folder / "x86.npz", image=images[:1], logits=logits)
    for name in HALF_NETWORKS:
        record_halves(folder, name)


def decibels(expected, actual):
    return 10 * np.log10(np.square(expected).sum() / (np.square(expected - actual).sum() + 1e-30))


def logits_of(model, images):
    interpreter = pg.Interpreter(model, threads=2)
    return np.stack([logits for image in images for logits in interpreter.run(image).values()])


def record_halves(folder, name):
    """On small pictures, as qemu multiplies halves slowly; and on several, as one's noise varies by 10 dB."""
    from pocketgraph.schema.types import Arithmetic

    images = np.random.default_rng(0).normal(size=(8, 1, 3, 48, 48)).astype(np.float32)
    with warnings.catch_warnings(action="ignore", category=pg.Notice):
        converted = pg.convert(f"examples/{name}.py", (images[0],), quantize="fp16", arithmetic="fp16")
    converted.save(folder / f"{name}.pocket")
    emulation = replace(converted._model, arithmetic=Arithmetic.FP16_EVERYWHERE)
    floats, emulated = logits_of(converted, images), logits_of(emulation, images)
    np.savez(folder / f"{name}.npz", images=images, floats=floats, emulated=emulated)


def check_halves(folder, name, kernel_set):
    """A core that has the instructions must lose what the converter has measured, and another nothing."""
    x86 = np.load(folder / f"{name}.npz")
    logits = logits_of(folder / f"{name}.pocket", x86["images"])
    found, measured = decibels(x86["floats"], logits), decibels(x86["floats"], x86["emulated"])
    figures = f"{name} with --arithmetic fp16 keeps {found:.1f} dB on {kernel_set}, and {measured:.1f} in emulation"
    require(found > measured + 30 if kernel_set == "neon" else abs(found - measured) < 3, figures)
    print(figures)


def check(folder, kernel_set):
    from pocketgraph.delegates.cpu import CpuDelegate
    from pocketgraph.runtime import conformance
    from tests.delegates.cpu.recipes import RECIPES
    from tests.delegates.cpu.test_properties import failures_of

    delegate = CpuDelegate()
    require(delegate.target.kernel_set == kernel_set, f"{delegate.target.kernel_set} is picked, not {kernel_set}")

    # The later sets have only integer kernels of their own.
    results = list(conformance.check(delegate, ["*"] if kernel_set == "neon" else INTEGER_CASES))
    failures = [f"{each.case}: {each.detail}" for each in results if each.verdict is conformance.Verdict.FAILED]
    failures += [failure for recipe in RECIPES for failure in failures_of(recipe, [kernel_set], SEEDS)]
    require(not failures, "\n".join([kernel_set, *failures]))

    interpreter, x86 = pg.Interpreter(folder / "model.pocket", threads=2), np.load(folder / "x86.npz")
    (logits,) = interpreter.run(x86["image"]).values()
    require(set(interpreter.placement.values()) == {"cpu"}, "MobileNetV2 does not run natively")
    require(logits.tobytes() == x86["logits"].tobytes(), f"int8 MobileNetV2 differs between {kernel_set} and x86")
    for name in HALF_NETWORKS:
        check_halves(folder, name, kernel_set)
    passed = sum(each.verdict is conformance.Verdict.PASSED for each in results)
    print(f"{kernel_set}: {passed} cases and {SEEDS * len(RECIPES)} random graphs pass, and MobileNetV2 equals x86")


if __name__ == "__main__":
    folder, *kernel_set = sys.argv[1:]
    check(Path(folder), *kernel_set) if kernel_set else record(Path(folder))
