"""Norms, attention and gathers: their numbers against float, and how the NPU schedules them."""

from dataclasses import replace

import numpy as np
import pytest

import pocketgraph as pg
from pocketgraph.delegates.npu import isa
from pocketgraph.delegates.npu.compiler import Settings, compile_graph
from pocketgraph.delegates.npu.delegate import NpuProgram
from pocketgraph.delegates.npu.executable import Role
from pocketgraph.delegates.npu.figures import measure
from pocketgraph.schema import ops
from pocketgraph.schema.builder import Builder
from pocketgraph.schema.evaluate import evaluate_graph
from pocketgraph.schema.model import Model
from pocketgraph.schema.types import DType, Quantization
from pocketgraph.tools import npu
from tests.delegates.npu.networks import Net, assert_exact, integer_forms, machine, random_inputs, run_program


@pytest.mark.parametrize("centres", [True, False])
@pytest.mark.parametrize(("dtype", "length"), [(DType.INT8, 7), (DType.UINT8, 96), (DType.INT16, 1 << 14)])
def test_an_integer_norm_is_within_a_step_of_float64(dtype, length, centres):
    net = Net(0, dtype)
    graph = net.graph(net.norm(net.image(5, length), centres))
    (node,), (x,) = graph.nodes, random_inputs(graph)
    low, high = dtype.range
    x[0], x[1], x[2, 1:] = high, np.resize([low, high], length), low  # No spread, the most, and one outlier.
    real = node.inputs[0].type.to_real(x).astype(np.float64)
    real -= real.mean(-1, keepdims=True) * centres
    real = real / np.sqrt(np.square(real).mean(-1, keepdims=True) + 1e-5) * node.inputs[1].real
    expected = node.output.quantization.quantize(real + (node.inputs[2].real if centres else 0))
    (found,) = evaluate_graph(graph, [x])
    assert np.abs(found.astype(int) - expected).max() <= 1
    assert np.mean(found == expected) > 0.9
    np.testing.assert_array_equal(*pg.Interpreter(Model.of(graph), ["cpu"]).run(x).values(), found)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("masking", ["none", "constant", "input"])
def test_integer_attention_is_near_float_and_gives_zeros_for_a_blind_query(masking, causal):
    net, hidden = Net(), np.zeros((40, 40), np.float32)
    hidden[:, 25:], hidden[3] = -1e4, -np.inf
    x = net.image(1, 40, 16)
    mask = {"none": lambda: None, "constant": lambda: net.constant(hidden), "input": lambda: net.input("m", (40, 40))}
    graph = net.graph(net.attend(x, 2, 8, mask[masking](), causal))
    inputs = [np.random.default_rng(0).integers(-60, 60, x.shape, np.int8), hidden][: len(graph.inputs)]
    integers = integer_forms(graph)
    assert not any(isinstance(node.op, ops.Attention) for node in integers.nodes)
    (expected,), (found,) = evaluate_graph(graph, inputs), evaluate_graph(integers, inputs)
    assert np.abs(found.astype(int) - expected).max() <= 1
    assert masking == "none" or (found[0, 3] == graph.outputs[0].quantization.zero_point).all()


@pytest.mark.parametrize("sram_kib", [6, 24])
def test_scores_stay_on_chip_a_few_queries_at_a_time(sram_kib):
    net = Net()
    graph = integer_forms(net.graph(net.encoder_block(net.image(1, 96, 32), heads=4)))
    compiled = compile_graph(graph, machine(sram_kib << 10))
    assert_exact(graph, compiled)
    operations = compiled.executable.operations
    assert not any(isinstance(each, isa.Store) and each.source.element.size == 2 for each in operations)
    assert not any(isinstance(each, isa.Copy) for each in operations)  # Heads are read where they lie.
    assert max(each.size for each in compiled.executable.allocations if each.role is Role.SCORES) < 96 * 96 * 4


def test_an_encoder_block_cascades_over_its_tokens():
    net = Net()
    graph = integer_forms(net.graph(net.encoder_block(net.image(1, 256, 16), heads=2)))
    chip = machine(22 << 10)  # The scores would take 256 KiB, and the hidden layer with its input and the stream 24.
    assert measure(compile_graph(graph, chip, settings=Settings(spill=False))).spill_bytes == 0
    assert measure(compile_graph(graph, chip, settings=Settings(cascade=False))).spill_bytes > 256 << 10


def embedding():
    net = Net()
    return net.graph(net(ops.Gather(), net.noise(1000, 32), net.input("ids", (1, 6), DType.INT32)))


def test_only_the_rows_gathered_count():
    found = measure(compile_graph(embedding(), machine(4096)))
    assert found.dram_bytes == found.dram_bound_bytes == 6 * 4 + 2 * 6 * 32


@pytest.mark.parametrize("index", [1000, -1001])
def test_an_index_out_of_range_traps_as_it_runs(index):
    graph = embedding()
    program, good = NpuProgram(compile_graph(graph, machine(4096))), np.array([[0, 999, -1, -1000, 5, 5]], np.int32)
    with pytest.raises(pg.Error, match=f'index {index} is out of range for an axis of 1000; check the tensor "ids"'):
        run_program(program, graph, [np.where(good == 999, index, good).astype(np.int32)])
    np.testing.assert_array_equal(*run_program(program, graph, [good]), graph.nodes[0].inputs[0].elements[good])


def small_encoder():
    b, rng = Builder(), np.random.default_rng(0)

    def noise(*shape, mean=0.0, spread=1.0):
        return b.constant(rng.normal(mean, spread, shape).astype(np.float32))

    def linear(x, outputs):
        return b(ops.Linear(), x, noise(outputs, x.shape[-1], spread=x.shape[-1] ** -0.5), noise(outputs, spread=0.1))

    def normed(x):
        return b(ops.LayerNorm(), x, noise(32, mean=1, spread=0.1), noise(32, spread=0.1))

    x = normed(b(ops.Gather(), noise(50, 32), b.input("ids", (1, 24), DType.INT64)))
    heads = [b.transpose(b.reshape(linear(x, 32), (1, 24, 4, 8)), (0, 2, 1, 3)) for _ in range(3)]
    mixed = b.reshape(b.transpose(b(ops.Attention(8**-0.5), *heads), (0, 2, 1, 3)), (1, 24, 32))
    x = normed(b.plus(x, linear(mixed, 32)))
    return Model.of(b.graph(linear(normed(b.plus(x, linear(b.unary("gelu", linear(x, 128)), 32))), 10)))


@pytest.mark.parametrize(
    ("scheme", "rounding", "least_db"), [("int8", "float32", 28), ("int8", "fixed", 28), ("int4", "float32", 12)]
)
def test_a_converted_encoder_is_one_partition_and_the_same_on_the_cpu(tmp_path, scheme, rounding, least_db):
    model, path, ids = small_encoder(), tmp_path / "model.pocket", np.random.default_rng(1).integers(0, 50, (17, 1, 24))
    options = {"quantize": scheme, "rounding": rounding, "calibration": list(ids[1:]), "device": "microcontroller"}
    converted = pg.convert(model, **options)
    converted.save(path)
    interpreters = [pg.Interpreter(path, [name]) for name in ("npu", "cpu", "reference")]
    (found,), *others = (list(interpreter.run(ids[0]).values()) for interpreter in interpreters)
    assert all(np.array_equal(found, other) for (other,) in others)
    assert set(interpreters[1].placement.values()) == {"cpu"}
    figures = npu.figures(converted._model)
    assert (figures["partitions"], figures["model_nodes"] - figures["nodes"]) == (1, 1)  # The dequantize.
    (expected,) = evaluate_graph(model.graph, [ids[0]])
    assert 10 * np.log10(np.square(expected).sum() / np.square(found - expected).sum()) > least_db
    assert any(value.dtype is DType.INT4 for node in converted._model.graph.nodes for value in node.inputs) == (
        scheme == "int4"
    )


def test_a_norm_without_the_attribute_keeps_its_meaning_and_is_declined():
    net = Net()
    node = net.producers[net.norm(net.image(3, 8), quantization=Quantization(DType.INT16, 1 / 8000))]
    graph = net.graph(node.output)
    released = replace(graph, nodes=(replace(node, op=ops.LayerNorm()),))
    (x,) = random_inputs(graph)
    real = ops.LayerNorm().compute(node.inputs[0].type.to_real(x), *(value.real for value in node.inputs[1:]))
    np.testing.assert_array_equal(*evaluate_graph(released, [x]), node.output.quantization.quantize(real))
    with pytest.raises(pg.Error, match="defined in float"):
        compile_graph(released, machine(4096))
