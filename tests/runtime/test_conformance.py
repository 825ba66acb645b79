"""The suite must pass the reference, and catch each kind of fault that it promises to."""

import numpy as np
import pytest

from pocketgraph.runtime.conformance import Verdict, check, main
from pocketgraph.runtime.reference import ReferenceDelegate
from pocketgraph.schema.errors import Error


def spoiled(spoil):
    """The reference, with `spoil(inputs, outputs, scratch)` after each run."""

    class Spoiled(ReferenceDelegate):
        def load(self, graph, blob=b""):
            program = super().load(graph)
            run = program.run
            program.run = lambda *arguments: (run(*arguments), spoil(*arguments))
            return program

    return Spoiled()


def nudge(array, amount):
    array.flat[-1] += amount


def overrun(array):
    memory = array.base
    memory[array.ctypes.data + array.nbytes - memory.ctypes.data] = 0


def test_the_reference_passes_every_case():
    assert [result for result in check(ReferenceDelegate()) if result.verdict is not Verdict.PASSED] == []


@pytest.mark.parametrize(
    ("case", "spoil", "message"),
    [
        ("int8/linear", lambda inputs, outputs, scratch: nudge(outputs[0], 1), "1 of 663 elements"),
        ("float32/linear", lambda inputs, outputs, scratch: nudge(outputs[0], 1e-3), "at (2, 12, 16)"),
        ("float32/relu keeps NaN", lambda inputs, outputs, scratch: np.nan_to_num(outputs[0], False), "not nan"),
        ("float32/linear", lambda inputs, outputs, scratch: nudge(inputs[0], 1), "changes an input"),
        ("float32/linear", lambda inputs, outputs, scratch: overrun(outputs[0]), "outside a tensor"),
        ("float32/linear", lambda inputs, outputs, scratch: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_faults_are_caught(case, spoil, message):
    (result,) = check(spoiled(spoil), [case])
    assert result.verdict is Verdict.FAILED
    assert message in result.detail


def test_state_that_leaks_between_runs_is_caught():
    amounts = iter([0, 0, 1e-6])
    (result,) = check(spoiled(lambda inputs, outputs, scratch: nudge(outputs[0], next(amounts))), ["float32/linear"])
    assert "a second run" in result.detail


def test_an_unchecked_index_is_caught():
    class Trusting(ReferenceDelegate):
        def load(self, graph, blob=b""):
            program = super().load(graph)
            run = program.run
            program.run = lambda inputs, outputs, scratch: run([inputs[0].clip(-11, 10)], outputs, scratch)
            return program

    assert "accepts bad data" in next(check(Trusting(), ["float32/gather"])).detail


def test_declining_is_allowed_but_failing_to_load_is_not():
    class Fickle(ReferenceDelegate):
        def supports(self, node):
            return "no integers" if node.output.quantization else None

        def load(self, graph, blob=b""):
            raise Error("out of memory")

    assert [result.verdict for result in check(Fickle(), ["float32/abs", "int8/abs"])] == ["failed", "declined"]


def test_the_command(capsys):
    assert main(["reference", "int8/conv 1x1"]) == 0
    assert capsys.readouterr().out == "1 passed, 0 declined, 0 failed\n"
    assert main(["reference", "no such case"]) == 1
    assert main(["no_such_module:Delegate"]) == 2
