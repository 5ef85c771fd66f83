"""One quantizer beside ReLU, evaluation at batch 1, memory, and growth with size. One thread."""

from __future__ import annotations

import os

os.environ["OMP_NUM_THREADS"] = "1"

import argparse
import gc
import tracemalloc
from collections.abc import Callable

import paddle
from paddle import nn
from paddle.nn.quant.quant_layers import FakeQuantMovingAverageAbsMax
from timing import interleaved, processor, ratio
from training_step import MODELS, DocumentedPact, training_step

import paddle_qat
from paddle_qat.preprocess import PACT


def site(**settings: object) -> nn.Layer:
    return paddle_qat.quantize(nn.Linear(1, 1), **settings).input_site


def there_and_back(layer: Callable, shape: list[int]) -> Callable[[], object]:
    x, gradient = paddle.randn(shape), paddle.randn(shape)
    x.stop_gradient = False

    def run() -> None:
        layer(x).backward(gradient)
        x.clear_gradient(False)

    return run


def one_quantizer() -> None:
    for shape, rounds in (([64, 16, 14, 14], 300), ([32, 64, 56, 56], 25)):
        layers = {
            "ReLU": nn.ReLU(),
            "8 bits": site(),
            "4 bits": site(activation_bits=4),
            "PACT": site(act_preprocess_layer=PACT),
            "theirs": nn.Sequential(DocumentedPact(), FakeQuantMovingAverageAbsMax()),
        }
        seconds = interleaved({n: there_and_back(x, shape) for n, x in layers.items()}, rounds)
        print(f"one quantizer on {shape}, forward and backward")
        for name in ("8 bits", "4 bits"):
            print(f"  {name} over ReLU: {ratio(seconds[name], seconds['ReLU'])}")
        print(f"  with PACT, the built-in over ours: {ratio(seconds['theirs'], seconds['PACT'])}")


def evaluation() -> None:
    print("evaluation at batch 1 over float")
    for name, (build, shape, rounds) in MODELS.items():
        x = paddle.randn([1, *shape[1:]])
        models = {"float": build(), "ours": paddle_qat.quantize(build())}
        models["ours"](paddle.randn([2, *shape[1:]]))
        runs = {k: paddle.no_grad()(lambda m=m, x=x: m(x)) for k, m in models.items() if m.eval()}
        seconds = interleaved(runs, 3 * rounds)
        print(f"  {name}: {ratio(seconds['ours'], seconds['float'])}")


def peak_bytes(make_step: Callable[[], Callable[[], object]], steps: int = 2) -> int:
    """The most that Paddle's allocator and NumPy held at once, each counted at its own peak."""
    gc.collect()
    before = paddle.base.core.host_memory_stat_current_value("Allocated", 0)
    step = make_step()
    step()
    paddle.base.core.host_memory_stat_reset_peak_value("Allocated", 0)
    tracemalloc.start()
    for _ in range(steps):
        step()
    in_numpy = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return paddle.base.core.host_memory_stat_peak_value("Allocated", 0) - before + in_numpy


def memory() -> None:
    build, shape, _ = MODELS["ResNet-18"]
    x = paddle.randn(shape)
    in_float = peak_bytes(lambda: training_step(build(), x))
    print(f"peak training memory of ResNet-18 over float ({in_float >> 20} MiB)")
    for name, inputs, bits in (("8 bits", None, 8), ("4 bits", None, 4), ("example inputs", x, 8)):
        options = {"example_inputs": inputs, "weight_bits": bits, "activation_bits": bits}
        peak = peak_bytes(lambda o=options: training_step(paddle_qat.quantize(build(), **o), x))
        print(f"  {name}: {peak / in_float:.2f}")
    x = paddle.randn([8, 1, 28, 28])

    def lenet() -> Callable[[], None]:
        return training_step(paddle_qat.quantize(paddle.vision.models.LeNet(), x, weight_bits=4), x)

    short, long = (peak_bytes(lenet, steps) for steps in (20, 2000))
    print(f"LeNet's peak in 2,000 steps over that in 20: {long / short:.2f}")


def growth() -> None:
    def deep(layers: int) -> Callable[[], None]:
        model = paddle_qat.quantize(nn.Sequential(*(nn.Linear(64, 64) for _ in range(layers))))
        return training_step(model, paddle.randn([64, 64]))

    print("at ten times the size: time, memory")
    for name, make, small in (
        ("tensor", lambda n: there_and_back(site(), [n]), 4_000_000),
        ("layers", deep, 20),
    ):
        seconds = interleaved({"small": make(small), "large": make(10 * small)}, 9)
        peaks = [peak_bytes(lambda n=n, make=make: make(n)) for n in (small, 10 * small)]
        print(f"  {name}: {ratio(seconds['large'], seconds['small'])}, {peaks[1] / peaks[0]:.1f}")


if __name__ == "__main__":
    parts = {f.__name__: f for f in (one_quantizer, evaluation, memory, growth)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    print(processor())
    for part in parser.parse_args().only:
        parts[part]()
