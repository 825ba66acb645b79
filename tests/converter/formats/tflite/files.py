"""Small `.tflite` files, written operator by operator."""

from dataclasses import dataclass, replace

import numpy as np
from flatbuffers import flexbuffers

from pocketgraph.converter.formats.tflite.builtins import options_table
from pocketgraph.converter.formats.tflite.encode import write
from pocketgraph.converter.formats.tflite.file import ABSENT, DeclaredTensor, File, Operator, Scaling, Subgraph, Type


def tensor(array, scale=None, zero_point=0, *, constant=False, variable=False):
    array = np.asarray(array, order="C")
    scaling = None if scale is None else Scaling(np.atleast_1d(scale), np.full(np.size(scale), zero_point))
    data = array.reshape(-1).view(np.uint8) if constant else None
    return DeclaredTensor("", Type[array.dtype.name.upper()], array.shape, data, scaling, is_variable=variable)


class Sketch:
    """Its methods give tensors' indices. Where an operator is given a list or an array, that becomes a constant."""

    def __init__(self):
        self.random = np.random.default_rng(0)
        self.tensors, self.operators, self.inputs = [], [], {}

    def add(self, made):
        self.tensors.append(replace(made, name=f"t{len(self.tensors)}"))
        return len(self.tensors) - 1

    def floats(self, *shape):
        return self.random.standard_normal(shape).astype(np.float32)

    def integers(self, *shape, dtype=np.int8):
        return self.random.integers(np.iinfo(dtype).min + 1, np.iinfo(dtype).max, shape, dtype, endpoint=True)

    def given(self, array, scale=None, zero_point=0):
        self.inputs[index := self.add(tensor(array, scale, zero_point))] = np.asarray(array)
        return index

    def input(self, *shape):
        return self.given(self.floats(*shape))

    def constant(self, array, scale=None, zero_point=0):
        return self.add(tensor(array, scale, zero_point, constant=True))

    def variable(self, *shape, dtype=np.float32, scale=None):
        return self.add(tensor(np.zeros(shape, dtype), scale, variable=True))

    def __call__(self, code, *inputs, gives=(np.float32,), table=None, custom=None, **options):
        """`gives` has a type or a tensor for each output. Runtimes and the importer work out the shapes."""
        reads = tuple(
            ABSENT if x is None else x if type(x) is int else self.constant(np.int32(x) if type(x) is list else x)
            for x in inputs
        )
        makes = tuple(self.add(x if isinstance(x, DeclaredTensor) else tensor(np.zeros((), x))) for x in gives)
        custom = bytes(flexbuffers.Dumps(custom)) if isinstance(custom, dict) else custom
        table = table or (options_table(code) if options else "")
        version = 2 if code.startswith("BROADCAST_TO") else 1
        self.operators.append(Operator(code, reads, makes, table, options, custom, version=version))
        return makes[0] if len(makes) == 1 else makes

    def subgraph(self, outputs):
        outputs = (outputs,) if isinstance(outputs, int) else tuple(outputs)
        return Subgraph("", tuple(self.tensors), tuple(self.operators), tuple(self.inputs), outputs)


@dataclass(frozen=True)
class Sketched:
    file: File
    inputs: list

    @property
    def content(self):
        return write(self.file)


def sketched(recipe):
    outputs = recipe(sketch := Sketch())
    return Sketched(File((sketch.subgraph(outputs),)), list(sketch.inputs.values()))
