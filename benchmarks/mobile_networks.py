"""Trained mobile networks for ImageNet, which are known to lose much at 8 bits.

The weights are timm's (Ross Wightman and others, Apache-2.0), from Hugging Face. The layers are
built from the weights' names and shapes.
"""

from __future__ import annotations

import itertools
from typing import NamedTuple

import numpy as np
from huggingface_hub import hf_hub_download
from paddle import Tensor, nn
from safetensors.numpy import load_file


class Design(NamedTuple):
    weights: str
    strides: tuple[int, ...]
    """Of each stage."""
    activation: type[nn.Layer]
    relu_stages: int = 0


_STRIDES = (1, 2, 2, 2, 1, 2, 1)
DESIGNS = {
    "mobilenet2": Design("mobilenetv2_100.ra_in1k", _STRIDES, nn.ReLU6),
    "mobilenet3": Design("mobilenetv3_large_100.ra_in1k", _STRIDES, nn.Hardswish, 3),
    "efficientnet": Design("efficientnet_b0.ra_in1k", _STRIDES, nn.Swish),
    "mobilenet3-s": Design("mobilenetv3_small_100.lamb_in1k", (2, 2, 2, 1, 2, 1), nn.Hardswish, 2),
}


class Gated(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x * super().forward(x)


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class _Builder:
    def __init__(self, design: Design) -> None:
        self._design = design
        self._state = load_file(hf_hub_download(f"timm/{design.weights}", "model.safetensors"))

    def network(self) -> nn.Sequential:
        design = self._design
        layers = self._unit("conv_stem", "bn1", design.activation, stride=2)
        for stage, stride in enumerate(design.strides):
            activation = nn.ReLU if stage < design.relu_stages else design.activation
            names = (f"blocks.{stage}.{index}." for index in itertools.count())
            for at in itertools.takewhile(lambda at: self._has(at + "bn1"), names):
                layers.append(self._block(at, activation, stride if at.endswith(".0.") else 1))
        head = self._unit("conv_head", "bn2", design.activation)
        pool = [nn.AdaptiveAvgPool2D(1)]
        weight = self._state["classifier.weight"].T.copy()
        classifier = nn.Linear(*weight.shape)
        classifier.set_state_dict({"weight": weight, "bias": self._state["classifier.bias"]})
        layers += head + pool if self._has("bn2") else pool + head
        return nn.Sequential(*layers, nn.Flatten(), classifier)

    def _has(self, name: str) -> bool:
        return f"{name}.weight" in self._state

    def _unit(
        self, name: str, norm: str, activation: type[nn.Layer] | None, stride: int = 1
    ) -> list[nn.Layer]:
        weight, bias = self._state[f"{name}.weight"], self._state.get(f"{name}.bias")
        outputs, inputs, size, _ = weight.shape
        groups = outputs if name.endswith("_dw") else 1
        options = {"groups": groups, "bias_attr": False if bias is None else None}
        layers = [nn.Conv2D(inputs * groups, outputs, size, stride, size // 2, **options)]
        values = [weight] if bias is None else [weight, bias]
        if self._has(norm):
            layers.append(nn.BatchNorm2D(outputs))
            keys = "weight", "bias", "running_mean", "running_var"
            values += [self._state[f"{norm}.{key}"] for key in keys]
        for parameter, value in zip(nn.Sequential(*layers).parameters(), values):
            parameter.set_value(np.asarray(value))
        return layers + ([activation()] if activation else [])

    def _block(self, at: str, activation: type[nn.Layer], stride: int) -> nn.Layer:
        if self._has(at + "conv"):
            return nn.Sequential(*self._unit(at + "conv", at + "bn1", activation))
        expands = self._has(at + "conv_pwl")
        norms = (f"{at}bn{index}" for index in itertools.count(1))
        layers = self._unit(at + "conv_pw", next(norms), activation) if expands else []
        layers += self._unit(at + "conv_dw", next(norms), activation, stride)
        if self._has(at + "se.conv_reduce"):
            is_smooth = activation is nn.Swish
            squeeze = self._unit(at + "se.conv_reduce", "", nn.Swish if is_smooth else nn.ReLU)
            excite = self._unit(
                at + "se.conv_expand", "", nn.Sigmoid if is_smooth else nn.Hardsigmoid
            )
            layers.append(Gated(nn.AdaptiveAvgPool2D(1), *squeeze, *excite))
        layers += self._unit(at + ("conv_pwl" if expands else "conv_pw"), next(norms), None)
        inputs, outputs = layers[0].weight.shape[1 if expands else 0], layers[-1].weight.shape[0]
        return (Residual if stride == 1 and inputs == outputs else nn.Sequential)(*layers)


def mobile_network(name: str) -> nn.Layer:
    model = _Builder(DESIGNS[name]).network()
    model.eval()
    return model
