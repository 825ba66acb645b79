"""A free size may turn out to be 1 or 0."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

from pocketgraph.converter.passes import optimize
from pocketgraph.schema import dims, ops
from pocketgraph.schema.builder import Builder
from pocketgraph.schema.errors import Error
from pocketgraph.schema.graph import Value
from pocketgraph.schema.model import Model
from pocketgraph.schema.ops.base import broadcast
from pocketgraph.schema.specialize import fold_sizes, specialize
from tests.support import run_reference


@pytest.mark.parametrize("low", [0, 1])
def test_either_of_two_free_sizes_may_be_the_one_that_broadcasts(low):
    b = Builder()
    x, y = (b.input(name, (dims.symbol(name, low, 9),)) for name in "nm")
    model = Model.of(b.graph(b.flip(b.plus(b.plus(x, y), x), 0)))
    for n, m in itertools.product((low, 1, 5), repeat=2):
        if n == m or 1 in (n, m):
            first, second = np.arange(n, dtype=np.float32), np.arange(m, dtype=np.float32) * 10
            for form in model, optimize(model):
                assert run_reference(form, first, second)[0].tolist() == (2 * first + second)[::-1].tolist()


def test_a_broadcast_size_does_not_grow_by_the_layer():
    n, m = dims.symbol("n"), dims.symbol("m")
    both = broadcast((n,), (m,))
    assert broadcast(both, (n,)) == broadcast((m,), both) == both
    assert broadcast((n,), (2 * m,)) == (2 * m,)
    assert broadcast((n // 16,), (n // 32 * 2,)) == (n // 32 * 2,)
    assert broadcast((dims.minimum(n, 512),), (n,)) == (n,)


def test_a_graph_that_declares_the_first_size_is_refused_where_that_is_wrong():
    b = Builder()
    x, y = (b.input(name, (dims.symbol(name),)) for name in "nm")
    b.add(replace(b.node_of(ops.ADD, [x, y], []), outputs=(total := Value("total", x.type),)))
    graph = b.graph(b.flip(total, 0))
    assert run_reference(graph, np.float32([1, 2]), np.float32([10]))[0].tolist() == [12, 11]
    with pytest.raises(Error, match="made for an axis of n, but that axis is 2; convert the model again"):
        run_reference(graph, np.float32([10]), np.float32([1, 2]))


def test_a_chain_that_follows_from_sizes_alone_becomes_a_constant():
    b = Builder()
    x = b.input("x", (dims.symbol("n"),))
    graph = b.graph(b.plus(x, b.times(b.cast(b(ops.Arange(x.shape[0])), x.dtype), 2)))
    (node,) = fold_sizes(specialize(graph, {"n": 3})).nodes
    assert node.inputs[1].elements.tolist() == [0, 2, 4]
