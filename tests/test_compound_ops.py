"""A compound op is its definition and one entry in `CASES`. These tests then take it everywhere that an op can go."""

import os
import re
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import pocketgraph as pg
from pocketgraph.converter.eager.core.tensor import apply
from pocketgraph.delegates.gpu import drivers
from pocketgraph.schema import ops, reader
from pocketgraph.schema.decomposition import with_compounds
from pocketgraph.schema.errors import Error
from pocketgraph.schema.ops.attributes import attributes
from tests.support import missing, need, need_program, sqnr

torch = need("torch")
pytestmark = pytest.mark.filterwarnings("ignore::pocketgraph.schema.errors.Notice")


@dataclass
class Case:
    op: ops.Op
    function: Callable
    """The same in PyTorch."""
    shapes: list[tuple[int, ...]]

    def inputs(self, seed=0):
        rng = np.random.default_rng(seed)
        return [rng.normal(size=shape).astype(np.float32) for shape in self.shapes]

    def saved(self, path, **options):
        pg.convert(partial(apply, self.op), tuple(self.inputs()), **options).save(path)
        return path

    def expected(self):
        return self.function(*map(torch.tensor, self.inputs(1))).numpy()

    def check(self, actual):
        np.testing.assert_allclose(actual, self.expected(), rtol=1e-4, atol=1e-5, strict=True)


def rotated(x, cos, sin):
    """As complex numbers, with three pairs."""
    turned = torch.complex(x[..., :3], x[..., 3:6]) * torch.complex(cos, sin)[:, None]
    return torch.cat([turned.real, turned.imag, x[..., 6:]], -1)


CASES = [
    Case(ops.Gated(), lambda gate, x: torch.nn.functional.silu(gate) * x, shapes=[(3, 11), (3, 11)]),
    Case(ops.Rotary(), rotated, shapes=[(4, 2, 8), (4, 3), (4, 3)]),
]


def contributing():
    """The worked example, from the very text of the page."""
    page = (Path(__file__).resolve().parents[1] / "CONTRIBUTING.md").read_text(encoding="utf-8")
    definition, entry, use = re.findall(r"^```py\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    module, user = dict(vars(ops.elementwise)), {}
    exec(definition, module)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ops, "SoftCap", module["SoftCap"], raising=False)
        exec(use, user)
        assert user["soft_cap"](pg.tensor([1e6])).tolist() == [30]
        return eval(entry)


def nested():
    """One with two inputs, a weight of its own, and parts that have parts."""
    weight = np.random.default_rng(0).normal(size=(5, 8)).astype(np.float32)

    @dataclass(frozen=True)
    class Swished(ops.Compound):
        def decompose(self, emit, x, gate):
            return emit(ops.MUL, x, emit(ops.Unary(ops.UnaryKind.SILU), gate))

    @dataclass(frozen=True)
    class GatedProjection(ops.Compound):
        def decompose(self, emit, x, gate):
            return emit(ops.Linear(), emit(Swished(), x, gate), emit.constant(weight))

    def function(x, gate):
        return x * torch.nn.functional.silu(gate) @ torch.tensor(weight).T

    return Case(GatedProjection(), function, shapes=[(3, 8), (8,)])


@pytest.fixture(params=[contributing, nested, *CASES], ids=lambda x: x.__name__ if callable(x) else x.op.name)
def case(request):
    """The ops that only this file defines are known for one test at a time."""
    known = dict(ops.OPS)
    yield request.param() if callable(request.param) else request.param
    ops.OPS.clear()
    ops.OPS.update(known)
    attributes.cache_clear()


def test_every_compound_op_has_a_case():
    assert {case.op.name for case in CASES} == with_compounds([])


def test_values_and_gradients_are_pytorchs(case):
    ours = [pg.tensor(x, requires_grad=True) for x in case.inputs(1)]
    theirs = [torch.tensor(x, requires_grad=True) for x in case.inputs(1)]
    result = apply(case.op, *ours)
    case.check(result.detach().numpy())
    result.square().sum().backward()
    case.function(*theirs).square().sum().backward()
    for x, expected in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(x.grad.numpy(), expected.grad, rtol=1e-4, atol=1e-5)


def test_it_is_saved_and_loaded_as_one_op(case, tmp_path):
    assert [node.op for node in reader.load(case.saved(tmp_path / "m.pocket")).graph.nodes] == [case.op]


def test_it_is_quantized(case, tmp_path):
    samples = [tuple(case.inputs(seed)) for seed in range(40)]
    path = case.saved(tmp_path / "m.pocket", quantize="int8", calibration=samples)
    (actual,) = pg.Interpreter(path).run(*case.inputs(1)).values()
    assert sqnr(case.expected(), actual) > 20


@pytest.mark.parametrize("delegate", ["reference", "cpu", "gpu"])
def test_it_runs_on_each_delegate(case, delegate, tmp_path, monkeypatch):
    if delegate == "gpu":
        monkeypatch.setenv("POCKETGRAPH_CACHE", os.devnull)
        try:
            drivers.choose(allow_cpu=True)
        except Error as error:
            missing(str(error))
    interpreter = pg.Interpreter(case.saved(tmp_path / "m.pocket"), delegates=[delegate])
    case.check(*interpreter.run(*case.inputs(1)).values())
    assert set(interpreter.placement.values()) == {delegate}


def test_it_runs_in_litert(case, tmp_path):
    litert, _ = need("ai_edge_litert.interpreter"), need("tflite")
    interpreter = litert.Interpreter(str(case.saved(tmp_path / "m.tflite", to="tflite")))
    interpreter.allocate_tensors()
    for port, x in zip(interpreter.get_input_details(), case.inputs(1), strict=True):
        interpreter.set_tensor(port["index"], x)
    interpreter.invoke()
    case.check(interpreter.get_tensor(interpreter.get_output_details()[0]["index"]))


def test_it_runs_in_onnx_runtime(case, tmp_path):
    onnxruntime, _ = need("onnxruntime"), need("onnx")
    session = onnxruntime.InferenceSession(case.saved(tmp_path / "m.onnx", to="onnx"))
    case.check(*session.run(None, {port.name: x for port, x in zip(session.get_inputs(), case.inputs(1), strict=True)}))


def test_it_runs_in_the_core_ml_emulator(case, tmp_path):
    need("coremltools")
    from pocketgraph.converter.formats.coreml.runner import CoremlRunner

    case.check(*CoremlRunner(case.saved(tmp_path / "m.mlpackage", to="coreml")).run(case.inputs(1)))


def test_it_runs_as_exported_c(case, tmp_path):
    source, program = case.saved(tmp_path / "m.c", to="c"), tmp_path / "m"
    subprocess.run([need_program("cc"), "-DPOCKETGRAPH_MAIN", source, "-lm", "-o", program], check=True)
    given = b"".join(x.tobytes() for x in case.inputs(1))
    printed = subprocess.run([program], input=given, capture_output=True, check=True).stdout
    case.check(np.frombuffer(printed, np.float32).reshape(case.expected().shape))
