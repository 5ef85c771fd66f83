"""A loss that keeps a quantized model close to its float self."""

from __future__ import annotations

from typing import Any

import paddle
from paddle import Tensor, nn
from paddle.nn import functional

from .._checks import check_choice, check_model, check_number
from .._loading.model import InferenceModel
from .._paddle.structure import is_float_tensor
from .._runtime.modes import disabled
from .._runtime.originals import float_copy

_TINY = 1e-12
_FOCUS, _SURE = 4, 0.5
"""A power that puts the thousands of low scores aside, and the score of one clear box."""


def are_probabilities(y: Tensor, axis: int = -1) -> bool:
    return bool(y.min() >= 0) and bool((y.sum(axis) - 1).abs().max() < 1e-3)


class Distillation:
    """The distance of a model's output from what it gave in float when this object was made.

    It keeps a copy of the model as the teacher, so make it before your training changes the
    weights. It may be made before or after ``quantize``, ``calibrate`` and ``finetune``.

    Args:
        loss: ``"kl"`` for logits or a softmax: the KL divergence along ``axis`` at
            ``temperature``, times its square. ``"mse"`` for any other output. Several outputs
            are summed. Under ``"kl"``, a sigmoid's scores each count as a choice of two. A
            detector's boxes and logits count the more, the higher their scores are.

    Examples:
        >>> model, images = paddle.vision.models.LeNet(), paddle.rand([8, 1, 28, 28])
        >>> distill = Distillation(model)
        >>> logits = paddle_qat.quantize(model)(images)
        >>> distill(logits, images).backward()
    """

    def __init__(
        self, model: nn.Layer, *, loss: str = "kl", temperature: float = 2.0, axis: int = -1
    ) -> None:
        check_model(model)
        self._loss = check_choice("loss", loss, ("kl", "mse"))
        self._temperature = check_number("temperature", temperature, "above 0", 1e-6)
        self._axis = axis
        self._teacher = float_copy(model)
        self._loaded = model if isinstance(model, InferenceModel) else None
        for layer in self._teacher.sublayers(include_self=True):
            layer.training = False  # ``eval()`` would also flip a process-wide flag.

    def __call__(self, output: Any, /, *args: Any, **kwargs: Any) -> Tensor:
        """The loss of ``output``, which the model gave for the arguments that follow it."""
        if self._loaded is not None:  # Its mode decides what it returns. The layers stay in eval.
            self._teacher.training = self._loaded.training
        with paddle.no_grad(), disabled(self._teacher):
            target = self._teacher(*args, **kwargs)
        outputs, targets = (
            [y for y in paddle.utils.flatten(each) if is_float_tensor(y)]
            for each in (output, target)
        )
        shapes = [[list(y.shape) for y in each] for each in (outputs, targets)]
        if not outputs or shapes[0] != shapes[1]:
            raise ValueError(
                f"The output has shapes {shapes[0]}, but the float model in eval mode gives "
                f"{shapes[1]}. Call distill(output, *inputs) with the same outputs."
            )
        pairs = [(y.astype("float32"), t.astype("float32")) for y, t in zip(outputs, targets)]
        counts = {t.shape[1] for _, t in pairs if t.ndim == 3 and t.shape[2] == 4}
        scores = [t for _, t in pairs if t.ndim == 3 and t.shape[2] in counts and _are_shares(t)]
        return sum(self._distance(y, target, scores) for y, target in pairs)

    def _distance(self, output: Tensor, target: Tensor, scores: list[Tensor]) -> Tensor:
        if self._loss == "mse":
            return functional.mse_loss(output, target)
        if (weights := _weights_of_boxes(target, scores)) is not None:
            return _box_distance(output, target, weights)
        if any(target is each for each in scores):
            return _score_distance(output, target)
        if _are_shares(target) and (
            target.shape[self._axis] == 1 or not are_probabilities(target, self._axis)
        ):
            return _binary_divergence(output, target)
        if are_probabilities(target, self._axis):
            output, target = ((y + _TINY).log() for y in (output, target))
        student, teacher = (
            functional.log_softmax(logits / self._temperature, self._axis)
            for logits in (output, target)
        )
        return (teacher.exp() * (teacher - student)).sum(self._axis).mean() * self._temperature**2


def _are_shares(y: Tensor) -> bool:
    return bool(y.min() >= 0) and bool(y.max() <= 1)


def _binary_divergence(output: Tensor, target: Tensor) -> Tensor:
    """Over the sum of the scores, since nearly all of a mask's may be about zero."""
    output, target = (y.clip(1e-6, 1 - 1e-6) for y in (output, target))
    each = target * (target / output).log() + (1 - target) * ((1 - target) / (1 - output)).log()
    return each.sum() / target.sum().clip(min=1)


def _score_distance(output: Tensor, target: Tensor) -> Tensor:
    """Of a detector's logits. The KL divergence would have a noisy model lower its best scores,
    and so lose boxes at any threshold. These weights treat a lost box and an added one alike."""
    output, target = (y.clip(1e-6, 1 - 1e-6) for y in (output, target))
    errors = (output.logit() - target.logit()).square()
    weights = paddle.maximum(output.detach(), target) ** _FOCUS
    return (weights * errors).sum() / weights.sum().clip(min=_SURE**_FOCUS) + errors.mean()


def _weights_of_boxes(boxes: Tensor, scores: list[Tensor]) -> Tensor | None:
    """If they are ``[batch, boxes, 4]``, with scores as Paddle's NMS takes them."""
    if boxes.ndim != 3 or boxes.shape[2] != 4:
        return None
    return next((x.max(1) for x in scores if x is not boxes and x.shape[2] == boxes.shape[1]), None)


def _box_distance(output: Tensor, target: Tensor, weights: Tensor) -> Tensor:
    sizes = (target[..., 2:] - target[..., :2]).abs().mean(-1, keepdim=True)
    errors = ((output - target) / (sizes + sizes.mean() / 100 + _TINY)).abs().mean(-1)
    return (errors * weights.square()).sum() / (weights.square().sum() + _TINY)
