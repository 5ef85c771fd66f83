"""Accuracy against weight size, with uniform bits and with those that search_bits picks.

Activations have 8 bits, ranges are calibrated, and nothing is fine-tuned. The search and the
calibration never see the split that is scored.
"""

from __future__ import annotations

import argparse
import copy
import sys
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import paddle
from matplotlib.figure import Figure
from paddle import nn

import paddle_qat

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import lenet_mnist
import resnet18_imagenet


class Task(NamedTuple):
    name: str
    model: nn.Layer
    calibration: list[np.ndarray]
    scored: list[np.ndarray]
    labels: np.ndarray


class Point(NamedTuple):
    kilobytes: float
    accuracy: float


def lenet(folder: Path, seed: int) -> Task:
    training, test = lenet_mnist.full_digits(folder)
    paddle.seed(seed)
    model = lenet_mnist.train(paddle.vision.models.LeNet(), training, 3, 3e-3, seed, "float")
    calibration = np.split(training.images[:1024], 4)
    return Task("LeNet, MNIST", model.eval(), calibration, np.split(test.images, 20), test.labels)


def resnet18(folder: Path, search_images: int) -> Task:
    images, labels = resnet18_imagenet.load_photographs(folder)
    if labels is None:
        sys.exit(f"error: name each photograph in {folder} after its class, such as 123.jpg")
    even = images[::2]
    calibration = even[np.random.default_rng(0).permutation(len(even))[:search_images]]
    calibration, scored = map(resnet18_imagenet.in_batches, (calibration, images[1::2]))
    model = resnet18_imagenet.load_resnet18()
    return Task("ResNet-18, ImageNet photographs", model, calibration, scored, labels[1::2])


@paddle.no_grad()
def predictions(model: nn.Layer, task: Task) -> np.ndarray:
    return np.concatenate([model(paddle.to_tensor(x)).numpy().argmax(1) for x in task.scored])


def score(task: Task, rules: list[paddle_qat.Rule], in_float: np.ndarray, title: str) -> Point:
    model = paddle_qat.quantize(copy.deepcopy(task.model), task.calibration[0][:1], rules=rules)
    paddle_qat.calibrate(model, task.calibration)
    cost = paddle_qat.summary(model, [task.calibration[0][:1]]).to_dict()["cost"]
    predicted = predictions(model, task)
    point = Point(cost["memory"] / 8000, 100 * float(np.mean(predicted == task.labels)))
    print(
        f"  {title}: {cost['average_weight_bits']:.3f} bits, {point.kilobytes:.1f} kB, top-1 "
        f"{point.accuracy:.2f}%, agrees with float on {np.mean(predicted == in_float):.2%}",
        flush=True,
    )
    return point


def compare(task: Task, budgets: list[float]) -> tuple[float, list[Point], list[Point]]:
    in_float = predictions(task.model, task)
    float_accuracy = 100 * float(np.mean(in_float == task.labels))
    print(f"{task.name}: float top-1 {float_accuracy:.2f}% on {len(task.labels)} images")
    uniform, searched = [], []
    for budget in budgets:
        if budget.is_integer():
            rules = [paddle_qat.Rule("*", weight_bits=int(budget))]
            uniform.append(score(task, rules, in_float, f"uniform {budget:g}"))
        start = time.perf_counter()
        rules = paddle_qat.search_bits(task.model, task.calibration, average_weight_bits=budget)
        print(f"  search took {time.perf_counter() - start:.1f} s: {rules}")
        searched.append(score(task, rules, in_float, f"searched {budget:g}"))
    return float_accuracy, uniform, searched


def plot(results: dict[str, tuple[float, list[Point], list[Point]]], path: Path) -> None:
    figure = Figure((4.4 * len(results), 3.2), layout="constrained")
    for axes, (name, (in_float, uniform, searched)) in zip(
        figure.subplots(1, len(results), squeeze=False)[0], results.items()
    ):
        axes.axhline(in_float, color="grey", linestyle=":", label="float")
        for label, points, style in (("uniform", uniform, "s--"), ("search_bits", searched, "o-")):
            axes.plot(
                [p.kilobytes for p in points], [p.accuracy for p in points], style, label=label
            )
        axes.set(title=name, xlabel="weights (kB)", ylabel="top-1 (%)")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--mnist", type=Path, help="a folder with the four IDX files of MNIST")
    add("--photographs", type=Path, help="a folder in which 123.jpg shows ImageNet class 123")
    add(
        "--budgets", type=float, nargs="+", default=[2.0, 3.0, 4.0, 5.0], help="average weight bits"
    )
    add("--search-images", type=int, default=20, help="photographs to search and calibrate on")
    add("--seed", type=int, default=0, help="of LeNet's training")
    add("--plot", type=Path, help="a PNG file to write")
    options = parser.parse_args()
    if not (options.mnist or options.photographs):
        parser.error("give --mnist, --photographs or both")
    try:
        tasks = [lenet(options.mnist, options.seed)] if options.mnist else []
        if options.photographs:
            tasks.append(resnet18(options.photographs, options.search_images))
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
    results = {task.name: compare(task, sorted(options.budgets)) for task in tasks}
    if options.plot:
        plot(results, options.plot)


if __name__ == "__main__":
    main()
