"""Changes to `.pocket` files that the checksum does not catch, because it is worked out again."""

import math
import struct
import warnings
import zlib
from dataclasses import fields, replace
from enum import Enum

import numpy as np

import pocketgraph as pg
from pocketgraph.runtime.conformance.cases import CASES
from pocketgraph.runtime.data.samples import random_samples
from pocketgraph.schema import reader, writer
from pocketgraph.schema.builder import Builder
from pocketgraph.schema.graph import Graph, Value, constant
from pocketgraph.schema.model import Model
from pocketgraph.schema.specialize import example_sizes, specialize
from pocketgraph.schema.types import DType, Quantization, Rounding
from pocketgraph.schema.work import multiply_accumulates
from tests import small_models

LIMITS = {"POCKETGRAPH_MAX_TENSOR_BYTES": str(4 << 20), "POCKETGRAPH_MAX_LOOP_TRIPS": "200"}
"""A changed file may be a sound model that is merely huge. These keep such a one quick."""
_MOST_WORK = 50_000_000

_INTEGERS = 0, 1, -1, 2, 3, 5, 17, 255, 1 << 16, 2**31 - 1, 2**31, -(2**31), 1 << 40, 2**63 - 1, -(2**63)
_FLOATS = 0.0, -1.0, 1e-40, 1e-20, 0.5, 1e20, 3e38, 1e300, math.inf, -math.inf, math.nan


def originals(names=CASES):
    """Files with every op and storage: the cases of the conformance suite, and the small models."""
    models = [*(Model.of(CASES[name]().graph) for name in names), *(make() for make in small_models.ALL)]
    return [content for content in map(writer.serialize, models) if len(content) < 64 << 10]


def with_checksum(content):
    return content[:-4] + struct.pack("<I", zlib.crc32(content[:-4]))


def with_changed_bytes(content, random):
    """In the flatbuffer, as the weights after it may hold anything."""
    changed, (graph_bytes,) = bytearray(content), struct.unpack("<Q", content[-24:-16])
    for _ in range(random.randint(1, 3)):
        at = random.randrange(graph_bytes - 8)
        word = struct.pack("<q", random.choice(_INTEGERS))[: random.choice([4, 8])]
        new, at = (word, at & ~3) if random.random() < 0.5 else (random.randbytes(1), at)
        changed[at : at + len(new)] = new
    return with_checksum(bytes(changed))


def with_changed_graph(content, random):
    """One attribute or input is changed and every type inferred again, so the verifier may well let it through."""
    model = reader.parse(content)
    graph, b = model.graph, Builder()
    victim = random.choice([*graph.nodes, *graph.inputs, *graph.constants()])
    new = {value: _other_value(value, random) for value in (victim,) if isinstance(value, Value)}
    b.inputs = [new.get(value, value) for value in graph.inputs]
    for node in graph.nodes:
        op, scales = node.op, [value.quantization for value in node.outputs]
        if node is victim and fields(op) and random.random() < 0.8:
            name = random.choice(fields(op)).name
            op = replace(op, **{name: _other(getattr(op, name), random)})
        elif node is victim:
            scales = [_other_quantization(found, random) for found in scales]
        new.update(zip(node.outputs, b.apply(op, [new.get(v, v) for v in node.inputs], scales), strict=False))
    entry = model.entry().with_graph(b.graph(*(new.get(value, value) for value in graph.outputs)))
    return writer.serialize(replace(model, entries=(entry,), rounding=random.choice(list(Rounding))))


def _other(old, random):
    if isinstance(old, tuple):
        at = random.randrange(len(old)) if old else 0
        return tuple(_other(item, random) if i == at else item for i, item in enumerate(old))
    if isinstance(old, bool | Graph):
        return old is False if isinstance(old, bool) else old
    if isinstance(old, Enum):
        return random.choice(list(type(old)))
    return random.choice(_FLOATS if isinstance(old, float) else _INTEGERS)


def _other_quantization(old, random):
    if old is None or random.random() < 0.2:
        return random.choice([None, Quantization(random.choice([DType.INT8, DType.UINT8, DType.INT16]), 0.1)])
    with np.errstate(all="ignore"):
        scales = old.scales * np.float32(random.choice([1, 1e-30, 1e-9, 1e9, 1e30]))
    zero_point = max(min(random.choice(old.dtype.range), 2**31 - 1), -(2**31))
    return Quantization(old.dtype, scales, random.choice([0, zero_point]), old.axis, old.block_size)


def _other_value(old, random):
    found = _other_quantization(old.quantization, random) if random.random() < 0.4 else old.quantization
    if not old.is_constant:
        type = old.type.with_shape(_other(old.shape, random)) if found == old.quantization else old.type
        return Value(old.name, type.quantized(found) if found else type)
    extremes = (*old.dtype.range, 0) if old.dtype.is_integer else _FLOATS
    with np.errstate(all="ignore"):
        elements = np.full(old.shape, random.choice(extremes)).astype((found or old).dtype.numpy)
    return constant(elements, found)


def _work(graph):
    nodes = list(specialize(graph, example_sizes(graph)).walk())
    pooled = (node.output.type.size * math.prod(getattr(node.op, "window", ())) for node in nodes)
    return sum(pooled) + sum(map(multiply_accumulates, nodes))


def runs(content):
    """Whether the file loads and runs. Anything but `Error` is a fault, and is raised."""
    try:
        model = reader.parse(content)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            interpreter = pg.Interpreter(model, threads=2)
            for entry in model.entries:
                if _work(entry.graph) < _MOST_WORK:
                    interpreter.run(random_samples(entry)[0], entry=entry.name)
    except pg.Error:
        return False
    return True
