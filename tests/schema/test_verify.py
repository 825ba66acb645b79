from dataclasses import replace

import pytest

from pocketgraph.schema.errors import Error
from pocketgraph.schema.graph import Graph, Value
from pocketgraph.schema.model import Model, Partition, Placement, Plan, Preprocessing
from pocketgraph.schema.verify import verify
from tests.small_models import classifier, counter, quantized_dense


def with_nodes(change):
    graph = classifier().graph
    return Model.of(Graph(graph.inputs, tuple(change(list(graph.nodes))), graph.outputs))


def with_entry(model, **changes):
    return replace(model, entries=(replace(model.entry(), **changes),))


def with_partitions(*groups):
    plan = Plan((Placement("cpu", ""),) * 3, tuple(Partition("cpu", nodes) for nodes in groups))
    return with_entry(quantized_dense(), plan=plan)


def misdeclared():
    graph = classifier().graph
    wrong = Value("scores", graph.outputs[0].type.with_shape((1, 400)))
    return Model.of(Graph(graph.inputs, (*graph.nodes[:-1], replace(graph.nodes[-1], outputs=(wrong,))), (wrong,)))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (Model(()), "no entry point"),
        (with_nodes(reversed), "before"),
        (with_nodes(lambda nodes: nodes[:-1]), '"head" is read before it is made'),
        (with_nodes(lambda nodes: [nodes[0], *nodes]), "defined twice"),
        (misdeclared(), r'linear "head".*400'),
        (with_entry(classifier(), input_names=("a", "b")), "another number of inputs"),
        (with_entry(counter(), writes=("absent",)), 'no state "absent"'),
        (replace(counter(), entries=counter().entries[:1] * 2), 'more than one entry point is named "add"'),
        (with_partitions((0, 1)), "each node once"),
        (with_partitions((1, 2), (0,)), "before that node's inputs"),
        (replace(classifier(), preprocessing=Preprocessing(std=(0.0,))), "above zero"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_illegal_model_is_refused(model, message):
    with pytest.raises(Error, match=message):
        verify(model)
