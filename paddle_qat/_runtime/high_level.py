"""Float checkpoints in ``paddle.Model.load``, which refuses a file that lacks any key."""

from __future__ import annotations

import re
import sys
from typing import Any

import paddle
from paddle import nn

from .._paddle.hooks import add_state_dict_hook
from .repairs import Repairable

_OWN_KEY = re.compile(r"_site(_\w*)?\.|(^|\.)(step_counter_*\.steps|dataflow)$")


def accept_float_checkpoints(model: nn.Layer) -> None:
    add_state_dict_hook(model, "paddle_qat.high_level", _complete_checkpoint)


def _complete_checkpoint(state: dict[str, Any]) -> None:
    """``Model.load`` has no hook, but it asks for the state dict once it has read the file.

    The quantizers then keep their state, as with ``set_state_dict``.
    """
    frame: Any = sys._getframe(1)
    while frame is not None and frame.f_code is not paddle.Model.load.__code__:
        frame = frame.f_back
    checkpoint = None if frame is None else frame.f_locals.get("param_state")
    # A part of the model may have this hook too, and have added tensors. The file's are arrays.
    stored = [key for key, x in (checkpoint or {}).items() if not isinstance(x, paddle.Tensor)]
    if checkpoint is None or any(map(_OWN_KEY.search, stored)):
        return
    for key in filter(_OWN_KEY.search, state):
        is_for_old_weight = key.rpartition("_site.")[2] in Repairable.OF_THE_WEIGHT
        checkpoint[key] = paddle.zeros_like(state[key]) if is_for_old_weight else state[key].clone()
