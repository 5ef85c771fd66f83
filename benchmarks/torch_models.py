"""PyTorch twins of the benchmark's models, from any kind of convolution and Linear."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import nn

Factory = Callable[..., nn.Module]


class Residual(nn.Module):
    def __init__(self, body: nn.Module, bypass: nn.Module | None = None) -> None:
        super().__init__()
        self.body, self.bypass = body, bypass or nn.Identity()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.body(x) + self.bypass(x)


class SelfAttention(nn.Module):
    """With its projections as layers, which PyTorch's own hides from both quantizers."""

    def __init__(self, linear: Factory, width: int, heads: int) -> None:
        super().__init__()
        self.projections = nn.ModuleList(linear(width, width) for _ in range(3))
        self.output, self.heads = linear(width, width), heads

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = (p(x).unflatten(-1, (self.heads, -1)).transpose(1, 2) for p in self.projections)
        mixed = nn.functional.scaled_dot_product_attention(q, k, v)
        return self.output(mixed.transpose(1, 2).flatten(2))


def _normed(
    conv: Factory, a: int, b: int, size: int, stride: int = 1, groups: int = 1
) -> nn.Module:
    layer = conv(a, b, size, stride=stride, padding=size // 2, groups=groups, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(b))


def lenet(conv: Factory, linear: Factory) -> nn.Module:
    features = [conv(1, 6, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
    features += [conv(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()]
    return nn.Sequential(*features, linear(400, 120), linear(120, 84), linear(84, 10))


def resnet18(conv: Factory, linear: Factory) -> nn.Module:
    layers, before = [_normed(conv, 3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], 64
    for width in (64, 64, 128, 128, 256, 256, 512, 512):
        stride = width // before
        body = _normed(conv, before, width, 3, stride), nn.ReLU(), _normed(conv, width, width, 3)
        bypass = _normed(conv, before, width, 1, stride) if stride > 1 else None
        layers += [Residual(nn.Sequential(*body), bypass), nn.ReLU()]
        before = width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), linear(512, 1000))


def mobilenet_v2(conv: Factory, linear: Factory) -> nn.Module:
    layers, before = [_normed(conv, 3, 32, 3, 2), nn.ReLU6()], 32
    stages = (16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)
    for width, blocks, first_stride in stages:
        for stride in (first_stride, *[1] * (blocks - 1)):
            wide = before if width == 16 else 6 * before
            body = [] if wide == before else [_normed(conv, before, wide, 1), nn.ReLU6()]
            body += [_normed(conv, wide, wide, 3, stride, wide), nn.ReLU6()]
            block = nn.Sequential(*body, _normed(conv, wide, width, 1))
            layers.append(Residual(block) if stride == 1 and before == width else block)
            before = width
    layers += [_normed(conv, 320, 1280, 1), nn.ReLU6(), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return nn.Sequential(*layers, nn.Dropout(0.2), linear(1280, 1000))


def encoder(conv: Factory, linear: Factory) -> nn.Module:
    layers = []
    for _ in range(2):
        feed_forward = nn.Sequential(linear(256, 1024), nn.ReLU(), linear(1024, 256))
        for body in (SelfAttention(linear, 256, 4), feed_forward):
            layers += [Residual(body), nn.LayerNorm(256)]
    return nn.Sequential(*layers, nn.Flatten(0, 1))


BUILDERS = {"LeNet": lenet, "ResNet-18": resnet18, "MobileNetV2": mobilenet_v2, "encoder": encoder}
