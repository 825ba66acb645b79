"""The quantizer's techniques. Each can be left out, so that its worth can be measured."""

from enum import StrEnum


class Technique(StrEnum):
    RANGES = "ranges by error"
    EQUALIZATION = "equalization"
    CENTRING = "centring"
    EPILOGUES = "float epilogues"
    FOLDING = "constants folded into the next layer"
    FEEDBACK = "rounding with feedback"
    BIAS_CORRECTION = "bias correction"
    FLOAT_ACCUMULATORS = "floats from accumulators"
    PADDING = "padding left out"
