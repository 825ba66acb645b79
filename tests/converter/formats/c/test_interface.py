"""The exported C as an app meets it: the header, state, entry points, control flow, names and errors."""

import re
import subprocess
from dataclasses import replace

import numpy as np
import pytest

import pocketgraph as pg
from benchmarks import c_programs
from benchmarks.c_programs import STRICT, Toolchain
from pocketgraph.converter.formats import c
from pocketgraph.converter.formats.c import text
from pocketgraph.schema import ops
from pocketgraph.schema.builder import Builder
from pocketgraph.schema.graph import constant
from pocketgraph.schema.model import Entry, Model
from pocketgraph.schema.types import DType, Quantization
from tests.support import need_program

HOSTILE = '*/ "', "/* \\", "??/\n#error", "int", "é\u202e\x1b[2J\0", "%s{0}@", "a.b", "A-b"


@pytest.fixture(autouse=True)
def compiler():
    need_program("cc")


def program(model, path):
    c.save(model, path)
    return Toolchain(("cc", *STRICT)).build(path)


def app_output(folder, source, *models, compiler=("cc", *STRICT)):
    (folder / "app.c").write_text(source)
    subprocess.run([*compiler, "app.c", *models, "-lm", "-o", "app"], cwd=folder, check=True)
    return subprocess.run([folder / "app"], stdout=subprocess.PIPE, check=True).stdout.decode()


def scaled(factor):
    b = Builder()
    return Model.of(b.graph(b(ops.MUL, b.input("x", (2,)), b.constant(np.float32(factor)))))


def counter():
    """`main` adds its input to a total that starts at 10, and `read` looks an entry of the total up."""
    b = Builder()
    total = b(ops.ADD, b.input("x", (3,)), b.input("total", (3,)))
    add = Entry("main", b.graph(total, total), ("x",), ("sum",), ("total",), ("total",))
    b = Builder()
    index, total = b.input("index", (1,), DType.INT32), b.input("total", (3,))
    graph = b.graph(b(ops.Gather(), total, index), b(ops.ADD, total, total))
    read = Entry("read & double", graph, ("index",), ("found",), ("total",), ("total",))
    return Model((add, read), {"total": constant(np.full(3, 10, np.float32))})


def test_several_models_link_into_one_program_and_share_an_arena(tmp_path):
    c.save(scaled(2), tmp_path / "twice.c")
    c.save(scaled(3), tmp_path / "3 times.c")
    source = """
        #include <stdio.h>
        #include "twice.h"
        #include "3 times.h"
        int main(void) {
            static _Alignas(TWICE_ALIGNMENT) char arena[TWICE_ARENA_BYTES + MODEL_3_TIMES_ARENA_BYTES];
            float x[TWICE_INPUT_0_ELEMENTS] = {1, -2}, y[2], z[2];
            const int first = twice_run(arena, x, y), second = model_3_times_run(arena, y, z);
            printf("%d %d %g %g %d", first, second, z[0], z[1], twice_run(arena + 1, x, y) == POCKETGRAPH_MISALIGNED);
        }
    """
    assert app_output(tmp_path, source + "\n", "twice.c", "3 times.c") == "0 0 6 -12 1"


def test_the_header_serves_cxx(tmp_path):
    c.save(counter(), tmp_path / "counter.c")
    subprocess.run(
        [need_program("c++"), "-Wall", "-Werror", "-fsyntax-only", "-xc++", tmp_path / "counter.h"], check=True
    )


def test_entry_points_share_state_and_a_failed_run_leaves_it(tmp_path):
    c.save(counter(), tmp_path / "counter.c")
    source = """
        #include <stdio.h>
        #include "counter.h"
        static _Alignas(COUNTER_ALIGNMENT) char arena[COUNTER_ARENA_BYTES], state[COUNTER_STATE_BYTES];
        static void show(int32_t index) {
            float found = 0;
            const int status = counter_run_read_double(arena, state, &index, &found);
            status == POCKETGRAPH_BAD_INDEX ? printf("bad ") : printf("%g ", found);
        }
        int main(void) {
            float x[] = {1, 2, 3}, sum[3];
            counter_reset(state), counter_run(arena, state, x, sum);
            show(2), show(3), show(2), counter_reset(state), show(2);
        }
    """
    assert app_output(tmp_path, source + "\n", "counter.c") == "13 bad 26 10 "


def test_main_keeps_state_from_one_set_of_inputs_to_the_next(tmp_path):
    model = counter()
    command, ones = program(model, tmp_path / "counter.c"), np.ones(3, np.float32)
    np.testing.assert_array_equal(c_programs.run(command, model.entry(), [[ones]] * 3)[2][0], [13, 13, 13])
    for given in b"", bytes(11), bytes(13):
        ended = subprocess.run(command, input=given, capture_output=True)
        assert (ended.returncode, ended.stderr[:23]) == (2, b"the inputs are 12 bytes")


def test_nan_into_a_quantized_tensor_is_an_error(tmp_path):
    b = Builder()
    model = Model.of(b.graph(b(ops.Quantize(), b.input("x", (1,)), quantization=Quantization(DType.INT8, 0.5))))
    ended = subprocess.run(program(model, tmp_path / "q.c"), input=np.float32("nan").tobytes(), capture_output=True)
    assert (ended.returncode, ended.stdout, ended.stderr) == (2, b"", b"NaN reached a quantized tensor\n")


def test_outputs_that_are_inputs_constants_or_repeated(tmp_path):
    b = Builder()
    x, _ = b.input("x", (2,)), b.input("unread", (), DType.INT64)
    y = b(ops.ADD, x, x)
    model = Model.of(b.graph(y, x, b.constant(np.array([True, False])), y, b(ops.MUL, y, y)))
    (found,) = c_programs.run(program(model, tmp_path / "m.c"), model.entry(), [[np.float32([1, 2]), np.int64(7)]])
    assert [each.tolist() for each in found] == [[2, 4], [1, 2], [True, False], [2, 4], [4, 16]]


def test_a_branch_inside_a_loop(tmp_path, monkeypatch):
    """Counts the steps until a number falls below 2, each of which halves it if it is above 10 and else takes 1 off."""

    def graph(make, count):
        b = Builder()
        return b.graph(*make(b, *(b.input(f"x{i}", ()) for i in range(count))))

    def with_number(b, op, x, number):
        return b(op, x, b.constant(np.float32(number)))

    greater = ops.Compare(ops.CompareKind.GREATER)
    choice = ops.If(
        *(graph(lambda b, x, c=c: [with_number(b, c[0], x, c[1])], 1) for c in ((ops.MUL, 0.5), (ops.ADD, -1)))
    )
    loop = ops.While(
        graph(lambda b, x, n: [with_number(b, greater, x, 1.9)], 2),
        graph(lambda b, x, n: [b(choice, with_number(b, greater, x, 10), x), with_number(b, ops.ADD, n, 1)], 2),
    )
    model = Model.of(graph(lambda b, x: b.apply(loop, [x, b.constant(np.float32(0))])[1:], 1))
    monkeypatch.setenv("POCKETGRAPH_MAX_LOOP_TRIPS", "100")
    command = program(model, tmp_path / "loop.c")
    assert c_programs.run(command, model.entry(), [[np.float32(x)] for x in (1, 3, 64)]) == [[0], [2], [10]]
    ended = subprocess.run(command, input=np.float32("inf").tobytes(), capture_output=True)
    assert (ended.returncode, ended.stderr) == (2, b"a loop did not end\n")


def test_names_from_the_model_stay_text(tmp_path):
    b, outputs = Builder(), []
    for name in HOSTILE:
        b.name = name
        outputs.append(b(ops.RELU, b.input(name, (1,))))
    entry = Model.of(b.graph(*outputs), HOSTILE).entry()
    labels = tuple(name.rstrip("\0") for name in HOSTILE)
    c.save(Model((entry, *(replace(entry, name=name) for name in HOSTILE)), labels=labels), tmp_path / "tap.c")
    assert all(line.isascii() and line.isprintable() for line in (tmp_path / "tap.c").read_text().split("\n"))
    source = """
        #include <stdio.h>
        #include "tap.h"
        int main(void) { for (int i = 0; i < MODEL_TAP_LABELS; i++) printf("%s|", model_tap_labels[i]); }
    """
    assert app_output(tmp_path, source + "\n", "tap.c").split("|")[:-1] == list(labels)


def test_every_byte_and_float_survives_as_a_literal(tmp_path):
    data = np.random.default_rng(0).permutation(np.arange(256, dtype=np.uint8).repeat(9))
    floats = np.float32([1e-45, 3.4028235e38, 0.1, -1 / 3, 1e16, 16777216, -np.inf])
    source = f"""
        #include <math.h>
        #include <stdio.h>
        static const char data[] = {b"".join(text.string_rows(data)).decode()};
        static const float floats[] = {{{", ".join(map(text.number, floats.tolist()))}}};
        static void show(const void *p, size_t n) {{
            for (size_t i = 0; i < n; i++) printf("%02x", ((const unsigned char *)p)[i]);
        }}
        int main(void) {{ show(data, sizeof data - 1), show(floats, sizeof floats); }}
    """
    assert app_output(tmp_path, source + "\n") == data.tobytes().hex() + floats.tobytes().hex()


def test_only_the_kernels_that_run_are_compiled(tmp_path):
    c.save(scaled(2), tmp_path / "m.c")
    assembly = subprocess.check_output([need_program("cc"), "-O1", "-S", tmp_path / "m.c", "-o", "-"], text=True)
    assert re.findall(r"^_?(unary|binary|affine|copy|gather)\b[\w.]*:", assembly, re.MULTILINE) == ["binary"]


def test_what_cannot_be_exported_is_named_and_nothing_is_written(tmp_path):
    b = Builder()
    b.name = "spectrum"
    unsupported = Model.of(b.graph(b(ops.Cast(DType.FLOAT64), b.input("x", (4,)))))
    with pytest.raises(pg.Error, match=r'cannot write C: cast "spectrum" .*float64.*--to flatbuf'):
        c.save(unsupported, tmp_path / "m.c")
    with pytest.raises(pg.Error, match="the header's name"):
        c.save(scaled(2), tmp_path / "m.h")
    assert not list(tmp_path.iterdir())


def test_the_keyword_model_fits_a_small_cortex_m_and_needs_no_floats(shared, tmp_path):
    need_program("arm-none-eabi-gcc")
    pg.convert(shared / "models/mlperf_kws_int8.tflite", to="c", rounding="fixed").save(tmp_path / "kws.c")
    size = c_programs.cortex_m_size(tmp_path / "kws.c", "kws")
    assert size.code < 30_000
    assert size.arena <= 2 * 25 * 5 * 64  # tflite-micro's: the two tensors around a layer.
    assert not size.needs_floats
