import os
from argparse import Namespace
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pocketgraph.language import attachments
from pocketgraph.language.encoders import text_inputs
from pocketgraph.runtime.data.array_files import write_arrays
from pocketgraph.runtime.data.classes import top_classes
from pocketgraph.runtime.data.folders import IMAGE_SUFFIXES
from pocketgraph.runtime.data.samples import Samples, load_samples, random_samples
from pocketgraph.runtime.interpreter import Interpreter
from pocketgraph.schema import reader
from pocketgraph.schema.errors import Error, located, quoted, require
from pocketgraph.schema.files import check_destination
from pocketgraph.schema.graph import Value
from pocketgraph.schema.meanings import Detections
from pocketgraph.schema.model import Entry, Model
from pocketgraph.schema.types import Array
from pocketgraph.tools import speech, terminal
from pocketgraph.tools.renditions import renderer

_VALUES_PRINTED, _VALUES_IN_JSON = 8, 4096


def run(arguments: Namespace) -> int:
    model = reader.load(arguments.model)
    entry = model.entry(arguments.entry)
    if arguments.output:
        check_destination(
            arguments.output, arguments.model, *(text.partition("=")[2] or text for text in arguments.data)
        )
        require(Path(arguments.output).suffix.lower() != ".npy", "outputs are saved by name; end -o in .npz")
    has_arrays = not arguments.text and all(name.lower().endswith((".npy", ".npz")) for name in arguments.data)
    require(
        has_arrays or attachments.CONTEXT not in model.attachments, "it is a language model; use `pocketgraph generate`"
    )
    if attachments.SPEECH in model.attachments and not has_arrays:
        return speech.transcribe(arguments)
    require(arguments.language is None, "--language is for a speech model and a recording; leave it out")
    samples = _samples(arguments.data, entry, model) if arguments.text is None else _texts(arguments, entry, model)
    render = arguments.output and renderer(model, entry, Path(arguments.output), arguments.data, len(samples))
    interpreter = Interpreter(model, arguments.delegate, arguments.threads, seed=arguments.seed)
    results, kept = [], []
    for index, sample in enumerate(samples):
        origin = quoted(arguments.text[index]) if arguments.text else samples.origin(index)
        with located(origin):
            outputs = interpreter.run(sample, entry=entry.name)
        kept += [outputs] * bool(arguments.output)
        picture = not arguments.text and origin.rstrip('"').lower().endswith(IMAGE_SUFFIXES)
        ranking = ((), False) if Detections.of(model, entry) else (model.labels, picture)
        described = [_output(name, value, outputs[name], *ranking) for name, value in entry.outputs.items()]
        results.append(
            {"input": origin.removeprefix('"').removesuffix('"') if picture else origin, "outputs": described}
        )
        if not arguments.json:
            _print(results[-1])
    if render:
        terminal.say("note", f"wrote {quoted(arguments.output)}, with {render(samples[0], kept[0])}")
    elif arguments.output:
        write_arrays(
            arguments.output, {name: _stacked(name, [each[name] for each in kept]) for name in entry.output_names}
        )
        terminal.say("note", f"wrote {quoted(arguments.output)}")
    if arguments.json:
        terminal.print_json({"samples": results})
    return 0


def _samples(texts: Sequence[str], entry: Entry, model: Model) -> Samples:
    if not texts:
        if entry.input_names:
            terminal.say("note", "no DATA was given, so the model runs on seeded noise")
        return random_samples(entry)
    named = [text.partition("=") for text in texts if "=" in text and not os.path.exists(text)]
    require(len(named) in (0, len(texts)), "give NAME=FILE for every input, or for none")
    require(len({name for name, _, _ in named}) == len(named), "an input is given twice; give each one file or folder")
    if len(named) == 1 and len(entry.input_names) == 1 and named[0][0] not in entry.input_names:
        raise Error(f"the model has no input {quoted(named[0][0])}; its input is {quoted(entry.input_names[0])}")
    data = {name: Path(file) for name, _, file in named} if named else texts[0] if len(texts) == 1 else texts
    return load_samples(data, entry, model.preprocessing, keep_batch=True)


def _texts(arguments: Namespace, entry: Entry, model: Model) -> Samples:
    require(not arguments.data, "give DATA or --text, not both")
    rows = [text_inputs(text, entry, model.attachments) for text in arguments.text]
    return load_samples(rows, entry, keep_batch=True)


def _output(name: str, value: Value, stored: Array, labels: Sequence[str], picture: bool) -> dict[str, Any]:
    described: dict[str, Any] = {"name": name, "dtype": value.dtype, "shape": stored.shape}
    real = value.type.to_real(stored)
    if stored.size:
        described |= {"min": stored.min().item(), "max": stored.max().item()}
    if stored.size <= _VALUES_IN_JSON:
        described["values"] = stored.ravel().tolist()
    one_row = real.dtype.kind == "f" and real.size > 1 and real.size in real.shape and np.isfinite(real).all()
    if one_row and (real.size == len(labels) or (picture and not labels)):
        described["top"] = list(map(vars, top_classes(real, labels)))
    return described


def _print(result: Mapping[str, Any]) -> None:
    terminal.line(result["input"])
    for output in result["outputs"]:
        if "top" not in output or len(result["outputs"]) > 1:
            values = output.get("values")
            if values is not None and len(values) <= _VALUES_PRINTED:
                content = ", ".join(f"{number:.6g}" for number in values)
            else:
                content = f"from {output['min']:.6g} to {output['max']:.6g}"
            terminal.line(f"  {output['name']}: {output['dtype']}{list(output['shape'])}  {content}")
        for prediction in output.get("top", ()):
            terminal.line(f"  {prediction['probability']:6.1%}  {prediction['label']}")


def _stacked(name: str, arrays: Sequence[Array]) -> Array:
    """As DATA is stacked: along the batch axis if there is one, else along a new one."""
    if len({array.shape for array in arrays}) > 1:
        raise Error(f"output {quoted(name)} differs in shape between samples; save them one at a time")
    if len(arrays) == 1:
        return arrays[0]
    return np.concatenate(arrays) if arrays[0].ndim > 1 or arrays[0].shape == (1,) else np.stack(arrays)
