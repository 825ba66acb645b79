"""`compare` for language models: how closely each follows the first, on a text."""

from argparse import Namespace
from collections.abc import Mapping, Sequence

import numpy as np

from pocketgraph.converter.sources import Location, open_source
from pocketgraph.language import attachments
from pocketgraph.language.agreement import MOST_DIVERGENCE, TextAgreement
from pocketgraph.language.generator import TextGenerator
from pocketgraph.runtime.data.metrics import percent
from pocketgraph.schema import files
from pocketgraph.schema.errors import located, quoted, require
from pocketgraph.schema.types import Array
from pocketgraph.tools import terminal
from pocketgraph.tools.cli import FAILED

_STRETCH = 512
"""Tokens. As in llama.cpp's figures, only the second half of each is scored, where the model has something to go on."""


def is_for_text(arguments: Namespace, locations: Sequence[Location]) -> bool:
    if repository := locations[0].repository:
        from pocketgraph.converter.formats.hub import reader

        return reader.is_ours(repository) and repository.json("config.json")["model_type"] != "whisper"
    if arguments.inputs is None and locations[0].suffix == ".pocket":
        return attachments.CONTEXT in open_source(locations[0]).model.attachments
    return str(arguments.inputs).lower().endswith(".txt")


def compare(arguments: Namespace, locations: Sequence[Location]) -> int:
    require(arguments.inputs is not None, "language models are compared on a text; give --inputs text.txt")
    require(len(locations) > 1, "give a .pocket file to compare with")
    plain = not (arguments.formats or arguments.per_layer) and arguments.min_sqnr is None
    require(plain, "language models are compared by their predictions; leave out --with, --per-layer and --min-sqnr")
    text, (reference, *others) = files.read_text(arguments.inputs), map(_generator, locations)
    tokens = np.array(reference._tokenizer.encode_prompt(text), np.int32)
    require(len(tokens) > 2, f"{quoted(arguments.inputs)} is too short; give a few pages of text")
    for location, other in zip(locations[1:], others, strict=True):
        same = other._vocabulary == reference._vocabulary and np.array_equal(
            other._tokenizer.encode_prompt(text), tokens
        )
        require(same, f"{quoted(location.path)} has another vocabulary; compare versions of one model")

    length = min(_STRETCH, len(tokens) - 1, *(each._context for each in (reference, *others)))
    starts, agreements = range(0, len(tokens) - length, length), [TextAgreement() for _ in others]
    for start in terminal.progress(starts, "Comparing", len(starts)):
        stretch = tokens[start : start + length + 1]
        expected = _second_half(reference, stretch[:-1])
        for other, agreement in zip(others, agreements, strict=True):
            agreement.add(expected, _second_half(other, stretch[:-1]), stretch[-len(expected) :])

    figures = {str(location.path): each.figures() for location, each in zip(locations[1:], agreements, strict=True)}
    passed = {name: each["kl_divergence"] <= MOST_DIVERGENCE for name, each in figures.items()}
    name, scored = str(locations[0].path), agreements[0].tokens
    if arguments.json:
        rows = [{"model": model, **each, "passed": passed[model]} for model, each in figures.items()]
        terminal.print_json({"reference": name, "tokens": scored, "comparisons": rows, "passed": all(passed.values())})
    else:
        terminal.line(f"Against {name}, on {scored:,} tokens of {arguments.inputs}")
        first = name, f"{agreements[0].figures()['reference_perplexity']:.2f}", "", "", ""
        rest = [(model, *_cells(each), "ok" if passed[model] else "FAILED") for model, each in figures.items()]
        terminal.table(["model", ">perplexity", ">KL divergence", ">same top token", ""], [first, *rest])
    return 0 if all(passed.values()) else FAILED


def _cells(figures: Mapping[str, float]) -> tuple[str, ...]:
    return f"{figures['perplexity']:.2f}", f"{figures['kl_divergence']:.4f}", percent(figures["same_top_token"])


def _generator(location: Location) -> TextGenerator:
    model = location.path if location.suffix == ".pocket" else open_source(location).model
    with located(quoted(location.path)):
        return TextGenerator(model)


def _second_half(generator: TextGenerator, tokens: Array) -> Array:
    generator.reset()
    if half := len(tokens) // 2:
        generator.feed(tokens[:half])
    return generator.feed(tokens[half:], all_logits=True)
