"""Telling at ``quantize``, before anyone trains, which ops the target's files cannot hold.

A trace takes long. So Paddle lists the kernels of the example's eager pass, and the model is traced
only if one of those is unknown to the format, or if Python decided something by a tensor.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import paddle
from paddle import nn

from .._config.targets import Target
from .._paddle.replacing import replaced
from .._paddle.snapshot import temporary_eval
from .._paddle.structure import as_arguments, forward_signature
from .._runtime.modes import disabled
from . import samples
from .advice import refusal_by, ways_out
from .capture import capture
from .format_choice import writer_of
from .formats import MissingExtraError, RefusedOpsError

_COUNTING = "FLAGS_low_precision_op_list"
_ONLY_EAGER = {"contiguous", "div_scale", "view_shape", "view_slice"}
"""Kernels that a trace spells with ops that every format has."""


@contextmanager
def foreseeing_refusals(model: nn.Layer, target: Target, example_inputs: Any) -> Iterator[None]:
    """Surround an eager pass of the float model."""
    with _noting_ops() as ops:
        yield
    try:
        writer = writer_of(target)
    except MissingExtraError:  # ``export`` says so.
        return
    if all(op in _ONLY_EAGER or writer.knows(op) for op in ops):
        return
    message = None
    with suppress(Exception), warnings.catch_warnings():  # Tracing may need another input_spec.
        warnings.simplefilter("ignore")
        message = _refusal(model, target, example_inputs)
    if message:
        warnings.warn(f"export will refuse this model. {message}", stacklevel=7)


def _refusal(model: nn.Layer, target: Target, example_inputs: Any) -> str | None:
    args, kwargs = as_arguments(model, example_inputs)
    bound = forward_signature(model).bind(*args, **kwargs)
    bound.apply_defaults()
    with (
        paddle.pir_utils.DygraphPirGuard(),
        temporary_eval(model),
        disabled(model),
        paddle.no_grad(),
    ):
        captured = capture(model, samples.read_spec(list(bound.args))[0])
        if not isinstance(error := refusal_by(target, captured), RefusedOpsError):
            return None
        error.fix = ways_out(model, target, captured)
    return str(error)


@contextmanager
def _noting_ops() -> Iterator[set[str]]:
    ops: set[str] = set()
    truth, counts = paddle.Tensor.__bool__, paddle.base.core.get_low_precision_op_list

    def decide(tensor: paddle.Tensor) -> bool:
        ops.add("if")
        return truth(tensor)

    flags, before = paddle.get_flags(_COUNTING), counts()
    paddle.set_flags({_COUNTING: 1})
    try:
        with replaced([(paddle.Tensor, "__bool__", decide)]):
            yield ops
    finally:
        paddle.set_flags(flags)
        ran = (op for op, count in counts().items() if count != before.get(op))
        kernels = map(paddle.base.core._get_phi_kernel_name, ran)  # They have legacy names.
        ops.update(name.removeprefix("legacy_").removesuffix("_") for name in kernels)
        if not before:  # The user's own statistics stay.
            paddle.base.core.clear_low_precision_op_list()
