"""Layers whose state survives casts, averages and loading."""

from __future__ import annotations

import sys
from collections.abc import Container
from types import FrameType
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn

from .compiling import is_tracing


def is_loading(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Of a call of ``_state_dict_impl``. Paddle asks without hooks for the tensors to load into."""
    return not kwargs.get("use_hook", args[4] if len(args) > 4 else True)


def keys_being_loaded(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[str, Container[str]]:
    """Of a call of ``_state_dict_impl``: the layer's prefix, and what Paddle's loader was given."""
    prefix = kwargs.get("structured_name_prefix", args[2] if len(args) > 2 else "")
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_name != "set_state_dict":
        frame = frame.f_back
    return prefix, frame.f_locals.get("state_dict", ()) if frame else ()


class _CountSetter:
    """An average of checkpoints has floats for counts, which Paddle would refuse to load."""

    def __init__(self, count: Tensor) -> None:
        self._count = count.detach()

    def __call__(self, value: Any) -> None:
        numbers = np.asarray(value.astype("float64"))
        self._count.set_value(np.rint(numbers).astype("int64"))


class ExactState(nn.Layer):
    """A layer whose state keeps its dtype when the model is cast: half precision ruins a scale."""

    def __init__(self) -> None:
        super().__init__()
        self._cast_to_low_precision = False
        self.host_copies: dict[str, Any] = {}
        """What is known of state on a device, so that a step need not wait to read it."""

    def _state_dict_impl(self, *args: Any, **kwargs: Any) -> Any:
        if is_loading(args, kwargs):
            self.host_copies.clear()
        for buffer in self._buffers.values():
            if buffer is not None and buffer.dtype == paddle.int64 and not is_tracing():
                vars(buffer)["set_value"] = _CountSetter(buffer)
        return super()._state_dict_impl(*args, **kwargs)

    def _apply(self, func: Any, device: Any, dtype: Any, *args: Any, **kwargs: Any) -> None:
        super()._apply(func, device, None, *args, **kwargs)

    def new_parameter(self, shape: list[int], value: float, **attributes: Any) -> Tensor:
        attr = paddle.ParamAttr(initializer=nn.initializer.Constant(value), **attributes)
        return self.create_parameter(shape, attr=attr, dtype="float32")
