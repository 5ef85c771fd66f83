"""What the operands of a program stand for while it is translated."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle
from numpy import ndarray
from paddle import Tensor, nn

# Paddle 2 saved constants, such as anchors and masks, as it did parameters.
_NAME_OF_A_CONSTANT = re.compile(r"(^|[_.])(tmp|generated)_")
_NAME_OF_A_TABLE = re.compile(r"auto_\d+_$")


class Unloadable(Exception):
    """The reason why an op cannot be loaded."""


@dataclass(frozen=True)
class Saved:
    """An array of the file of parameters, in the shape in which it is used."""

    name: str
    shape: tuple[int, ...]
    is_frozen: bool = False


@dataclass(eq=False)
class Literal:
    """An array that stands in the program itself."""

    values: ndarray


class Tensors:
    """One tensor for each saved array, so that what was tied stays tied."""

    def __init__(self, arrays: dict[str, ndarray]) -> None:
        self.arrays = arrays
        self._made: dict[tuple[str, tuple[int, ...]], Tensor] = {}

    def array(self, saved: Saved) -> ndarray:
        return self.arrays[saved.name].reshape(saved.shape)

    def is_weight(self, x: Any, rank: int) -> bool:
        return isinstance(x, Saved) and len(x.shape) == rank and self.array(x).dtype == "float32"

    def is_constant(self, saved: Saved) -> bool:
        is_float = self.array(saved).dtype.kind == "f"
        return saved.is_frozen or not is_float or bool(_NAME_OF_A_CONSTANT.search(saved.name))

    def is_table(self, saved: Saved) -> bool:
        """As anchors and strides are. Training leaves no tensor of whole and half numbers."""
        array = self.array(saved)
        may_be_a_start = array.size <= 4 or (array.min() == array.max() and abs(array.max()) <= 1)
        is_regular = not may_be_a_start and bool((array * 2 == (array * 2).round()).all())
        return is_regular or bool(_NAME_OF_A_TABLE.match(saved.name))

    def parameter(self, saved: Saved) -> Tensor:
        if (key := (saved.name, saved.shape)) not in self._made:
            array, zeros = self.array(saved), nn.initializer.Constant(0.0)
            made = paddle.create_parameter(array.shape, array.dtype.name, default_initializer=zeros)
            made.set_value(array)
            self._made[key] = made
        return self._made[key]

    def fill(self, layer: nn.Layer, **parameters: Saved | None) -> nn.Layer:
        for key, saved in parameters.items():
            if saved is not None:
                own, tensor = getattr(layer, key), self.parameter(saved)
                if own.shape != tensor.shape:
                    raise Unloadable(f"{saved.name!r} has shape {tensor.shape}, not {own.shape}")
                tensor.stop_gradient = own.stop_gradient or self._counts_up(saved)
                setattr(layer, key, tensor)
        return layer

    def _counts_up(self, saved: Saved) -> bool:
        """Such a weight turns a detector's distribution over distances into their mean."""
        array = self.array(saved)
        is_a_row = array.ndim > 1 and array.size == max(array.shape) > 2
        return is_a_row and np.array_equal(array.ravel(), np.arange(array.size))
