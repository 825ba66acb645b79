import json
from itertools import pairwise
from pathlib import Path

import pytest

from pocketgraph.converter.partition import place
from pocketgraph.devices import parse_profile
from pocketgraph.schema import writer
from pocketgraph.schema.model import Model
from pocketgraph.tools import npu
from tests.delegates.npu.networks import Net, residual_network
from tests.small_models import classifier


@pytest.fixture(scope="module")
def placed():
    return place(Model.of(residual_network(24, 1)), parse_profile('base = "microcontroller"\n[npu]\nsram_kib = 16'))


def test_inspect_gives_the_figures_and_the_listing(cli, placed):
    writer.save(placed, "npu.pocket")
    found = cli("inspect npu.pocket --json").json["npu"]
    assert 0 < found["sram_peak_bytes"] <= 16 << 10
    assert found["dram_bound_bytes"] <= found["dram_bytes"]
    assert found["cycles_bound"] <= found["cycles"]
    kinds = "weight", "table", "input", "output", "spill"
    assert sum(found[f"{kind}_bytes"] for kind in kinds) == found["dram_bytes"]
    lines = cli("inspect npu.pocket --npu-listing").out.splitlines()
    assert sum(not text.startswith(("partition", "segment")) for text in lines) == found["instructions"]


def test_the_timeline_and_the_map_share_a_clock(placed):
    timed, found = npu.timeline(placed), npu.figures(placed)
    assert timed["cycles"] == found["cycles"]
    on_array = [span for span in timed["spans"] if span["engine"] == "mac"]
    assert sum(span["end"] - span["start"] for span in on_array) == found["mac_cycles"]
    assert all(one["end"] <= other["start"] for one, other in pairwise(on_array))
    for buffer in timed["buffers"]:
        assert 0 <= buffer["start"] < buffer["end"] <= timed["cycles"]
        assert buffer["address"] + buffer["size"] <= timed["sram_bytes"]
    assert sum(group["layers"] for group in timed["groups"]) == len(placed.graph.nodes)
    assert any(group["layers"] > 1 and group["end"] > group["start"] for group in timed["groups"])


def test_the_whole_model_has_a_bound_of_its_own():
    net = Net()
    x = net.image(1, 16, 16, 8)
    for name in "first", "second", "third":
        with net.named(name):
            x = net.conv(x, 8)
    pins = [("*", "npu"), ("second", "cpu")]
    found = npu.figures(place(Model.of(net.graph(x)), parse_profile('base = "microcontroller"'), pins))
    image, layer = 16 * 16 * 8, 8 * 8 + 8 * 4
    assert (found["partitions"], found["nodes"], found["model_nodes"], found["mac_share"]) == (2, 2, 3, 2 / 3)
    assert (found["dram_bound_bytes"], found["model_dram_bound_bytes"]) == (
        4 * image + 2 * layer,
        2 * image + 3 * layer,
    )


def test_the_trace_has_a_track_for_each_engine(cli, placed):
    writer.save(placed, "npu.pocket")
    cli("bench npu.pocket --delegate npu --trace trace.json")
    events = [event for event in json.loads(Path("trace.json").read_text())["traceEvents"] if event["pid"] == 2]
    tracks = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    assert {tracks[event["tid"]] for event in events if event["ph"] == "X"} == {
        "weights",
        "load",
        "store",
        "mac",
        "vector",
    }


def test_the_sweep_refuses_what_cannot_fit_and_holds_the_models_own_size():
    net = Net()
    graph = net.graph(net.conv(net.image(1, 3, 3, 2048), 8, 3))
    model = place(Model.of(graph), parse_profile('base = "microcontroller"'), [("*", "npu")])
    points = npu.sram_sweep(model)
    assert [point["sram_kib"] for point in points] == [32, 64, 128, 256, 384, 512, 1024, 2048, 4096]
    assert "smallest tile needs" in points[0]["refusal"]
    assert all(point["sram_peak_bytes"] <= point["sram_kib"] << 10 for point in points[1:])
    assert points[4] == {"sram_kib": 384, **npu.figures(model)}


def test_a_model_with_nothing_on_an_npu(cli):
    assert npu.figures(classifier()) is npu.timeline(classifier()) is None
    assert npu.trace_events(classifier()) == []
    assert "--device" in cli.error("inspect small.pocket --npu-listing")
    assert "--device" in cli.error("bench small.pocket --sram-sweep")
