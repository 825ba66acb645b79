"""Faults to put into the product, and a way to see what it says of them."""

import warnings

import pocketgraph as pg
from pocketgraph.converter.check.findings import Damage
from pocketgraph.runtime import registry
from pocketgraph.runtime.delegate import Program


class _Wrong(Program):
    def __init__(self, program, spoil):
        self._program, self._spoil, self.scratch_bytes = program, spoil, program.scratch_bytes

    def run(self, inputs, outputs, scratch):
        self._program.run(inputs, outputs, scratch)
        self._spoil(outputs[0])


def spoil_kernels(monkeypatch, applies, spoil):
    """From now on, `spoil` changes the first output of each CPU program for whose nodes `applies` holds."""
    cpu = registry.find("cpu")
    load = cpu.load

    def wrong_load(self, graph, blob=b""):
        program = load(self, graph, blob)
        return _Wrong(program, spoil) if applies(graph.nodes) else program

    monkeypatch.setattr(cpu, "load", wrong_load)
    monkeypatch.setattr("pocketgraph.delegates.cpu.session.open_session", lambda *_: None)  # It loads no partitions.


def damages(call, *arguments, **keywords):
    """The result of the call, and the texts of its prominent warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", pg.Notice)
        result = call(*arguments, **keywords)
    return result, [str(each.message) for each in caught if each.category is Damage]


def write_onnx(path, text):
    import onnx

    onnx.save(onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> g {text}'), path)
    return path
