"""Faults that other converters have had, each with the right value."""

import numpy as np
import pytest

from pocketgraph.converter import passes
from tests.converter.formats.pytorch.support import assert_agrees, imported, results, torch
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


@pytest.mark.parametrize(("dtype", "end", "rtol"), [(torch.float32, 9, 2e-5), (torch.float64, 26, 1e-11)])
def test_erfc_keeps_its_digits_in_the_tail(dtype, end, rtol):
    x = torch.cat([torch.linspace(-4, end, 999, dtype=dtype), torch.tensor([-np.inf, 1e30, np.inf, np.nan])])
    (found,) = run_reference(passes.optimize(imported(torch.erfc, x)), x.numpy())
    np.testing.assert_allclose(found, torch.erfc(x.double()), rtol=rtol)


def test_a_length_neither_overflows_nor_vanishes():
    def function(a, b):
        z = torch.complex(a, b)
        return torch.hypot(a, b), z.abs(), (torch.complex(b[:4], a[:4]) / z[:4]).real

    a, b = torch.tensor([[3e30, -3e-30, 1e25, 3, 0, np.inf, np.inf], [4e30, 4e-30, 1, -4, 0, 1, -np.inf]])
    found = run_reference(passes.optimize(imported(function, a, b)), a.numpy(), b.numpy())
    for ours, theirs in zip(found, results(function, a, b), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-6)


@pytest.mark.parametrize(("channels", "layout"), [(3, "channels_last"), (4, "channels_last"), (4, "contiguous_format")])
def test_nearest_follows_the_kernel_that_pytorch_takes(channels, layout):
    def function(x):
        x = x.contiguous(memory_format=getattr(torch, layout))
        return [F.interpolate(x, scale_factor=(k, wide)) for k in (1.15, 2.15) for wide in (1.5, 40.5)]

    x = torch.arange(channels * 12.0).view(1, channels, 3, 4)
    assert_agrees(imported(function, x), function, x)
