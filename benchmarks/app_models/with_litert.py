"""Quantizes with LiteRT's own quantizer, in the Python that has it: `with_litert.py FLOAT SAMPLES.npy OUTPUT`."""

import sys

import numpy as np
from ai_edge_litert.interpreter import Interpreter
from ai_edge_quantizer import recipe
from ai_edge_quantizer.quantizer import Quantizer


def main(floats, samples, output):
    ((signature, ports),) = Interpreter(floats).get_signature_list().items()
    quantizer = Quantizer(floats, recipe.static_wi8_ai8())
    calibration = quantizer.calibrate({signature: [{ports["inputs"][0]: x[None]} for x in np.load(samples)]})
    quantizer.quantize(calibration).export_model(output, overwrite=True)


main(*sys.argv[1:])
