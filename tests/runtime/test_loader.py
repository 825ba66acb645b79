"""Which delegate runs what, how they fall back, and that they overlap."""

import threading
from dataclasses import replace
from importlib.metadata import distribution

import numpy as np
import pytest

import pocketgraph as pg
from pocketgraph.runtime import registry
from pocketgraph.runtime.reference import ReferenceDelegate
from pocketgraph.schema import ops
from pocketgraph.schema.builder import Builder
from pocketgraph.schema.model import Model, Partition, Placement, Plan

X = np.float32([0.5, 1, 2])
EXPECTED = np.cos(np.sin(X)) + np.exp(X)


def branches(*planned):
    """`cos(sin(x)) + exp(x)`, with each of those four nodes in a partition of its own if delegates are given."""
    b = Builder()
    x, (sin, cos, exp) = b.input("x", (3,)), (ops.Unary(ops.UnaryKind(kind)) for kind in ("sin", "cos", "exp"))
    entry = Model.of(b.graph(b(ops.ADD, b(cos, b(sin, x)), b(exp, x)))).entry()
    partitions = tuple(Partition(name, (i,), 1, b"blob") for i, name in enumerate(planned))
    return Model(
        (replace(entry, plan=Plan(tuple(Placement(n, "") for n in planned), partitions) if planned else None),)
    )


def delegate(name, takes, before_run=lambda: None, before_load=lambda blob: None, **attributes):
    def load(self, graph, blob=b""):
        before_load(blob)
        program = ReferenceDelegate.load(self, graph)
        run = program.run
        program.run = lambda *arrays: (before_run(), run(*arrays))
        return program

    methods = {"supports": lambda self, node: None if node.op.name in takes else "no", "load": load}
    return type(name, (ReferenceDelegate,), {"name": name, **methods, **attributes})


def check(interpreter, **placement):
    np.testing.assert_allclose(interpreter.run(X)["output"], EXPECTED, rtol=1e-5)
    assert placement.items() <= interpreter.placement.items()


def test_each_node_goes_to_the_first_named_delegate_that_takes_it():
    delegates = [delegate("a", ["sin"]), delegate("b", ["sin", "cos"])]
    check(pg.Interpreter(branches(), delegates), sin="a", cos="b", add="cpu")


def test_branches_on_two_delegates_run_at_the_same_time():
    meeting = threading.Barrier(2, timeout=60)  # Neither gets past it unless the other is inside its own run.
    delegates = [delegate("a", ["sin", "cos"], meeting.wait), delegate("b", ["exp"], meeting.wait)]
    check(pg.Interpreter(branches(), delegates), cos="a", exp="b")


def test_a_failure_on_one_branch_is_raised_and_the_next_call_works():
    failures = [pg.Error("the device is busy")]

    def fail_once():
        if failures:
            raise failures.pop()

    interpreter = pg.Interpreter(branches(), [delegate("a", ["sin"], fail_once), delegate("b", ["cos", "exp"])])
    with pytest.raises(pg.Error, match="busy"):
        interpreter.run(X)
    check(interpreter, sin="a")


def test_a_delegate_that_fails_to_load_falls_back_with_one_warning():
    with pytest.warns(pg.Notice, match='"a" failed to load.*division by zero') as warned:
        check(pg.Interpreter(branches(), [delegate("a", ["sin", "add"], before_load=lambda _: 1 / 0)]), add="cpu")
    assert len(warned) == 1


def test_a_planned_delegate_that_is_missing_falls_back_with_one_warning():
    with pytest.warns(pg.Notice, match='no delegate named "dsp"') as warned:
        check(pg.Interpreter(branches("cpu", "cpu", "dsp", "dsp")), exp="cpu", add="cpu")
    assert len(warned) == 1


def test_a_plan_outranks_the_order_of_the_delegates():
    blobs, everything = [], ["sin", "cos", "exp", "add"]
    delegates = [delegate("a", everything, before_load=blobs.append), delegate("b", everything)]
    check(pg.Interpreter(branches("b", "a", "cpu", "cpu"), delegates), sin="b", cos="a", add="cpu")
    assert blobs == [b"blob"]


def test_a_blob_of_another_version_is_compiled_again():
    blobs = []
    with pytest.warns(pg.Notice, match="version 1, and this is version 2"):
        check(
            pg.Interpreter(branches("a", *["cpu"] * 3), [delegate("a", ["sin"], before_load=blobs.append, version=2)])
        )
    assert blobs == [b""]


def test_slips_in_the_settings_are_errors():
    with pytest.raises(pg.Error, match=r'no delegate named "cpuu".*cpu, '):
        pg.Interpreter(branches(), ["cpuu"])
    with pytest.raises(pg.Error, match="0 threads"):
        pg.Interpreter(branches(), threads=0)


def test_our_delegates_are_the_package_s_entry_points():
    points = distribution("pocketgraph").entry_points.select(group=registry.GROUP)
    assert {point.name: point.value for point in points} == registry.OURS
