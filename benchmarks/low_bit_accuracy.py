"""Test accuracy at low bits, beside Paddle's built-in quantization-aware training.

Every contender starts from the same float model, and gets the same batches, optimizer and
schedule. The built-in gets per-channel weights, its best setting.
"""

from __future__ import annotations

import argparse
import copy
import os
import sys
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import paddle
from paddle import nn

import paddle_qat
from paddle_qat import Rule
from paddle_qat.preprocess import PACT
from paddle_qat.quantizers import DSQ, DoReFa

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import lenet_mnist as mnist
import resnet18_imagenet as imagenet

Digits = tuple[mnist.Digits, mnist.Digits]
Results = Iterator[tuple[str, float]]


def ours(bits: int, example_inputs: object = None, **settings: object) -> Callable:
    options = {"weight_bits": bits, "activation_bits": bits} | settings
    return lambda model: paddle_qat.quantize(model, example_inputs, **options)


def built_in(bits: int, activation_bits: int | None = None, skip: tuple[str, ...] = ()) -> Callable:
    def quantize(model: nn.Layer) -> nn.Layer:
        for name, layer in model.named_sublayers():
            layer.skip_quant = name in skip
        return paddle.quantization.ImperativeQuantAware(
            weight_quantize_type="channel_wise_abs_max",
            weight_bits=bits,
            activation_bits=activation_bits or bits,
        ).quantize(model)

    return quantize


def fine_tuned(
    model: nn.Layer, ways: dict[str, Callable], digits: Digits, seed: int, epochs: int, rate: float
) -> Results:
    for name, quantize in ways.items():
        trained = mnist.train(
            quantize(copy.deepcopy(model)), digits[0], epochs, rate, seed + 1, name
        )
        yield name, mnist.accuracy(trained, digits[1])


def lenet(digits: Digits, seed: int) -> Results:
    model = mnist.train(paddle.vision.models.LeNet(), digits[0], 5, 3e-3, seed, "float")
    yield "float", mnist.accuracy(model, digits[1])
    ways = {}
    for bits in (4, 3, 2):
        ways |= {f"W{bits}A{bits}": ours(bits), f"W{bits}A{bits}, built-in": built_in(bits)}
    ways["W2A2, example inputs"] = ours(2, digits[0].images[:1])
    ways["W2A2, PACT"] = ours(2, act_preprocess_layer=PACT(None))
    for method in (DSQ, DoReFa):
        ways[f"W2A2, {method.__name__}"] = ours(
            2, weight_quantize_layer=method, act_quantize_layer=method
        )
    yield from fine_tuned(model, ways, digits, seed, 1, 1e-3)


class Block(nn.Layer):
    """A bypass around each convolution, which keeps full precision beside binary ones."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv, self.norm = nn.Conv2D(width, width, 3, padding=1), nn.BatchNorm2D(width)

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        return x + self.norm(self.conv(nn.functional.hardtanh(x)))


def residual(digits: Digits, seed: int) -> Results:
    model = nn.Sequential(
        *(nn.Conv2D(1, 16, 5, 2, 2), nn.BatchNorm2D(16), nn.MaxPool2D(2)),
        *(Block(16), Block(16), Block(16)),
        *(nn.ReLU(), nn.Flatten(), nn.Linear(16 * 7 * 7, 10)),
    )
    yield "float", mnist.accuracy(mnist.train(model, digits[0], 2, 3e-3, seed, "float"), digits[1])
    ends = ("0", "8")
    ways = {
        "W4A4, example inputs": ours(4, digits[0].images[:1]),
        "W4A4, built-in": built_in(4),
        "binary blocks": ours(1, rules=[Rule(name, skip=True) for name in ends]),
        "binary blocks, built-in": built_in(1, skip=ends),
    }
    yield from fine_tuned(model, ways, digits, seed, 1, 3e-3)


def binary(digits: Digits, seed: int) -> Results:
    """From scratch. Every weight and every layer's input has one bit, the pixels too."""
    layers: list[nn.Layer] = [nn.Flatten()]
    for width in (784, 256, 256):
        layers += [nn.Linear(width, 256, bias_attr=False), nn.BatchNorm1D(256), nn.Hardtanh()]
    model = nn.Sequential(*layers, nn.Linear(256, 10, bias_attr=False), nn.BatchNorm1D(10))
    yield from fine_tuned(model, {"built-in, 1 epoch": built_in(1)}, digits, seed, 1, 1e-2)
    mnist.train(ours(1)(model), digits[0], 40, 1e-2, seed, "binary")
    yield "W1A1", mnist.accuracy(model, digits[1])
    paddle_qat.reestimate_batch_norm(model, np.split(digits[0].images[:20000], 40))
    yield "W1A1, BatchNorm re-estimated", mnist.accuracy(model, digits[1])


def resnet18(folder: Path) -> Results:
    images, labels = imagenet.load_photographs(folder)
    if labels is None:
        sys.exit("error: name each photograph after its ImageNet class index, such as 123.jpg.")
    batches = imagenet.in_batches(images[::2])

    def top_1(predict: Callable) -> float:
        return 100 * np.mean(imagenet.classes(predict, images[1::2], "score") == labels[1::2])

    model = imagenet.load_resnet18()
    yield "float", top_1(imagenet.paddle_predictor(model))
    theirs = built_in(4, 8)(copy.deepcopy(model)).eval()
    for layer in theirs.sublayers():
        layer.training = type(layer).__name__.startswith("FakeQuant")
    for batch in batches:
        imagenet.paddle_predictor(theirs)(batch)
    yield "built-in, all layers W4A8", top_1(imagenet.paddle_predictor(theirs.eval()))
    rules = [Rule(name, weight_bits=8) for name in ("conv1", "fc")]
    paddle_qat.quantize(model, images[:1], weight_bits=4, rules=rules)
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch) / "model.onnx"
        for adapts in (False, True):
            paddle_qat.calibrate(model, batches, adapt_weights=adapts)
            paddle_qat.export(model, path, imagenet.INPUT_SPEC, inputs=images[:1])
            yield f"W4A8, exported, adapt_weights={adapts}", top_1(imagenet.onnx_predictor(path))


def main() -> None:
    parts = {"lenet": (lenet, 3), "residual": (residual, 3), "binary": (binary, 1)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mnist", type=Path, help="a folder with the four IDX files")
    parser.add_argument("--photographs", type=Path, help="a folder of labelled photographs")
    parser.add_argument("--only", choices=parts, nargs="+", default=list(parts))
    parser.add_argument(
        "--validate", action="store_true", help="score the last 10,000 training digits"
    )
    options = parser.parse_args()
    if not (options.mnist or options.photographs):
        parser.error("give --mnist, --photographs or both")
    warnings.filterwarnings("ignore", "When training")
    if options.mnist:
        digits = mnist.full_digits(options.mnist)
        if options.validate:
            digits = tuple(
                mnist.Digits(*(a[part] for a in digits[0]))
                for part in (slice(-10000), slice(-10000, None))
            )
        for title in options.only:
            (run, seeds), scores = parts[title], defaultdict(list)
            for seed in range(seeds):
                paddle.seed(seed)
                for name, score in run(digits, seed):
                    scores[name].append(score)
            show(title, scores)
    if options.photographs:
        show("resnet18", {name: [score] for name, score in resnet18(options.photographs)})


def show(title: str, scores: dict[str, list[float]]) -> None:
    print(title)
    for name, values in scores.items():
        print(
            f"  {name:38} {np.mean(values):6.2f}  ({', '.join(f'{v:.2f}' for v in values)})",
            flush=True,
        )


if __name__ == "__main__":
    main()
