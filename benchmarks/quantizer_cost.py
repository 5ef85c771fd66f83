"""One quantizer's time, evaluation, memory, and growth."""

from __future__ import annotations

import os

os.environ["OMP_NUM_THREADS"] = "1"

import argparse
import gc
import tracemalloc
from collections.abc import Callable
from functools import partial
from unittest import mock

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import paddle
from paddle import nn
from paddle.nn.quant.quant_layers import FakeQuantMovingAverageAbsMax
from timing import interleaved, processor, ratio
from training_step import MODELS, DocumentedPact, training_step

import paddle_qat
from paddle_qat.preprocess import PACT
from paddle_qat.quantizers import IntGrid, Learned, MinMax, MovingAverage, Quantizer


def site(**settings: object) -> nn.Layer:
    return paddle_qat.quantize(nn.Linear(1, 1), **settings).input_site


def there_and_back(layer: Callable, shape: list[int]) -> Callable[[], object]:
    x, gradient = paddle.randn(shape), paddle.randn(shape)
    x.stop_gradient = False

    def run() -> None:
        layer(x).backward(gradient)
        x.clear_gradient(False)

    return run


def always_clipping() -> nn.Layer:
    """A range that lags far behind. On one repeated tensor the default's clips nothing."""
    layer = site(
        act_quantize_layer=Quantizer(IntGrid(8, False), MovingAverage(1), gradient="rounded")
    )
    for _ in range(1000):
        layer(paddle.to_tensor([-2.0, 2.0]))
    return layer


def one_quantizer() -> None:
    for shape, rounds in (([64, 16, 14, 14], 300), ([32, 64, 56, 56], 25)):
        ours = {
            "8 bits": site(),
            "8 bits, clipping": always_clipping(),
            "4 bits": site(activation_bits=4),
        }
        with_pact = {
            "PACT": site(act_preprocess_layer=PACT),
            "PACT, clipping": site(act_preprocess_layer=PACT(2.0)),
        }
        theirs = nn.Sequential(DocumentedPact(), FakeQuantMovingAverageAbsMax())
        layers = {"ReLU": nn.ReLU(), "theirs": theirs} | ours | with_pact
        seconds = interleaved({n: there_and_back(x, shape) for n, x in layers.items()}, rounds)
        print(f"one quantizer on {shape}, forward and backward")
        print(f"  ReLU: {np.median(seconds['ReLU']) * 1e6:.0f} µs")
        for name in ours:
            print(f"  {name} over ReLU: {ratio(seconds[name], seconds['ReLU'])}")
        for name in with_pact:
            print(
                f"  the built-in with PACT over {name}: {ratio(seconds['theirs'], seconds[name])}"
            )


def channel_axes() -> None:
    """A loop that does not vectorise would take several times as long as its twin."""
    print("a 512 by 512 weight, per channel over per tensor")
    for source in (MinMax(), Learned()):
        runs = {
            axis: there_and_back(
                Quantizer(IntGrid(4), source, axis is not None, axis=axis), [512] * 2
            )
            for axis in (None, 0, 1)
        }
        seconds = interleaved(runs, 200)
        cells = (f"axis {axis} {ratio(seconds[axis], seconds[None])}" for axis in (0, 1))
        print(f"  {type(source).__name__}: {', '.join(cells)}")


def two_threads() -> None:
    run = there_and_back(site(activation_bits=4), [32, 64, 56, 56])
    on_two = mock.patch.dict(os.environ, OMP_NUM_THREADS="2")(run)
    seconds = interleaved({"one": run, "two": on_two}, 25)
    print(
        f"4 bits on the large tensor, two threads over one: {ratio(seconds['two'], seconds['one'])}"
    )


def evaluation() -> None:
    print("evaluation over float: without a target, with one")
    for name, (build, shape, rounds) in MODELS.items():
        x = paddle.randn(shape)
        models = {
            "float": build(),
            "plain": paddle_qat.quantize(build()),
            "target": paddle_qat.quantize(build(), x, target="onnxruntime"),
        }
        for model in models.values():
            model(x)
            model.eval()
        for batch, repeats in ((x[:1], 3), (x, 1)):
            with paddle.no_grad():
                runs = {way: partial(model, batch) for way, model in models.items()}
                seconds = interleaved(runs, repeats * rounds)
            cells = (ratio(seconds[way], seconds["float"]) for way in ("plain", "target"))
            print(f"  {name}, batch {len(batch)}: {', '.join(cells)}")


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

    # Both tensors are beyond the caches, and beyond the 32 MiB up to which glibc reuses pages.
    print("at ten times the size: time, memory")
    for name, make, small in (
        ("tensor", lambda n: there_and_back(site(), [n]), 10_000_000),
        ("tensor, for ReLU", lambda n: there_and_back(nn.ReLU(), [n]), 10_000_000),
        ("layers", deep, 20),
    ):
        seconds = interleaved({"small": make(small), "large": make(10 * small)}, 9)
        peaks = [peak_bytes(lambda n=n, make=make: make(n)) for n in (small, 10 * small)]
        print(f"  {name}: {ratio(seconds['large'], seconds['small'])}, {peaks[1] / peaks[0]:.1f}")


if __name__ == "__main__":
    parts = {
        f.__name__: f
        for f in (one_quantizer, channel_axes, two_threads, evaluation, memory, growth)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    print(processor())
    for part in parser.parse_args().only:
        parts[part]()
