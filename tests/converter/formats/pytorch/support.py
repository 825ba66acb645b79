"""Importing functions of tensors, and holding the result against PyTorch."""

import numpy as np

from pocketgraph.converter import passes, settings
from pocketgraph.converter.formats import pytorch
from tests.support import need, run_reference

torch = need("torch")


class Call(torch.nn.Module):
    """A function as a module. Its inputs are named `x_0`, `x_1` and so on."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *x):
        return self.function(*x)


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape) + len(shape)))


def imported(source, *examples, **shapes):
    module = source if isinstance(source, torch.nn.Module) else Call(source)
    return pytorch.from_module(module, examples, settings.parse_shapes(shapes))


def results(source, *inputs):
    with torch.no_grad():
        leaves = torch.utils._pytree.tree_leaves(source(*(x.clone() for x in inputs)))
    return [torch.as_tensor(x).detach().numpy() for x in leaves if x is not None]


def assert_same(found, expected):
    assert [(x.shape, x.dtype) for x in found] == [(x.shape, x.dtype) for x in expected]
    for ours, theirs in zip(found, expected, strict=True):
        size = np.abs(theirs[np.isfinite(theirs)]).max(initial=1) if theirs.dtype.kind == "f" else 0
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-5 * size)


def assert_agrees(model, source, *inputs):
    """Before the passes and after them."""
    for version in model, passes.optimize(model):
        assert_same(run_reference(version, *(x.numpy() for x in inputs)), results(source, *inputs))
