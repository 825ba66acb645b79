"""Find the objects in a picture with torchvision's SSDLite. It needs `torchvision` and `onnx`, and downloads 14 MB.

    python examples/detector.py photo.jpg

It writes detector.pocket, which holds the model's own post-processing, and boxes.png.
"""

import sys
from pathlib import Path

import torch
from torchvision.models.detection import SSDLite320_MobileNet_V3_Large_Weights, ssdlite320_mobilenet_v3_large

from pocketgraph.tools.cli import main

if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    weights = SSDLite320_MobileNet_V3_Large_Weights.COCO_V1
    model = ssdlite320_mobilenet_v3_large(weights=weights).eval()
    # torch.export cannot trace the post-processing, but the ONNX exporter can. `run` knows these names of outputs.
    names = {"input_names": ["image"], "output_names": ["boxes", "scores", "labels"]}
    torch.onnx.export(model, ([torch.rand(3, 320, 320)],), "detector.onnx", dynamo=False, opset_version=17, **names)
    Path("labels.txt").write_text("\n".join(weights.meta["categories"]), encoding="utf-8")
    # The model normalizes pixels from 0 to 1 by itself.
    converted = main(["convert", "detector.onnx", "--labels", "labels.txt", "--mean", "0,0,0", "--std", "1,1,1"])
    sys.exit(converted or main(["run", "detector.pocket", sys.argv[1], "-o", "boxes.png"]))
