import json
from pathlib import Path

import pytest

from pocketgraph.schema import ops, writer
from pocketgraph.schema.builder import Builder
from pocketgraph.schema.model import Model
from pocketgraph.tools import timing
from tests import small_models
from tests.hub_models import save_chat_model
from tests.support import need


@pytest.fixture(autouse=True)
def short_turns(monkeypatch):
    monkeypatch.setattr(timing, "_TURN_SECONDS", 0)


@pytest.mark.parametrize("make", small_models.ALL)
def test_every_kind_of_model_can_be_inspected_and_timed(cli, make):
    writer.save(model := make(), "m.pocket")
    described = cli("inspect m.pocket --json").json
    assert [node["op"] for node in described["nodes"]] == [node.op.name for node in model.graph.walk()]
    assert all(node["name"] and node["dtype"] and node["delegate"] and node["reason"] for node in described["nodes"])
    assert described["arena_bytes"] >= 0
    assert model.entry().output_names[0] in cli("inspect m.pocket").out
    assert "median" in cli("bench m.pocket --per-layer").out


def test_work_and_weights_are_counted(cli):
    described = cli("inspect small.pocket --json").json
    assert described["macs"] == 64 * 8 * 27 + 64 * 16 * 72 + 4 * 16
    assert described["weight_bytes"] == 4 * (8 * 28 + 16 * 73 + 4 * 17)


def test_a_model_on_the_npu_shows_its_figures_beside_their_bounds(cli):
    cli("convert model.py --quantize int8 --calibration samples.npy --device microcontroller")
    npu = cli("inspect model.pocket --json").json["npu"]
    assert npu["cycles"] >= npu["cycles_bound"] > 0
    assert npu["dram_bytes"] >= npu["dram_bound_bytes"] > 0
    assert 0 < npu["sram_peak_bytes"] <= 384 << 10
    assert "simulated" in cli("inspect model.pocket").out
    assert "conv" in cli("inspect model.pocket --npu-listing").out.lower()
    assert "simulated cycles" in cli("bench model.pocket --sram-sweep").out


def test_a_trace_has_a_track_for_each_processor(cli):
    cli("convert model.py --quantize int8 --calibration samples.npy --device microcontroller")
    cli("bench model.pocket --delegate npu,cpu --trace trace.json")
    events = json.loads(Path("trace.json").read_text())["traceEvents"]
    tracks = {(e["pid"], e["tid"]): e["args"]["name"] for e in events if e["name"] == "thread_name"}
    assert {"cpu", "npu"} < {tracks[e["pid"], e["tid"]] for e in events if e["ph"] == "X"}


def test_bench_races_other_runtimes(cli):
    need("ai_edge_litert")
    cli("convert small.pocket --to tflite --channels-last")
    result = cli("bench small.pocket --against small.tflite --per-layer --threads 1 --json").json
    assert [row["runtime"].split()[0] for row in result["results"]] == ["pocketgraph", "LiteRT"]
    assert result["results"][1]["our_speed"] > 0
    assert {"conv0", "conv1", "head"} <= {layer["name"] for layer in result["layers"]}


def test_bench_gives_npu_figures_without_a_stored_plan(cli):
    cli("convert model.py --quantize int8 --calibration samples.npy")
    figures = cli("bench model.pocket --delegate npu,cpu --json").json["npu"]
    assert figures["cycles"] >= figures["cycles_bound"] > 0


def test_a_long_name_is_shortened_in_a_table_but_not_in_json(cli):
    b, name = Builder(), "first/" + "fused;" * 40 + "last"
    with b.named(name):
        writer.save(Model.of(b.graph(b(ops.RELU, b.input("x", (2,))))), "long.pocket")
    row = cli("inspect long.pocket").out.splitlines()[-1].split()[0]
    assert (row[:6], row[-4:], len(row)) == ("first/", "last", 64)
    assert cli("inspect long.pocket --json").json["nodes"][0]["name"] == name


def test_a_folder_of_weights_is_as_large_as_its_weights(cli, tmp_path):
    save_chat_model(tmp_path / "chat")
    assert cli("inspect chat --json").json["size_bytes"] == (tmp_path / "chat/model.safetensors").stat().st_size
