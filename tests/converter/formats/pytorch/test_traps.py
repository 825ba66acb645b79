"""Faults that other converters have had, each with the right value."""

import numpy as np
import pytest

from pocketgraph.converter import passes
from tests.converter.formats.pytorch.support import imported, results, torch
from tests.support import run_reference

F = torch.nn.functional
STRIDED = torch.arange(6).view(2, 3).t()

# Each is a function, its input, and its result as worked out by hand.
TRAPS = {
    "average pool leaves out the overhang of ceil_mode": (
        lambda x: F.avg_pool2d(x.view(1, 1, 4, 4), 3, 2, 1, ceil_mode=True)[0, 0, -1],
        torch.arange(1.0, 17),
        [4.5, 7.5, 4],
    ),
    "max pool does not pad with zero": (
        lambda x: F.max_pool2d(x, 3, 3, 1, ceil_mode=True)[0],
        -torch.ones(1, 5, 5),
        [[-1, -1], [-1, -1]],
    ),
    "resizing with aligned corners": (
        lambda x: F.interpolate(x[None, None, None], (1, 4), mode="bilinear", align_corners=True).flatten(),
        torch.tensor([0.0, 1]),
        [0, 1 / 3, 2 / 3, 1],
    ),
    "resizing by pixel centres": (
        lambda x: F.interpolate(x[None, None, None], (1, 4), mode="bilinear").flatten(),
        torch.tensor([0.0, 1]),
        [0, 1 / 4, 3 / 4, 1],
    ),
    "transposed convolution crops": (
        lambda x: F.conv_transpose1d(x[None], torch.ones(1, 1, 3), stride=2, padding=1)[0],
        torch.tensor([1.0, 2, 3]),
        [1, 3, 2, 5, 3],
    ),
    "same padding of an even kernel is 3 before and 4 after": (
        lambda x: F.conv1d(x[None], torch.ones(1, 1, 8), padding="same")[0],
        torch.ones(40),
        [5, 6, 7, *[8] * 33, 7, 6, 5, 4],
    ),
    "a constant's strides": (lambda x: x + STRIDED, torch.tensor(0), [[0, 3], [1, 4], [2, 5]]),
    "an input's strides": (lambda x: x.flatten(), STRIDED.clone(), [0, 3, 1, 4, 2, 5]),
    "alpha of a subtraction": (lambda x: torch.sub(x, 2, alpha=5), torch.tensor(5), -5),
    "floor division of integers": (lambda x: x // 2, torch.tensor(-7), -4),
    "logarithms are exact at powers": (
        lambda x: torch.stack([x[0].log2(), x[1].log10()]).floor(),
        torch.tensor([[2.0**13, 2.0**15], [1e3, 1e9]]),
        [[13, 15], [3, 9]],
    ),
    "a pool's sum of whole numbers is exact": (
        lambda x: F.avg_pool2d(x[:, None], (1, 49), divisor_override=1).floor().flatten(),
        torch.ones(48, 49).tril(),
        list(range(1, 49)),
    ),
    "a masked softmax": (lambda x: x.softmax(0), torch.tensor([1, 1, -np.inf]), [0.5, 0.5, 0]),
}


@pytest.fixture(scope="module")
def found():
    functions, inputs, _ = zip(*TRAPS.values(), strict=True)
    model = imported(lambda *xs: [function(x) for function, x in zip(functions, xs, strict=True)], *inputs)
    return dict(zip(TRAPS, run_reference(passes.optimize(model), *(x.numpy() for x in inputs)), strict=True))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", TRAPS)
def test_trap(found, name):
    function, x, right = TRAPS[name]
    (confirmed,) = results(function, x)
    np.testing.assert_allclose(confirmed, right, rtol=1e-6)
    np.testing.assert_allclose(found[name], right, rtol=1e-6)
    assert (found[name].shape, found[name].dtype) == (confirmed.shape, confirmed.dtype)
