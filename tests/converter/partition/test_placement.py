import math
import random
import threading
from dataclasses import dataclass, replace
from unittest import mock

import numpy as np
import pytest

import pocketgraph as pg
from pocketgraph.converter.partition import place
from pocketgraph.delegates.gpu import GpuDelegate
from pocketgraph.devices import load_profile, parse_profile
from pocketgraph.runtime.reference import ReferenceDelegate
from pocketgraph.schema import ops
from pocketgraph.schema.builder import Builder
from pocketgraph.schema.dims import symbol
from pocketgraph.schema.errors import Error, Notice
from pocketgraph.schema.model import Model
from pocketgraph.schema.types import DType
from pocketgraph.schema.verify import verify
from pocketgraph.schema.writer import serialize
from tests.small_models import quantized_dense
from tests.support import run_reference

PHONE = load_profile("phone")
FLOAT_PHONE = parse_profile('base = "phone"\n[npu]\ntypes = ["*"]')
TANH, SIGMOID, NEG = (ops.Unary(ops.UnaryKind(kind)) for kind in ("tanh", "sigmoid", "neg"))
MILLISECOND = 1e-3


class Fake(ReferenceDelegate):
    """Computes as the reference does, with the costs in a table by op or node name. It declines the rest."""

    version = 7

    def __init__(self, name, costs, most_nodes=math.inf, uncompilable=()):
        super().__init__()
        self.name, self.costs, self.most_nodes, self.uncompilable = name, costs, most_nodes, uncompilable

    def supports(self, node):
        return None if node.name in self.costs or node.op.name in self.costs else f"it has no {node.op.name}"

    def cost(self, node):
        return self.costs.get(node.name, self.costs.get(node.op.name)) * MILLISECOND

    def compile(self, graph):
        if len(graph.nodes) > self.most_nodes or any(node.name in self.uncompilable for node in graph.nodes):
            raise Error("it does not fit in SRAM")
        return " ".join(node.name for node in graph.nodes).encode()

    def load(self, graph, blob=b""):
        assert not blob or blob == self.compile(graph)
        return super().load(graph)


def fakes(gpu=(), npu=(), cpu=10.0, **npu_options):
    return [Fake("cpu", dict.fromkeys(ops.NAMES, cpu)), Fake("gpu", dict(gpu)), Fake("npu", dict(npu), **npu_options)]


def chain(*steps, shape=(1, 8)):
    b = Builder()
    x = b.input("x", shape)
    for index, op in enumerate(steps):
        with b.named(f"n{index}"):
            x = b(op, x)
    return Model.of(b.graph(x))


def layout(model):
    verify(model)
    return [(partition.delegate, partition.nodes) for partition in model.entry().plan.partitions]


def reasons(model):
    return [placement.reason for placement in model.entry().plan.placements]


def random_model(rng, count):
    b = Builder()
    values = [b.input("x", (2, 8))]
    for index in range(count):
        op = rng.choice([TANH, SIGMOID, NEG, ops.RELU, ops.ADD, ops.MUL, ops.SUB, ops.Softmax(1)])
        with b.named(f"n{index}"):
            values.append(b(op, *rng.choices(values[-6:], k=op.arity[0])))
    read = {value for node in b.nodes for value in node.inputs}
    return Model.of(b.graph(*(value for value in values if value not in read)))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", range(20))
def test_random_plans_are_acyclic_and_give_the_unpartitioned_result(seed):
    rng = random.Random(seed)
    model = random_model(rng, 30)
    tables = [{name: rng.uniform(0, 8) for name in ops.NAMES if rng.random() < 0.6} for _ in range(3)]
    delegates = [Fake(name, table, 4) for name, table in zip(["npu", "gpu", "cpu"], tables, strict=True)]
    placed = place(model, FLOAT_PHONE, delegates=delegates)
    assert len({delegate for delegate, _ in layout(placed)}) > 1

    x = np.random.default_rng(seed).normal(size=(2, 8)).astype(np.float32)
    interpreter = pg.Interpreter(serialize(placed), delegates=delegates)
    for expected, found in zip(run_reference(model, x), interpreter.run(x).values(), strict=True):
        np.testing.assert_array_equal(found, expected)
    assert list(interpreter.placement.values()) == [each.delegate for each in placed.entry().plan.placements]


def test_an_island_that_costs_more_than_it_saves_stays_on_the_cpu():
    """The phone's GPU takes 0.4 ms to launch, and saves 0.3 ms on each tanh."""
    placed = place(chain(TANH, NEG, TANH, TANH), PHONE, delegates=fakes(gpu={"tanh": 9.7}))
    assert layout(placed) == [("cpu", (0, 1)), ("gpu", (2, 3))]
    no_npu = "not on npu: it takes no float32, so it needs --quantize int8 with --calibration"
    assert reasons(placed)[:3] == [
        f"gpu would run this node faster, but would save less than a launch and the transfers cost; {no_npu}",
        f"{no_npu}; not on gpu: it has no neg",
        f"estimated to be fastest here; {no_npu}",
    ]


def test_a_quantized_model_is_not_told_to_quantize():
    placed = place(quantized_dense(), load_profile("microcontroller"), delegates=fakes(npu={"linear": 0}))
    assert reasons(placed)[0] == "not on npu: it takes no float32, only int8, uint8, int16"


def test_transfers_count():
    """4 MB each way take 2 ms on the phone's GPU."""
    for saved, expected in (2.3, "cpu"), (2.5, "gpu"):
        placed = place(chain(TANH, shape=(1000, 1000)), PHONE, delegates=fakes(gpu={"tanh": 10 - saved}))
        assert layout(placed) == [(expected, (0,))]


def test_a_slow_node_stays_with_its_neighbours():
    placed = place(chain(TANH, NEG, TANH), PHONE, delegates=fakes(gpu={"tanh": 1, "neg": 10.1}))
    assert layout(placed) == [("gpu", (0, 1, 2))]
    assert "cpu would run this node faster, but" in reasons(placed)[1]


def test_the_profile_can_take_ops_away():
    profile = parse_profile('base = "phone"\nnpu = false\n[gpu]\nexclude_ops = ["tan*"]')
    placed = place(chain(TANH), profile, delegates=fakes(gpu={"tanh": 0}))
    assert reasons(placed) == ["not on gpu: the device profile gives it no tanh"]
    assert parse_profile(placed.profile) == profile


def test_a_partition_that_does_not_compile_is_split_around_the_node_at_fault():
    delegates = fakes(gpu={"tanh": 5}, npu={"tanh": 1}, uncompilable=["n2"])
    placed = place(chain(*[TANH] * 6), FLOAT_PHONE, delegates=delegates)
    assert layout(placed) == [("npu", (0, 1)), ("gpu", (2,)), ("npu", (3, 4, 5))]
    assert "not on npu: it does not fit in SRAM" in reasons(placed)[2]
    last = placed.entry().plan.partitions[-1]
    assert (last.blob, last.version) == (b"n3 n4 n5", 7)


def test_the_last_pin_that_matches_wins():
    pins = [("*", "gpu"), ("n1", "reference")]
    placed = place(chain(TANH, TANH, TANH), load_profile("host"), pins, fakes(gpu={"tanh": 99}))
    assert layout(placed) == [("gpu", (0,)), ("reference", (1,)), ("gpu", (2,))]
    assert reasons(placed)[:2] == ["pinned by --place *=gpu", "pinned by --place n1=reference"]


def test_a_pin_that_cannot_hold_is_reported():
    with pytest.warns(Notice, match='despite --place \\*=gpu, neg "n1" runs elsewhere: it has no neg'):
        placed = place(chain(TANH, NEG), PHONE, [("*", "gpu")], fakes(gpu={"tanh": 99}))
    assert layout(placed) == [("gpu", (0,)), ("cpu", (1,))]


@pytest.mark.parametrize(
    ("pin", "message"),
    [
        (("m0", "cpu"), 'matches no node; the closest name is "n0"'),
        (("n", "cpu"), r'the glob "\*n\*" matches 1'),
        (("*", "npu"), 'the device "host" has no NPU'),
        (("*", "tpu"), 'no delegate named "tpu"'),
    ],
)
def test_bad_pins(pin, message):
    with pytest.raises(Error, match=message):
        place(chain(TANH), load_profile("host"), [pin], fakes())


def test_a_pin_to_a_gpu_that_the_device_lacks_is_reported():
    with pytest.warns(Notice, match='the device "microcontroller" has no GPU'):
        place(chain(TANH), load_profile("microcontroller"), [("*", "gpu")], fakes(gpu={"tanh": 1}))


def test_the_cpu_alone_needs_no_plan():
    placed = place(chain(TANH), PHONE, delegates=fakes(gpu={"tanh": 1}))
    assert placed.entry().plan is not None
    assert place(placed, load_profile("host")).entry().plan is None


def test_free_sizes_are_placed_but_not_compiled():
    delegates = fakes(gpu={"tanh": 1})
    placed = place(chain(TANH, shape=(symbol("n", 1, 64), 8)), PHONE, delegates=delegates)
    assert [(each.delegate, each.blob) for each in placed.entry().plan.partitions] == [("gpu", b"")]
    assert reasons(placed)[0].startswith("estimated to be fastest here at n = ")
    interpreter, x = pg.Interpreter(placed, delegates=delegates), np.ones((5, 8), np.float32)
    np.testing.assert_array_equal(interpreter.run(x)["output"], np.tanh(x))
    assert interpreter.placement == {"n0": "gpu"}


def test_control_flow_stands_alone_on_the_cpu():
    b = Builder()
    x, branches = b(TANH, b.input("x", (1, 8))), (chain(op).graph for op in (NEG, TANH))
    y = b(ops.If(*branches), b.input("flag", (), DType.BOOL), x)
    placed = place(Model.of(b.graph(b(NEG, y))), PHONE, delegates=fakes(gpu={"if": 0}))
    assert layout(placed) == [("cpu", (0,)), ("cpu", (1,)), ("cpu", (2,))]


def fork():
    b = Builder()
    stem = b(ops.RELU, b.input("x", (1, 8)))
    return Model.of(b.graph(b(ops.ADD, b(TANH, stem), b(SIGMOID, stem))))


def test_cpu_work_beside_a_partition_stands_apart():
    found = layout(place(fork(), PHONE, delegates=fakes(gpu={"tanh": 1})))
    assert [found[0], sorted(found[1:3]), found[3]] == [("cpu", (0,)), [("cpu", (2,)), ("gpu", (1,))], ("cpu", (3,))]


def test_a_planned_branch_overlaps_the_cpus():
    """Each branch waits until the other has started, which they both survive only if they run at the same time."""
    meeting = threading.Barrier(2, timeout=20)

    class Meeting(Fake):
        def load(self, graph, blob=b""):
            program = super().load(graph)
            if any(node.op in (TANH, SIGMOID) for node in graph.nodes):
                run = program.run
                program.run = lambda *arguments: (meeting.wait(), run(*arguments))
            return program

    delegates = [Meeting("gpu", {"tanh": 1}), Meeting("cpu", dict.fromkeys(ops.NAMES, 10))]
    placed, x = place(fork(), replace(PHONE, npu=None), delegates=delegates), np.ones((1, 8), np.float32)
    np.testing.assert_array_equal(pg.Interpreter(placed, delegates).run(x)["output"], run_reference(fork(), x)[0])


@pytest.mark.parametrize(
    ("setting", "expected"),
    [('ops = ["tanh", "neg"]', "gpu"), ('exclude_ops = ["tanh"]', "cpu"), ('ops = ["neg"]', "cpu")],
)
def test_a_compound_op_goes_where_the_profile_has_its_parts(setting, expected):
    with mock.patch.dict(ops.OPS):

        @dataclass(frozen=True)
        class Squash(ops.Compound):
            def decompose(self, emit, x):
                return emit(NEG, emit(TANH, x))

        profile = parse_profile(f'base = "phone"\nnpu = false\n[gpu]\n{setting}')
        model = place(chain(Squash()), profile, delegates=[Fake("cpu", {"squash": 10}), GpuDelegate()])
        assert layout(model) == [(expected, (0,))]
