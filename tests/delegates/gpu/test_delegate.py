import os
from dataclasses import replace

import numpy as np
import pytest

import pocketgraph as pg
from pocketgraph.delegates.gpu import GpuDelegate, rules
from pocketgraph.delegates.gpu.executor import Memory
from pocketgraph.devices import parse_profile
from pocketgraph.runtime.conformance.cases import CASES
from pocketgraph.runtime.delegate import Options
from pocketgraph.schema import ops
from pocketgraph.schema.builder import Builder
from pocketgraph.schema.decomposition import parts
from pocketgraph.schema.dims import symbol
from pocketgraph.schema.errors import Error, Notice
from pocketgraph.schema.model import Model
from pocketgraph.schema.types import DType, Rounding

pytestmark = pytest.mark.filterwarnings("error")


def single(op, *shapes, dtype=DType.FLOAT32):
    b = Builder()
    return b.graph(b(op, *(b.input(f"x{i}", shape, dtype) for i, shape in enumerate(shapes))))


@pytest.mark.parametrize("storage", ["float32", "int8"])
def test_activations_and_residual_sums_are_fused_into_layers(storage):
    def steps(case):
        lowering = rules.lower(CASES[f"{storage}/{case}"]().graph, Rounding.FLOAT32)
        return ["+".join(node.op.name for node in step.nodes) for step in lowering.steps]

    assert steps("chain with a residual") == ["conv", "conv", "conv+add"]
    assert steps("chain with a gate") == ["conv+hard_swish", "mean", "conv+sigmoid", "mul"]


def test_fp16_is_stored_only_where_a_clamp_rules_out_overflow():
    graph = CASES["float16/chain with a residual"]().graph
    tensors = rules.lower(graph, Rounding.FLOAT32).tensors
    assert [tensors[graph.nodes[i].output].type.dtype for i in (0, 1, 3)] == ["float16", "float16", "float32"]


@pytest.mark.parametrize(
    ("graph", "reason"),
    [
        (single(ops.Cumsum(0), (4,)), "no kernel for cumsum"),
        (single(ops.GatherNd(), (4, 4), (3, 2), dtype=DType.INT32), "needs constant indices"),
        (single(ops.RELU, (0, 4)), "0 elements"),
        (single(ops.RELU, (2,) * 7), "7 axes are over the GPU's limit of 6"),
        (single(ops.RELU, (4,), dtype=DType.FLOAT64), "no kernels for float64"),
        (single(ops.RELU, (4,), dtype=DType.INT32), "no relu of plain int32"),
        (single(ops.Linear(), (1, 4), (3, 4)), "its weights are computed"),
        (single(ops.MaxPool((1, 1), (1 << 40, 1)), (1, 2, 2, 1)), "stride or padding is over"),
        (single(ops.Attention(1), *[(1, 4, 8192, 8)] * 3), "temporary tensor"),
        (single(ops.RELU, (1 << 19,)), "2.0 MiB is over this GPU's limit of 1 MiB"),
    ],
)
def test_declined_nodes_get_a_reason(graph, reason):
    profile = parse_profile('base = "phone"\n[gpu]\nmax_buffer_mib = 1')
    assert reason in GpuDelegate(Options(profile=profile)).supports(graph.nodes[0])


def test_cost_follows_the_profile():
    """100 GMAC/s, after 10 microseconds."""
    assert GpuDelegate().cost(single(ops.Matmul(), (1000, 1000), (1000, 1000)).nodes[0]) == pytest.approx(10.01e-3)


def test_an_op_without_a_kernel_costs_what_its_parts_do():
    node = single(ops.Unary(ops.UnaryKind.LOG2), (4,)).nodes[0]
    assert GpuDelegate().cost(node) == pytest.approx(10e-6 * len(parts(node).nodes), rel=0.01)


def test_logarithms_are_exact_at_powers(context):
    for kind, base in (ops.UnaryKind.LOG2, 2), (ops.UnaryKind.LOG10, 10):
        interpreter = pg.Interpreter(Model.of(single(ops.Unary(kind), (10,))), ["gpu"])
        assert interpreter.run(np.float32(float(base) ** np.arange(10)))["output"].tolist() == list(range(10))
        assert set(interpreter.placement.values()) == {"gpu"}


def test_a_chain_needs_room_for_two_tensors(context):
    b = Builder()
    x = b.input("x", (1024,))
    for _ in range(10):
        x = b(ops.RELU, x)
    assert GpuDelegate().load(b.graph(x)).arena_bytes == 2 * 4096


def test_a_new_size_uploads_no_weight_again(context, monkeypatch):
    sizes, allocate = [], Memory.allocate
    monkeypatch.setattr(Memory, "allocate", lambda self, size: sizes.append(size) or allocate(self, size))
    b, weight = Builder(), np.random.default_rng(0).normal(size=(40, 1000)).astype(np.float32)
    model = Model.of(b.graph(b(ops.Linear(), b.input("x", (symbol("rows"), 1000)), b.constant(weight))))
    interpreter = pg.Interpreter(model, ["gpu"])
    for rows in 1, 2, 5:
        x = np.ones((rows, 1000), np.float32)
        np.testing.assert_allclose(interpreter.run(x)["output"], x @ weight.T, atol=1e-3)
    assert sizes.count(weight.nbytes) == 1


def test_bad_data_names_its_node(context):
    case = CASES["float32/gather"]()
    interpreter = pg.Interpreter(Model.of(case.graph), ["gpu"])
    with pytest.raises(Error, match='gather "gather": an index is out of range for an axis of 11'):
        interpreter.run(*case.bad_inputs)


def test_a_model_too_large_for_the_device_runs_elsewhere(context, monkeypatch):
    monkeypatch.setattr(context, "device", replace(context.device, max_buffer_bytes=100))
    with pytest.warns(Notice, match="allows 100"):
        interpreter = pg.Interpreter(Model.of(single(ops.RELU, (64,))), ["gpu", "reference"])
    assert interpreter.placement == {"relu": "reference"}


def test_a_forked_child_is_refused_and_does_not_hang(context, monkeypatch):
    interpreter = pg.Interpreter(Model.of(single(ops.RELU, (4,))), ["gpu"])
    monkeypatch.setattr(os, "getpid", lambda: -1)
    with pytest.raises(Error, match="after a fork"):
        interpreter.run(np.zeros(4, np.float32))
