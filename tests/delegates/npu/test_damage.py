"""A damaged or hostile stream is one `Error`, or else gives the graph's own result."""

import random
from dataclasses import fields, is_dataclass, replace
from enum import IntEnum

import numpy as np
import pytest

from pocketgraph.delegates.npu import isa
from pocketgraph.delegates.npu.compiler import compile_graph
from pocketgraph.delegates.npu.delegate import NpuProgram, read_blob
from pocketgraph.delegates.npu.encoding import encode, seal
from pocketgraph.delegates.npu.executable import Contents, Segment
from pocketgraph.delegates.npu.figures import measure
from pocketgraph.delegates.npu.listing import disassemble
from pocketgraph.delegates.npu.machine import aligned
from pocketgraph.delegates.npu.view import View
from pocketgraph.schema import ops
from pocketgraph.schema.errors import Error
from pocketgraph.schema.evaluate import evaluate_graph
from pocketgraph.schema.types import Rounding
from tests.delegates.npu.networks import Net, machine, random_inputs, run_program

CHIP = machine(1200)


class Victim:
    def __init__(self, seed=0):
        net = Net(seed)
        x = net.image(1, 6, 5, 4)
        y = net.apply_scaled(ops.ADD, x, net.conv(net.conv(x, 16, 3, weights="peaked"), 4))
        y = net.norm(net.apply_scaled(ops.ADD, y, net(ops.Gather(), net.noise(9, 4), net.indices(1, 6, 5))))
        self.graph = net.graph(net(ops.Pad((0, 1, 1, 0), (0, 1, 0, 0)), y), net.apply_scaled(ops.Softmax(3), y))
        self.executable = compile_graph(self.graph, CHIP).executable
        self.blob, self.inputs = encode(self.executable), random_inputs(self.graph)
        self.expected = evaluate_graph(self.graph, self.inputs)

    def load(self, blob):
        return read_blob(self.graph, blob, CHIP, Rounding.FLOAT32)

    def is_refused(self, blob):
        try:
            compiled = self.load(blob)
            measure(compiled), list(disassemble(compiled.executable))
            found = run_program(NpuProgram(compiled), self.graph, self.inputs)
        except Error:
            return True
        assert all(map(np.array_equal, found, self.expected))
        return False


@pytest.fixture(scope="module")
def victim():
    made = Victim()
    assert not made.is_refused(made.blob)
    return made


def mutated(item, rng):
    """With one field, at any depth, changed; or with one item of a sequence dropped, doubled or moved."""
    if is_dataclass(item):
        name = rng.choice([field.name for field in fields(item) if getattr(item, field.name) is not None])
        return replace(item, **{name: mutated(getattr(item, name), rng)})
    if isinstance(item, View):
        name = rng.choice(View._fields)
        return item._replace(**{name: mutated(getattr(item, name), rng)})
    if isinstance(item, bool):
        return not item
    if isinstance(item, tuple):
        items, index = list(item), rng.randrange(len(item))
        if len(items) > 3 and rng.random() < 0.2:
            taken = items.pop(index)
            for _ in range(rng.randrange(3)):
                items.insert(rng.randrange(len(items)), taken)
        else:
            items[index] = mutated(items[index], rng)
        return tuple(items)
    if isinstance(item, IntEnum):
        return rng.choice([other for other in type(item) if other is not item])
    return rng.choice([item + 1, item - 1, item + 16, -item - 1, 0, 2 * item, 2**31, 2**62, -(2**63)])


def test_any_changed_or_cut_byte_fails_the_checksum(victim):
    for position in range(0, len(victim.blob), 7):
        changed = bytearray(victim.blob)
        changed[position] ^= 1 << position % 8
        assert victim.is_refused(bytes(changed))
        assert victim.is_refused(victim.blob[:position])


def test_changed_bytes_with_the_checksum_repaired(victim):
    rng, refused = random.Random(0), 0
    for _ in range(200):
        body, at = bytearray(victim.blob[:-4]), rng.randrange(len(victim.blob) - 4)
        body[at : at + rng.choice([1, 1, 1, 9, len(body)])] = rng.choice([rng.randbytes(1), b"\xff" * 8 + b"\x7f"])
        refused += victim.is_refused(seal(bytes(body)))
    assert refused > 150


def test_changed_fields(victim):
    rng, refused = random.Random(0), 0
    for name in rng.choices(["stream", "claims", "segments", "allocations", "groups"], [12, 3, 2, 1, 1], k=300):
        changed = replace(victim.executable, **{name: mutated(getattr(victim.executable, name), rng)})
        refused += victim.is_refused(encode(changed))
    assert refused > 200


def test_a_change_that_few_inputs_would_show(victim):
    stream = [
        replace(each, stage=replace(each.stage, high=126)) if isinstance(each, isa.Add) else each
        for each in victim.executable.stream
    ]
    with pytest.raises(Error, match=r"damaged .*has the wrong stage.*convert the model again"):
        victim.load(encode(replace(victim.executable, stream=tuple(stream))))


def test_the_stream_of_another_model_of_the_same_shapes(victim):
    assert victim.is_refused(Victim(seed=1).blob)


def test_memory_and_work_are_bounded_by_the_graph(victim):
    executable = victim.executable
    *kept, last = (segment for segment in executable.segments if segment.contents is not Contents.SPILL)
    spill = Segment(Contents.SPILL, 0, aligned(last.address + last.size), 2**31)
    load = next(each for each in executable.stream if isinstance(each, isa.Load))
    for changes, reason in [
        ({"segments": (*kept, last, spill)}, "segment|out of range"),
        ({"machine": machine(64 << 20)}, "another NPU"),
        ({"stream": (load,) * 2000 + executable.stream}, "more bytes than the graph has use for"),
        ({"claims": executable.claims * 9}, "too often"),
    ]:
        with pytest.raises(Error, match=reason):
            victim.load(encode(replace(executable, **changes)))
