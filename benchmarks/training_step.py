"""The time of a training step over the float one, interleaved in one run.

Each thread count runs in a process of its own, because libraries read it when they load.
torch.ao and Brevitas join in where they are installed, each over PyTorch's own float step, and
PP-LCNet where PaddleClas is, as ``suite_models.py`` describes.
"""

from __future__ import annotations

import argparse
import itertools
import os
import subprocess
import sys
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from importlib.util import find_spec

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import paddle
from paddle import nn
from timing import interleaved, plain_ops, processor, ratio
from torch_peers import torch_steps

import paddle_qat
from paddle_qat.preprocess import PACT

warnings.filterwarnings("ignore", "When training, we now always")


class DocumentedPact(nn.Layer):
    """PACT as users of the built-in write it."""

    def __init__(self) -> None:
        super().__init__()
        self.alpha = self.create_parameter([1], default_initializer=nn.initializer.Constant(20))

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        return x - nn.functional.relu(x - self.alpha) + nn.functional.relu(-self.alpha - x)


def encoder() -> nn.Layer:
    layers = nn.TransformerEncoder(nn.TransformerEncoderLayer(256, 4, 1024, 0.0), 2)
    return nn.Sequential(layers, nn.Flatten(0, 1))


def lcnet() -> nn.Layer:
    from suite_models import classifier

    return classifier("PPLCNet_x1_0")


# The model, its input's shape, and the rounds that it gets.
MODELS = {
    "LeNet": (paddle.vision.models.LeNet, [128, 1, 28, 28], 200),
    "ResNet-18": (paddle.vision.models.resnet18, [16, 3, 64, 64], 25),
    "MobileNetV2": (paddle.vision.models.mobilenet_v2, [16, 3, 64, 64], 15),
    "PP-LCNet": (lcnet, [16, 3, 96, 96], 15),
    "encoder": (encoder, [16, 64, 256], 30),
}
if find_spec("paddleclas") is None:
    del MODELS["PP-LCNet"]


def taught(model: nn.Layer, x: paddle.Tensor, bits: int) -> nn.Layer:
    """The README's route. Its BatchNorms have seen data, as those of a trained model have."""
    with paddle.no_grad():
        for _ in range(25):
            model(x[:4] + 0.1 * paddle.randn(x[:4].shape))
    paddle_qat.quantize(model, x, target="onnxruntime", weight_bits=bits, activation_bits=bits)
    return paddle_qat.calibrate(model, [x])


def ways(x: paddle.Tensor) -> dict[str, Callable[[nn.Layer], nn.Layer]]:
    quantize, built_in = paddle_qat.quantize, paddle.quantization.ImperativeQuantAware
    return {
        "float": lambda model: model,
        "8 bits, calibrated": lambda model: taught(model, x, 8),
        "4 bits, calibrated": lambda model: taught(model, x, 4),
        "built-in": built_in().quantize,
        "8 bits": quantize,
        "4 bits": lambda model: quantize(model, weight_bits=4, activation_bits=4),
        "8 bits, PACT": lambda model: quantize(model, act_preprocess_layer=PACT),
        "8 bits, plain ops": quantize,
        "built-in, PACT": built_in(act_preprocess_layer=DocumentedPact).quantize,
    }


def sparse_step(rows: int, bits: int | None) -> Callable[[], None]:
    """A recommender: 26 ids for each of 512 examples, and three Linears."""
    layers = nn.Linear(26 * 16, 400), nn.ReLU(), nn.Linear(400, 400), nn.ReLU(), nn.Linear(400, 2)
    model = nn.Sequential(nn.Embedding(rows, 16, sparse=True), nn.Flatten(), *layers)
    batches, labels = paddle.randint(0, rows, [5, 512, 26]), paddle.randint(0, 2, [512])
    if bits:
        paddle_qat.quantize(model, batches[0], target="onnxruntime", weight_bits=bits)
        paddle_qat.calibrate(model, list(batches))
    optimizer = paddle.optimizer.Adam(1e-5, parameters=model.parameters(), lazy_mode=True)
    ids = itertools.cycle(list(batches))

    def step() -> None:
        nn.functional.cross_entropy(model(next(ids)), labels).backward()
        optimizer.step()
        optimizer.clear_grad()

    return step


def measure_sparse(share: float) -> None:
    for rows in (20_000, 200_000, 2_000_000):
        steps = {f"{bits} bits": sparse_step(rows, bits) for bits in (None, 8, 4)}
        seconds = interleaved(steps, max(round(60 * share), 1))
        plain = seconds.pop("None bits")
        ratios = "; ".join(f"{way} {ratio(each, plain)}" for way, each in seconds.items())
        print(f"sparse table of {rows:,} rows: {ratios}", flush=True)


def training_step(model: nn.Layer, x: paddle.Tensor, is_plain: bool = False) -> Callable[[], None]:
    optimizer = paddle.optimizer.Adam(1e-5, parameters=model.parameters())
    model.train()
    labels = paddle.randint(0, 10, model(x).shape[:1])
    # On one repeated batch nothing would ever be clipped, which is the cheaper case.
    batches = itertools.cycle([paddle.randn(x.shape) for _ in range(5)])

    def step() -> None:
        with plain_ops() if is_plain else nullcontext():
            nn.functional.cross_entropy(model(next(batches)), labels).backward()
        optimizer.step()
        optimizer.clear_grad()

    return step


def measure(name: str, threads: int, share: float, count: int) -> None:
    build, shape, rounds = MODELS[name]
    paddle.seed(0)
    x = paddle.randn(shape)
    chosen = itertools.islice(ways(x).items(), count)
    steps = {way: training_step(prepare(build()), x, "plain" in way) for way, prepare in chosen}
    steps |= torch_steps(name, shape, threads)
    seconds = interleaved(steps, max(round(rounds * share), 1), warm_up=2)
    print(f"{name}, {threads} thread(s): float step {np.median(seconds['float']) * 1e3:.0f} ms")
    for way in steps:
        if not way.endswith("float"):
            reference = seconds["torch float" if way.startswith("torch") else "float"]
            print(f"  {way:24} {ratio(seconds[way], reference)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--models", nargs="+", choices=[*MODELS, "sparse"], default=[*MODELS, "sparse"]
    )
    parser.add_argument("--ways", type=int, default=99, help="only the first so many contenders")
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--share", type=float, default=1.0, help="of the usual rounds")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        for name in options.models:
            if name == "sparse":
                measure_sparse(options.share)
            else:
                measure(name, options.threads[0], options.share, options.ways)
        return
    print(processor(), flush=True)
    for threads in map(str, options.threads):
        names = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "FLAGS_paddle_num_threads")
        command = [sys.executable, __file__, "--child", "--threads", threads]
        command += ["--share", str(options.share), "--ways", str(options.ways), "--models"]
        environment = os.environ | dict.fromkeys(names, threads)
        subprocess.run([*command, *options.models], env=environment, check=True)


if __name__ == "__main__":
    main()
