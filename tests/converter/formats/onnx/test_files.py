"""External data, and files that are damaged."""

import os
import random
from contextlib import nullcontext, suppress

import numpy as np
import pytest

import pocketgraph as pg
from pocketgraph.converter.formats.onnx.reader import load
from tests.converter.formats.onnx.damage import damaged, sources
from tests.converter.formats.onnx.support import onnx, parse
from tests.support import run_reference

WEIGHT = np.float32([1, 2, 3])


@pytest.fixture
def folder(tmp_path):
    """The model's folder, with a copy of its data inside it and one outside."""
    (inside := tmp_path / "model").mkdir()
    for place in inside, tmp_path:
        (place / "data.bin").write_bytes(b"skip" + WEIGHT.tobytes())
    return inside


def write(folder, **entries):
    proto = parse("(float[3] x) => (float[3] y) { y = Add(x, w) }")
    tensor = proto.graph.initializer.add(name="w", data_type=1, dims=[3], data_location=onnx.TensorProto.EXTERNAL)
    for key, value in {"offset": "4", **entries}.items():
        tensor.external_data.add(key=key, value=value)
    (path := folder / "model.onnx").write_bytes(proto.SerializeToString())
    return path


def weight_in(path):
    return run_reference(load(path), np.zeros(3, np.float32))[0].tolist()


def test_external_data(folder):
    assert weight_in(write(folder, location="data.bin")) == [1, 2, 3]


def test_a_cache_that_links_the_model_and_its_data_to_one_folder(folder, tmp_path):
    (snapshot := tmp_path / "snapshot").mkdir()
    (snapshot / "linked.onnx").symlink_to(write(folder, location="weights"))
    (snapshot / "weights").symlink_to(folder / "data.bin")
    assert weight_in(snapshot / "linked.onnx") == [1, 2, 3]


@pytest.mark.parametrize("inside", [True, False])
def test_a_cache_that_spreads_its_files_over_the_folders_of_a_store(folder, tmp_path, inside):
    for name in "snapshot", "blobs/aa", "blobs/bb":
        (tmp_path / name).mkdir(parents=True)
    (path := tmp_path / "snapshot/linked.onnx").symlink_to(write(tmp_path / "blobs/aa", location="weights"))
    data = (folder / "data.bin").rename(tmp_path / "blobs/bb/data") if inside else folder / "data.bin"
    (tmp_path / "snapshot/weights").symlink_to(data)
    with nullcontext() if inside else pytest.raises(pg.Error, match="outside the model's folder"):
        assert weight_in(path) == [1, 2, 3]


def test_a_model_that_was_unpacked_inside_a_store_does_not_own_it(tmp_path):
    (inner := tmp_path / "blobs/unpacked/inner").mkdir(parents=True)
    (tmp_path / "blobs/data.bin").write_bytes(bytes(16))
    (inner.parent / "linked.onnx").symlink_to(write(inner, location="weights"))
    (inner.parent / "weights").symlink_to(tmp_path / "blobs/data.bin")
    with pytest.raises(pg.Error, match="outside the model's folder"):
        load(inner.parent / "linked.onnx")


@pytest.mark.parametrize("location", ["../data.bin", "sub/../../data.bin", "ABSOLUTE", "link", "up/data.bin", "a\0b"])
def test_external_data_cannot_leave_the_folder(folder, location):
    (folder / "link").symlink_to(folder.parent / "data.bin")
    (folder / "up").symlink_to(folder.parent)
    with pytest.raises(pg.Error, match="outside the model's folder"):
        load(write(folder, location=location.replace("ABSOLUTE", str(folder.parent / "data.bin"))))


@pytest.mark.parametrize(
    ("entries", "problem"),
    [
        ({"location": "absent.bin"}, "cannot read"),
        ({"location": "loop"}, "cannot read"),
        ({"location": "pipe"}, "not a file"),
        ({"location": "data.bin", "offset": "8"}, "cut short"),
        ({"location": "data.bin", "offset": "-4"}, "its offset"),
        ({"location": "data.bin", "length": "1000000000000"}, "its length"),
    ],
)
def test_external_data_that_cannot_be_read(folder, entries, problem):
    os.mkfifo(folder / "pipe")
    (folder / "loop").symlink_to(folder / "loop")
    with pytest.raises(pg.Error, match=problem):
        load(write(folder, **entries))


@pytest.mark.parametrize(
    ("content", "problem"),
    [(b"", "not a whole ONNX model"), (b"<html>", "not an ONNX model"), (b"version https://git-lfs", "git lfs pull")],
)
def test_other_files(content, problem):
    with pytest.raises(pg.Error, match=problem):
        load(content)


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("{ a = Relu(y) y = Relu(a) }", "depends on itself"),
        ("{ y = Relu(nothing) }", "nothing makes"),
        ("{ y = Relu(x) y = Tanh(x) }", "two nodes make"),
        ("{ y = ConstantOfShape(huge) }", "over the limit"),
        ('{ y = local.F(x) } <domain: "local", opset_import: ["local": 1]> F (a) => (b) { b = local.F(a) }', "levels"),
    ],
)
def test_graphs_that_would_never_end(text, problem):
    with pytest.raises(pg.Error, match=problem):
        load(parse(f"(float[1] x) => (float[1] y) {text}", huge=[1 << 40]).SerializeToString())


def test_a_constant_that_keeps_doubling_is_not_worked_out():
    nodes = " ".join(f"n{i} = Neg(c{i}) c{i + 1} = Concat <axis=0> (c{i}, n{i})" for i in range(40))
    with pytest.raises(pg.Error, match="over the limit"):
        load(parse(f"() => (int8[?] c40) {{ {nodes} }}", c0=np.int8([1])).SerializeToString())


@pytest.mark.parametrize("index", range(len(sources())))
def test_damage_is_refused_or_harmless(index):
    source, generator, loaded = sources()[index], random.Random(index), 0
    for _ in range(150):
        with suppress(pg.Error):
            load(damaged(source, generator))
            loaded += 1
    assert 0 < loaded < 150
