"""Small sound files that between them hold every op, scheme and rounding, and some that are sound but absurd."""

import warnings
from contextlib import suppress
from dataclasses import replace
from random import Random

import pocketgraph as pg
from pocketgraph.converter.formats.hub import vocabulary
from pocketgraph.converter.formats.hub.decoder import Decoder
from pocketgraph.delegates.cpu import program
from pocketgraph.language.chat import ChatFormat
from pocketgraph.runtime.conformance.cases import CASES, Storage, make_case
from pocketgraph.schema import dims, ops, reader, writer
from pocketgraph.schema.builder import Builder
from pocketgraph.schema.model import Model
from pocketgraph.schema.types import Arithmetic, DType, Quantization, Rounding
from tests import hub_models, small_models
from tests.delegates.cpu import test_decoding
from tests.delegates.cpu.recipes import RECIPES
from tests.library import models
from tests.schema import damage, test_ops
from tests.small_models import floats

MOST_BYTES = 96 << 10
_MOST_TENSOR_BYTES = 64 << 10
"""A quarter of the target's limit, which leaves the mutator room."""
_DRAWS, _CHANGES = 12, 2


def _of_every_op():
    """Each with its operands as inputs, and with all but the first as constants."""
    for op, arrays, _ in test_ops.CASES:
        for input_count in {len(arrays), min(len(arrays), 1)}:
            b = Builder()
            inputs = [b.input(f"x{i}", x.shape, DType.of(x.dtype)) for i, x in enumerate(arrays[:input_count])]
            yield b.graph(*b.apply(op, [*inputs, *map(b.constant, arrays[input_count:])]))


def _softmax_of_tflite(m):
    """Only this output has a kernel of its own in `fixed` rounding."""
    return m.stored(ops.Softmax(1), Quantization(DType.INT8, 1 / 256, -128), m.input(3, 11))


def _two_rows(m):
    """So low a picture takes the smaller of Winograd's tiles."""
    return m.layer(ops.Conv(padding=(1, 1, 1, 1)), m.input(1, 2, 24, 40), 48, 3, 3, 40)


def _graphs():
    yield from _of_every_op()
    for storage, recipe in (Storage.INT8, _softmax_of_tflite), (Storage.INT8, _two_rows), (Storage.FLOAT32, _two_rows):
        yield make_case(storage, recipe).graph
    yield from (make().graph for make in CASES.values())
    for recipe, storages in RECIPES.items():
        yield from (make_case(storages[seed % len(storages)], recipe, seed).graph for seed in range(_DRAWS))


class _Bigrams(Decoder):
    """The least of language models, so that the file is mostly its tokenizer."""

    def logits(self, tokens, positions, last_only):
        return pg.nn.functional.embedding(tokens, pg.tensor(floats(0, 400, 2))) @ pg.tensor(floats(1, 2, 400))


def _language_models():
    chat = ChatFormat("<|turn|>s\n", "<|end|>u", "<|turn|>u\n", "<|end|>a", "<|end|>a", "<|end|>u", " ").stored()
    for kind in hub_models.TOKENIZERS:
        stored = {"tokenizer": vocabulary.tables(hub_models.tokenizer(kind), [0]), "chat": chat}
        yield replace(_Bigrams(128).captured(), attachments=stored)


def _whole_models():
    yield from _language_models()
    yield from (make() for make in models.ALL)
    classifier = small_models.classifier(dims.symbol("batch", 1, 3))
    yield replace(classifier, attachments={"vocabulary.txt": b"ant\nbee\n"})
    picture = 1, 3, dims.symbol("height", 2, 24), dims.symbol("width", 2, 24)
    for quantization in None, Quantization(DType.INT8, 0.02):
        yield replace(classifier, entries=models.identity(picture, quantization=quantization).entries)
    calibration = floats(0, 4, 3, 8, 8)
    yield pg.convert(classifier, quantize="int8", calibration=calibration, device="microcontroller")._model
    for options in [
        {"quantize": "int8", "calibration": floats(0, 4, 9, 9, 16)},
        {"quantize": "int8", "calibration": floats(0, 4, 9, 9, 16), "io_type": "int8", "rounding": "fixed"},
        {"quantize": "int16x8", "calibration": floats(0, 4, 9, 9, 16)},
        {"quantize": "int8-dynamic"},
        {"quantize": "fp16"},
    ]:
        yield pg.convert(models.convolutions(), **options)._model
    for source in models.convolutions(), models.encoder():
        yield replace(pg.convert(source, quantize="fp16")._model, arithmetic=Arithmetic.FP16_EVERYWHERE)
    yield test_decoding.converted()._model
    for scheme in "int8-dynamic", "int4", "int4-dynamic":
        yield pg.convert(models.encoder(), quantize=scheme)._model


def _models():
    yield from _whole_models()
    for graph in _graphs():
        outputs = [value for node in graph.nodes for value in node.outputs]
        if all(value.type.nbytes <= _MOST_TENSOR_BYTES for value in [*graph.inputs, *outputs]):
            roundings = list(Rounding) if any(value.quantization for value in outputs) else [Rounding.FLOAT32]
            yield from (replace(Model.of(graph), rounding=rounding) for rounding in roundings)
            if any(value.type.dtype is DType.FLOAT16 for node in graph.nodes for value in node.inputs[1:]):
                yield replace(Model.of(graph), arithmetic=Arithmetic.FP16_EVERYWHERE)


def files():
    """A changed graph has its types inferred again, so it reaches further than the mutator's changes often do."""
    warnings.simplefilter("ignore")
    random = Random(0)
    for model in _models():
        if len(content := program.serialize(model)) > MOST_BYTES:
            continue
        yield content
        for _ in range(_CHANGES):
            with suppress(pg.Error):
                yield program.serialize(reader.parse(damage.with_changed_graph(writer.serialize(model), random)))
