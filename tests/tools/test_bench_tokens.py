import json
import sys
from types import SimpleNamespace

import pytest

import pocketgraph as pg
from pocketgraph.tools import cli
from tests import hub_models


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("decoder")
    hub_models.decoder().save_pretrained(folder)
    with pytest.warns(pg.Notice, match="tokenizer"):
        pg.convert(folder).save(folder / "m.pocket")
    (folder / "m.gguf").write_bytes(b"GGUF")
    return folder / "m.pocket"


def test_a_peer_gets_the_same_work(model, monkeypatch, capsys):
    calls = []

    class Llama:
        def __init__(self, path, n_ctx, n_threads, **options):
            assert (n_ctx, n_threads) == (96, 2)
            self.reset()

        def n_vocab(self):
            return 400

        def reset(self):
            self.depth = 0

        def eval(self, ids):
            calls.append((self.depth, len(ids)))
            self.depth += len(ids)

    monkeypatch.setitem(sys.modules, "llama_cpp", SimpleNamespace(Llama=Llama, __version__="0"))
    assert (
        cli.main(["bench", str(model), "--against", str(model.with_suffix(".gguf")), "--threads", "2", "--json"]) == 0
    )
    rows = json.loads(capsys.readouterr().out)["results"]
    assert [row["test"] for row in rows[::2]] == ["prompt of 96", "decoding at the start", "decoding at depth 60"]
    assert [("our_speed" in row, row["tokens_per_second"] > 0) for row in rows] == [(False, True), (True, True)] * 3
    assert calls[:4] == [(0, 96)] * 4
    assert calls[-36:] == [(depth, 1) for depth in range(60, 96)]


def test_the_table(model, capsys):
    assert cli.main(["bench", str(model), "--against", str(model)]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert "tokens/s" in lines[1]
    assert sum(line.endswith("x") for line in lines) == 3


def test_without_llama_cpp(model, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "llama_cpp", None)
    assert cli.main(["bench", str(model), "--against", str(model.with_suffix(".gguf"))]) == 2
    assert "pip install llama-cpp-python" in capsys.readouterr().err
