"""LeNet's training step in PyTorch: float, torch.ao and Brevitas, where they are installed."""

from __future__ import annotations

from collections.abc import Callable
from importlib.util import find_spec
from typing import Any


def _lenet(conv: Any, linear: Any, nn: Any) -> Any:
    features = [conv(1, 6, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
    features += [conv(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()]
    return nn.Sequential(*features, linear(400, 120), linear(120, 84), linear(84, 10))


def torch_steps(model: str, shape: list[int], threads: int) -> dict[str, Callable[[], None]]:
    if model != "LeNet" or find_spec("torch") is None:
        return {}
    import torch
    from torch import nn
    from torch.ao import quantization

    torch.set_num_threads(threads)
    prepared = quantization.QuantWrapper(_lenet(nn.Conv2d, nn.Linear, nn))
    prepared.qconfig = quantization.get_default_qat_qconfig()
    models = {
        "torch float": _lenet(nn.Conv2d, nn.Linear, nn),
        "torch.ao": quantization.prepare_qat(prepared),
    }
    if find_spec("brevitas") is not None:
        from brevitas import nn as layers
        from brevitas.quant import Int8ActPerTensorFloat

        def with_input_quantizer(layer: Any) -> Any:
            return lambda *args, **kwargs: layer(*args, input_quant=Int8ActPerTensorFloat, **kwargs)

        kinds = map(with_input_quantizer, (layers.QuantConv2d, layers.QuantLinear))
        models["torch Brevitas"] = _lenet(*kinds, nn)
    x, labels = torch.randn(shape), torch.randint(0, 10, shape[:1])

    def training_step(module: Any) -> Callable[[], None]:
        optimizer = torch.optim.Adam(module.parameters(), 1e-5)

        def step() -> None:
            nn.functional.cross_entropy(module(x), labels).backward()
            optimizer.step()
            optimizer.zero_grad()

        return step

    return {name: training_step(module) for name, module in models.items()}
