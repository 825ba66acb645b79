"""Everything that a random network can be run on, by name."""

import os
import subprocess
import sys
import tempfile
import warnings
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks import c_programs, native_build
from benchmarks.random_networks.worker import Worker
from pocketgraph.converter import targets
from pocketgraph.converter.options import Scheme
from pocketgraph.converter.targets import Format
from pocketgraph.delegates.cpu import usable_kernel_sets
from pocketgraph.schema.errors import Error, Notice
from pocketgraph.schema.evaluate import evaluate_graph
from pocketgraph.tools.random_networks.tolerance import FLOAT16, Arithmetic
from pocketgraph.tools.random_networks.trial import Backend, Declined, sized

X86_SETS = "portable", "avx2", *native_build.EMULATED_SETS
_ARM = str(native_build.ROOT / ".ci/arm")


def _source(trial):
    """The network before the passes."""
    if trial.network.scheme not in (Scheme.NONE, Scheme.FP16):
        raise Declined("quantization changes the numbers")
    return [evaluate_graph(sized(trial.source, x), [x]) for x in trial.inputs]


@contextmanager
def _written(model, format, instruction_set="portable"):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model").with_suffix(format.suffix)
        try:
            with warnings.catch_warnings(action="ignore", category=Notice):
                targets.write(model, format, path, instruction_set)
        except Error as refusal:
            raise Declined(str(refusal)) from None
        yield path


def _exported(format, open_runner, trial):
    with _written(trial.model, format) as path:
        runner = open_runner(path)
        return [runner.run([x]) for x in trial.inputs]


def _tflite(path):
    from pocketgraph.converter.formats.tflite.runner import TfliteRunner

    return TfliteRunner(path)


def _onnx(path):
    from pocketgraph.converter.formats.onnx.runner import OnnxRunner

    return OnnxRunner(path, exact=True)


def _coreml(path):
    from pocketgraph.converter.formats.coreml.runner import CoremlRunner

    return CoremlRunner(path)


def _c(trial):
    """Portable C, which has lean kernels that nothing else runs, at the first size."""
    x = trial.inputs[0]
    model = trial.model.transformed(lambda _: sized(trial.model, x))
    with _written(model, Format.C) as path:
        return c_programs.run(c_programs.Toolchain(("cc", "-O0")).build(path), model.entry(), [[x]])


_FOREIGN = Arithmetic(exact_integers=False)
_FOREIGN_FLOAT16 = replace(FLOAT16, exact_integers=False)
_IN_THIS_PROCESS = {
    "passes": Backend(_source, by_scheme={Scheme.FP16: FLOAT16}),
    # LiteRT multiplies int4 weights in integers, by inputs that it rounds to 8 bits.
    "tflite": Backend(
        partial(_exported, Format.TFLITE, _tflite), _FOREIGN, {Scheme.INT4: replace(_FOREIGN, all_dynamic=True)}
    ),
    "onnx": Backend(partial(_exported, Format.ONNX, _onnx), _FOREIGN),
    "coreml": Backend(
        partial(_exported, Format.COREML, _coreml),
        _FOREIGN,
        dict.fromkeys((Scheme.FP16, Scheme.INT8), _FOREIGN_FLOAT16),
    ),
    "c": Backend(_c),
}
NAMES = *X86_SETS, *native_build.ARM_PROCESSORS, "gpu", "npu", *_IN_THIS_PROCESS


def _worker(name):
    """A kernel set that this processor lacks is emulated."""
    if name in ("gpu", "npu"):
        return Worker(name)
    if name in usable_kernel_sets():
        return Worker("cpu", POCKETGRAPH_ISA=name)
    if name in native_build.ARM_PROCESSORS:
        subprocess.run([_ARM, "build"], env=os.environ | {"PYTHON": sys.executable}, check=True)
        return Worker("cpu", (_ARM, "python", native_build.ARM_PROCESSORS[name]), POCKETGRAPH_ISA=name)
    folder = native_build.ROOT / "build/emulated" / name
    native_build.build_emulated(folder, name)
    return Worker("cpu", PYTHONPATH=str(folder), POCKETGRAPH_ISA=name)


@contextmanager
def opened(names):
    """The backends by name."""
    with ExitStack() as stack:
        backends = {}
        for name in names:
            if name in _IN_THIS_PROCESS:
                backends[name] = _IN_THIS_PROCESS[name]
            else:
                stack.callback((worker := _worker(name)).close)
                backends[name] = Backend(worker.run, by_scheme={Scheme.FP16: FLOAT16} if name == "gpu" else {})
        yield backends
