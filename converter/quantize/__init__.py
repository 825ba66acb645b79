"""Quantization: from a float model, and samples if there are any, to a smaller and faster one."""

from pocketgraph.converter.quantize.schemes import Result, quantize

__all__ = ["Result", "quantize"]
