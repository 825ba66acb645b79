"""The worth of each of the quantizer's techniques: pure int8 with all of them, and with one left out at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from pocketgraph.converter.options import QuantizeOptions, Scheme, silent
from pocketgraph.converter.quantize.affine import fold_into_readers
from pocketgraph.converter.quantize.lowering import lower
from pocketgraph.converter.quantize.precision import epilogues
from pocketgraph.converter.quantize.preparation import Job, Survey, without_compounds
from pocketgraph.converter.quantize.probe import Sample
from pocketgraph.converter.quantize.techniques import Technique
from pocketgraph.schema.model import Model

HEADER = ["dB with all", *(f"without {technique}" for technique in Technique)]

_CHANGING_THE_SURVEY = Technique.FOLDING, Technique.PADDING


def row(floats: Model, samples: Sequence[Sample], decibels: Callable[[Model], float]) -> Iterator[str]:
    """A cell is empty where the model has nothing that the technique works on."""
    floats = without_compounds(floats)
    job = Job(QuantizeOptions(Scheme.INT8, float_epilogues=True), samples, silent)
    survey, graph = Survey(floats, job), floats.graph
    applies = {
        Technique.EPILOGUES: bool(epilogues(graph)),
        Technique.FOLDING: fold_into_readers(graph, survey.shared, ()).nodes != graph.nodes,
        Technique.PADDING: any(node.op.name == "attention" and len(node.inputs) > 3 for node in graph.nodes),
    }
    full = decibels(lower(*survey.prepare()))
    yield f"{full:.1f}"
    for technique in Technique:
        if not applies.get(technique, True):
            yield ""
            continue
        lesser = replace(job, without=[technique])
        other = Survey(floats, lesser) if technique in _CHANGING_THE_SURVEY else survey.for_job(lesser)
        yield f"{decibels(lower(*other.prepare())) - full:+.1f}"
