"""Writes the models that the zoo lacks, as ONNX files. It runs on the zoo's own Python, which has their packages.

Usage: python export.py FOLDER NAME...    where a name is a timm architecture, or `minilm_free`.
"""

import sys
from pathlib import Path

import timm
import torch


def export_architecture(name, path):
    torch.manual_seed(0)
    model, images = timm.create_model(name).train(), torch.randn(2, 3, 224, 224)
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            # Real statistics keep activations in range, and a zero scale would let a branch be dropped.
            module.momentum = None
            torch.nn.init.ones_(module.weight)
    with torch.no_grad():
        model(images)
    torch.onnx.export(model.eval(), (images[:1],), path, dynamo=False, opset_version=20, input_names=["input"])


def export_free_minilm(path):
    """MiniLM's architecture with seeded weights, for any number of tokens."""
    from transformers import BertConfig, BertModel

    config = BertConfig(hidden_size=384, num_hidden_layers=6, num_attention_heads=12, intermediate_size=1536)
    tokens, ids = {1: torch.export.Dim("tokens", min=2, max=512)}, torch.ones(1, 128, dtype=torch.int64)
    inputs = {"input_ids": ids, "attention_mask": ids.clone()}
    model = BertModel(config, add_pooling_layer=False).eval()
    shapes = dict.fromkeys(inputs, tokens)
    torch.onnx.export(model, (), path, kwargs=inputs, dynamic_shapes=shapes, external_data=False, verbose=False)


folder, *names = sys.argv[1:]
for name in names:
    partial = Path(folder, f"{name}.partial.onnx")
    export_free_minilm(partial) if name == "minilm_free" else export_architecture(name, partial)
    partial.rename(Path(folder, f"{name}.onnx"))
