from argparse import Namespace
from collections.abc import Sequence
from typing import Any

from pocketgraph.converter import settings
from pocketgraph.converter.check import Precision
from pocketgraph.converter.sources import Location, open_source
from pocketgraph.converter.targets import Format
from pocketgraph.runtime.data.metrics import Agreement
from pocketgraph.runtime.data.samples import Samples, load_samples, random_samples
from pocketgraph.schema.errors import quoted
from pocketgraph.tools import reconcile, subjects, terminal
from pocketgraph.tools.cli import FAILED
from pocketgraph.tools.layers import compare_layers
from pocketgraph.tools.models import find_model
from pocketgraph.tools.subjects import Subject

_RANDOM_SAMPLES = 4


def run(arguments: Namespace) -> int:
    locations = [find_model(name, subjects.SUFFIXES) for name in (arguments.model, *arguments.others)]
    reference, others = _subjects(locations, arguments.formats or "")
    reconcile.share_preprocessing([reference, *others])
    samples = _samples(arguments.inputs, reference)
    agreements = [{port.name: Agreement() for port in reference.runner.outputs} for _ in others]
    for sample in terminal.progress(samples, "Comparing", len(samples)):
        inputs = list(sample.values())
        expected = reconcile.real_outputs(reference, inputs)
        for other, by_output in zip(others, agreements, strict=True):
            actual = reconcile.outputs_like(expected, other, reference, inputs)
            for agreement, *pair in zip(by_output.values(), expected, actual, strict=True):
                agreement.add(*pair)

    rows = []
    for other, by_output in zip(others, agreements, strict=True):
        bar = float(min(reference.precision, other.precision)) if arguments.min_sqnr is None else arguments.min_sqnr
        row: dict[str, Any] = {
            "model": other.name,
            "runtime": other.runner.runtime,
            "min_sqnr_db": bar,
            "outputs": [_figures(name, agreement, bar) for name, agreement in by_output.items()],
        }
        if arguments.per_layer:
            layers = compare_layers(reference, other, list(samples[0].values()))
            row["layers"] = list(map(vars, layers))
            row["first_departure"] = next((layer.name for layer in layers if layer.departs), None)
        row["passed"] = all(output["passed"] for output in row["outputs"]) and row.get("first_departure") is None
        rows.append(row)
    result = {
        "reference": reference.name,
        "runtime": reference.runner.runtime,
        "inputs": samples.description,
        "samples": len(samples),
        "comparisons": rows,
        "passed": all(row["passed"] for row in rows),
    }
    terminal.print_json(result) if arguments.json else _print(result)
    if not result["passed"]:
        _suggest_causes(locations, [reference, *others], on_noise=arguments.inputs is None)
    return 0 if result["passed"] else FAILED


def _suggest_causes(locations: Sequence[Location], versions: Sequence[Subject], on_noise: bool) -> None:
    """Those that lie in how the comparison was made, and not in a conversion."""

    def weights(script: Location) -> list[bytes]:
        return [value.elements.tobytes() for value in open_source(script).model.graph.constants()]

    if on_noise and any(version.precision is Precision.QUANTIZED for version in versions):
        terminal.say("note", "noise may lie outside the ranges that a model was calibrated on; give --inputs")
    for script in locations:
        if script.suffix == ".py" and weights(script) != weights(script):
            terminal.say("note", f"{quoted(script.path)} makes other weights each time; load them, or set a seed")


def _subjects(locations: Sequence[Location], exports: str) -> tuple[Subject, list[Subject]]:
    names = filter(None, map(str.strip, exports.split(",")))
    formats = [settings.choose("--with", name, (Format.TFLITE, Format.COREML, Format.ONNX)) for name in names]
    reference, *others = subjects.open_versions(locations)
    if formats or not others:
        model = reference.model or reference.read_graph()  # Reading it again raises the reason why that failed.
        if locations[0].suffix != ".pocket" and not others:
            others.append(subjects.of_model("converted", model))
        elif not formats:  # With nothing else to compare it with, our kernels are held against the ops' definitions.
            reference, others = subjects.of_model(reference.name, model, delegates="reference"), [reference]
        others += [subjects.exported(model, format) for format in formats]
    return reference, others


def _samples(data: str | None, reference: Subject) -> Samples:
    if data is None:
        return random_samples(reference.entry, _RANDOM_SAMPLES)
    return load_samples(data, reference.entry, reference.preprocessing, real=True)


def _figures(name: str, agreement: Agreement, bar: float) -> dict[str, Any]:
    return {
        "name": name,
        "max_error": agreement.max_error,
        "sqnr_db": agreement.sqnr,
        "worst_sqnr_db": agreement.worst_sqnr,
        "cosine": agreement.cosine,
        "top1_agreement": agreement.top1,
        "passed": agreement.sqnr >= bar,
    }


def _print(result: dict[str, Any]) -> None:
    terminal.line(
        f"Against {result['reference']} on {result['runtime']}: {result['samples']} sample(s), {result['inputs']}"
    )
    terminal.table(
        ["model", "runtime", "output", ">max error", ">signal to noise", ">cosine", ">top-1", "verdict"],
        (
            [
                row["model"],
                row["runtime"],
                output["name"],
                f"{output['max_error']:.3g}",
                terminal.decibels(output["sqnr_db"]),
                f"{output['cosine']:.6f}",
                "" if output["top1_agreement"] is None else f"{output['top1_agreement']:.1%}",
                "agrees" if output["passed"] else f"DIFFERS: under {row['min_sqnr_db']:g} dB",
            ]
            for row in result["comparisons"]
            for output in row["outputs"]
        ),
    )
    for row in (row for row in result["comparisons"] if "layers" in row):
        terminal.line()
        terminal.line(f"Layers of {row['model']}, each on the reference's inputs for the first sample")
        terminal.table(
            ["layer", "op", ">max error", ">steps", ">signal to noise", ""],
            (
                [
                    terminal.elided(layer["name"]),
                    layer["op"],
                    f"{layer['max_error']:.3g}",
                    "" if layer["max_steps"] is None else layer["max_steps"],
                    terminal.decibels(layer["sqnr_db"]),
                    "departs" * layer["departs"],
                ]
                for layer in row["layers"]
            ),
        )
        first = row["first_departure"]
        terminal.line("No layer departs." if first is None else f"The first layer that departs is {quoted(first)}.")
