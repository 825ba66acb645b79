import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

import pocketgraph as pg
from tests.converter.eager.twins import normal
from tests.support import need

EXAMPLES = Path(__file__).resolve().parents[3] / "examples"


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module


def test_digits_reach_97_percent_and_int8_stays_within_a_point(example, tmp_path):
    need("sklearn")
    in_float, in_int8 = example("digits").main(tmp_path / "digits.pocket")
    assert in_float >= 0.97
    assert in_int8 >= in_float - 0.01


def test_the_countdown_loops_as_long_as_it_needs(example, tmp_path, capsys):
    example("countdown").main(tmp_path / "countdown.pocket")
    expected = [f"from {n}: {list(range(n, -1, -1))} in {n + 1} steps" for n in (2, 5, 9)]
    assert capsys.readouterr().out.splitlines() == expected


def test_the_fine_tuning_file_learns_without_the_converter(example, tmp_path, monkeypatch):
    need("sklearn")
    monkeypatch.setattr(example("digits"), "EPOCHS", 1)
    example("finetune").build(path := tmp_path / "personal.pocket")
    script = "import sys; sys.modules['pocketgraph.converter'] = None; import finetune; finetune.learn(sys.argv[1])"
    printed = subprocess.check_output([sys.executable, "-c", script, path], cwd=EXAMPLES, text=True)
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", printed)]
    assert losses[-1] < losses[0] / 2
    assert float(re.search(r"after: (\S+)%", printed)[1]) > 90


def test_mobilenet_converts_with_no_transpose_inside(example):
    model, image = example("mobilenet_v2").model, normal(1, 3, 32, 32)
    converted = pg.convert(model, (image,))
    assert sum(parameter.numel() for parameter in model.parameters()) == 3_504_872
    assert "transpose" not in [node.op.name for node in converted._model.graph.nodes[1:]]
    assert converted.sqnr > 80


def test_a_hub_out_of_reach_is_one_line(monkeypatch):
    def refuse(*arguments):
        raise ConnectionError

    hub = need("huggingface_hub")
    monkeypatch.setattr(hub, "try_to_load_from_cache", lambda *arguments: None)
    monkeypatch.setattr(hub, "hf_hub_download", refuse)
    with pytest.raises(pg.Error, match=r"cannot fetch timm/resnet18\S+ from Hugging Face .*check the network$"):
        pg.convert(EXAMPLES / "resnet18.py")
