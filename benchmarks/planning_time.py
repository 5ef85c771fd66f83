"""How the time of ``quantize`` with example inputs grows from 100 to 1,000 weighted layers."""

from __future__ import annotations

import gc

import numpy as np
import paddle
from paddle import nn
from timing import interleaved, processor, ratio

import paddle_qat

ROUNDS = 5


def residual_network(convolutions: int) -> nn.Layer:
    block = paddle.vision.models.resnet.BasicBlock
    return nn.Sequential(*(block(4, 4) for _ in range(convolutions // 2)))


def measure() -> None:
    x = paddle.rand([1, 4, 8, 8])
    rules = [paddle_qat.Rule("1*.conv1", weight_bits=4)]
    models = {size: [residual_network(size) for _ in range(ROUNDS + 1)] for size in (100, 1000)}
    seconds = interleaved(
        {
            str(size): lambda fresh=fresh: paddle_qat.quantize(fresh.pop(), x, rules=rules)
            for size, fresh in models.items()
        },
        ROUNDS,
        warm_up=1,
    )
    for size, times in seconds.items():
        print(f"{size:>5} layers: {np.median(times):.2f} s")
    print(f"1000 over 100: {ratio(seconds['1000'], seconds['100'])}")


def main() -> None:
    print(processor())
    measure()
    # A full collection walks all of Paddle's objects, and only the large model sets one off.
    print("Without Python's cycle collector:")
    gc.disable()
    measure()


if __name__ == "__main__":
    main()
