"""Switches on a quantized model."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from paddle import nn

from .._checks import check_model
from .._config.targets import Target
from .._paddle.attributes import get_own, has_own, set_own
from .._paddle.compiling import forget_programs, with_other_programs
from .._paddle.layers import freeze_statistics, is_batch_norm
from .._plugin import Plugin
from ..quantizers import DSQ, Quantizer
from ..quantizers._paddle_quanter import PaddleQuanter
from ..quantizers._quantizer import WarnOnce
from .site import Site

_LARGE_MODEL = 1 << 26


def is_large(model: nn.Layer) -> bool:
    """Whether memory counts for more than speed."""
    return sum(int(parameter.size) for parameter in model.parameters()) > _LARGE_MODEL


def target_of(model: nn.Layer) -> Target | None:
    return next((site.target for site in sites_of(model) if site.target), None)


def sites_of(model: nn.Layer) -> list[Site]:
    return [layer for layer in model.sublayers() if isinstance(layer, Site)]


def notice_edits(model: nn.Layer) -> None:
    """Catch up with layers that the user has replaced, as each pass does."""
    for layer in model.sublayers(include_self=True):
        for forward_pass in get_own(layer, "_forward_passes", ()):
            forward_pass.notice_edits(layer)


def require_quantized(model: nn.Layer, action: str) -> None:
    check_model(model)
    notice_edits(model)
    if not any(isinstance(layer, (Site, Plugin)) for layer in model.sublayers(include_self=True)):
        raise ValueError(
            f"There is nothing to {action}: this {type(model).__name__} has no quantizers. "
            "Call paddle_qat.quantize(model) first."
        )


def without_range_warnings(model: nn.Layer) -> None:
    """Inside ``temporary_eval``, for a caller that names the missing ranges itself."""
    silenced = WarnOnce()
    silenced.given = True
    for plugin in (part for site in sites_of(model) for part in site.sublayers()):
        if isinstance(plugin, (Quantizer, DSQ, PaddleQuanter)):
            plugin.notice = silenced


def freeze(model: nn.Layer) -> nn.Layer:
    """Stop the ranges and the BatchNorm statistics from changing, and return the model.

    Weights go on training. Like train and eval mode, this is not saved in a checkpoint. A custom
    plug-in is frozen if it has a ``freeze()`` method, and otherwise runs in eval mode from now on.

    Examples:
        >>> model, images = paddle.vision.models.LeNet(), paddle.rand([8, 1, 28, 28])
        >>> model = paddle_qat.calibrate(paddle_qat.quantize(model, images), [images])
        >>> _ = model.train()
        >>> logits = freeze(model)(images * 100)  # No range moves.
    """
    require_quantized(model, "freeze")
    for layer in model.sublayers(include_self=True):
        if isinstance(layer, (Plugin, Site)):
            layer.freeze()
        elif is_batch_norm(layer):
            freeze_statistics(layer)
    forget_programs()
    return model


@contextmanager
def disabled(model: nn.Layer) -> Iterator[nn.Layer]:
    """A context in which the model computes in float, and no range or step count changes.

    Examples:
        >>> model, images = paddle.vision.models.LeNet(), paddle.rand([8, 1, 28, 28])
        >>> model = paddle_qat.calibrate(paddle_qat.quantize(model, images), [images])
        >>> with disabled(model):
        ...     float_logits = model(images)
    """
    check_model(model)
    switches: list[Any] = sites_of(model)
    for layer in model.sublayers(include_self=True):
        switches += get_own(layer, "_forward_passes", ())
        switches += [layer._precision] if has_own(layer, "_precision") else []
    before = [switch.enabled for switch in switches]
    for switch in switches:
        set_own(switch, enabled=False)
    try:
        with with_other_programs():
            yield model
    finally:
        for switch, enabled in zip(switches, before):
            set_own(switch, enabled=enabled)


@contextmanager
def unrounded(model: nn.Layer) -> Iterator[None]:
    """Like ``disabled``, but the layers that stand in for functional ops still run."""
    with disabled(model):
        for layer in model.sublayers(include_self=True):
            for forward_pass in get_own(layer, "_forward_passes", ()):
                forward_pass.enabled = True
        yield
