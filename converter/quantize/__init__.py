"""Quantization: from a float model, and samples if there are any, to a smaller and faster one."""

from pocketgraph.converter.quantize.boundary import as_inputs
from pocketgraph.converter.quantize.calls import with_running_inputs
from pocketgraph.converter.quantize.inspection import check_samples
from pocketgraph.converter.quantize.keeping import check_kept
from pocketgraph.converter.quantize.layers import is_quantized
from pocketgraph.converter.quantize.schemes import Result, quantize
from pocketgraph.converter.quantize.synthesis import synthesize

__all__ = [
    "Result",
    "as_inputs",
    "check_kept",
    "check_samples",
    "is_quantized",
    "quantize",
    "synthesize",
    "with_running_inputs",
]
