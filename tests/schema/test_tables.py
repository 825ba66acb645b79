import struct

import flatbuffers
import numpy as np
import pytest

from pocketgraph.schema.generated import model_generated as fb
from pocketgraph.schema.tables import quicken


def tensor_table():
    builder = flatbuffers.Builder()
    name, shape = builder.CreateString("猫"), builder.CreateNumpyVector(np.int64([3, -(2**40)]))
    fb.TensorStart(builder)
    fb.TensorAddName(builder, name)
    fb.TensorAddDtype(builder, fb.DType.INT16)
    fb.TensorAddShape(builder, shape)
    builder.Finish(fb.TensorEnd(builder))
    return builder.Output()


def fields(content, quick):
    """Those of the table, or None if it is refused."""
    try:
        tensor = fb.Tensor.GetRootAs(memoryview(content))
        if quick:
            quicken(tensor)
        shape = np.asarray(tensor.ShapeAsNumpy()).tolist()
        return tensor.Name(), tensor.Dtype(), shape, tensor.ExpressionsLength(), tensor.Quantization() is None
    except (struct.error, TypeError, ValueError):
        return None


def test_it_reads_what_was_written():
    assert fields(tensor_table(), quick=True) == ("猫".encode(), fb.DType.INT16, [3, -(2**40)], 0, True)


@pytest.mark.parametrize("byte", [0, 4, 40, 127, 128, 255])
def test_it_reads_and_refuses_damaged_tables_as_the_library_does(byte):
    for position in range(len(tensor_table())):
        content = tensor_table()
        content[position] = byte
        assert fields(content, quick=True) == fields(content, quick=False)
