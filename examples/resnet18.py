"""ResNet-18 (He et al., 2015), with the ImageNet weights of timm's `resnet18.a1_in1k` (Apache-2.0).

    convert examples/resnet18.py --quantize int8
    pocketgraph run resnet18.pocket photo.jpg

The first run fetches 47 MB from the Hugging Face hub, which needs pocketgraph's `hub` extra.
"""

import json
from pathlib import Path

import pocketgraph as pg
from pocketgraph import nn


def conv(inputs, outputs, size, stride=1):
    return nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)


class Block(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.conv1, self.bn1 = conv(inputs, outputs, 3, stride), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = conv(outputs, outputs, 3), nn.BatchNorm2d(outputs)
        self.downsample = nn.Identity()
        if stride > 1:
            self.downsample = nn.Sequential(conv(inputs, outputs, 1, stride), nn.BatchNorm2d(outputs))

    def forward(self, x):
        y = self.bn1(self.conv1(x)).relu()
        return (self.bn2(self.conv2(y)) + self.downsample(x)).relu()


def stage(inputs, outputs, stride):
    return nn.Sequential(Block(inputs, outputs, stride), Block(outputs, outputs, 1))


class ResNet18(nn.Module):
    def __init__(self, classes=1000):
        super().__init__()
        self.conv1, self.bn1 = conv(3, 64, 7, stride=2), nn.BatchNorm2d(64)
        self.maxpool = nn.MaxPool2d(3, stride=2, padding=1)
        self.layer1 = stage(64, 64, 1)
        self.layer2 = stage(64, 128, 2)
        self.layer3 = stage(128, 256, 2)
        self.layer4 = stage(256, 512, 2)
        self.fc = nn.Linear(512, classes)

    def forward(self, image):
        x = self.maxpool(self.bn1(self.conv1(image)).relu())
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(x.mean((2, 3)))


def fetch(repository, name):
    """The path of a file of the hub, from the local cache if it is there."""
    try:
        from huggingface_hub import hf_hub_download, try_to_load_from_cache
        from huggingface_hub.utils import logging
    except ImportError:
        raise pg.Error('fetching weights needs huggingface_hub; in a checkout, run: pip install ".[hub]"') from None
    logging.set_verbosity_error()
    cached = try_to_load_from_cache(repository, name)
    try:
        return cached if isinstance(cached, str) else hf_hub_download(repository, name)
    except Exception as error:  # Which class it is depends on the hub's HTTP library.
        reason = type(error).__name__
        raise pg.Error(f"cannot fetch {repository}/{name} from Hugging Face ({reason}); check the network") from None


model = ResNet18().eval()
model.load_state_dict(pg.load(fetch("timm/resnet18.a1_in1k", "model.safetensors")))

example_inputs = (pg.zeros(1, 3, 224, 224),)
preprocessing = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225), "resize": 235}
classes = json.loads(Path(fetch("microsoft/resnet-50", "config.json")).read_text(encoding="utf-8"))["id2label"]
labels = [classes[str(i)] for i in range(len(classes))]
