"""The models that the benchmarks run, as PyTorch programs and as the files that the peers' own converters make."""

TITLES = {
    "mobilenetv2": "MobileNetV2",
    "mobilenetv3": "MobileNetV3",
    "efficientnet": "EfficientNet-Lite0",
    "resnet18": "ResNet-18",
    "minilm": "MiniLM",
}
"""By the name that each model's files start with."""
