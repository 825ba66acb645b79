"""When a whole model runs in the C library, and how Python takes over when it cannot."""

import multiprocessing
import subprocess
import sys
import threading
import zlib
from dataclasses import replace

import numpy as np
import pytest

import pocketgraph as pg
from pocketgraph.delegates.cpu import CpuDelegate, _native, library, program
from pocketgraph.runtime.forks import LOADING
from pocketgraph.schema import dims, ops, reader, writer
from pocketgraph.schema.builder import Builder
from pocketgraph.schema.graph import constant
from pocketgraph.schema.model import Entry, Model
from pocketgraph.schema.types import DType
from tests.small_models import classifier, embedder, floats


def opened(content):
    return _native.open_file(memoryview(content), True, False, library.current_limits())


def test_a_plain_load_and_run_decode_no_graph(tmp_path):
    program.save(embedder(), tmp_path / "m.pocket")
    script = """if True:
        import sys, pocketgraph
        interpreter = pocketgraph.Interpreter(sys.argv[1])
        interpreter.run([[1, 2, 3]])
        print(interpreter.inputs[0].shape[1], interpreter.labels, *sys.modules)
    """
    size, _, *modules = subprocess.check_output(
        [sys.executable, "-c", script, tmp_path / "m.pocket"], text=True
    ).split()
    assert size == "tokens"
    assert not {"pocketgraph.schema.reader", "pocketgraph.schema.ops", "flatbuffers"} & set(modules)


def test_a_program_that_equals_its_graph_adds_a_few_bytes_and_no_weight():
    model = classifier()
    assert 0 <= len(program.serialize(model)) - len(writer.serialize(model)) <= 64


def test_a_file_names_its_node_that_has_no_kernel():
    b = Builder()
    b.name = "widen"
    content = program.serialize(Model.of(b.graph(b(ops.Cast(DType.FLOAT64), b.input("x", (2,))))))
    with pytest.raises(_native.Failure, match=r'cast "widen" cannot run natively.*float64'):
        opened(content)
    assert pg.Interpreter(content).run([1, 2])["output"].dtype == np.float64


@pytest.mark.parametrize("size", [0, 1, 63, 20_000, 20_037, 70_001])
def test_the_checksum_is_zlibs_at_any_length_and_finds_a_changed_bit(size):
    data = np.random.default_rng(size).bytes(size)
    content = bytearray(program.serialize(replace(classifier(), attachments={"notes": data})))
    assert zlib.crc32(content[:-4]).to_bytes(4, "little") == content[-4:]
    opened(bytes(content))
    assert reader.parse(bytes(content)).attachments == {"notes": data}
    content[len(content) // 2] ^= 4
    with pytest.raises(_native.Failure, match="checksum"):
        opened(bytes(content))


def test_state_survives_a_size_that_has_no_kernel():
    """A mean of nothing is left to NumPy, which goes on from the library's state."""
    b = Builder()
    x, total = b.input("x", (dims.symbol("n", 0),)), b.input("total", ())
    new = b(ops.ADD, total, b(ops.Reduce(ops.ReduceKind.SUM, (0,)), x))
    entry = Entry("main", b.graph(new, new), ("x",), ("sum",), ("total",), ("total",))
    interpreter = pg.Interpreter(program.serialize(Model((entry,), {"total": constant(np.float32(100))})))
    assert [interpreter.run(np.float32(x))["sum"] for x in ([1, 2], [], [4])] == [103, 103, 107]


@pytest.mark.parametrize("size", ["n - 3", "(n - 7) // 2 * 5", "7 - n", "-n // 4 + n % 3", "min(n, 5) * n // (n - 20)"])
def test_formulas_mean_what_they_do_in_python(size):
    b, n = Builder(), dims.symbol("n", 1, 12)
    b.input("x", (n,))
    model = Model.of(b.graph(b(ops.Size(eval(size, {"n": n, "min": dims.minimum})))))
    interpreter = pg.Interpreter(program.serialize(model))
    for length in range(1, 13):
        assert interpreter.run(np.zeros(length))["output"] == eval(size, {"n": length})
    assert set(interpreter.placement.values()) == {"cpu"}


def test_a_loop_may_swap_and_turn_what_it_carries():
    b = Builder()
    a, c, count = b.input("a", (2, 2)), b.input("c", (2, 2)), b.input("count", (), DType.INT64)
    types = a.type, c.type, count.type
    condition = b.subgraph(types, lambda a, c, count: [b.compare("greater", count, 0)])
    body = b.subgraph(types, lambda a, c, count: [b.transpose(c, (1, 0)), a, b.binary("sub", count, 1)])
    interpreter = pg.Interpreter(Model.of(b.graph(*b.apply(ops.While(condition, body), [a, c, count]))))
    first, second = floats(0, 2, 2), floats(1, 2, 2)
    results = list(interpreter.run(first, second, 3).values())
    np.testing.assert_array_equal(results[:2], [second, first.T])


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.astype(">f4"),
        np.asfortranarray,
        np.ma.array,
        lambda x: np.frombuffer(b"." + x.tobytes(), "f4", -1, 1),
    ],
)
def test_arrays_in_any_form_give_the_same_result(change):
    interpreter, x = pg.Interpreter(classifier()), floats(0, 1, 3, 8, 8)
    np.testing.assert_array_equal(interpreter.run(change(x).reshape(x.shape))["scores"], interpreter.run(x)["scores"])


def test_a_bug_in_our_own_delegate_is_not_taken_for_a_missing_plugin(monkeypatch):
    monkeypatch.setattr(CpuDelegate, "load", lambda *_: {}["a bug"])
    with pytest.raises(KeyError, match="a bug"):
        pg.Interpreter(classifier(), ["cpu", "reference"])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_fork_waits_for_another_threads_load():
    """So that the child never inherits an import that is half done."""
    inside, done = threading.Event(), threading.Event()

    def slow_load():
        with LOADING:
            inside.set()
            done.wait(0.3)
            done.set()

    threading.Thread(target=slow_load).start()
    inside.wait(60)

    def child():
        pg.Interpreter(classifier(), ["reference"]).run_async(floats(0, 1, 3, 8, 8)).result(60)
        sys.exit(0 if done.is_set() else 1)

    (process := multiprocessing.get_context("fork").Process(target=child, daemon=True)).start()
    process.join(90)
    assert process.exitcode == 0
