"""Write architectures of many families as `.pt2` files, for `benchmarks.pytorch_models`.

It needs timm, torchvision and transformers, and not pocketgraph. Weights are seeded and sizes are small: the files are
for checking conversions, and say nothing of accuracy or speed. The text and audio models have a free length.
"""

import argparse
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

import timm
import torch
import torchvision
import transformers

SMALL = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 128}
TEXT = {**SMALL, "vocab_size": 500, "pad_token_id": 0}


class Fields(torch.nn.Module):
    """A Hugging Face model with plain tensors for its inputs and outputs."""

    def __init__(self, model: torch.nn.Module, inputs: list[str], outputs: list[str]) -> None:
        super().__init__()
        self.model, self.inputs, self.outputs = model, inputs, outputs

    def forward(self, *inputs: torch.Tensor) -> dict[str, torch.Tensor]:
        result = self.model(**dict(zip(self.inputs, inputs, strict=True)))
        return {name: result[name] for name in self.outputs}


class Detector(torch.nn.Module):
    """A torchvision detector up to its 20 best anchors."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.backbone, self.head = model.backbone, model.head

    def forward(self, image: torch.Tensor) -> tuple[torch.Tensor, ...]:
        found = self.head(list(self.backbone(image).values()))
        scores, anchors = found["cls_logits"][0].sigmoid().amax(1).topk(20)
        return scores, found["bbox_regression"][0, anchors]


def classifier(name: str, size: int = 64, **settings: object) -> tuple:
    return timm.create_model(name, num_classes=10, **settings), (torch.randn(1, 3, size, size),), None


def vision(name: str, shape: tuple[int, ...], wrap: Callable = lambda model: model, **settings: object) -> tuple:
    return wrap(torchvision.models.get_model(name, num_classes=5, **settings)), (torch.randn(shape),), None


def hub(kind: str, inputs: dict, outputs: list[str], free: bool = False, **settings: object) -> tuple:
    model_class = getattr(transformers, kind)
    model = Fields(model_class(model_class.config_class(**settings)), list(inputs), outputs)
    return model, tuple(inputs.values()), [tuple({1: torch.export.Dim.DYNAMIC} for _ in inputs)] if free else None


def text(kind: str, output: str = "last_hidden_state", **settings: object) -> tuple:
    inputs = {"input_ids": torch.randint(1, 500, (1, 24)), "attention_mask": (torch.arange(24) < 15).long()[None]}
    return hub(kind, inputs, [output], free=True, use_cache=False, **settings)


MODELS: dict[str, Callable[[], tuple]] = {
    "regnet": partial(classifier, "regnety_002"),
    "shufflenet": partial(vision, "shufflenet_v2_x0_5", (1, 3, 64, 64)),
    "convnext": partial(classifier, "convnextv2_atto"),
    "squeezenet": partial(vision, "squeezenet1_1", (1, 3, 67, 67)),
    "densenet": partial(classifier, "densenet121", block_config=(2, 2, 2, 2)),
    "ghostnet": partial(classifier, "ghostnetv2_100"),
    "nfnet": partial(classifier, "test_nfnet"),
    "vit": partial(classifier, "vit_tiny_patch16_224", img_size=64, depth=2),
    "swin": partial(classifier, "swin_tiny_patch4_window7_224", 112, img_size=112, embed_dim=24, depths=(2, 2, 1, 1)),
    "mobilevit": partial(classifier, "mobilevit_xxs"),
    "poolformer": lambda: hub(
        "PoolFormerForImageClassification", {"pixel_values": torch.randn(1, 3, 64, 64)}, ["logits"], depths=[1] * 4
    ),
    "mixer": lambda: (timm.models.MlpMixer(10, 64, num_blocks=2, embed_dim=64), (torch.randn(1, 3, 64, 64),), None),
    "lraspp": partial(vision, "lraspp_mobilenet_v3_large", (1, 3, 96, 96), weights_backbone=None),
    "ssdlite": partial(vision, "ssdlite320_mobilenet_v3_large", (1, 3, 160, 160), Detector, weights_backbone=None),
    "r3d": partial(vision, "mc3_18", (1, 3, 4, 32, 32)),
    "segformer": lambda: hub(
        "SegformerForSemanticSegmentation", {"pixel_values": torch.randn(1, 3, 64, 64)}, ["logits"], depths=[1] * 4
    ),
    "yolos": lambda: hub(
        "YolosForObjectDetection",
        {"pixel_values": torch.randn(1, 3, 64, 80)},
        ["logits", "pred_boxes"],
        image_size=[96, 96],
        **SMALL,
    ),
    "bert": partial(text, "BertModel", **TEXT),
    "gpt2": partial(text, "GPT2LMHeadModel", "logits", n_embd=64, n_layer=2, n_head=4, vocab_size=500),
    "llama": partial(text, "LlamaForCausalLM", "logits", num_key_value_heads=2, **TEXT),
    "t5": partial(text, "T5EncoderModel", d_model=64, d_kv=16, d_ff=128, num_layers=2, num_heads=4, vocab_size=500),
    "wav2vec2": lambda: hub(
        "Wav2Vec2ForCTC", {"input_values": torch.randn(1, 8000)}, ["logits"], True, conv_dim=[32] * 7, **SMALL
    ),
    "whisper": lambda: hub(
        "WhisperForConditionalGeneration",
        {"input_features": torch.randn(1, 80, 100), "decoder_input_ids": torch.randint(1, 500, (1, 6))},
        ["logits"],
        d_model=48,
        encoder_layers=1,
        decoder_layers=1,
        max_source_positions=50,
        use_cache=False,
    ),
}


def enlivened(model: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> torch.nn.Module:
    """Fresh weights hold zeros and ones that would hide a fault, and batch norms that let the signal fade."""
    norms = [module for module in model.eval().modules() if isinstance(module, torch.nn.modules.batchnorm._BatchNorm)]
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.min() == parameter.max():
                parameter += torch.randn_like(parameter) * 0.1
        for norm in norms:
            norm.train().momentum = None
        if norms:
            model(*(torch.randn(8, *x.shape[1:]) for x in inputs))
    return model.eval()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression over the models' names")
    arguments = parser.parse_args()
    arguments.folder.mkdir(exist_ok=True)
    for name in filter(re.compile(arguments.pattern).search, MODELS):
        torch.manual_seed(0)
        model, inputs, free = MODELS[name]()
        program = torch.export.export(enlivened(model, inputs), inputs, dynamic_shapes=free)
        torch.export.save(program, arguments.folder / f"{name}.pt2")
        print(name, flush=True)


if __name__ == "__main__":
    main()
