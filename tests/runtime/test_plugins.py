"""The example plug-in, found through the entry point that its pyproject.toml declares."""

import ast
import pkgutil
import re
import tomllib
from pathlib import Path

import numpy as np
import pytest

import pocketgraph as pg
from pocketgraph.runtime import conformance
from pocketgraph.schema import ops, writer
from pocketgraph.schema.builder import Builder
from pocketgraph.schema.model import Model
from tests.small_models import floats

ROOT = Path(__file__).resolve().parents[2]
EXAMPLE = ROOT / "examples/delegate"


@pytest.fixture
def installed(install_delegates, monkeypatch):
    project = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]
    install_delegates(**project["entry-points"]["pocketgraph.delegates"])
    monkeypatch.syspath_prepend(EXAMPLE)


def test_it_passes_the_conformance_suite(installed, capsys):
    assert conformance.main(["blas", "float32/linear*", "float32/matmul*", "int8/linear"]) == 0
    assert capsys.readouterr().out.splitlines() == [
        "declined int8/linear: BLAS takes float32, not int8",
        "5 passed, 1 declined, 0 failed",
    ]


def test_a_device_file_offers_it_nodes_and_the_plan_outlives_it(installed, cli, monkeypatch):
    b, x, weight = Builder(), floats(0, 256, 256), floats(1, 256, 256) / 16
    hidden = b(ops.Linear(ops.RELU.bounds), b.input("x", x.shape), b.constant(weight))
    y = b(ops.Unary(ops.UnaryKind.TANH), b(ops.Linear(), hidden, b.constant(weight)))
    writer.save(Model.of(b.graph(y)), "dense.pocket")
    expected = np.tanh(np.maximum(x @ weight.T, 0) @ weight.T)

    nodes = cli("convert dense.pocket -o planned.pocket --json --device", EXAMPLE / "device.toml").json["nodes"]
    assert [node["delegate"] for node in nodes] == ["blas", "blas", "cpu"]
    assert "BLAS has no tanh" in nodes[2]["reason"]
    interpreter = pg.Interpreter("planned.pocket")
    assert list(interpreter.placement.values()) == ["blas", "blas", "cpu"]
    np.testing.assert_allclose(interpreter.run(x)["output"], expected, atol=1e-4)

    monkeypatch.setattr("importlib.metadata.entry_points", lambda group: [])
    with pytest.warns(pg.Notice, match='no delegate named "blas" is installed'):
        interpreter = pg.Interpreter("planned.pocket")
    np.testing.assert_allclose(interpreter.run(x)["output"], expected, atol=1e-4)


def test_it_imports_only_what_the_manual_promises_and_all_of_that_exists():
    rows = re.findall(r"^\| `(pocketgraph[\w.]*)` \| ([^|]*)", (ROOT / "docs/delegates.md").read_text(), re.MULTILINE)
    promised = {f"{module}.{name}" for module, names in rows for name in re.findall(r"`(\w+)`", names)}
    for name in promised:
        pkgutil.resolve_name(name)
    tree = ast.parse((EXAMPLE / "pocketgraph_blas.py").read_text())
    imports = (node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom) and "pocketgraph" in node.module)
    assert {f"{node.module}.{alias.name}" for node in imports for alias in node.names} <= promised
