"""What each release promised still holds."""

import ast
import json
import subprocess

import numpy as np
import pytest

import pocketgraph as pg
from pocketgraph.delegates.cpu import _native, library
from pocketgraph.schema import reader
from tests.compatibility import release
from tests.support import need_program

each_release = pytest.mark.parametrize("folder", sorted(release.HERE.glob("v*")), ids=lambda folder: folder.name)


@pytest.mark.parametrize("delegates", [["reference"], ["cpu"], ["npu", "cpu"]], ids=",".join)
@pytest.mark.parametrize("path", sorted(release.HERE.glob("v*/*.pocket")), ids=lambda p: f"{p.parent.name}/{p.stem}")
def test_a_released_file_gives_what_it_gave(path, delegates):
    interpreter, saved = pg.Interpreter(path, delegates), np.load(path.with_suffix(".npz"))
    for _ in range(release.CALLS):
        outputs = interpreter.run({port.name: saved[port.name] for port in interpreter.inputs})
    assert [*(port.name for port in interpreter.inputs), *outputs] == list(saved)
    exact = path.stem not in ("classifier", "embedder", "dynamic", "fp16")
    for name, output in outputs.items():
        np.testing.assert_allclose(output, saved[name], rtol=0 if exact else 1e-5, atol=0 if exact else 1e-5)
    assert path.stem != "npu" or delegates[0] in interpreter.placement.values()


@pytest.mark.parametrize("header", sorted(release.HERE.glob("v*/pocketgraph.h")), ids=lambda path: path.parent.name)
def test_the_library_opens_the_files_of_each_release_that_had_it(header):
    for path in header.parent.glob("*.pocket"):
        opened = _native.open_file(memoryview(path.read_bytes()), True, False, library.current_limits())
        entries, _, _ = _native.describe(opened)
        assert [name for name, *_ in entries] == [entry.name for entry in reader.load(path).entries]


@each_release
def test_a_released_checkpoint_loads(folder):
    network = release.checkpointed()
    network.load_state_dict(pg.load(folder / "checkpoint.safetensors"))
    np.testing.assert_allclose(network(pg.eye(2)).detach().numpy(), np.load(folder / "checkpoint.npy"), rtol=1e-5)


@each_release
def test_the_schema_conforms(folder):
    subprocess.run([need_program("flatc"), "--conform", folder / "model.fbs", release.SCHEMA], check=True)


def parameters(text):
    """Those that go by position, and the default of each by name."""
    found = ast.parse(f"def f{text}: pass").body[0].args
    positional = [each.arg for each in found.posonlyargs + found.args]
    defaults = [None] * (len(positional) - len(found.defaults)) + found.defaults + found.kw_defaults
    names = positional + [each.arg for each in found.kwonlyargs]
    return positional, {name: default and ast.unparse(default) for name, default in zip(names, defaults, strict=True)}


def still_serves(old, new):
    if new is None or old == new or not (old.startswith("(") and new.startswith("(")):
        return old == new
    (old_order, old_defaults), (new_order, new_defaults) = parameters(old), parameters(new)
    kept = all(name in new_defaults and default in (None, new_defaults[name]) for name, default in old_defaults.items())
    optional = all(default is not None for name, default in new_defaults.items() if name not in old_defaults)
    return new_order[: len(old_order)] == old_order and kept and optional


@pytest.mark.parametrize(
    ("new", "serves"),
    [
        ("(a, b=1, c=2)", True),
        ("(a=0, b=1)", True),
        ("(a, b=2)", False),
        ("(a, c=2, b=1)", False),
        ("(a, *, b=1)", False),
    ],
)
def test_what_counts_as_a_break(new, serves):
    assert still_serves("(a, b=1)", new) == serves


HIDDEN_SIGNATURES = {
    "pg.runtime.delegate.Options": "(threads=1, rounding=..., profile=None)",
    "pg.runtime.delegate.Timing": "(nodes, seconds, kernel='')",
}
"""The record of 0.1.0 shows these as `(*positional, **given)`. This is what they took."""


@each_release
def test_released_names_and_flags_still_serve(folder):
    released, current = json.loads((folder / "interface.json").read_text()), release.public_names() | release.flags()
    released |= HIDDEN_SIGNATURES if folder.name == "v0.1.0" else {}
    assert {name: current.get(name) for name, old in released.items() if not still_serves(old, current.get(name))} == {}
