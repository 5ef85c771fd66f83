"""A training step in PyTorch: float, torch.ao and Brevitas, where they are installed."""

from __future__ import annotations

from collections.abc import Callable
from importlib.util import find_spec
from typing import Any


def torch_steps(model: str, shape: list[int], threads: int) -> dict[str, Callable[[], None]]:
    if find_spec("torch") is None:
        return {}
    import torch
    from torch import nn
    from torch.ao import quantization
    from torch_models import BUILDERS

    if (build := BUILDERS.get(model)) is None:
        return {}
    torch.set_num_threads(threads)
    prepared = quantization.QuantWrapper(build(nn.Conv2d, nn.Linear))
    prepared.qconfig = quantization.get_default_qat_qconfig()
    models = {
        "torch float": build(nn.Conv2d, nn.Linear),
        "torch.ao": quantization.prepare_qat(prepared),
    }
    if find_spec("brevitas") is not None:
        from brevitas import nn as layers
        from brevitas.quant import Int8ActPerTensorFloat

        def with_input_quantizer(layer: Any) -> Any:
            return lambda *args, **kwargs: layer(*args, input_quant=Int8ActPerTensorFloat, **kwargs)

        kinds = map(with_input_quantizer, (layers.QuantConv2d, layers.QuantLinear))
        models["torch Brevitas"] = build(*kinds)
    x = torch.randn(shape)
    labels = torch.randint(0, 10, models["torch float"](x).shape[:1])

    def training_step(module: Any) -> Callable[[], None]:
        optimizer = torch.optim.Adam(module.parameters(), 1e-5)

        def step() -> None:
            nn.functional.cross_entropy(module(x), labels).backward()
            optimizer.step()
            optimizer.zero_grad()

        return step

    return {name: training_step(module) for name, module in models.items()}
