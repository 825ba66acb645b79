"""Holding a conversion's result against the model that went in."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pocketgraph.converter import quantize
from pocketgraph.converter.options import Progress
from pocketgraph.converter.sources import Source
from pocketgraph.runtime.data.metrics import Agreement, sqnr
from pocketgraph.runtime.data.metrics import Precision as Precision
from pocketgraph.runtime.data.samples import Sample, Samples
from pocketgraph.runtime.interpreter import Interpreter
from pocketgraph.schema.errors import Error, Notice, quoted
from pocketgraph.schema.model import Model
from pocketgraph.schema.types import Array


class Damage(Notice):
    """The result is far enough from its source that it should not be shipped unexamined."""

    prominent = True


@dataclass(frozen=True)
class Check:
    inputs: str
    """Which inputs it was made on."""
    outputs: dict[str, Agreement]
    example: Sample
    """One of them, as the result takes it."""

    @property
    def sqnr(self) -> float:
        """That of the worst output."""
        return min(agreement.sqnr for agreement in self.outputs.values())


def _real_outputs(model: Model) -> Callable[[Sample], list[Array]]:
    interpreter, values = Interpreter(model, ["cpu"]), model.entry().outputs
    return lambda sample: [values[name].type.to_real(array) for name, array in interpreter.run(sample).items()]


def check_conversion(
    source: Model,
    result: Model,
    samples: Samples,
    as_result: Callable[[Sample], Sample],
    inputs: str,
    progress: Progress,
) -> Check:
    """`as_result` turns a sample of the source into one of the result."""
    expected, actual = _real_outputs(source), _real_outputs(result)
    outputs = {name: Agreement() for name in source.entry().output_names}
    for sample in progress(samples, "Checking the result", len(samples)):
        for agreement, a, b in zip(outputs.values(), expected(sample), actual(as_result(sample)), strict=True):
            agreement.add(a, b)
    return Check(inputs, outputs, as_result(samples[0]))


def check_capture(source: Source, sample: Sample) -> None:
    """The graph must do what the user's own code does. It would not if, say, that code kept a counter."""
    if source.call is None:
        return
    expected, actual = source.call(list(sample.values())), _real_outputs(source.model)(sample)
    for name, a, b in zip(source.model.entry().output_names, expected, actual, strict=False):
        if len(expected) == len(actual) and (a.shape != b.shape or sqnr(a, b) < Precision.of(source.model)):
            advice = "look for randomness, training mode, or Python state that changes between calls"
            warnings.warn(f"output {quoted(name)} of the graph is not what the source gives; {advice}", Damage, 2)


def warn_of_damage(
    check: Check, model: Model, quantized: quantize.Result | None, samples: Samples, flags: Sequence[str]
) -> None:
    """The `samples` are those of the model before quantization."""
    if not check.outputs or check.sqnr >= Precision.of(model):
        return
    name = min(check.outputs, key=lambda name: check.outputs[name].sqnr)
    message = f"output {quoted(name)} keeps only {check.sqnr:.1f} dB of signal to noise on {check.inputs}"
    if quantized is None:
        message += "; find the pass that is to blame with --disable-pass"
    else:
        try:
            worst = [quoted(layer.name) for layer in quantized.worst_layers(samples)[:3]]
        except Error:
            worst = []
        message += f"; most noise enters at {', '.join(worst)}" * bool(worst) + f"; try {' or '.join(flags)}"
    warnings.warn(message, Damage, stacklevel=2)
