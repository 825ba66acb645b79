import sys

import numpy as np
import pytest

import pocketgraph as pg
from pocketgraph import nn
from tests.converter.eager.twins import assert_same
from tests.support import need


@pytest.fixture(params=["weights.npz", "weights.safetensors"])
def path(request, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "safetensors", None)  # Termux has no such package.
    return tmp_path / request.param


def test_nested_state_comes_back_as_it_was(path):
    plain = {"epoch": 3, "best": np.float32(0.5), "note": None, 7: ("a", [True, float("inf")])}
    tensors = {"file": pg.arange(6).view(2, 3).t(), "mask": pg.tensor(True), "empty": pg.zeros(0, 2)}
    pg.save({"plain": plain, "model": tensors}, path)
    found = pg.load(path)
    assert (found["plain"], list(found["model"])) == (plain, list(tensors))
    assert_same(found["model"], tensors, 0)


def test_pytorch_and_we_read_each_others_files(torch, tmp_path):
    files, path = need("safetensors.torch"), tmp_path / "weights.safetensors"
    theirs, ours = torch.nn.Linear(3, 2).bfloat16(), nn.Linear(3, 2)
    files.save_file(theirs.state_dict(), path)
    ours.load_state_dict(pg.load(path))
    pg.save(ours.state_dict(), path)
    found = files.load_file(path)
    assert_same([found["weight"], found["bias"]], theirs.float().state_dict(), 0)


def test_every_type_agrees_with_the_safetensors_package(tmp_path):
    files, path = need("safetensors.numpy"), tmp_path / "weights.safetensors"
    kinds = ["bool", "uint8", "int8", "int16", "int32", "int64", "float32", "float64"]
    arrays = {kind: np.arange(3).astype(kind) for kind in kinds} | {"scalar": np.array(2.5), "é": np.zeros((0, 2))}
    files.save_file(arrays, path, metadata={"format": "pt"})
    pg.save(pg.load(path), path)
    for name, array in files.load_file(path).items():
        np.testing.assert_array_equal(array, arrays.pop(name), strict=True)
    assert not arrays


@pytest.mark.parametrize(
    "header",
    [
        "[]",
        '{"w": 1}',
        '{"w": {"dtype": "F32", "shape": [3], "data_offsets": [0, 8]}}',
        '{"w": {"dtype": "F32", "shape": [1], "data_offsets": [4, 8]}}',
        '{"w": {"dtype": "F32", "shape": [2], "data_offsets": [0, 80]}}',
        '{"w": {"dtype": "F8_E4M3", "shape": [8], "data_offsets": [0, 8]}}',
    ],
)
def test_a_header_that_does_not_fit_its_data_is_refused(tmp_path, header):
    (path := tmp_path / "w.safetensors").write_bytes(len(header).to_bytes(8, "little") + header.encode() + bytes(8))
    with pytest.raises(pg.Error, match=r"w\.safetensors.*save"):
        pg.load(path)


def test_a_bad_file_is_one_clear_error(path):
    with pytest.raises(pg.Error, match="cannot read"):
        pg.load(path)
    with pytest.raises(pg.Error, match="state_dict"):
        pg.save(nn.Linear(1, 1), path)
    assert not path.exists()
    pg.save({"w": pg.ones(100)}, path)
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(pg.Error, match="is not a whole"):
        pg.load(path)


def test_a_pickle_is_never_read(tmp_path):
    np.savez(tmp_path / "weights.npz", w=np.array([{}]))
    with pytest.raises(pg.Error, match="of numbers"):
        pg.load(tmp_path / "weights.npz")


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"weight": np.ones((2, 3)), "other": 1}, 'lack "bias" and add "other"'),
        ({"weight": np.ones((2, 3)), "bias": np.ones(1)}, r'"bias" has shape \(1,\), but must have \(2,\)'),
    ],
)
def test_weights_that_do_not_fit_change_nothing(state, message):
    layer = nn.Linear(3, 2)
    with pytest.raises(pg.Error, match=message):
        layer.load_state_dict(state)
    assert layer.weight.max() < 1
