"""Integer inputs and outputs."""

from pocketgraph.runtime.samples import Sample
from pocketgraph.schema.model import Model


def as_inputs(floats: Model, quantized: Model, sample: Sample) -> Sample:
    """A sample of the float model, as the quantized one takes it."""
    before, found = floats.entry().inputs, dict(sample)
    for name, value in quantized.entry().inputs.items():
        if value.quantization is not None and before[name].quantization is None:
            found[name] = value.quantization.quantize(sample[name])
    return found
