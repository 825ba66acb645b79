"""A damaged file is read, or refused with one `Error`. Nothing else is raised, and nothing large is allocated."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

from pocketgraph.converter.formats.tflite.decode import read
from pocketgraph.converter.formats.tflite.encode import write
from pocketgraph.converter.formats.tflite.file import DeclaredTensor, File, Type
from pocketgraph.converter.formats.tflite.reader import from_bytes, supported_ops
from pocketgraph.converter.formats.tflite.writer import export
from pocketgraph.schema.errors import Error
from tests import small_models
from tests.converter.formats.tflite.files import Sketch, sketched
from tests.converter.formats.tflite.recipes import RECIPES

pytestmark = pytest.mark.filterwarnings("ignore::pocketgraph.schema.errors.Notice", "error::RuntimeWarning")

ODD_NUMBERS = -(2**31), -2, -1, 0, 1, 2, 3, 7, 1 << 16, 2**31 - 1
MOST_BYTES = 200 << 20


def originals():
    return [export(make()) for make in small_models.ALL] + [sketched(recipe).content for recipe in RECIPES.values()]


def with_changed_bytes(content, random):
    changed = bytearray(content)
    for place in random.integers(8, len(content) - 4, random.integers(1, 4)):
        if random.random() < 0.5:
            changed[place] = random.integers(256)
        else:
            changed[place & ~3 : (place & ~3) + 4] = np.int32(random.choice(ODD_NUMBERS)).tobytes()
    return bytes(changed)


def with_changed_graph(content, random):
    """Still a sound flatbuffer, so that the damage reaches the converters."""

    def pick(choices):
        return choices[random.integers(len(choices))]

    def swapped(items, change):
        place = random.integers(len(items)) if items else 0
        return tuple(change(item) if i == place else item for i, item in enumerate(items))

    def tensor(old):
        odd = None if old.data is None else np.resize(np.int32([pick(ODD_NUMBERS)]).view(np.uint8), old.data.size)
        shapes = swapped(old.shape, lambda _: pick(ODD_NUMBERS)), old.shape[1:], (1, *old.shape)
        changes = {"shape": pick(shapes), "type": pick(list(Type)), "data": odd, "is_variable": not old.is_variable}
        return replace(old, **dict([pick([*changes.items(), ("signature", (-1,) * len(old.shape))])]))

    def operator(old):
        code = pick(sorted(supported_ops()))
        numbers = [name for name, value in old.options.items() if type(value) is int]
        changes = [
            {"code": code, "custom_options": None if code.isupper() else old.custom_options or b""},
            {"inputs": swapped(old.inputs, lambda _: int(random.integers(-1, len(graph.tensors))))},
            {"inputs": old.inputs[:-1]},
            {"outputs": old.outputs[:-1]},
            {"options": {**old.options, **({pick(numbers): pick([-1, 0, 3, 127])} if numbers else {})}},
        ]
        return replace(old, **pick(changes))

    file = read(content)
    graph = pick(file.subgraphs)
    if random.random() < 0.5:
        changed = replace(graph, tensors=swapped(graph.tensors, tensor))
    else:
        changed = replace(graph, operators=swapped(graph.operators, operator))
    return write(replace(file, subgraphs=tuple(changed if other is graph else other for other in file.subgraphs)))


@pytest.mark.parametrize("damage", [with_changed_bytes, with_changed_graph])
def test_random_damage(damage):
    random, refusals = np.random.default_rng(0), []
    files = [damage(content, random) for content in originals() for _ in range(3)]
    tracemalloc.start()
    try:
        for content in files:
            try:
                from_bytes(content)
            except Error as error:
                refusals.append(str(error))
        assert tracemalloc.get_traced_memory()[1] < MOST_BYTES
    finally:
        tracemalloc.stop()
    assert refusals
    assert [text for text in refusals if not text.isprintable()] == []


def test_a_cut_file_is_refused():
    content = export(small_models.classifier())
    for length in range(0, len(content) - 64, 97):
        with pytest.raises(Error, match=r"not a TFLite file|damaged or cut short"):
            from_bytes(content[:length])


def calling(target, times):
    s = Sketch()
    x, flag = s.input(1), s.constant(True)
    for _ in range(times):
        x = s("IF", flag, x, then_subgraph_index=target, else_subgraph_index=target)
    return s.subgraph(x)


def test_recursion_is_refused():
    with pytest.raises(Error, match="calls itself"):
        from_bytes(write(File((calling(0, 1),))))


def test_calls_that_multiply_are_refused():
    with pytest.raises(Error, match="too many nodes"):
        from_bytes(write(File((*(calling(i + 1, 4) for i in range(25)), calling(0, 0)))))


def test_a_huge_state_is_refused_before_it_is_made():
    s = Sketch()
    s.add(DeclaredTensor("", Type.FLOAT32, (1 << 14, 1 << 15), is_variable=True))
    with pytest.raises(Error, match="far more than the file holds"):
        from_bytes(write(File((s.subgraph(s.input(1)),))))
