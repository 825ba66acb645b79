"""What converts from PyTorch converts from its ONNX export too."""

import io

import numpy as np
import pytest

from tests.converter.formats.onnx.support import both_ways, floats, imported, one_node, onnx, parse
from tests.support import need, run_reference

torch = need("torch")
F = torch.nn.functional

GRID, FILTERS = torch.tensor(floats(2, 3, 5, 2)) * 1.5, torch.tensor(floats(4, 3, 3, 2, 3))
FUNCTIONS = {
    "conv_transpose3d": lambda x: F.conv_transpose3d(torch.stack([x, -x], 2), FILTERS, torch.arange(6.0), 2, 1, 1, 2),
    "dilated conv_transpose3d": lambda x: F.conv_transpose3d(torch.stack([x, -x], 2), FILTERS, None, 3, 2, dilation=2),
    "batch statistics": lambda x: F.batch_norm(x, None, None, training=True),
    "aligned corners": lambda x: F.interpolate(x, scale_factor=0.75, mode="bilinear", align_corners=True),
    "masked_scatter": lambda x: x.masked_scatter(x > 0, x.flip(1) * 2),
    "index_copy": lambda x: x.index_copy(1, torch.tensor([2, 0]), x[:, :2] * 2),
    "fractional arange": lambda x: torch.arange(0, x.shape[3], 0.75),
    "arange by a size": lambda x: torch.arange(0, x.shape[2] * x.shape[3], x.shape[3]),
    "embedding_bag": lambda x: F.embedding_bag((x[:, :, 0, 0] > 0).long(), GRID[:, 0, 0]),
    "trace": lambda x: torch.einsum("bcii->bc", x[:, :, :3, :3]),
    "roll": lambda x: x.roll((1, -2), (2, 3)),
}


class Net(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", FUNCTIONS)
def test_an_export_with_free_sizes(name):
    file, function, x = io.BytesIO(), FUNCTIONS[name], floats(2, 4, 7, 9)
    options = {"dynamo": False, "opset_version": 20, "input_names": ["x"], "dynamic_axes": {"x": {2: "h", 3: "w"}}}
    torch.onnx.export(Net(function), (torch.ones(2, 4, 6, 6),), file, **options)
    both_ways(onnx.load_from_string(file.getvalue()), x, expected=[function(torch.tensor(x)).numpy()])


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("corners", [False, True])
def test_cubic_sampling(padding, corners):
    x = floats(2, 2, 4, 3)
    proto, _ = one_node("GridSample", [x, GRID.numpy()], mode="cubic", padding_mode=padding, align_corners=corners)
    both_ways(proto, x, expected=[F.grid_sample(torch.tensor(x), GRID, "bicubic", padding, corners).numpy()])


def test_fold():
    x, options = floats(2, 12, 12), {"dilations": [2, 1], "pads": [1, 0, 1, 0], "strides": [2, 3]}
    proto, _ = one_node("Col2Im", [x, np.int64([7, 10]), np.int64([2, 3])], **options)
    both_ways(proto, x, expected=[F.fold(torch.tensor(x), (7, 10), (2, 3), (2, 1), (1, 0), (2, 3)).numpy()])


@pytest.mark.parametrize("threshold", [0, 99])
def test_assignment_through_a_mask(threshold):
    """As the exporter that is built on torch.export writes `x[x > threshold] = 7`."""
    text = """(float[n,3] x) => (float[n,3] y) { mask = Greater(x, threshold) found = NonZero(mask)
        at = Transpose <perm=[1,0]> (found) flat = Reshape(mask, any) ones = Cast <to=7> (flat) count = ReduceSum(ones)
        copies = Expand(seven, count) updates = Reshape(copies, any) y = ScatterND(x, at, updates) }"""
    proto, x = parse(text, threshold=np.float32(threshold), seven=np.float32(7), any=[-1]), floats(4, 3)
    both_ways(proto, x, expected=[np.where(x > threshold, 7, x)])


def test_bfloat16_inside_a_model_is_float32():
    proto = parse("(float[3] x) => (float[3] y) { h = Cast <to=16> (x) s = Add(h, h) y = Cast <to=1> (s) }")
    assert run_reference(imported(proto), np.float32([1, -2, 3]))[0].tolist() == [2, -4, 6]
