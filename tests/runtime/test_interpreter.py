import multiprocessing
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import pocketgraph as pg
from pocketgraph.delegates.cpu import program
from pocketgraph.schema import dims, ops, writer
from pocketgraph.schema.builder import Builder
from pocketgraph.schema.graph import constant
from pocketgraph.schema.model import Entry, Model
from pocketgraph.schema.types import DType
from tests.small_models import classifier, collatz, counter, embedder, floats, quantized_dense
from tests.support import run_reference

ENGINES = {
    "stored program": (program.serialize, ["cpu"]),
    "older file": (writer.serialize, ["cpu"]),
    "partitions": (program.serialize, ["cpu", "reference"]),
    "reference": (program.serialize, ["reference"]),
}


@pytest.fixture(params=ENGINES)
def load(request):
    serialize, delegates = ENGINES[request.param]
    return lambda model, **options: pg.Interpreter(serialize(model), delegates, **options)


def test_it_describes_its_model(load):
    interpreter = load(classifier(dims.symbol("batch")))
    assert [(x.name, x.shape, x.dtype) for x in interpreter.inputs] == [("image", ("batch", 3, 8, 8), np.float32)]
    assert [(x.name, x.shape) for x in interpreter.outputs] == [("scores", ("batch", 4))]
    assert interpreter.labels == ["ant", "bee", "猫", "dog"]


def test_an_input_may_be_laid_out_in_any_way(load):
    interpreter, x = load(classifier()), floats(0, 1, 3, 8, 8)
    expected = interpreter.run(x)["scores"]
    unaligned = np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1).reshape(x.shape)
    strided = np.repeat(x, 2, axis=3)[..., ::2]
    for same in {"image": x}, np.asfortranarray(x), strided, unaligned, x.astype(">f8"), x.tolist():
        np.testing.assert_array_equal(interpreter.run(same)["scores"], expected)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ([floats(0, 1, 8, 8, 3)], r'"image" has shape \(1, 8, 8, 3\).*transpose it. --channels-last'),
        ([floats(0, 3, 8, 8)], "add the batch axis"),
        ([floats(0, 3, 3, 8, 8)], "--input-shape"),
        ([np.zeros((1, 3, 8, 8), np.uint8)], '"image" is uint8, but the model takes float32'),
        ([np.full((1, 3, 8, 8), 1e300)], "too large for float32"),
        ([{"picture": 0}], 'no input "picture"; its inputs are "image"'),
        ([], "takes 1 input"),
        (["photo.jpg"], '"image"'),
    ],
)
def test_a_wrong_input_is_named_with_the_way_out(inputs, message):
    with pytest.raises(pg.Error, match=message):
        pg.Interpreter(classifier()).run(*inputs)


def test_outputs_keep_their_order_and_belong_to_the_caller(load):
    b = Builder()
    x = b.input("x", (2,))
    doubled = b(ops.ADD, x, x)
    interpreter = load(Model.of(b.graph(doubled, x, b.constant(np.float32(7)), doubled), ("z", "y", "c", "again")))
    given = np.float32([1, 2])
    first = interpreter.run(given)
    first["z"][:] = first["y"][:] = first["c"][...] = -1
    second = interpreter.run(given + 1)
    assert [(name, y.tolist()) for name, y in second.items()] == [
        ("z", [4, 6]),
        ("y", [2, 3]),
        ("c", 7),
        ("again", [4, 6]),
    ]
    assert (first["again"].tolist(), given.tolist()) == ([2, 4], [1, 2])


def test_state_lasts_across_entries_until_reset(load):
    interpreter, other = load(counter()), load(counter())
    interpreter.run([1, 2])["sum"][:] = 0
    assert interpreter.run([1, 2])["sum"].tolist() == [12, 24]
    with pytest.raises(pg.Error):
        interpreter.run([1, 2, 3])
    assert interpreter.run(entry="read")["twice"].tolist() == [24, 48]
    interpreter.reset()
    assert interpreter.run(entry="read")["twice"].tolist() == other.run(entry="read")["twice"].tolist() == [20, 40]
    with pytest.raises(pg.Error, match='no entry point "write"; choose from "add", "read"'):
        interpreter.run(entry="write")


@pytest.mark.parametrize("order", [("sum", "last"), ("last", "sum")])
def test_states_are_renewed_together_or_not_at_all(load, order):
    b = Builder()
    x, total, last = (b.input(name, (1,), DType.INT32) for name in ("x", "sum", "last"))
    new = {"sum": b(ops.ADD, total, x), "last": b(ops.Binary(ops.BinaryKind.FLOOR_DIV), total, x)}
    graph = b.graph(b(ops.ADD, total, last), *map(new.get, order))
    states = {"last": constant(np.int32([1])), "sum": constant(np.int32([100]))}
    interpreter = load(Model((Entry("main", graph, ("x",), ("both",), ("sum", "last"), order),), states))
    results = [interpreter.run([2])["both"] for _ in range(3)]
    with pytest.raises(pg.Error, match="zero"):
        interpreter.run([0])
    results += [interpreter.run([2])["both"] for _ in range(2)]
    assert np.concatenate(results).tolist() == [100 + 1, 102 + 50, 104 + 51, 106 + 52, 108 + 53]


def test_a_loop_runs_as_often_as_its_data_says_up_to_a_limit(load, monkeypatch):
    interpreter = load(collatz())
    assert [interpreter.run(n)["steps"] for n in (1, 6, 27)] == [0, 8, 111]
    monkeypatch.setenv("POCKETGRAPH_MAX_LOOP_TRIPS", "200")
    with pytest.raises(pg.Error, match=r"while.*POCKETGRAPH_MAX_LOOP_TRIPS"):
        load(collatz()).run(0)


def test_sizes_may_change_from_call_to_call_within_their_bounds(load):
    interpreter = load(embedder())
    table = (np.arange(80).reshape(10, 8) % 15 - 7) * np.repeat(np.arange(1, 21).reshape(10, 2) / 8, 4, axis=1)
    for length in 3, 32, 1, 3:
        ids = np.arange(length)[None] * 7 % 10
        np.testing.assert_allclose(interpreter.run(ids)["mean"], table[ids].mean(1), rtol=1e-6, atol=1e-6)
    with pytest.raises(pg.Error, match='"ids" has tokens = 33, but the model takes 1 to 32'):
        interpreter.run(np.zeros((1, 33), np.int64))


@pytest.mark.parametrize("index", [10, -11, 2**40])
def test_an_index_out_of_range_is_an_error(load, index):
    with pytest.raises(pg.Error, match=r'(?=.*"ids").*out of range for an axis of 10'):
        load(embedder()).run([[0, index]])


def test_nan_into_a_quantized_input_is_an_error(load):
    interpreter = load(quantized_dense())
    with pytest.raises(pg.Error, match='"x" holds NaN'):
        interpreter.run([[1, np.nan]])
    assert interpreter.run([[1, 0.5]])["y"].tolist() == [[2, 1]]


def test_integers_that_do_not_fit_are_refused():
    with pytest.raises(pg.Error, match="int32 cannot"):
        pg.Interpreter(collatz()).run(np.int64(2**40))
    with pytest.raises(pg.Error, match="takes int32"):
        pg.Interpreter(collatz()).run(6.5)


def test_calls_from_several_threads_each_get_their_own_result(load):
    model = classifier(dims.symbol("batch"))
    inputs = [floats(seed, 1 + seed % 5, 3, 8, 8) for seed in range(60)]
    shared = load(model, threads=2)
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda x: (shared if x[0, 0, 0, 0] > -1 else load(model)).run(x), inputs))
    for x, result in zip(inputs, results, strict=True):
        np.testing.assert_allclose(result["scores"], run_reference(model, x)[0], rtol=1e-4, atol=1e-5)


def test_async_calls_run_in_order_on_copies_of_their_inputs(load):
    interpreter, x, futures = load(counter()), np.zeros(2, np.float32), []
    for number in range(1, 6):
        x[:] = number
        futures.append(interpreter.run_async(x))
    assert [future.result(60)["sum"][0] for future in futures] == [11, 13, 16, 20, 25]
    with pytest.raises(pg.Error, match="shape"):
        interpreter.run_async([1, 2, 3]).result(60)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_forked_child_can_go_on_even_if_a_call_was_under_way(load):
    interpreter, x = load(classifier(8), threads=2), floats(0, 8, 3, 8, 8)
    expected = interpreter.run_async(x).result(60)["scores"]

    def child():
        sys.exit(0 if np.array_equal(interpreter.run_async(x).result(60)["scores"], expected) else 1)

    with interpreter._lock:
        (process := multiprocessing.get_context("fork").Process(target=child, daemon=True)).start()
    process.join(90)
    assert process.exitcode == 0


def test_a_file_that_is_saved_over_does_not_disturb_its_reader(tmp_path):
    path, x = tmp_path / "m.pocket", floats(0, 1, 3, 8, 8)
    writer.save(classifier(), path)
    interpreter = pg.Interpreter(path, ["reference"])
    writer.save(replace(counter(), labels=()), path)
    np.testing.assert_array_equal(interpreter.run(x)["scores"], run_reference(classifier(), x)[0])


def test_an_empty_tensor_runs(load):
    b = Builder()
    x = b.input("x", (dims.symbol("n", 0), 2), DType.FLOAT32)
    result = load(Model.of(b.graph(b(ops.Reduce(ops.ReduceKind.SUM, (0,)), b(ops.RELU, x))))).run(np.zeros((0, 2)))
    assert result["output"].tolist() == [0, 0]


def test_running_imports_only_numpy_flatbuffers_and_the_run_time_half(tmp_path):
    writer.save(classifier(), tmp_path / "m.pocket")
    script = """if True:
        import sys
        before = set(sys.modules)
        import numpy, pocketgraph
        pocketgraph.Interpreter(sys.argv[1]).run(numpy.zeros((1, 3, 8, 8)))
        print(*(name for name in sys.modules.keys() - before if getattr(sys.modules[name], "__file__", None)))
    """
    names = subprocess.check_output([sys.executable, "-c", script, tmp_path / "m.pocket"], text=True).split()
    outside = {name.partition(".")[0] for name in names if not name.startswith("_sysconfigdata")}
    assert outside - sys.stdlib_module_names == {"numpy", "flatbuffers", "pocketgraph"}
    ours = {name.split(".")[1] for name in names if name.startswith("pocketgraph.")}
    assert ours == {"schema", "devices", "runtime", "delegates"}
    assert "pocketgraph.delegates.cpu._native" in names
