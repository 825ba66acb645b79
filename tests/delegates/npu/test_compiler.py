"""What each optimization buys, and what the compiler declines."""

import numpy as np
import pytest

from pocketgraph.delegates.npu import NpuDelegate, isa
from pocketgraph.delegates.npu.compiler import Settings, compile_graph
from pocketgraph.delegates.npu.delegate import NpuProgram
from pocketgraph.delegates.npu.encoding import encode
from pocketgraph.delegates.npu.figures import measure
from pocketgraph.devices import parse_profile
from pocketgraph.runtime.delegate import Options
from pocketgraph.schema import ops
from pocketgraph.schema.errors import Error
from pocketgraph.schema.types import DType, Quantization, Rounding
from pocketgraph.schema.work import multiply_accumulates
from tests.delegates.npu.networks import Net, assert_exact, machine, residual_network, run_program

MEAN = ops.Reduce(ops.ReduceKind.MEAN, (1, 2), True)


def figures(graph, sram_bytes, **settings):
    compiled = compile_graph(graph, machine(sram_bytes), settings=Settings(**settings))
    assert_exact(graph, compiled)
    return measure(compiled)


def test_the_bounds_of_one_convolution():
    net = Net()
    found = figures(net.graph(net.conv(net.image(1, 16, 16, 8), 16, 3)), 1 << 16)
    assert found.dram_bound_bytes == 16 * 16 * 8 + 16 * 9 * 8 + 16 * 4 + 16 * 16 * 16
    assert found.dram_bytes == found.dram_bound_bytes + 16 * 4  # The scales.
    assert found.macs == 16 * 16 * 16 * 9 * 8 == found.cycles_bound * 256


def test_a_cascade_runs_through_a_residual_block():
    graph = residual_network(size=32, blocks=1)  # Its narrow tensors are 8 KiB, and its wide ones 48.
    assert figures(graph, 14 << 10).spill_bytes == 0
    assert figures(graph, 14 << 10, cascade_branches=False).spill_bytes >= 2 * 8192
    assert figures(graph, 14 << 10, cascade=False).spill_bytes >= 4 * 49152


def test_a_cascade_runs_through_a_concat_block():
    net = Net()
    x = net.conv(net.image(1, 64, 16, 4), 16)
    joined = net(ops.Concat(3), net.conv(x, 16), net.conv(x, 16, 3), quantization=net.scale())
    assert figures(net.graph(net.conv(joined, 4)), 8 << 10).spill_bytes == 0


def copies(graph, **settings):
    compiled = compile_graph(graph, machine(1 << 16), settings=Settings(**settings))
    assert_exact(graph, compiled)
    return sum(each.target.size for each in compiled.executable.operations if isinstance(each, isa.Copy))


def test_the_parts_of_a_concat_are_made_in_their_places():
    net = Net()
    x = net.image(1, 4, 4, 4)
    first = net.conv(x, 8)
    second = net(ops.Conv(), x, net.nodes[-1].inputs[1], quantization=first.quantization)
    graph = net.graph(net.conv(net(ops.Concat(3), first, second), 4))
    assert (copies(graph), copies(graph, in_place=False)) == (0, 4 * 4 * 16)


def test_a_split_and_a_shuffle_copy_only_the_half_that_passes_through():
    net = Net()
    x = net.image(1, 4, 4, 16)
    graph = net.graph(net.conv(net.shuffle(net.slice(x, 3, 0, 8), net.conv(net.slice(x, 3, 8, 8), 8)), 4))
    assert (copies(graph), copies(graph, in_place=False)) == (128, 2 * 128 + 256 + 256)


def test_a_squeeze_and_excite_recomputes_or_reads_a_spilled_image_once():
    net = Net()
    x = net.conv(net.image(1, 32, 32, 4), 32)
    graph = net.graph(net.excite(x))
    again, spilled = (figures(graph, 12 << 10, recompute=state) for state in (True, False))
    assert (again.spill_bytes, spilled.spill_bytes) == (0, 2 * x.type.nbytes)
    assert again.macs == spilled.macs + x.type.size * 4


def test_a_dear_image_is_spilled_rather_than_recomputed():
    net = Net()
    x = net.conv(net.image(1, 32, 32, 16), 32, 5)
    assert figures(net.graph(net.excite(x)), 24 << 10).spill_bytes == 2 * x.type.nbytes


def test_a_picture_whose_rows_do_not_fit_is_cut_into_strips():
    net = Net()
    graph = net.graph(net.bottleneck(net.image(1, 12, 256, 8)))  # A row of the wide tensors is 12 KiB.
    found = figures(graph, 16 << 10)
    assert found.spill_bytes == 0
    assert found.macs < 1.2 * sum(map(multiply_accumulates, graph.nodes))
    assert figures(graph, 16 << 10, column_strips=False).spill_bytes > 12 * 256 * 48


def test_a_residual_sum_overwrites_its_input_slice_by_slice():
    net = Net()
    x = net.conv(net.image(1, 8, 8, 4), 256)  # 16 KiB, like the weights of each of the next two.
    graph = net.graph(net.conv(net.apply_scaled(ops.ADD, x, net.conv(net.conv(x, 64), 256)), 64))
    assert figures(graph, 26 << 10, recompute=False).spill_bytes == 0
    for switch in "overwrite", "slice_cascades":
        assert figures(graph, 26 << 10, stream_weights=False, **{switch: False}).spill_bytes > 0


def test_streamed_weights_need_less_sram():
    net = Net()
    x = net.image(1, 48, 4, 2)
    for _ in range(5):
        x = net.conv(x, 32)  # 6 KiB, from 1.25 of weights.
    graph, on_chip = net.graph(net.conv(x, 2)), {"spill": False, "resident_edges": True}
    assert figures(graph, 4 << 10, **on_chip).weight_bytes > 4 * 32 * 32 * 2
    with pytest.raises(Error, match="no schedule fits 4 KiB"):
        figures(graph, 4 << 10, stream_weights=False, **on_chip)


@pytest.mark.parametrize(
    ("weights", "low", "high"), [("even", 1, 1), ("peaked", 0.7, 0.8), ("sparse", 0.2, 0.3), ("int4", 0.5, 0.5)]
)
def test_the_traffic_and_its_bound_follow_the_stored_weights(weights, low, high):
    net = Net()
    graph = net.graph(net.weighted(ops.Linear(), net.image(1, 128), (64, 128), bias=False, weights=weights))
    found, plain = (figures(graph, 1 << 16, compress_weights=state) for state in (True, False))
    assert low <= found.weight_bytes / (64 * 128) <= high
    assert 0 <= found.dram_bytes - found.table_bytes - found.dram_bound_bytes < 32
    assert plain.weight_bytes == 64 * 128 // (2 if weights == "int4" else 1)


def test_a_slow_decoder_takes_its_time():
    net = Net()
    graph = net.graph(net.weighted(ops.Linear(), net.image(1, 128), (64, 128), weights="int4"))
    assert measure(compile_graph(graph, machine(1 << 16, decoder_weights_per_cycle=1))).cycles > 64 * 128


def heavy_chain():
    net = Net()
    x = net.image(1, 8, 8, 64)
    for _ in range(4):
        x = net.apply_scaled(ops.Unary(ops.UnaryKind.TANH), net.conv(x, 64))
    return net.graph(x)


@pytest.mark.parametrize(
    ("switch", "sram_kib", "figure"),
    [
        ("fuse_tables", 64, "vector_cycles"),
        ("keep_on_chip", 64, "spill_bytes"),
        ("prefetch", 64, "cycles"),
        ("double_buffer", 8, "cycles"),
    ],
)
def test_a_switch_is_worth_something(switch, sram_kib, figure):
    on, off = (figures(heavy_chain(), sram_kib << 10, **{switch: state}) for state in (True, False))
    assert getattr(on, figure) < getattr(off, figure)


def test_the_best_cuts_beat_greedy_ones():
    best, greedy = (figures(residual_network(24), 12 << 10, best_cuts=state) for state in (True, False))
    assert best.cycles < greedy.cycles


def test_branches_are_ordered_for_the_lowest_peak():
    net = Net()
    x = net.image(1, 8, 8, 4)
    wide = [net.conv(x, 64) for _ in range(3)]  # 4 KiB each.
    graph = net.graph(net(ops.Concat(3), *(net.conv(each, 4) for each in wide), quantization=net.scale()))
    assert figures(graph, 8 << 10, cascade=False).spill_bytes == 0
    assert figures(graph, 8 << 10, cascade=False, reorder=False).spill_bytes > 0


def test_every_byte_can_be_kept_on_chip():
    graph = residual_network(16, 1)
    found = figures(graph, 8000, spill=False, resident_edges=True)
    assert (found.spill_bytes, found.input_bytes) == (0, graph.inputs[0].type.nbytes)
    assert found.sram_peak_bytes <= 8000


def test_the_same_graph_gives_the_same_bytes():
    first, second = (encode(compile_graph(residual_network(12), machine(6000)).executable) for _ in range(2))
    assert first == second


@pytest.mark.parametrize("rounding", Rounding)
@pytest.mark.parametrize("dtype", [DType.INT8, DType.INT16])
def test_each_kind_of_scaling(dtype, rounding):
    net = Net(1, dtype)
    x = net.conv(net.image(1, 5, 17, 3), 6, 3)
    pool = ops.AveragePool((2, 3), (1, 1), (1, 0, 1, 1), (0, 0, 0, 0))
    pooled = net(pool, x, quantization=x.quantization), net.apply_scaled(pool, x)
    mixed = net.apply_scaled(ops.SUB, *pooled), net.apply_scaled(ops.MUL, x, net.apply_scaled(MEAN, x))
    softmax = net(ops.Softmax(3), x, quantization=Quantization(DType.INT8, 1 / 256, -128))
    graph = net.graph(*pooled, *mixed, softmax, net.apply_scaled(ops.Matmul(True), x, x))
    assert_exact(graph, compile_graph(graph, machine(1 << 20), rounding), rounding)


@pytest.mark.parametrize("rounding", Rounding)
@pytest.mark.parametrize("source", [DType.INT8, DType.UINT8, DType.INT16])
def test_a_change_of_scale_loads_nothing(source, rounding):
    net = Net(0, source)
    x = net.image(1, 40, 50)
    grids = (Net(1, dtype).scale(reach) for dtype in (DType.INT8, DType.UINT8, DType.INT16) for reach in (1, 30))
    graph = net.graph(*(net(ops.Quantize(), x, quantization=grid) for grid in grids))
    compiled = compile_graph(graph, machine(1 << 16), rounding)
    assert_exact(graph, compiled, rounding)
    assert measure(compiled).table_bytes == 0


@pytest.mark.parametrize(
    ("op", "x", "last_row"),
    [
        (ops.MaxPool((3, 3), (3, 3), (1, 1, 1, 1)), np.full((5, 5), -1), [-1, -1]),
        (ops.AveragePool((3, 3), (2, 2), (1, 2, 1, 2), (1, 1, 1, 1)), np.arange(1, 17).reshape(4, 4), [4.5, 7.5, 4]),
    ],
)
def test_padding_in_pools_is_as_in_pytorch(op, x, last_row):
    net, halves = Net(), Quantization(DType.INT8, 0.5, 3)
    graph = net.graph(net(op, net.input("x", (1, *x.shape, 1), quantization=halves), quantization=halves))
    (y,) = run_program(NpuProgram(compile_graph(graph, machine(4096))), graph, [halves.quantize(x[None, ..., None])])
    assert halves.dequantize(y)[0, -1, :, 0].tolist() == last_row


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda net: net.conv(net.image(1, 16, 16, 4), 4, 5, stride=4), "stride 4 is over this NPU's limit of 3"),
        (lambda net: net.conv(net.image(2, 4, 4, 4), 4), "not a batch of 2"),
        (lambda net: net.conv(net.image(1, 8, 8, 5000), 4, 3), "needs 88 KiB of SRAM, and this NPU has 64"),
        (lambda net: net(ops.RELU, net.input("x", (4,))), "not float32"),
        (lambda net: net.weighted(ops.ConvTranspose((3, 3)), net.image(1, 4, 4, 2), (2, 5, 5, 2)), "no conv_transpose"),
    ],
)
def test_what_it_declines_has_a_reason(build, reason):
    net = Net()
    build(net)
    delegate = NpuDelegate(Options(profile=parse_profile('base = "phone"\n[npu]\nsram_kib = 64')))
    assert reason in delegate.supports(net.nodes[-1])
