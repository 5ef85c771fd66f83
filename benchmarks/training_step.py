"""The time of a LeNet training step (batch 128) over the float one, on one thread."""

from __future__ import annotations

import os

os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "1"

import argparse
from collections.abc import Callable

import numpy as np
import paddle
from paddle import nn
from timing import interleaved, processor, ratio

import paddle_qat
from paddle_qat.preprocess import PACT


def training_step(model: nn.Layer, x: paddle.Tensor, labels: paddle.Tensor) -> Callable[[], None]:
    optimizer = paddle.optimizer.Adam(1e-4, parameters=model.parameters())

    def step() -> None:
        nn.functional.cross_entropy(model(x), labels).backward()
        optimizer.step()
        optimizer.clear_grad()

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=200)
    rounds = parser.parse_args().rounds
    paddle.seed(0)
    x, labels = paddle.rand([128, 1, 28, 28]), paddle.randint(0, 10, [128])
    ways = {
        "float": lambda model: model,
        "default recipe": paddle_qat.quantize,
        "default recipe, example inputs": lambda model: paddle_qat.quantize(model, x),
        "default recipe, 4 bits": lambda model: paddle_qat.quantize(
            model, weight_bits=4, activation_bits=4
        ),
        "default recipe, PACT": lambda model: paddle_qat.quantize(model, act_preprocess_layer=PACT),
        "our ImperativeQuantAware": paddle_qat.ImperativeQuantAware().quantize,
        "Paddle's ImperativeQuantAware": paddle.quantization.ImperativeQuantAware().quantize,
    }
    models = {name: prepare(paddle.vision.models.LeNet()) for name, prepare in ways.items()}
    seconds = interleaved({n: training_step(m, x, labels) for n, m in models.items()}, rounds)
    kernel = paddle_qat.summary(models["default recipe"]).to_dict()["kernel"]
    print(f"{processor()}; kernel: {kernel}; float step {np.median(seconds['float']) * 1e3:.1f} ms")
    for name in list(ways)[1:]:
        print(f"{name:32} {ratio(seconds[name], seconds['float'])}")


if __name__ == "__main__":
    main()
