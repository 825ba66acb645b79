"""pocketgraph-run, against NumPy's own files and the ops' definitions."""

import json
import os
import resource
import struct
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import pocketgraph as pg
from pocketgraph.delegates.cpu import usable_kernel_sets
from pocketgraph.schema import ops
from pocketgraph.schema.builder import Builder
from pocketgraph.schema.model import Model
from pocketgraph.schema.types import DType, Quantization
from tests import small_models
from tests.library import models
from tests.library.builds import ROOT
from tests.small_models import floats

RELEASED = ROOT / "tests/compatibility/v0.1.0"


class Runner:
    """An argument that is an array is saved first. The outputs go to the folder `out`."""

    def __init__(self, program):
        self._program = program

    def start(self, *arguments, **options):
        words = [self._saved(each, i) if hasattr(each, "dtype") else str(each) for i, each in enumerate(arguments)]
        return subprocess.run([self._program, "-o", "out", *words], capture_output=True, encoding="utf-8", **options)

    def __call__(self, *arguments, **options):
        result = self.start(*arguments, **options)
        assert (result.returncode, result.stderr) == (0, "")
        return [np.load(path) for path in sorted(Path("out").iterdir())]

    def error(self, *arguments, **options):
        result = self.start(*arguments, **options)
        (line,) = result.stderr.splitlines()
        assert (result.returncode, result.stdout, line[:7]) == (2, "", "error: ")
        assert line.isprintable()
        return line

    @staticmethod
    def _saved(array, number):
        np.save(f"input{number}.npy", array)
        return f"input{number}.npy"


@pytest.fixture
def runner(build, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Runner(build / "pocketgraph-run")


def assert_as_interpreted(outputs, path, *inputs):
    expected = pg.Interpreter(path, ["reference"]).run(*inputs).values()
    for found, wanted in zip(outputs, expected, strict=True):
        tolerance = 1e-4 * np.abs(wanted).max() if wanted.dtype.kind == "f" else 0
        np.testing.assert_allclose(found, wanted, rtol=0, atol=tolerance, strict=True)


def tokens(length):
    return np.arange(length)[None] * 7 % 10, (np.arange(length)[None] % 5 < 4).astype(np.int64)


@pytest.mark.parametrize(
    ("make", "inputs"),
    [
        (small_models.classifier, [floats(0, 1, 3, 8, 8)]),
        (small_models.collatz, [np.int32(27)]),
        (small_models.embedder, [np.array([[3, 9, 0]])]),
        (small_models.quantized_dense, [floats(0, 1, 2)]),
        (models.convolutions, [floats(0, 1, 23, 17, 16)]),
        (models.encoder, tokens(1)),
        (models.encoder, tokens(37)),
    ],
)
@pytest.mark.parametrize("flags", [[], ["--threads=3", "--prefer-memory"]])
def test_it_gives_the_interpreters_results(runner, saved, make, inputs, flags):
    path = saved(make())
    assert_as_interpreted(runner(path, *inputs, *flags), path, *inputs)


def quantized(**options):
    calibration = floats(0, 8, 3, 8, 8)
    pg.convert(small_models.classifier(), quantize="int8", calibration=calibration, **options).save("model.pocket")
    return "model.pocket"


@pytest.mark.filterwarnings("ignore::pocketgraph.schema.errors.Notice")
@pytest.mark.parametrize("rounding", ["float32", "fixed"])
def test_one_converted_file_gives_the_same_bits_on_every_kernel_set(runner, rounding):
    path = quantized(rounding=rounding, io_type="int8")
    image = np.random.default_rng(0).integers(-128, 128, (1, 3, 8, 8), np.int8)
    for name in usable_kernel_sets():
        assert_as_interpreted(runner(path, image, env={"POCKETGRAPH_ISA": name}), path, image)
    message = runner.error(path, image, env={"POCKETGRAPH_ISA": "mmx"})
    assert "POCKETGRAPH_ISA" in message
    assert "portable" in message


@pytest.mark.filterwarnings("ignore::pocketgraph.schema.errors.Notice")
@pytest.mark.parametrize(("delegate", "device"), [("npu", "microcontroller"), ("gpu", "phone")])
def test_a_plan_for_another_processor_runs_on_the_cpu_and_says_so(runner, delegate, device):
    image = floats(1, 1, 3, 8, 8)
    path = quantized(device=device, place={"conv*": delegate})
    result = runner.start(path, image)
    assert result.returncode == 0
    assert result.stderr == f"note: model.pocket was planned for {delegate}, but all of it ran on the CPU\n"
    assert_as_interpreted([np.load("out/0.npy")], path, image)


def test_entries_and_state(runner, saved):
    path = saved(small_models.counter())
    assert runner(path, np.float32([1, 2]), "--repeat", 5)[0].tolist() == [11, 22]
    assert runner(path, "--entry", "read")[0].tolist() == [20, 40]
    assert '"add", "read"' in runner.error(path, "--entry", "write")


@pytest.mark.parametrize("flags", [[], ["--repeat", 4], ["--repeat", 0]])
def test_it_prints_one_line_of_json(runner, saved, flags):
    (line,) = runner.start(saved(small_models.collatz()), np.int32(27), *flags).stdout.splitlines()
    times = json.loads(line)
    assert list(times) == ["load_ms", "run_ms"]
    assert times["load_ms"] > 0
    assert times["run_ms"] is None if 0 in flags else times["run_ms"] > 0


def test_a_released_file_names_the_command_that_gives_it_a_program(runner):
    assert "pocketgraph convert" in runner.error(RELEASED / "classifier.pocket", floats(0, 1, 3, 8, 8))


def test_a_node_with_no_kernel_is_named(runner, saved):
    b = Builder()
    with b.named("wide sine"):
        y = b(ops.Unary(ops.UnaryKind.SIN), b.input("x", (4,), DType.FLOAT64))
    assert "wide sine" in runner.error(saved(Model.of(b.graph(y))), np.zeros(4))


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", ["<f4", ">f4", "<f2", ">f8"])
def test_every_form_of_npy_reads_alike(runner, saved, version, order, dtype):
    array = np.asarray(floats(0, 2, 3, 4), dtype, order)
    with open("x.npy", "wb") as file:
        np.lib.format.write_array(file, array, version)
    (found,) = runner(saved(models.identity((2, 3, 4))), "x.npy")
    np.testing.assert_array_equal(found, array.astype(np.float32), strict=True)


def with_header(text, data=bytes(8)):
    return b"\x93NUMPY\x01\x00" + struct.pack("<H", len(text)) + text.encode() + data


def test_a_header_from_another_writer_is_read_from_a_pipe(runner, saved):
    content = with_header('{"shape":(1L,2L),"fortran_order":False,"descr":"=f4"}', struct.pack("<2f", 3, 4))
    reading, writing = os.pipe()
    os.write(writing, content)
    os.close(writing)
    with open(reading) as pipe:
        assert runner(saved(models.identity((1, 2))), "/dev/stdin", stdin=pipe)[0].tolist() == [[3, 4]]


HALVES = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
BETWEEN_HALVES = (HALVES[:0x7BFF].astype(np.float64) + HALVES[1:0x7C00]) / 2


@pytest.mark.parametrize(
    ("given", "wanted"),
    [
        (HALVES, "float32"),
        (np.concatenate([BETWEEN_HALVES, -BETWEEN_HALVES * (1 + 1e-12), [np.inf, np.nan, 65519.9]]), "float16"),
        (np.array([0.1, -np.inf, np.nan, 3e38]), "float32"),
        (np.int32([-(2**31), -1, 2**31 - 1]), "int64"),
        (np.array([-(2**31), 2**31 - 1], ">i8"), "int32"),
        (np.uint64([0, 2**63 - 1]), "int64"),
        (np.int16([0, 255]), "uint8"),
        (np.array([True, False]), "int64"),
        (np.array([True, False]), "bool"),
        (np.float64(2.5), "float32"),
    ],
)
def test_a_cast_that_keeps_the_meaning_is_numpys(runner, saved, given, wanted):
    (found,) = runner(saved(models.identity(given.shape, DType(wanted))), given)
    np.testing.assert_array_equal(found, given.astype(wanted), strict=True)


@pytest.mark.parametrize(
    ("given", "wanted", "words"),
    [
        (np.array([0, 1e39]), "float32", "element 1 of input1.npy does not fit in float32"),
        (np.float32([65520]), "float16", "does not fit in float16"),
        (np.int64([2**31]), "int32", "does not fit in int32"),
        (np.uint64([2**63]), "int64", "does not fit in int64"),
        (np.int8([-1]), "uint8", "does not fit in uint8"),
        (np.uint8([200]), "float32", "astype('float32')"),
        (np.float32([1]), "int64", "astype('int64')"),
        (np.int64([1]), "bool", "astype('bool')"),
        (np.complex64([1]), "float32", "'<c8'"),
        (np.array(["a"]), "float32", "'<U1'"),
        (np.array([None]), "float32", "'|O'"),
        (np.zeros(1, [("shape", "f4")]), "float32", "records"),
    ],
)
def test_a_cast_that_could_change_the_meaning_is_refused(runner, saved, given, wanted, words):
    assert words in runner.error(saved(models.identity(given.shape, DType(wanted))), given)


@pytest.mark.parametrize("given", [np.float32([1]), np.uint8([1])])
def test_a_quantized_input_takes_only_its_own_type(runner, saved, given):
    path = saved(models.identity((1,), quantization=Quantization(DType.INT8, 0.25, 3)))
    assert "round(x / 0.25) + 3" in runner.error(path, given)


def header(shape, order="False"):
    return with_header(f"{{'descr': '<f4', 'fortran_order': {order}, 'shape': {shape}}}")


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "is not a .npy file"),
        (b"1.0, 2.0\n", "is not a .npy file"),
        (b"PK\x03\x04", ".npz"),
        (b"\x93NUMPY\x04\x00", "version 4"),
        (b"\x93NUMPY\x02\x00\xff\xff\xff\xff", "damaged header"),
        (header("(2,)")[:30], "cut short"),
        (header("(2,)")[:-1], "cut short"),
        (header("(1000000, 1000000000)"), "cut short"),
        (header(f"({2**62}, 4)"), "damaged header"),
        (header("(-2,)"), "damaged header"),
        (header("(2"), "damaged header"),
        (header("(2,)", "0"), "damaged header"),
        (header((1,) * 13), "more than 12 axes"),
        (with_header("{}"), "damaged header"),
    ],
)
def test_a_bad_file_is_named(runner, saved, content, words):
    Path("bad.npy").write_bytes(content)
    message = runner.error(saved(models.identity((2,))), "bad.npy")
    assert "bad.npy" in message
    assert words in message
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "name a model"),
        (["model.pocket"], 'input "x" is missing'),
        (["model.pocket", "x.npy", "x.npy"], "was given 2"),
        (["model.pocket", floats(0, 3)], '"x"'),
        (["model.pocket", "no\n\x1b[2J\x9b.npy"], "No such file"),
        (["model.pocket", "."], "Is a directory"),
        (["absent.pocket", "x.npy"], "absent.pocket"),
        (["x.npy", "x.npy"], "not a .pocket file"),
        (["model.pocket", "x.npy", "--threads", "0"], "from 1 to 256"),
        (["model.pocket", "x.npy", "--repeat", "1e3"], '--repeat is "1e3"'),
        (["model.pocket", "x.npy", "--entry"], "--entry needs a value"),
        (["model.pocket", "--fast", "x.npy"], "no flag --fast"),
        (["model.pocket", "x.npy", "-o", ""], "name a folder"),
        (["model.pocket", "x.npy", "-o", "x.npy/below"], "x.npy is not a folder"),
    ],
)
def test_a_bad_command_gets_one_line(runner, saved, arguments, words):
    saved(models.identity((2,)))
    np.save("x.npy", floats(0, 2))
    assert words in runner.error(*arguments)


def test_bad_data_and_names_from_a_model_stay_one_line(runner, saved):
    model = small_models.embedder()
    path = saved(replace(model, entries=(replace(model.entry(), input_names=("ids\n\x1b[2J",)),)))
    assert "ids" in runner.error(path, floats(0, 1, 2))
    assert "index" in runner.error(path, np.array([[10]]))


def test_outputs_are_written_whole_or_not_at_all(runner, saved):
    path, x = saved(models.two_outputs()), floats(0, 1000)
    runner(path, x)
    before = {each: each.read_bytes() for each in Path("out").iterdir()}

    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    assert "cannot write out/1.npy" in runner.error(path, x + 1, preexec_fn=limit_files)
    assert "would replace the input" in runner.error(path, "out/1.npy")
    assert {each: each.read_bytes() for each in Path("out").iterdir()} == before

    Path("new/deep/1.npy").mkdir(parents=True)
    assert "not a plain file" in runner.error(path, x, "-o", "new/deep")
    assert os.listdir("new/deep") == ["1.npy"]
    assert runner.start(path, x, "-o", "one//two/").returncode == 0
    np.testing.assert_array_equal(np.load("one/two/1.npy"), 2 * x)
