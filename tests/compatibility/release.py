"""Records what a release promises, in a new folder here: `python -m tests.compatibility.release`."""

import argparse
import inspect
import json
import re
import shutil
import sys
from pathlib import Path

import numpy as np

import pocketgraph as pg
from pocketgraph.delegates.cpu import program
from pocketgraph.runtime import delegate
from pocketgraph.runtime.data.samples import random_samples
from pocketgraph.schema.model import Model
from pocketgraph.tools import arguments
from tests import small_models
from tests.library.builds import HEADER

HERE = Path(__file__).parent
SCHEMA = HERE.parents[1] / "schema/model.fbs"
CALLS = 2
"""Each file is run this often, so that its state shows."""


def public_names():
    """Each public name, with its parameters if it has any."""
    found = {}

    def visit(path, thing):
        found[path] = _parameters(thing)
        if inspect.ismodule(thing) and thing.__name__.startswith("pocketgraph"):
            for name in thing.__all__:
                visit(f"{path}.{name}", getattr(thing, name))
        elif inspect.isclass(thing) and thing.__module__.startswith("pocketgraph") and path.count(".") < 4:
            for name in (name for name in vars(thing) if not name.startswith("_")):
                found[f"{path}.{name}"] = _parameters(getattr(thing, name))

    visit("pg", pg)
    visit("pg.runtime", pg.runtime)
    for kind in delegate.Options, delegate.Program, delegate.Timing:
        visit(f"pg.runtime.delegate.{kind.__name__}", kind)
    visit("converted", pg.converter.result.Converted)
    found["converted"] = ""  # Only `convert` makes one.
    return found


def _parameters(thing):
    try:
        signature = inspect.signature(thing)
    except (TypeError, ValueError):
        return ""
    bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    return re.sub(r"<[^>]*>", "...", str(inspect.Signature(bare)))


def flags():
    (commands,) = (a.choices for a in arguments.parser()._actions if isinstance(a, argparse._SubParsersAction))
    return {
        f"{name} {flag}": f"default {action.default}"
        for name, command in commands.items()
        for action in command._actions
        for flag in action.option_strings or [action.metavar]
    }


def checkpointed():
    return pg.nn.Sequential(pg.nn.Linear(2, 3), pg.nn.BatchNorm1d(3)).eval()


def record(folder):
    folder.mkdir()
    shutil.copy(SCHEMA, folder)
    shutil.copy(HEADER, folder)
    (folder / "interface.json").write_text(json.dumps(public_names() | flags(), indent=0, sort_keys=True) + "\n")

    models = {make.__name__: make() for make in small_models.ALL}
    int8 = {"quantize": "int8", "calibration": small_models.floats(0, 32, 3, 8, 8).clip(-2, 2)}
    for name, options in {
        "int8": int8,
        "npu": int8 | {"device": "microcontroller"},
        "fixed": int8 | {"rounding": "fixed", "io_type": "int8"},
        "int16x8": int8 | {"quantize": "int16x8"},
        "dynamic": {"quantize": "int8-dynamic"},
        "fp16": {"quantize": "fp16"},
    }.items():
        models[name] = pg.convert(small_models.classifier(), **options)._model
    for name, model in models.items():
        _record_model(folder / f"{name}.pocket", model)

    pg.manual_seed(0)
    network = checkpointed()
    pg.save(network.state_dict(), folder / "checkpoint.safetensors")
    np.save(folder / "checkpoint.npy", network(pg.eye(2)).detach().numpy())


def _record_model(path, model: Model):
    program.save(model, path)
    sample = {"n": np.int32(27)} if path.stem == "collatz" else random_samples(model.entry())[0]
    interpreter = pg.Interpreter(path, ["reference"])
    outputs = [interpreter.run(sample) for _ in range(CALLS)][-1]
    np.savez(path.with_suffix(".npz"), **sample, **outputs)


if __name__ == "__main__":
    if (folder := HERE / f"v{pg.__version__}").exists():
        sys.exit(f"{folder} is released, and must not change; raise the version first")
    record(folder)
