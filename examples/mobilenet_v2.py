"""MobileNetV2 (Sandler et al., 2018), with timm's parameter names.

    convert examples/mobilenet_v2.py
    pocketgraph bench mobilenet_v2.pocket

Its weights are seeded, which serves to measure speed and memory. To classify pictures, set MOBILENET_V2_WEIGHTS to the
`model.safetensors` of `timm/mobilenetv2_100.ra_in1k`.
"""

import os

import pocketgraph as pg
from pocketgraph import nn
from pocketgraph.nn import functional as F

STAGES = [(24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)]
"""Channels, blocks, and the stride of the first block."""


def conv(inputs, outputs, size, stride=1, groups=1):
    layer = nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, groups=groups, bias=False)
    nn.init.kaiming_normal_(layer.weight)
    return layer


class Separable(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.conv_dw, self.bn1 = conv(inputs, inputs, 3, groups=inputs), nn.BatchNorm2d(inputs)
        self.conv_pw, self.bn2 = conv(inputs, outputs, 1), nn.BatchNorm2d(outputs)

    def forward(self, x):
        return self.bn2(self.conv_pw(F.relu6(self.bn1(self.conv_dw(x)))))


class InvertedResidual(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        wide = 6 * inputs
        self.conv_pw, self.bn1 = conv(inputs, wide, 1), nn.BatchNorm2d(wide)
        self.conv_dw, self.bn2 = conv(wide, wide, 3, stride, groups=wide), nn.BatchNorm2d(wide)
        self.conv_pwl, self.bn3 = conv(wide, outputs, 1), nn.BatchNorm2d(outputs)
        self.has_skip = stride == 1 and inputs == outputs

    def forward(self, x):
        y = F.relu6(self.bn1(self.conv_pw(x)))
        y = F.relu6(self.bn2(self.conv_dw(y)))
        y = self.bn3(self.conv_pwl(y))
        return x + y if self.has_skip else y


class MobileNetV2(nn.Module):
    def __init__(self, classes=1000):
        super().__init__()
        self.conv_stem, self.bn1 = conv(3, 32, 3, stride=2), nn.BatchNorm2d(32)
        self.blocks, inputs = nn.Sequential(nn.Sequential(Separable(32, 16))), 16
        for outputs, count, stride in STAGES:
            rest = (InvertedResidual(outputs, outputs, 1) for _ in range(count - 1))
            self.blocks.append(nn.Sequential(InvertedResidual(inputs, outputs, stride), *rest))
            inputs = outputs
        self.conv_head, self.bn2 = conv(inputs, 1280, 1), nn.BatchNorm2d(1280)
        self.classifier = nn.Linear(1280, classes)

    def forward(self, image):
        x = self.blocks(F.relu6(self.bn1(self.conv_stem(image))))
        return self.classifier(F.relu6(self.bn2(self.conv_head(x))).mean((2, 3)))


pg.manual_seed(0)
model = MobileNetV2().eval()
if weights := os.environ.get("MOBILENET_V2_WEIGHTS"):
    model.load_state_dict(pg.load(weights))

example_inputs = (pg.zeros(1, 3, 224, 224),)
preprocessing = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225), "resize": 256}
