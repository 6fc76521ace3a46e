"""The built-in architectures."""

import math
from collections import OrderedDict
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import nn

from silomark.errors import StudyError


def built_in(kind: str, shape: Sequence[int], outputs: int, hidden: Sequence[int]) -> nn.Module:
    if kind in ("linear", "mlp"):
        return _perceptron([math.prod(shape), *(hidden if kind == "mlp" else ())], outputs)
    if len(shape) != 3:
        raise StudyError(f'A {kind} needs images, and the data has none. Use kind = "mlp".')
    return _convolutional(shape, outputs) if kind == "cnn" else ResNet18(shape[0], outputs)


def _perceptron(widths: Sequence[int], outputs: int) -> nn.Module:
    layers: OrderedDict[str, nn.Module] = OrderedDict(flatten=nn.Flatten())
    for number, (before, after) in enumerate(pairwise(widths), 1):
        layers[f"hidden{number}"] = nn.Linear(before, after)
        layers[f"relu{number}"] = nn.ReLU()
    layers["head"] = nn.Linear(widths[-1], outputs)
    return nn.Sequential(layers)


def _convolutional(shape: Sequence[int], outputs: int) -> nn.Module:
    channels, height, width = shape
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    # Two blocks, then more until the map is small, so that large images need no huge head.
    number = 0
    while number < 2 or height * width > 64:
        number += 1
        wider = min(128, 16 << number)
        layers[f"conv{number}"] = nn.Conv2d(channels, wider, 3, padding=1)
        layers[f"pool{number}"] = nn.MaxPool2d(2, ceil_mode=True)
        layers[f"relu{number}"] = nn.ReLU()
        channels, height, width = wider, math.ceil(height / 2), math.ceil(width / 2)
    layers["flatten"] = nn.Flatten()
    layers["hidden"] = nn.Linear(channels * height * width, 128)
    layers["relu"] = nn.ReLU()
    layers["head"] = nn.Linear(128, outputs)
    return nn.Sequential(layers)


def _conv(before: int, after: int, side: int, stride: int) -> nn.Conv2d:
    conv = nn.Conv2d(before, after, side, stride, padding=side // 2, bias=False)
    nn.init.kaiming_normal_(conv.weight, mode="fan_out", nonlinearity="relu")
    return conv


class _Residual(nn.Module):
    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        stride = after // before
        self.conv1, self.bn1 = _conv(before, after, 3, stride), nn.BatchNorm2d(after)
        self.conv2, self.bn2 = _conv(after, after, 3, 1), nn.BatchNorm2d(after)
        shortcut = [_conv(before, after, 1, stride), nn.BatchNorm2d(after)] if stride > 1 else []
        self.downsample = nn.Sequential(*shortcut)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        branch = self.bn2(self.conv2(torch.relu(self.bn1(self.conv1(x)))))
        return torch.relu(branch + self.downsample(x))


class ResNet18(nn.Sequential):
    """He et al. 2016, table 1, under torchvision's tensor names."""

    def __init__(self, channels: int, outputs: int) -> None:
        layers: OrderedDict[str, nn.Module] = OrderedDict(
            conv1=_conv(channels, 64, 7, 2),
            bn1=nn.BatchNorm2d(64),
            relu=nn.ReLU(),
            maxpool=nn.MaxPool2d(3, 2, padding=1),
        )
        for number, (before, after) in enumerate(pairwise([64, 64, 128, 256, 512]), 1):
            blocks = _Residual(before, after), _Residual(after, after)
            layers[f"layer{number}"] = nn.Sequential(*blocks)
        layers.update(
            avgpool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten(), fc=nn.Linear(512, outputs)
        )
        super().__init__(layers)
