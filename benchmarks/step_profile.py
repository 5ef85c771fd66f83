"""Where a training step's extra time goes, in percent of the float step. One thread.

The loops are timed themselves. "Around them" is the rest of the time inside the quantizers, mostly
Python. A learned range on the model's input needs that input's gradient, which float training
skips; its price is measured on the float model.
"""

from __future__ import annotations

import os

os.environ["OMP_NUM_THREADS"] = "1"

import argparse
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import paddle
from paddle import nn
from timing import interleaved, processor
from training_step import MODELS, training_step

import paddle_qat
from paddle_qat._kernels import fused, threads
from paddle_qat._paddle import autograd
from paddle_qat._runtime.site import Site


class Clock:
    def __init__(self) -> None:
        self._seconds: Counter[str] = Counter()
        self._running: set[str] = set()

    def timed(self, part: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            if part in self._running:
                return function(*args, **kwargs)
            self._running.add(part)
            start = time.perf_counter()
            result = function(*args, **kwargs)
            self._seconds[part] += time.perf_counter() - start
            self._running.remove(part)
            return result

        return run

    def recording(self, step: Callable[[], None], rounds: list[Counter[str]]) -> Callable[[], None]:
        def run() -> None:
            self._seconds = Counter()
            step()
            rounds.append(self._seconds)

        return run


def install(clock: Clock) -> None:
    threads.run = clock.timed("loops", threads.run)
    Site._fused = clock.timed("quantizers", Site._fused)
    fused.Job.values = clock.timed("quantizers", fused.Job.values)
    with_gradients = autograd.with_gradients
    autograd.with_gradients = lambda y, x, sources, backward: with_gradients(
        y, x, sources, clock.timed("quantizers", backward)
    )


class InputLearns(nn.Layer):
    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        x = x.detach()
        x.stop_gradient = False
        return x


def profile(name: str, clock: Clock) -> None:
    build, shape, rounds = MODELS[name]
    x, records = paddle.randn(shape), {8: [], 4: []}
    steps = {
        "float": training_step(build(), x),
        "input learns": training_step(nn.Sequential(InputLearns(), build()), x),
    }
    for bits, record in records.items():
        model = paddle_qat.quantize(build(), weight_bits=bits, activation_bits=bits)
        steps[bits] = clock.recording(training_step(model, x), record)
    seconds = interleaved(steps, rounds)

    def percent(values: Any) -> str:
        return f"{np.median(np.asarray(values)[-rounds:] / seconds['float']) * 100:.1f}"

    print(f"{name}: the input's gradient {percent(seconds['input learns'] - seconds['float'])}")
    for bits, record in records.items():
        print(
            f"  {bits} bits: in all {percent(seconds[bits] - seconds['float'])}, "
            f"loops {percent([parts['loops'] for parts in record])}, "
            f"around them {percent([parts['quantizers'] - parts['loops'] for parts in record])}",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    models, shared_clock = parser.parse_args().models, Clock()
    print(processor())
    install(shared_clock)
    for model_name in models:
        profile(model_name, shared_clock)
