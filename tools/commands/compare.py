from argparse import Namespace
from collections.abc import Sequence
from typing import Any

from pocketgraph.converter import settings
from pocketgraph.converter.check.findings import OWN_NUMBERS, Finding, Tally, Verdict
from pocketgraph.converter.check.kernels import CALLS_WITH_STATE, check_kernels, kernel_fault
from pocketgraph.converter.check.trials import NOISE, ONE_SAMPLE
from pocketgraph.converter.runners import PocketRunner
from pocketgraph.converter.sources import Location, open_source
from pocketgraph.converter.targets import Format
from pocketgraph.runtime.data.metrics import Agreement, Precision, decibels, percent
from pocketgraph.runtime.data.samples import Samples, load_samples, random_samples
from pocketgraph.schema.errors import quoted
from pocketgraph.schema.randomness import draws
from pocketgraph.tools import reconcile, subjects, terminal, text_comparison
from pocketgraph.tools.cli import FAILED
from pocketgraph.tools.expectations import Expectation
from pocketgraph.tools.layers import compare_layers
from pocketgraph.tools.models import find_model
from pocketgraph.tools.subjects import Subject

_RANDOM_SAMPLES = 4
_OUR_BUG = "a bug in pocketgraph's CPU kernels"


def run(arguments: Namespace) -> int:
    locations = [find_model(name, subjects.SUFFIXES) for name in (arguments.model, *arguments.others)]
    if text_comparison.is_for_text(arguments, locations):
        return text_comparison.compare(arguments, locations)
    reference, others = _subjects(locations, arguments.formats or "")
    reconcile.share_preprocessing([reference, *others])
    samples, on_noise = _samples(arguments.inputs, reference), arguments.inputs is None
    tallies = [Tally(reference.entry) for _ in others]
    for sample in terminal.progress(samples, "Comparing", len(samples)):
        inputs = list(sample.values())
        expected = reconcile.real_outputs(reference, inputs)
        for other, tally in zip(others, tallies, strict=True):
            tally.add(expected, reconcile.outputs_like(expected, other, reference, inputs))

    rows, reference_is_wrong = [], _has_wrong_kernels(reference, reference, samples)
    for other, tally in zip(others, tallies, strict=True):
        wrong = _has_wrong_kernels(other, reference, samples) or reference_is_wrong
        fault = Finding(Verdict.DIFFERS, _OUR_BUG) if wrong else None
        if fault is None and _draw_apart(reference, other):
            fault = Finding(Verdict.UNCHECKED, OWN_NUMBERS.format("each runtime"))
        expectation = Expectation.of(reference, other, arguments.min_sqnr, on_noise)
        row: dict[str, Any] = {
            "model": other.name,
            "runtime": other.runner.runtime,
            "min_sqnr_db": expectation.least,
            "expected_sqnr_db": expectation.usual,
            "outputs": [_figures(name, each, fault or expectation.judge(each)) for name, each in tally.outputs.items()],
            "tasks": list(map(vars, tally.tasks.figures())),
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
        "caveat": NOISE if on_noise else ONE_SAMPLE if len(samples) == 1 else None,
        "comparisons": rows,
        "passed": all(row["passed"] for row in rows),
    }
    terminal.print_json(result) if arguments.json else _print(result)
    unexplained = [
        output
        for row in rows
        for output in row["outputs"]
        if output["verdict"] in (Verdict.DOUBTFUL, Verdict.DIFFERS) and output["reason"] != _OUR_BUG
    ]
    if unexplained:
        _suggest_causes(locations, [reference, *others], on_noise)
        if not arguments.per_layer:
            terminal.say("note", "--per-layer shows where two models part")
    return 0 if result["passed"] else FAILED


def _draw_apart(*versions: Subject) -> bool:
    """Whether they draw random numbers, and not all from our generator."""
    is_random = any(each.model is not None and draws(each.model.graph) for each in versions)
    return is_random and not all(isinstance(each.runner, PocketRunner) for each in versions)


def _has_wrong_kernels(subject: Subject, reference: Subject, samples: Samples) -> bool:
    """A bar for two different models cannot see a small fault of ours, so the kernels have a check of their own."""
    if subject.model is None or not subject.runs_our_kernels:
        return False
    entry = subject.model.entry()
    given = (reconcile.inputs_for(subject, reference, list(sample.values())) for sample in samples[:CALLS_WITH_STATE])
    found = check_kernels(subject.model, entry, [dict(zip(entry.input_names, each, strict=True)) for each in given])
    if found.verdict is Verdict.DIFFERS:
        terminal.say("WARNING", f"{quoted(subject.name)}: {kernel_fault(found)}")
    return found.verdict is Verdict.DIFFERS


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
    return load_samples(data, reference.entry, reference.preprocessing, quantize_floats=True)


def _figures(name: str, agreement: Agreement, found: Finding) -> dict[str, Any]:
    sqnr = agreement.reported_sqnr
    return {
        "name": name,
        "max_error": agreement.max_error,
        "sqnr_db": sqnr,
        "worst_sqnr_db": None if sqnr is None else agreement.worst_sqnr,
        "scores_sqnr_db": agreement.scores and agreement.scores.sqnr,
        "cosine": agreement.cosine,
        "top1_agreement": agreement.top1,
        "agreement": agreement.share,
        "verdict": found.verdict,
        "reason": found.detail,
        "passed": found.verdict is not Verdict.DIFFERS,
    }


def _cells(output: dict[str, Any]) -> list[str]:
    verdict = output["verdict"].upper() if output["verdict"] is Verdict.DIFFERS else output["verdict"]
    verdict += f": {output['reason']}" if output["reason"] else ""
    if output["agreement"] is not None:
        return ["", "", "", percent(output["agreement"]), verdict]
    top1 = "" if output["top1_agreement"] is None else f"{output['top1_agreement']:.1%}"
    return [f"{output['max_error']:.3g}", decibels(output["sqnr_db"]), f"{output['cosine']:.6f}", top1, verdict]


def _print(result: dict[str, Any]) -> None:
    inputs = f"{result['samples']} sample(s), {result['inputs']}" + f" ({result['caveat']})" * bool(result["caveat"])
    terminal.line(f"Against {result['reference']} on {result['runtime']}: {inputs}")
    pairs = [(row, output) for row in result["comparisons"] for output in row["outputs"]]
    same = ">top-1 or agreement" if any(output["agreement"] is not None for _, output in pairs) else ">top-1"
    terminal.table(
        ["model", "runtime", "output", ">max error", ">signal to noise", ">cosine", same, "verdict"],
        ([row["model"], row["runtime"], output["name"], *_cells(output)] for row, output in pairs),
    )
    for row, output in pairs:
        if (ratio := output["scores_sqnr_db"]) is not None:
            terminal.line(f"{row['model']}: the scores in {output['name']}, taken alone, have {decibels(ratio)}")
    for row in result["comparisons"]:
        for task in row["tasks"]:
            terminal.line(f"{row['model']}: {task['text']} ({', '.join(task['outputs'])})")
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
                    decibels(layer["sqnr_db"]),
                    "departs" * layer["departs"],
                ]
                for layer in row["layers"]
            ),
        )
        first = row["first_departure"]
        terminal.line("No layer departs." if first is None else f"The first layer that departs is {quoted(first)}.")
