"""Writes one model's `.tflite` files in the current folder, from its `.pt2` file: `with_litert.py NAME`."""

import sys

import litert_torch
import numpy as np
import torch
from ai_edge_quantizer import recipe
from ai_edge_quantizer.quantizer import Quantizer


def main(name):
    program, floats = torch.export.load(f"{name}.pt2"), f"{name}.f32.tflite"
    module, (example, _) = program.module(), program.example_inputs
    if name == "minilm":
        litert_torch.convert(module, example).export(floats)
        result = Quantizer(floats, recipe.dynamic_wi8_afp32()).quantize()
    else:  # LiteRT's image models take channels last.
        batches = np.ascontiguousarray(np.moveaxis(np.load(f"{name}.calibration.npz")["input"], 1, 3))[:, None]
        module = litert_torch.to_channel_last_io(module, args=[0])
        litert_torch.convert(module, (torch.from_numpy(batches[0]),)).export(floats)
        quantizer = Quantizer(floats, recipe.static_wi8_ai8())
        result = quantizer.quantize(quantizer.calibrate({"serving_default": [{"args_0": x} for x in batches]}))
    result.export_model(f"{name}.int8.tflite", overwrite=True)


main(*sys.argv[1:])
