"""`--arithmetic fp16`: the file states it, and the conversion measures it on any machine."""

import numpy as np
import pytest

import pocketgraph as pg
from pocketgraph import nn
from pocketgraph.converter.check.findings import Damage
from pocketgraph.delegates.cpu import library
from pocketgraph.schema.errors import BudgetError

HALVES = "--quantize fp16 --arithmetic fp16"
SCRIPT = """\
import numpy as np
import pocketgraph as pg
from pocketgraph import nn

pg.manual_seed(0)
model = nn.Sequential(nn.Linear(64, 96), nn.ReLU(), nn.Linear(96, 32)).eval()
example_inputs = (np.random.default_rng(0).standard_normal((8, 64), np.float32),)
"""


@pytest.fixture(autouse=True)
def script(cli, tmp_path):
    (tmp_path / "wide.py").write_text(SCRIPT)


def test_the_file_states_it_and_keeps_the_measured_loss(cli):
    summary = cli(f"convert wide.py {HALVES} --json").json
    assert summary["arithmetic"] == "fp16"
    assert 50 < summary["arithmetic_sqnr_db"] < summary["sqnr_db"] - 6
    figure = f"{summary['arithmetic_sqnr_db']:.1f} dB in fp16 arithmetic"
    for text in cli(f"convert wide.py {HALVES}").out, cli("inspect wide.pocket").out:
        assert "fp16 on Arm cores that have it, and fp32 on other processors" in text
        assert figure in text


def test_without_the_flag_nothing_changes(cli):
    summary = cli("convert wide.py --quantize fp16 --json").json
    assert (summary["arithmetic"], summary["arithmetic_sqnr_db"]) == ("fp32", None)
    assert "arithmetic" not in cli("inspect wide.pocket").out


def test_only_a_processor_that_has_it_gives_other_numbers(cli):
    cli("convert wide.py --quantize fp16 -o plain.pocket")
    cli(f"convert wide.py {HALVES}")
    x = np.random.default_rng(1).standard_normal((8, 64), np.float32)
    (plain,), (halves,) = (pg.Interpreter(f"{name}.pocket").run(x).values() for name in ("plain", "wide"))
    assert np.array_equal(plain, halves) == (library.host_kernel_set() not in ("dotprod", "i8mm"))


def test_converting_again_keeps_the_choice_unless_told_otherwise(cli):
    cli(f"convert wide.py {HALVES}")
    assert cli("convert wide.pocket -o again.pocket --json").json["arithmetic"] == "fp16"
    cli("convert wide.pocket -o again.pocket --arithmetic fp32")
    assert "arithmetic" not in cli("inspect again.pocket").out


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ("--arithmetic fp16", "give --quantize fp16"),
        ("--arithmetic fp16 --quantize int8", "give --quantize fp16"),
        (f"{HALVES} --to c", "--to c cannot state"),
        ("--quantize fp16 --arithmetic fp16-everywhere", "choose from fp32, fp16"),
    ],
)
def test_refusals(cli, flags, advice):
    assert advice in cli.error(f"convert wide.py {flags}")


def test_a_float16_file_can_be_given_it_and_an_int8_one_cannot(cli):
    cli("convert wide.py --quantize fp16 -o halves.pocket")
    assert cli(f"convert halves.pocket {HALVES} -o out.pocket --json").json["arithmetic_sqnr_db"] < 80
    np.save("rows.npy", np.random.default_rng(0).standard_normal((4, 8, 64), np.float32))
    cli("convert wide.py --quantize int8 --calibration rows.npy -o int8.pocket")
    assert "needs its float source" in cli.error(f"convert int8.pocket {HALVES} -o out.pocket")


def cancelling():
    """Its weights are exact in float16. Its result is the small difference of large inputs, which halves lose."""
    layer = nn.Linear(64, 32, bias=False).eval()
    signs = np.random.default_rng(0).choice([-1, 1], (32, 32))
    layer.load_state_dict({"weight": pg.tensor(np.hstack([signs, -signs]).astype(np.float32))})
    return layer, (np.random.default_rng(1).normal(300, 1, (8, 64)).astype(np.float32),)


def test_a_large_loss_is_warned_of():
    with pytest.warns(Damage, match="with --arithmetic fp16 the result keeps only .*; leave out --arithmetic"):
        converted = pg.convert(*cancelling(), quantize="fp16", arithmetic="fp16")
    assert converted.sqnr > 60
    assert "with fp16 arithmetic" in repr(converted)


def test_a_budget_holds_for_it_too():
    layer, (x,) = cancelling()
    with pytest.raises(BudgetError, match="--min-sqnr 50 cannot be met: with --arithmetic fp16"):
        pg.convert(layer, (x,), quantize="fp16", arithmetic="fp16", calibration=[x, x[::-1]], min_sqnr=50)
