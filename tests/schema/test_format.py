from dataclasses import replace

import numpy as np
import pytest

from pocketgraph.schema import container, ops, reader, writer
from pocketgraph.schema.builder import Builder
from pocketgraph.schema.errors import Error
from pocketgraph.schema.model import Model, Partition, Placement, Plan
from pocketgraph.schema.types import Rounding
from tests import small_models
from tests.schema.damage import with_checksum
from tests.small_models import classifier, floats


@pytest.mark.parametrize("make", small_models.ALL)
def test_a_model_comes_back_as_it_was_written(make):
    model = replace(make(), rounding=Rounding.FIXED, metadata={"by": "é"})
    content = writer.serialize(model)
    read = reader.parse(content)
    for field in "rounding", "preprocessing", "labels", "metadata":
        assert getattr(read, field) == getattr(model, field)
    for ours, theirs in zip(read.entries, model.entries, strict=True):
        assert repr(ours.graph) == repr(theirs.graph)
        assert vars(ours) | {"graph": None} == vars(theirs) | {"graph": None}
        for a, b in zip(ours.graph.constants(), theirs.graph.constants(), strict=True):
            np.testing.assert_array_equal(a.real, b.real)
    assert writer.serialize(read) == content


def test_a_plan_and_its_blob_are_kept():
    entry = small_models.quantized_dense().entry()
    plan = Plan(
        (Placement("cpu", "float"), Placement("npu", "fast"), Placement("cpu", "float again")),
        (Partition("cpu", (0,)), Partition("npu", (1,), 7, b"\0stream"), Partition("cpu", (2,))),
    )
    assert reader.parse(writer.serialize(Model((replace(entry, plan=plan),)))).entry().plan == plan


def test_weights_are_stored_once_and_mapped_in_place(tmp_path):
    b, weight = Builder(), floats(0, 64, 64)
    x = b(ops.Linear(), b(ops.Linear(), b.input("x", (1, 64)), b.constant(weight)), b.constant(weight.copy()))
    writer.save(Model.of(b.graph(x)), tmp_path / "m.pocket")
    assert (tmp_path / "m.pocket").stat().st_size < 1.1 * weight.nbytes
    for value in reader.load(tmp_path / "m.pocket").graph.constants():
        assert value.data.ctypes.data % 64 == 0
        assert not value.data.flags.owndata
        assert not value.data.flags.writeable


def test_any_changed_byte_and_any_cut_is_noticed():
    content = writer.serialize(small_models.quantized_dense())
    for i in range(len(content)):
        for damaged in content[:i], content[:i] + bytes([content[i] ^ 1 << i % 8]) + content[i + 1 :]:
            with pytest.raises(Error, match=r"damaged|cut short"):
                reader.parse(damaged)


def test_a_newer_format_says_to_upgrade(monkeypatch):
    monkeypatch.setattr(writer, "FORMAT_VERSION", container.FORMAT_VERSION + 1)
    with pytest.raises(Error, match=r"version 2.*newer pocketgraph; upgrade"):
        reader.parse(writer.serialize(classifier()))


def test_an_unknown_op_is_named():
    content = writer.serialize(classifier()).replace(b"\6\0\0\0linear", b"\6\0\0\0lunear")
    with pytest.raises(Error, match='node "head": the op "lunear" is unknown'):
        reader.parse(with_checksum(content))


def test_errors_name_the_file(tmp_path):
    (tmp_path / "empty.pocket").touch()
    for name, cause in ("empty.pocket", "not a .pocket file"), ("absent.pocket", "No such file"), ("", "directory"):
        with pytest.raises(Error, match=f'{tmp_path / name}".*{cause}'):
            reader.load(tmp_path / name)


@pytest.mark.parametrize(
    ("variable", "limit", "make"),
    [
        ("FILE_BYTES", 100, classifier),
        ("NODES", 3, classifier),
        ("RANK", 3, classifier),
        ("TENSOR_BYTES", 4000, classifier),
        ("NESTING", 1, small_models.collatz),
    ],
)
def test_a_model_past_a_limit_is_refused_with_the_way_to_raise_it(tmp_path, monkeypatch, variable, limit, make):
    writer.save(make(), tmp_path / "m.pocket")
    monkeypatch.setenv(f"POCKETGRAPH_MAX_{variable}", str(limit))
    with pytest.raises(Error, match=f"over the limit of {limit:,}; if that is meant, raise POCKETGRAPH_MAX_{variable}"):
        reader.load(tmp_path / "m.pocket")
