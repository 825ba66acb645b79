"""What pocketgraph.h says of each function, through the shared library."""

import ctypes as c
import itertools
import os
from dataclasses import replace

import numpy as np
import pytest

import pocketgraph as pg
from pocketgraph.delegates.cpu import program, usable_kernel_sets
from pocketgraph.schema.types import DType, Quantization
from tests import small_models
from tests.library import models
from tests.library.binding import (
    TYPES,
    Attachment,
    CTensor,
    EntryInfo,
    Failure,
    IsCancelled,
    ModelInfo,
    SessionOptions,
    TensorInfo,
    tensors,
)
from tests.small_models import floats
from tests.support import run_reference

IMAGE = floats(0, 1, 3, 8, 8)
STEP = np.float32([1, 2])


@pytest.fixture
def opened(library, saved):
    return lambda model, **options: library.model(bytes(saved(model)), **options)


def assert_classifies(library, model):
    (expected,) = run_reference(small_models.classifier(), IMAGE)
    np.testing.assert_allclose(library.run(library.session(model), IMAGE), expected, atol=1e-5)


def test_the_version_is_the_packages(library):
    assert library.functions.pg_version().decode() == pg.__version__


@pytest.mark.parametrize("offset", [0, 1, 4, 4099])
def test_a_part_of_a_file_opens_by_its_descriptor(library, tmp_path, offset):
    content = program.serialize(small_models.classifier())
    (tmp_path / "app.apk").write_bytes(bytes(offset) + content + b"more assets")
    with open(tmp_path / "app.apk", "rb") as file:
        model = library.model(file.fileno(), offset, len(content), how="model_open_descriptor")
        for start, length in (-1, len(content)), (offset, len(content) + 12), (offset, 2**63 - 1):
            with pytest.raises(Failure, match="BAD_ARGUMENT"):
                library.model(file.fileno(), start, length, how="model_open_descriptor")
    (tmp_path / "app.apk").unlink()
    assert_classifies(library, model)


@pytest.mark.parametrize("offset", [0, 1, 4])
def test_memory_opens_at_any_address_and_stays_as_it_is(library, offset):
    content = program.serialize(small_models.classifier())
    memory = np.frombuffer(bytearray(bytes(offset) + content), np.uint8)[offset:]
    assert_classifies(library, library.model(memory.ctypes.data, len(content), how="model_open_memory"))
    library.close()
    assert memory.tobytes() == content


def test_what_cannot_be_opened_has_its_status(library, saved, tmp_path):
    path = saved(small_models.classifier())
    content = path.read_bytes()
    os.mkfifo(tmp_path / "pipe")
    for unreadable in tmp_path / "absent", tmp_path, tmp_path / "pipe":
        with pytest.raises(Failure, match=f"CANNOT_READ.*{unreadable.name}"):
            library.model(bytes(unreadable))
    with pytest.raises(Failure, match="CANNOT_READ"):
        library.model(-1, 0, 100, how="model_open_descriptor")
    for damaged in b"", content[:-1], content[:-1] + bytes([content[-1] ^ 1]):
        path.write_bytes(damaged)
        with pytest.raises(Failure, match="BAD_FILE"):
            library.model(bytes(path))
    assert_classifies(library, library.model(bytes(path), skip_checksum=True))


def test_labels_and_attachments(library, opened):
    files = {"語彙.txt": b"a\0b", "empty": b""}
    model = opened(replace(small_models.classifier(), attachments=files))
    info = library.info(ModelInfo, "describe", model)
    assert [label.decode() for label in info.labels[: info.label_count]] == ["ant", "bee", "猫", "dog"]
    assert (info.attachment_count, info.planned_for) == (2, b"")
    *found, past_the_end = (library.info(Attachment, "attachment", model, i) for i in range(3))
    assert {each.name.decode(): c.string_at(each.data, each.bytes) for each in found} == files
    assert past_the_end is None


def test_entries_and_their_tensors(library, opened):
    model = opened(small_models.counter())
    *entries, past_the_end = (library.info(EntryInfo, "entry", model, i) for i in range(3))
    assert [(e.name, e.input_count, e.output_count) for e in entries] == [(b"add", 1, 1), (b"read", 0, 1)]
    assert past_the_end is library.info(TensorInfo, "input", model, 0, 1) is None
    assert library.info(TensorInfo, "output", model, 1, 0).name == b"twice"

    ids = library.info(TensorInfo, "input", opened(small_models.embedder()), 0, 0)
    assert (ids.name, TYPES[ids.type], ids.rank, ids.scale) == (b"ids", "int64", 2, 0)
    assert (ids.shape[:2], ids.size_names[:2]) == ([1, -1], [None, b"tokens"])
    assert (ids.least[:2], ids.most[:2]) == ([1, 1], [1, 32])

    quantized = opened(models.identity((2,), quantization=Quantization(DType.UINT8, 0.25, 7)))
    output = library.info(TensorInfo, "output", quantized, 0, 0)
    assert (TYPES[output.type], output.scale, output.zero_point) == ("uint8", 0.25, 7)


def test_each_session_has_its_own_state(library, opened):
    model = opened(small_models.counter())
    first, second = library.session(model), library.session(model)
    assert [library.run(first, STEP).tolist() for _ in range(2)] == [[11, 22], [12, 24]]
    assert library.run(first, entry=1).tolist() == [24, 48]
    assert library.run(second, entry=1).tolist() == [20, 40]
    library.functions.pg_session_reset(first)
    assert library.run(first, STEP).tolist() == [11, 22]


def test_more_sizes_than_are_kept(library, opened):
    source = models.convolutions()
    session = library.session(opened(source))
    sizes = list(itertools.product(range(4, 13), repeat=2))
    for height, width in [*sizes, *sizes[:3]]:
        image = floats(height, 1, height, width, 16)
        np.testing.assert_allclose(library.run(session, image), run_reference(source, image)[0], atol=1e-4)


def test_a_loop_is_cancelled_and_the_session_goes_on(library, opened):
    questions = itertools.count()
    is_cancelled = IsCancelled(lambda context: context == 5 and next(questions) == 40)
    session = library.session(opened(small_models.collatz()), is_cancelled=is_cancelled, context=5)
    with pytest.raises(Failure, match="CANCELLED"):
        library.run(session, np.array(27, np.int32))
    assert library.run(session, np.array(27, np.int32)) == 111


def test_a_cancelled_run_leaves_the_state(library, opened):
    answers = [True]
    is_cancelled = IsCancelled(lambda _: answers[-1])
    session = library.session(opened(small_models.counter()), is_cancelled=is_cancelled)
    with pytest.raises(Failure, match="CANCELLED"):
        library.run(session, STEP)
    answers.append(False)
    assert library.run(session, STEP).tolist() == [11, 22]


def test_limits_and_bad_data(library, opened):
    with pytest.raises(Failure, match="OVER_LIMIT"):
        library.run(library.session(opened(small_models.collatz(), max_loop_trips=110)), np.array(27, np.int32))
    assert library.run(library.session(opened(small_models.collatz(), max_loop_trips=111)), np.array(27, np.int32))
    session = library.session(opened(models.convolutions(), max_tensor_bytes=50_000))
    assert library.run(session, floats(0, 1, 8, 8, 16)).any()
    with pytest.raises(Failure, match="OVER_LIMIT"):
        library.run(session, floats(0, 1, 40, 40, 16))
    with pytest.raises(Failure, match="BAD_DATA"):
        library.run(library.session(opened(small_models.embedder())), np.array([[10]]))


def misalign(tensor):
    tensor.data += 1


MISTAKES = {
    "small input": lambda given, wanted: setattr(given, "bytes", 7),
    "small output": lambda given, wanted: setattr(wanted, "bytes", 7),
    "misaligned input": lambda given, wanted: misalign(given),
    "misaligned output": lambda given, wanted: misalign(wanted),
    "no input": lambda given, wanted: setattr(given, "data", None),
    "no output": lambda given, wanted: setattr(wanted, "data", None),
    "overlap": lambda given, wanted: setattr(wanted, "data", given.data + 4),
    "type": lambda given, wanted: setattr(given, "type", TYPES.index("int32")),
    "no type": lambda given, wanted: setattr(given, "type", 99),
    "rank": lambda given, wanted: setattr(given, "rank", 0),
    "negative rank": lambda given, wanted: setattr(given, "rank", -1),
    "huge rank": lambda given, wanted: setattr(given, "rank", 1000),
    "shape": lambda given, wanted: given.shape.__setitem__(0, 1),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_bad_tensor_is_named_and_nothing_is_written(library, opened, mistake):
    session = library.session(opened(small_models.counter()))
    assert library.run(session, STEP).tolist() == [11, 22]
    memory = np.ones(8, np.float32)
    inputs, outputs = tensors([memory[:2]]), tensors([memory[4:6]])
    MISTAKES[mistake](inputs[0], outputs[0])
    with pytest.raises(Failure, match=r'BAD_ARGUMENT.*"(x|sum)"'):
        library.call("session_run", session, 0, inputs, 1, outputs, 1)
    assert (memory == 1).all()
    assert library.run(session, STEP).tolist() == [12, 24]


def test_an_output_may_have_room_to_spare(library, opened):
    room = np.zeros((2, 3), np.float32)
    outputs = tensors([room])
    library.call("session_run", library.session(opened(small_models.counter())), 0, tensors([STEP]), 1, outputs, 1)
    assert (outputs[0].rank, outputs[0].shape[0], outputs[0].bytes) == (1, 2, 24)
    assert room.ravel().tolist() == [11, 22, 0, 0, 0, 0]


def test_wrong_counts_sizes_and_pointers_are_refused(library, opened):
    model = opened(small_models.embedder())
    session, ids, output = library.session(model), np.zeros((1, 33), np.int64), c.byref(CTensor())
    three = tensors([ids[:, :3]])
    for name, *arguments in [
        ("session_prepare", session, 0, tensors([ids]), 1, output, 1),
        ("session_prepare", session, 1, three, 1, output, 1),
        ("session_prepare", session, 0, three, 0, output, 1),
        ("session_prepare", session, 0, three, 1, output, 0),
        ("session_prepare", session, 0, None, 1, output, 1),
        ("session_run", session, 0, three, 1, None, 1),
        ("session_run", None, 0, three, 1, output, 1),
        ("session_open", None, None, c.byref(c.c_void_p())),
        ("session_open", model, None, None),
        ("session_open", model, c.byref(SessionOptions(threads=2)), c.byref(c.c_void_p())),
        ("model_open", None, None, c.byref(c.c_void_p())),
        ("model_find_entry", model, b"other", c.byref(c.c_size_t())),
        ("model_preprocess", model, 0, 0, None, output),
    ]:
        with pytest.raises(Failure, match=r"BAD_ARGUMENT: ."):
            library.call(name, *arguments)
    assert library.functions.pg_model_open(None, None, None, None) == 1
    library.functions.pg_session_close(None)
    library.functions.pg_model_close(None)


def test_session_options(library, opened):
    model, name_of = opened(small_models.counter()), library.functions.pg_session_kernel_set
    assert name_of(library.session(model)).decode() == usable_kernel_sets()[-1]
    assert name_of(library.session(model, kernel_set=b"portable")) == b"portable"
    for options in {"threads": -1}, {"threads": 257}, {"kernel_set": b"mmx"}:
        with pytest.raises(Failure, match="BAD_ARGUMENT"):
            library.session(model, **options)
