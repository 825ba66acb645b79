"""The simulator on streams written by hand, and on compiled ones with a fault put in."""

from dataclasses import replace

import numpy as np
import pytest

from pocketgraph.delegates.npu import isa
from pocketgraph.delegates.npu.compiler import compile_graph
from pocketgraph.delegates.npu.delegate import NpuProgram
from pocketgraph.delegates.npu.executable import Contents, Executable, Segment
from pocketgraph.delegates.npu.isa import Trap, Wait
from pocketgraph.delegates.npu.listing import disassemble
from pocketgraph.delegates.npu.machine import Engine
from pocketgraph.delegates.npu.simulator import Simulator
from pocketgraph.delegates.npu.simulator.timing import run_clock
from pocketgraph.delegates.npu.view import Element, View
from tests.delegates.npu.networks import machine, random_inputs, residual_network, run_program

CHIP = machine(128, vector_lanes=4, dram_bytes_per_cycle=8, dram_latency_cycles=100)
INPUT, OUTPUT = Segment(Contents.INPUT, 0, 0, 32), Segment(Contents.OUTPUT, 0, 32, 32)


def line(address, size=32):
    return View(address, Element.INT8, (1, 1, size), (size, size, 1))


LOAD, STORE = isa.Load(line(0), line(0)), isa.Store(line(32), line(64))
DOUBLE = isa.Add(line(64), line(0), line(0), (0, 0), isa.Stage(isa.Scaling.FLOAT, 0, -128, 127), (2, 2), 1)
LOADED, DOUBLED = Wait(Engine.VECTOR, Engine.LOAD, 1), Wait(Engine.STORE, Engine.VECTOR, 1)


def program(*stream):
    return Executable(CHIP, (INPUT, OUTPUT), stream)


def test_a_stream_runs_with_no_graph():
    simulator, x = Simulator(program(LOAD, LOADED, DOUBLE, DOUBLED, STORE)), np.arange(-80, 80, 5, np.int8)
    simulator.write({INPUT: x})
    assert simulator.run()[OUTPUT].view(np.int8).tolist() == [min(max(2 * n, -128), 127) for n in x.tolist()]


def test_cycles_are_bus_time_latency_issue_and_lanes():
    spans, cycles = run_clock(program(LOAD, LOADED, DOUBLE, DOUBLED, STORE))
    assert [(span.start, span.end) for span in spans] == [(0, 4), (104, 120), (120, 124)]
    assert cycles == 224


def test_engines_overlap_and_dmas_share_the_bus():
    spans, _ = run_clock(program(isa.Fill(line(64), 0), isa.LoadWeights(line(96), line(0)), LOAD))
    assert [(span.start, span.end) for span in spans] == [(0, 16), (0, 4), (4, 8)]


def test_the_listing():
    assert list(disassemble(program(replace(LOAD, node=0), LOADED), ["in\x1b"])) == [
        "segment 0x0 input 0, 32 bytes",
        "segment 0x20 output 0, 32 bytes",
        "load.1       load target=0x0:int8[1x1x32] source=0x0:int8[1x1x32]  ; in\\x1b",
        "vector       wait load.1",
    ]


@pytest.mark.parametrize(
    ("stream", "fault"),
    [
        ([LOAD, DOUBLE, DOUBLED, STORE], "reads SRAM .* while load.1 may still be writing"),
        ([LOAD, LOADED, DOUBLE, LOAD], "writes SRAM .* while vector.1 may still be reading"),
        ([LOAD, isa.Fill(line(31, 1), 0)], "writes SRAM .* while load.1 may still be writing"),
        ([LOAD, LOADED, DOUBLE, DOUBLED, STORE, isa.Load(line(96), line(32))], "reads DRAM .* store.1"),
        ([LOAD, LOADED, replace(DOUBLE, second=line(1))], "reads SRAM that nothing has written"),
        ([isa.Load(line(0), line(32))], "reads DRAM that nothing has written"),
        ([isa.Load(line(97), line(0))], "SRAM 0x61 to 0x81 is out of range"),
        ([isa.Load(line(-1), line(0))], "out of range"),
        ([isa.Load(line(0), line(1))], "DRAM 0x1 to 0x21 is out of range"),
        ([isa.Store(line(0), line(0))], "read-only"),
        ([isa.Fill(line(0)._replace(strides=(0, 0, 0)), 0)], "overlaps itself"),
        ([LOADED, LOAD], "does not come before it"),
        ([LOAD, LOADED, DOUBLE, DOUBLED, isa.Store(line(32, 31), line(64, 31))], "part of output 0 unwritten"),
    ],
)
def test_traps(stream, fault):
    with pytest.raises(Trap, match=fault):
        Simulator(program(*stream))


@pytest.fixture(scope="module")
def cascaded():
    graph = residual_network(size=8, blocks=1)
    return graph, compile_graph(graph, machine(5000))


def with_stream(compiled, position, *instructions):
    stream = compiled.executable.stream
    changed = replace(compiled.executable, stream=(*stream[:position], *instructions, *stream[position + 1 :]))
    return replace(compiled, executable=changed)


def test_without_a_wait_it_traps(cascaded):
    _, compiled = cascaded
    waits = [position for position, each in enumerate(compiled.executable.stream) if isinstance(each, Wait)]
    assert len(waits) > 5
    for position in waits:
        with pytest.raises(Trap, match="hazard"):
            NpuProgram(with_stream(compiled, position))


def test_with_an_address_shifted_it_traps_or_the_output_changes(cascaded):
    graph, compiled = cascaded
    inputs, outcomes = random_inputs(graph), set()
    (expected,) = run_program(NpuProgram(compiled), graph, inputs)
    for position, operation in enumerate(compiled.executable.stream):
        for name in {"target", "source", "first"}.intersection(vars(operation)):
            view = getattr(operation, name)
            shifted = replace(operation, **{name: view._replace(address=view.address + 16)})
            try:
                (found,) = run_program(NpuProgram(with_stream(compiled, position, shifted)), graph, inputs)
                outcomes.add("same" if np.array_equal(found, expected) else "changed")
            except Trap:
                outcomes.add("trapped")
    assert outcomes == {"trapped", "changed"}
