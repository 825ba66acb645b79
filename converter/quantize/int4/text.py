"""A language model writes its own samples, and is judged by what it predicts on others that it wrote."""

from collections.abc import Sequence

import numpy as np

from pocketgraph.converter.options import Progress
from pocketgraph.converter.quantize.probe import Sample
from pocketgraph.language.agreement import TextAgreement
from pocketgraph.runtime.interpreter import Interpreter
from pocketgraph.schema.model import Model
from pocketgraph.schema.ops.special import softmax
from pocketgraph.schema.types import Array

ALL_LOGITS = "all_logits"
"""The entry point that gives the logits of every position."""

_PASSAGE = 256


def is_language_model(model: Model) -> bool:
    return model.metadata.get("task") == "generate" and any(entry.name == ALL_LOGITS for entry in model.entries)


def passage_length(model: Model) -> int:
    return min(_PASSAGE, int(model.metadata.get("context", _PASSAGE)))


def write(model: Model, passages: int, progress: Progress) -> list[Sample]:
    """Sampled at temperature 1. A quarter follow an end token, which opens a document or a turn of a chat.

    The others start from a random token among the first quarter, which in a BPE vocabulary are the commonest.
    """
    interpreter, rng, entry = Interpreter(model), np.random.default_rng(0), model.entry()
    (name,), vocabulary = entry.input_names, int(entry.graph.outputs[0].shape[-1])
    ends = [int(token) for token in model.metadata.get("end_tokens", "").split(",") if token.isdecimal()]
    ends = [token for token in ends if token < vocabulary]
    samples: list[Sample] = []
    for passage in progress(range(passages), "Writing text to calibrate on", passages):
        interpreter.reset()
        tokens = np.zeros(passage_length(model), entry.inputs[name].dtype.numpy)
        tokens[0] = ends[0] if ends and passage % 4 == 0 else rng.integers(vocabulary // 4 + 1)
        for i in range(1, len(tokens)):
            (logits,) = interpreter.run({name: tokens[i - 1 : i]}).values()
            bounds = np.cumsum(softmax(logits, -1))
            tokens[i] = min(np.searchsorted(bounds, np.float32(rng.random()) * bounds[-1]), vocabulary - 1)
        samples.append({name: tokens})
    return samples


def compare(floats: Model, quantized: Model, samples: Sequence[Sample], progress: Progress) -> TextAgreement:
    """The float model runs in NumPy, which reads its weights where they are. The kernels would pack a copy."""
    interpreters, agreement = (Interpreter(floats, ["reference"]), Interpreter(quantized)), TextAgreement()
    for sample in progress(samples, "Comparing the predictions", len(samples)):
        (tokens,) = sample.values()
        expected, actual = (_logits(interpreter, tokens)[:-1] for interpreter in interpreters)
        agreement.add(expected, actual, tokens[1:])
    return agreement


def _logits(interpreter: Interpreter, tokens: Array) -> Array:
    interpreter.reset()
    (logits,) = interpreter.run(tokens, entry=ALL_LOGITS).values()
    return logits
